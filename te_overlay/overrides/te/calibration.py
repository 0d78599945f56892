"""Calibration on TE 2, which needs the quantizers of inputs and weights while FP8 is off.

Most of TE's modules then hand over none. LayerNormMLP hands over all, so it quantizes a gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from te_overlay.overrides.patching.patch import Function, Patch
from te_overlay.overrides.te.functions.objects import Quantizer
from te_overlay.overrides.te.types import LINEARS, TE_PYTORCH


class _Module(Protocol):
    fp8: bool
    fp8_calibration: bool
    quantizers: dict[str, list[Quantizer]]

    def _get_weight_quantizers(self) -> list[Quantizer]: ...


# For each GEMM: the input's, the weight's and four others. GroupedLinear has a list in each place.
_GetQuantizers = Callable[..., Sequence[object]]


def _with_input_and_weight(te_get: _GetQuantizers) -> _GetQuantizers:
    @functools.wraps(te_get)
    def get_quantizers(self: _Module, *args: bool, **kwargs: bool) -> Sequence[object]:
        chosen = te_get(self, *args, **kwargs)
        if not self.fp8_calibration or self.fp8:
            return chosen
        forward, weights = self.quantizers["scaling_fwd"], self._get_weight_quantizers()
        inputs = forward[:: len(forward) // len(weights)]  # Each GEMM's first.
        if isinstance(chosen[0], list):
            return (inputs, weights, *chosen[2:])
        return [each for pair in zip(inputs, weights, strict=True) for each in (*pair, *[None] * 4)]

    return get_quantizers


def _gather_unquantized(te_forward: Function) -> Function:
    """Under sequence parallelism, the backward pass uses any input quantizer that it finds."""

    @functools.wraps(te_forward)
    def forward(ctx: object, *args: object) -> object:
        results = te_forward(ctx, *args)
        saved = {} if ctx is None else vars(ctx)
        if "input_quantizer" in saved and not (saved["fp8"] or saved["debug"]):
            saved["input_quantizer"] = None
        return results

    return forward


def _skip_empty(te_calibrate: Callable[[Quantizer, Tensor], None]) -> Callable[..., None]:
    """An expert may get no tokens."""

    @functools.wraps(te_calibrate)
    def calibrate(self: Quantizer, tensor: Tensor) -> None:
        if tensor.numel():
            te_calibrate(self, tensor)

    return calibrate


PATCHES = [
    *(Patch(module, f"{name}._get_quantizers", _with_input_and_weight) for module, name in LINEARS),
    Patch(f"{TE_PYTORCH}.tensor.float8_tensor", "Float8Quantizer.calibrate", _skip_empty),
]
BEFORE_2_15 = [
    Patch(f"{TE_PYTORCH}.module.layernorm_linear", "_LayerNormLinear.forward", _gather_unquantized)
]
