"""From TE's recipes to ours, and the bookkeeping that TE does around a module's forward."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from te_overlay import formats, mx
from te_overlay.nn import quantizers
from te_overlay.nn.recipes import Recipe
from te_overlay.overrides.te.modules.host import IS_FIRST_MODULE, host, kind_of

_UNQUANTIZED = Recipe(quantizers.unquantized, quantizers.unquantized, quantizers.unquantized)

# The options of a recipe that we cannot honour, with the values that turn them off.
_MUST_BE_OFF = {"backward_override": None, "row_scaled_activation": False, "nvfp4_4over6": "none"}


def unsupported_option(recipe: Any) -> str | None:
    if recipe is None:
        return None
    if kind_of(recipe) not in _TRANSLATIONS:
        return kind_of(recipe)
    if recipe.fp8_format.name not in ("E4M3", "HYBRID"):
        return f"fp8_format={recipe.fp8_format.name}"
    return next(
        (name for name, off in _MUST_BE_OFF.items() if getattr(recipe, name, off) != off), None
    )


def _formats(recipe: Any) -> tuple[formats.Format, ...]:
    return (
        formats.E4M3,
        formats.E4M3,
        formats.E5M2 if recipe.fp8_format.name == "HYBRID" else formats.E4M3,
    )


def _delayed(recipe: Any, module: Any, gemm: int) -> Iterator[quantizers.Quantizer]:
    # TE 1.x numbers the gradients in the order in which the backward pass meets them.
    backward = module.fp8_meta["num_gemms"] - 1 - gemm if host().is_te1 else gemm
    slots = (
        ("scaling_fwd", 3 * gemm),
        ("scaling_fwd", 3 * gemm + 1),
        ("scaling_bwd", 2 * backward),
    )
    for format, (direction, slot) in zip(_formats(recipe), slots, strict=True):
        state = module.fp8_meta[direction]
        yield quantizers.DelayedScaling(format, state.scale[slot], state.amax_history[0, slot])


def _current(recipe: Any, module: Any, gemm: int) -> Iterator[quantizers.Quantizer]:
    options = (recipe.fp8_quant_fwd_inp, recipe.fp8_quant_fwd_weight, recipe.fp8_quant_bwd_grad)
    for format, option in zip(_formats(recipe), options, strict=True):
        yield quantizers.CurrentScaling(format, option.power_2_scale, option.amax_epsilon)


def _mxfp8(recipe: Any, module: Any, gemm: int) -> Iterator[quantizers.Quantizer]:
    # TE gives square blocks to Linear's weight alone.
    square = getattr(recipe, "enable_2d_quantization", False) and not hasattr(module, "eps")
    for format, is_square in zip(_formats(recipe), (False, square, False), strict=True):
        yield quantizers.BlockScaling(mx.BlockFormat(format.name, square=is_square))


def _nvfp4(recipe: Any, module: Any, gemm: int) -> Iterator[quantizers.Quantizer]:
    for option in (
        recipe.fp4_quant_fwd_inp,
        recipe.fp4_quant_fwd_weight,
        recipe.fp4_quant_bwd_grad,
    ):
        format = mx.block_format.resolve(mx.NVFP4, {"square": option.fp4_2d_quantization})
        yield quantizers.BlockScaling(
            format, option.stochastic_rounding, option.random_hadamard_transform
        )


_TRANSLATIONS = {
    "DelayedScaling": _delayed,
    "Float8CurrentScaling": _current,
    "MXFP8BlockScaling": _mxfp8,
    "NVFP4BlockScaling": _nvfp4,
}


def translate(recipe: Any, module: Any, gemm: int) -> Recipe:
    """For the module's first or second GEMM. Call it inside `bookkeeping`."""
    if recipe is None:
        return _UNQUANTIZED
    return Recipe(*_TRANSLATIONS[kind_of(recipe)](recipe, module, gemm))


@contextlib.contextmanager
def bookkeeping(module: Any, recipe: Any, gemms: int) -> Iterator[None]:
    """Keeps the module's FP8 state in TE's own form, so that TE updates, saves and loads it."""
    te, meta = host(), module.fp8_meta
    is_delayed = recipe is not None and kind_of(recipe) == "DelayedScaling"
    if is_delayed and module.fp8 and te.base.in_fp8_activation_recompute_phase():
        te.manager.get_old_fp8_meta_tensors_for_recompute(meta)
        try:
            yield
        finally:
            te.manager.restore_fp8_meta_tensors(meta)
        return
    with torch.inference_mode(False):  # Later calls update this state in place.
        module.init_fp8_metadata(num_gemms=gemms)
        if is_delayed and not te.manager.fp8_graph_capturing():
            te.manager.add_fp8_tensors_to_global_buffer(meta)
    may_recompute = module.training or te.recomputes_in_eval
    if is_delayed and may_recompute and te.base.is_fp8_activation_recompute_enabled():
        te.manager.copy_forward_fp8_meta_tensors_for_recompute(meta)
    yield


def end_of_backward(recipe: Any) -> Any:
    """The first module that needs a gradient is the last to get one, and updates the scales."""
    te = host()
    if recipe is None or kind_of(recipe) != "DelayedScaling" or not te.flag(IS_FIRST_MODULE):
        return None
    if not te.base.in_fp8_activation_recompute_phase():
        te.set_flag(IS_FIRST_MODULE, False)
    return (
        None
        if te.manager.fp8_graph_capturing()
        else lambda: te.manager.reduce_and_update_fp8_tensors(forward=False)
    )
