"""Reading any kind of tensor: plain, with one scale, or with block scales."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.kernels import ops
from te_overlay.mx.tensor import MXTensor
from te_overlay.scaling.dtypes import format_of
from te_overlay.scaling.tensor import ScalingTensor, is_scaling_tensor


class Source(NamedTuple):
    """What a kernel reads: the real values are `values * scale_inv`."""

    values: Tensor
    format: str
    scale_inv: Tensor | None
    dtype: torch.dtype  # that the real values had

    def t(self) -> "Source":
        return self._replace(values=self.values.t())


def is_plain(x: Any) -> bool:
    """A ScalingParameter is a torch.Tensor too, but has no memory of its own."""
    return isinstance(x, Tensor) and not isinstance(x, ScalingTensor)


def shape_of(x: Any) -> torch.Size:
    if isinstance(x, Tensor | MXTensor):
        return x.shape
    return (x.value if is_scaling_tensor(x) else source_of(x).values).shape


def source_of(x: Any) -> Source:
    if isinstance(x, Source):
        return x
    if is_plain(x):
        return Source(x, formats.of_dtype(x.dtype).name, None, x.dtype)
    if isinstance(x, MXTensor):
        return Source(x.dequantize(torch.float32), "float32", None, x.dtype)
    if not is_scaling_tensor(x):
        raise TypeError(f"expected a tensor, ScalingTensor or MXTensor, not {type(x).__name__}")
    stored, scale_inv = format_of(x.meta.qtype), x.meta.scale_inv
    if stored.bits == 8:  # FP8 saturates, so only the amax remembers an infinity.
        scale_inv = torch.where(x.meta.amax[0].isinf(), torch.nan, scale_inv)
    return Source(x.value, stored.name, scale_inv, torch.float32)


def plain_values(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    """The real values: in `dtype`, or else in a type that holds them. A tensor stays as it is."""
    if is_plain(x):
        return x
    if isinstance(x, MXTensor):
        is_exact = x.dtype == torch.bfloat16 and x.scale == "e8m0"
        return x.dequantize(dtype or (torch.bfloat16 if is_exact else torch.float32))
    source = source_of(x)
    return ops.dequantize(source.values, source.format, source.scale_inv, dtype or torch.float32)
