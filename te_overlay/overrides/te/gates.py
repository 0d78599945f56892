"""Opens TE's autocast to the recipes that we emulate. TE's answers about the hardware stay."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType

import torch

from te_overlay import emulation
from te_overlay.overrides.patching.patch import Changes, Supplied
from te_overlay.overrides.patching.rewriting import Reworded

Answer = tuple[bool, str]

_RECIPES = ("fp8", "mxfp8", "nvfp4", "fp8_block_scaling")
CHECKS = tuple(f"check_{recipe}_support" for recipe in _RECIPES)
_QUESTIONS = (*CHECKS, *(f"is_{recipe}_available" for recipe in _RECIPES))


def _runs_with_te_overlay() -> Answer:
    return True, ""


def open_autocast(module: ModuleType) -> Changes:
    """The functions that enforce the answers ask us instead. The default recipe still asks TE."""
    manager, ours = module.FP8GlobalStateManager, _runs_with_te_overlay.__name__
    enter = getattr(manager, "autocast_enter", None) or manager.fp8_autocast_enter
    enforcers = [enter.__func__, *filter(None, [vars(module).get("check_recipe_support")])]
    default_recipe = inspect.unwrap(module.get_default_fp8_recipe)
    own_checks = {name: f"_own_{name}" for name in CHECKS if hasattr(module, name)}
    return Changes([
        Supplied(module, ours, _runs_with_te_overlay),
        Supplied(manager, ours, staticmethod(_runs_with_te_overlay)),
        *(Reworded(inspect.unwrap(each), dict.fromkeys(_QUESTIONS, ours)) for each in enforcers),
        *(Supplied(module, own, getattr(module, name)) for name, own in own_checks.items()),
        Reworded(default_recipe, own_checks),
    ])  # fmt: skip


def wrap_check(te_check: Callable[[], Answer]) -> Callable[[], Answer]:
    @torch.compiler.assume_constant_result
    @functools.wraps(te_check)
    def check() -> Answer:
        return (True, "") if emulation.counts_as_support() else te_check()

    return check


def wrap_alignment_check(te_assert: Callable[..., None]) -> Callable[..., None]:
    """The GEMM pads what TE's would refuse."""

    @functools.wraps(te_assert)
    def accept(*arguments: object) -> None:
        pass

    return accept


def wrap_compiled_check(te_check: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(te_check)
    def check_gemm_dims(inp: torch.Tensor, weight: torch.Tensor, fp8: bool) -> None:
        te_check(inp, weight, False)

    return check_gemm_dims
