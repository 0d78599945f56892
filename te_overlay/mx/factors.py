"""One side of a matmul, as rows that run along K, whatever kind of tensor it came from."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_overlay.formats import ELEMENTS, SCALES
from te_overlay.kernels import ops
from te_overlay.mx.operands import source_of
from te_overlay.mx.tensor import MXTensor
from te_overlay.padding.targets import Operand


class Factor(NamedTuple):
    """The real values are `rows * scale`. Keeping the scale apart keeps `rows` exact in 16 bits."""

    rows: Tensor | MXTensor
    kind: Operand
    scale: Tensor | None

    @property
    def is_quantized(self) -> bool:
        return self.kind.element in ELEMENTS

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether a 16-bit type holds `rows` exactly."""
        if not self.is_quantized:
            return self.rows.dtype == dtype
        return dtype == torch.bfloat16 or not self.kind.block

    def decoded(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.rows, MXTensor):
            return self.rows.dequantize(dtype)
        if not self.is_quantized:
            return self.rows.to(dtype)
        return ops.dequantize(self.rows, self.kind.element, None, dtype)

    def as_matrix(self) -> "Factor":
        """With the batch flattened into the rows."""
        rows = self.rows
        if rows.ndim == 2:
            return self
        shape = (rows.shape[:-1].numel(), rows.shape[-1])
        if isinstance(rows, Tensor):
            return self._replace(rows=rows.reshape(shape))
        codes = rows.codes.flatten(0, -2)
        scales = rows.scales.flatten(0, -2) if rows.layout == "plain" else rows.scales
        return self._replace(rows=MXTensor(codes, scales, shape, rows.format, -1, rows.layout))

    def split(self, count: int) -> list["Factor"]:
        """A matrix in pieces of `count` rows."""
        if isinstance(self.rows, Tensor):
            return [self._replace(rows=piece) for piece in self.rows.split(count)]
        plain = self.rows.with_layout("plain")
        return [
            self._replace(rows=MXTensor(codes, scales, (len(codes), plain.shape[1]), plain.format))
            for codes, scales in zip(
                plain.codes.split(count), plain.scales.split(count), strict=True
            )
        ]


def factor_of(x: Any, is_right: bool) -> Factor:
    if not isinstance(x, MXTensor):
        source = source_of(x)
        scale = None if source.scale_inv is None else source.scale_inv.reshape(())
        return Factor(
            source.values.mT if is_right else source.values, Operand(source.format), scale
        )

    k_axis = -2 if is_right else -1
    if x.axis != x.ndim + k_axis:
        raise ValueError(
            f"the {'right' if is_right else 'left'} operand is blocked along axis {x.axis}, but "
            f"blocks must run along K; quantize it with axis={k_axis}"
        )
    rows, kind = x.blocked_last(), Operand(x.element, x.block, x.scale)
    if x.tensor_amax is None:
        return Factor(rows, kind, None)
    one_level = dataclasses.replace(x.format, two_level=False)
    rows = MXTensor(rows.codes, rows.scales, rows.shape, one_level, -1, rows.layout)
    # As in the kernels, an amax near the bottom of float32 is raised.
    span = ELEMENTS[x.element].max * SCALES[x.scale].max
    return Factor(rows, kind, (x.tensor_amax.reshape(()) / span).clamp(min=2.0**-108))
