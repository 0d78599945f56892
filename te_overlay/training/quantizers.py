"""The ways to quantize a matrix for a linear layer's three GEMMs."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from te_overlay import mx
from te_overlay.formats import Format
from te_overlay.kernels import casts, ops
from te_overlay.mx.operands import Source, source_of
from te_overlay.padding import targets
from te_overlay.padding.functional import padded
from te_overlay.scaling import ScalingTensor
from te_overlay.scaling.current import current_scale


class Quantized(NamedTuple):
    """One matrix, ready to be summed along each of its rows, and down each of its columns."""

    rows: Any
    columns: Any


class Quantizer(Protocol):
    def __call__(self, x: Tensor, rows: bool, columns: bool) -> Quantized: ...


def unquantized(x: Tensor, rows: bool, columns: bool) -> Quantized:
    return Quantized(x, x)


@dataclasses.dataclass(frozen=True)
class _PerTensor:
    format: Format

    def __call__(self, x: Tensor, rows: bool, columns: bool) -> Quantized:
        # Only the native GEMM needs its own transposed copy.
        transposes = columns and targets.FP8 in targets.gemms_on(x.device)
        stored = x.value if isinstance(x, ScalingTensor) else x
        codes = casts.empty_codes(stored) if rows or not transposes else None
        transposed = casts.empty_transposed_codes(stored) if transposes else None
        scale_inv = stored.new_ones(1, dtype=torch.float32)
        self._cast(x, codes, transposed, scale_inv)
        pair = (codes, codes if transposed is None else transposed.t())
        name = self.format.name
        return Quantized(*(c if c is None else Source(c, name, scale_inv, x.dtype) for c in pair))

    def _cast(self, x: Tensor, codes: Any, transposed: Any, scale_inv: Tensor) -> None:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class DelayedScaling(_PerTensor):
    """Casts with a given scale, and raises `amax` for whoever chooses the next one."""

    scale: Tensor
    amax: Tensor

    def _cast(self, x: Tensor, codes: Any, transposed: Any, scale_inv: Tensor) -> None:
        amax = self.amax.to(x.device)
        ops.cast(x, self.format.name, codes, transposed, self.scale.to(x.device), amax, scale_inv)
        if amax is not self.amax:
            self.amax.copy_(amax)


@dataclasses.dataclass(frozen=True)
class CurrentScaling(_PerTensor):
    power_of_two: bool = False
    epsilon: float = 0.0

    def _cast(self, x: Tensor, codes: Any, transposed: Any, scale_inv: Tensor) -> None:
        scale = current_scale(x, self.format, self.power_of_two, self.epsilon)
        ops.cast(x, self.format.name, codes, transposed, scale, None, scale_inv)


@dataclasses.dataclass(frozen=True)
class PowerOfTwoScaling(_PerTensor):
    """A ScalingTensor's own rule. It reads such a tensor once."""

    def _cast(self, x: Tensor, codes: Any, transposed: Any, scale_inv: Tensor) -> None:
        source, amax = source_of(x), x.meta.amax if isinstance(x, ScalingTensor) else None
        ops.cast_dynamic(
            source.values, source.format, self.format.name, codes, transposed,
            source.scale_inv, amax, None, None, scale_inv,
        )  # fmt: skip


@dataclasses.dataclass(frozen=True)
class BlockScaling:
    """With `hadamard`, the columns are rotated, so the GEMM's other operand must be rotated too."""

    format: mx.BlockFormat
    stochastic: bool = False
    hadamard: bool = False

    def __call__(self, x: Tensor, rows: bool, columns: bool) -> Quantized:
        is_native = any(gemm.block for gemm in targets.gemms_on(x.device))
        how: dict[str, Any] = {
            "layout": "nvidia" if is_native else "plain",
            "stochastic": self.stochastic,
        }
        if rows and columns and not self.hadamard:
            return Quantized(*mx.quantize_both(x, self.format, **how))
        return Quantized(
            mx.quantize(x, self.format, **how) if rows else None,
            mx.quantize(_rotated(x) if self.hadamard else x, self.format, axis=0, **how)
            if columns
            else None,
        )


# NVFP4's fixed "random" signs.
_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


@functools.cache
def _rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Orthogonal: Sylvester's 16 x 16 Hadamard matrix, with signs, over 4."""
    rows = [
        [sign * (-1) ** (i & j).bit_count() / 4 for j, sign in enumerate(_SIGNS)] for i in range(16)
    ]
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype, device=device)


def _rotated(x: Tensor) -> Tensor:
    """Mixes each 16 rows, which spreads an outlier over its block. Zeros complete the last 16."""
    x = padded(x, -len(x) % 16, 0)
    # float16 could overflow, and a CPU is faster in float32.
    dtype = torch.bfloat16 if x.is_cuda and x.dtype == torch.bfloat16 else torch.float32
    mixed = _rotation(x.device, dtype) @ x.to(dtype).reshape(len(x) // 16, 16, x.shape[1])
    return mixed.reshape(x.shape).to(torch.bfloat16 if x.dtype == torch.bfloat16 else dtype)
