"""The ways to quantize a matrix for a linear layer's three GEMMs."""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from te_overlay import hardware, mx
from te_overlay.formats import Format
from te_overlay.kernels import ops
from te_overlay.mx.quantization import random_seeds
from te_overlay.padding.functional import padded
from te_overlay.tensor import Packed, quantizing, tracing, views


class Quantized(NamedTuple):
    """One matrix and its transpose, each ready to be summed along its rows."""

    rows: Packed | None
    columns: Packed | None


class Quantizer(Protocol):
    def __call__(self, x: Packed, rows: bool, columns: bool) -> Quantized: ...


@dataclasses.dataclass(frozen=True, eq=False)
class PowerOfTwoScaling:
    """One scale for the tensor, by a ScalingTensor's own rule. It reads such a tensor once."""

    format: Format

    def __call__(self, x: Packed, rows: bool, columns: bool) -> Quantized:
        x, name = Packed.unquantized(x.dequantize()) if x.spec.block else x, self.format.name
        # Only the native GEMM needs its own transposed copy.
        transposes = columns and not x.codes.is_cpu and _gemm_reads_transposes(x)
        scale_inv, codes, *transposed = ops.to_fp8(
            x.codes, x.spec.element, name, x.scales, x.overall, transposes
        )
        turned = None if not columns else transposed[0] if transposes else codes.mT
        return Quantized(
            Packed.per_tensor(codes, name, scale_inv),
            turned if turned is None else Packed.per_tensor(turned, name, scale_inv),
        )


def _gemm_reads_transposes(x: Packed) -> bool:
    return len(x.shape) == 2 and hardware.FP8 in hardware.gemms_on(x.device)


def _values(x: Packed) -> Tensor:
    return x.codes if x.scales is None else x.dequantize()


@dataclasses.dataclass(frozen=True, eq=False)
class BlockScaling:
    """With `hadamard`, the columns are rotated, so the GEMM's other operand must be rotated too."""

    format: mx.BlockFormat
    stochastic: bool = False
    hadamard: bool = False

    def __call__(self, x: Packed, rows: bool, columns: bool) -> Quantized:
        is_swizzled = hardware.has_mx_instructions(x.device) and self.format.scale != "float32"
        spec = self.format.spec(len(x.shape), -1, "nvidia" if is_swizzled else "plain")
        if rows and columns and not self.hadamard:
            along_rows, along_columns = quantizing.quantize_both(x, spec, self._options(x))
            return Quantized(along_rows, views.transposed(along_columns))
        mixed = Packed.unquantized(rotated(_values(x))) if columns and self.hadamard else x
        return Quantized(
            quantizing.quantize(x, spec, self._options(x)) if rows else None,
            quantizing.quantize(views.transposed(mixed), spec, self._options(x))
            if columns
            else None,
        )

    def _options(self, x: Packed) -> quantizing.Options:
        return (
            quantizing.Options(random_seeds(x.codes, True)) if self.stochastic else quantizing.USUAL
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


def rotated(x: Tensor, is_signed: bool = True, back: bool = False) -> Tensor:
    """Mixes each 16 rows, which spreads an outlier over its block. Zeros complete the last 16."""
    x = padded(x, -len(x) % 16, 0)
    # float16 could overflow, and other CPUs are faster in float32.
    is_fast = x.is_cuda or hardware.CPU_HAS_BFLOAT16
    dtype = torch.bfloat16 if is_fast and x.dtype == torch.bfloat16 else torch.float32
    is_traced = tracing.is_traced(x)
    rotation = (_rotation.__wrapped__ if is_traced else _rotation)(x.device, dtype, is_signed)
    rotation = rotation.t() if back else rotation
    stack = x.contiguous().view(len(x) // 16, 16, x.shape[1])  # Strides would change last bits.
    with torch._C._DisableAutocast():
        if x.dtype != torch.bfloat16 or is_fast:
            return (rotation @ stack.to(dtype)).reshape(x.shape)
        # In pieces, so that the float32 values stay in the cache.
        mixed, count = stack.new_empty(stack.shape), 1 if is_traced else 1 + (x.numel() >> 19)
        for source, target in zip(stack.chunk(count), mixed.chunk(count), strict=True):
            target.copy_(rotation @ source.to(dtype))
    return mixed.view(x.shape)
