"""Opens TE's autocast to the recipes that we emulate, and keeps its other modules out of them.

TE's hardware checks keep their answers, so its default recipe does not change.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from te_overlay import emulation
from te_overlay.overrides.te.modules.host import ENABLED, host, kind_of

Function = Callable[..., Any]


def wrap_check_recipe_support(te_check: Function) -> Function:
    @functools.wraps(te_check)
    def check_recipe_support(recipe: Any) -> None:
        if recipe is None or host().refusal(recipe) is None:
            te_check(recipe)

    return check_recipe_support


def wrap_autocast_enter(te_classmethod: Any) -> Function:
    te = host()
    te_enter = te_classmethod.__get__(None, te.manager)
    default_recipe = inspect.unwrap(te_enter).__globals__["get_default_fp8_recipe"]

    @functools.wraps(te_classmethod)
    def autocast_enter(
        enabled: bool = False,
        calibrating: bool = False,
        fp8_recipe: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        recipe = (fp8_recipe or default_recipe()) if enabled else None
        reason = recipe and te.refusal(recipe)
        if not reason:
            return te_enter(enabled, calibrating, fp8_recipe, *args, **kwargs)
        emulation.announce(kind_of(recipe), reason)
        te_enter(False, calibrating, recipe, *args, **kwargs)  # It checks only what is enabled.
        te.set_flag(ENABLED, True)
        te.emulates = True

    return autocast_enter


def _refuse_if_emulating(what: str, is_harmless: Callable[[Any], bool]) -> None:
    recipe = host().recipe()
    reason = recipe and host().refusal(recipe)
    if reason and not is_harmless(recipe):
        raise RuntimeError(
            f"{what} cannot run under {kind_of(recipe)} here: {reason}. te_overlay emulates it "
            "for Linear, LayerNormLinear and LayerNormMLP only."
        )


def wrap_prepare_forward(te_prepare: Function) -> Function:
    """Every module calls this on its way to TE's kernels. Our own route never does."""
    te = host()

    @functools.wraps(te_prepare)
    def prepare_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if te.emulates:
            # Attention is not quantized unless the recipe asks for it.
            is_attention = hasattr(self, "unfused_attention")
            _refuse_if_emulating(
                type(self).__name__, lambda r: is_attention and not (r.fp8_dpa or r.fp8_mha)
            )
        return te_prepare(self, *args, **kwargs)

    return prepare_forward


def wrap_fuser_call(te_call: Function) -> Function:
    """The same, for `transformer_engine.pytorch.ops`. A normalization alone quantizes nothing."""

    @functools.wraps(te_call)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        def only_normalizes(recipe: Any) -> bool:
            return all(hasattr(op, "zero_centered_gamma") for op in self._basic_ops)

        _refuse_if_emulating("transformer_engine.pytorch.ops", only_normalizes)
        return te_call(self, *args, **kwargs)

    return __call__
