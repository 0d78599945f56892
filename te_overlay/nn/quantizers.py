"""The ways to quantize a matrix for a linear layer's three GEMMs."""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from te_overlay import hardware, mx
from te_overlay.formats import Format
from te_overlay.kernels import casts, ops
from te_overlay.mx.quantization import random_seeds
from te_overlay.padding.functional import padded
from te_overlay.tensor import Packed, quantizing, tracing


class Quantized(NamedTuple):
    """One matrix, ready to be summed along each of its rows, and down each of its columns."""

    rows: Packed | None
    columns: Packed | None


class Quantizer(Protocol):
    def __call__(self, x: Packed, rows: bool, columns: bool) -> Quantized: ...


@dataclasses.dataclass(frozen=True)
class PowerOfTwoScaling:
    """One scale for the tensor, by a ScalingTensor's own rule. It reads such a tensor once."""

    format: Format

    def __call__(self, x: Packed, rows: bool, columns: bool) -> Quantized:
        # Only the native GEMM needs its own transposed copy.
        transposes = columns and len(x.shape) == 2 and hardware.FP8 in hardware.gemms_on(x.device)
        x, name = Packed.unquantized(x.dequantize()) if x.spec.block else x, self.format.name
        codes = casts.empty_codes(x.codes) if rows or not transposes else None
        transposed = casts.empty_transposed_codes(x.codes) if transposes else None
        scale_inv = x.codes.new_ones(1, dtype=torch.float32)
        ops.cast_dynamic(
            x.codes, x.spec.element, name, codes, transposed, x.scales, x.overall, None, None,
            scale_inv,
        )  # fmt: skip
        pair = (codes, codes if transposed is None else transposed.t())
        return Quantized(*(c if c is None else Packed.per_tensor(c, name, scale_inv) for c in pair))


def _values(x: Packed) -> Tensor:
    return x.codes if x.scales is None else x.dequantize()


@dataclasses.dataclass(frozen=True)
class BlockScaling:
    """With `hadamard`, the columns are rotated, so the GEMM's other operand must be rotated too."""

    format: mx.BlockFormat
    stochastic: bool = False
    hadamard: bool = False

    def __call__(self, x: Packed, rows: bool, columns: bool) -> Quantized:
        is_swizzled = hardware.has_mx_instructions(x.device) and self.format.scale != "float32"
        along_rows, along_columns = (
            self.format.spec(len(x.shape), axis, "nvidia" if is_swizzled else "plain")
            for axis in (-1, -2)
        )

        def seeds() -> quantizing.Options:
            return quantizing.Options(random_seeds(x.codes, self.stochastic))

        if rows and columns and not self.hadamard:
            return Quantized(*quantizing.quantize_both(x, along_rows, seeds()))
        mixed = Packed.unquantized(rotated(_values(x))) if columns and self.hadamard else x
        return Quantized(
            quantizing.quantize(x, along_rows, seeds()) if rows else None,
            quantizing.quantize(mixed, along_columns, seeds()) if columns else None,
        )


# NVFP4's fixed "random" signs.
_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


@functools.cache
def _rotation(device: torch.device, dtype: torch.dtype, is_signed: bool) -> Tensor:
    """Orthogonal: Sylvester's 16 x 16 Hadamard matrix, with signs, over 4."""
    signs = _SIGNS if is_signed else (1,) * 16
    rows = [
        [sign * (-1) ** (i & j).bit_count() / 4 for j, sign in enumerate(signs)] for i in range(16)
    ]
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype, device=device)


def rotated(x: Tensor, is_signed: bool = True) -> Tensor:
    """Mixes each 16 rows, which spreads an outlier over its block. Zeros complete the last 16."""
    x = padded(x, -len(x) % 16, 0)
    # float16 could overflow, and a CPU is faster in float32.
    dtype = torch.bfloat16 if x.is_cuda and x.dtype == torch.bfloat16 else torch.float32
    rotation = (_rotation.__wrapped__ if tracing.is_traced(x) else _rotation)(
        x.device, dtype, is_signed
    )
    mixed = rotation @ x.to(dtype).reshape(len(x) // 16, 16, x.shape[1])
    return mixed.reshape(x.shape).to(torch.bfloat16 if x.dtype == torch.bfloat16 else dtype)
