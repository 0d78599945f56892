"""The installed TE's FP8 state, under one set of names for every release."""

import functools
import importlib
import inspect
from typing import Any

import torch

_GATES = {
    "DelayedScaling": "is_fp8_available",
    "Float8CurrentScaling": "is_fp8_available",
    "MXFP8BlockScaling": "is_mxfp8_available",
    "NVFP4BlockScaling": "is_nvfp4_available",
}

# Positions in the tuple that TE saves and restores around an autocast.
ENABLED, IS_FIRST_MODULE = 0, 4


class Host:
    def __init__(self) -> None:
        self.base: Any = importlib.import_module("transformer_engine.pytorch.module.base")
        self.manager = self.base.FP8GlobalStateManager
        self.is_te1 = hasattr(self.manager, "fp8_autocast_enter")
        # A checkpoint() that looks at the grad mode also recomputes modules that are in eval mode.
        checkpoint = importlib.import_module("transformer_engine.pytorch.distributed").checkpoint
        self.recomputes_in_eval = "is_grad_enabled" in inspect.unwrap(checkpoint).__code__.co_names
        self.refusals: dict[type, str | None] = {}
        self.emulates = False  # Whether an emulated recipe has ever been entered.

    def refusal(self, recipe: Any) -> str | None:
        """Why TE cannot run a recipe that we can. None if it can, or if we cannot either."""
        if type(recipe) not in self.refusals:
            gate = _GATES.get(kind_of(recipe))
            is_open, reason = getattr(self.manager, gate)() if gate else (True, "")
            reason = reason if torch.cuda.is_available() else "there is no GPU"
            self.refusals[type(recipe)] = None if is_open else reason
        return self.refusals[type(recipe)]

    def recipe(self) -> Any:
        """The recipe in force, or None."""
        return self.manager.get_fp8_recipe() if self.manager.is_fp8_enabled() else None

    def recipe_for(self, module: Any) -> Any:
        """TE 1.x recomputes activations outside the autocast, and goes by the module's memory."""
        if module.fp8 and self.base.in_fp8_activation_recompute_phase():
            return module.fp8_meta["recipe"]
        return self.recipe()

    def flag(self, position: int) -> bool:
        return getattr(self.manager, f"get_{self._state}")()[position]

    def set_flag(self, position: int, value: bool) -> None:
        state = list(getattr(self.manager, f"get_{self._state}")())
        state[position] = value
        getattr(self.manager, f"set_{self._state}")(tuple(state))

    @property
    def _state(self) -> str:
        return (
            "autocast_state"
            if hasattr(self.manager, "get_autocast_state")
            else "fp8_autocast_state"
        )


@functools.cache
def host() -> Host:
    return Host()


def kind_of(recipe: Any) -> str:
    """The name of the TE class that a recipe is, or derives from."""
    names = [cls.__name__ for cls in type(recipe).__mro__]
    return next((name for name in names if name in _GATES), names[0])
