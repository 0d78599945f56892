"""A tensor's buffers and their spec: the one form in which kernels and GEMMs get any tensor."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.kernels import ops
from te_overlay.tensor import layouts
from te_overlay.tensor.spec import Spec, ceil_div

_UNQUANTIZED = {dtype: Spec(wide.name) for dtype, wide in formats.WIDE.items()}
_PER_TENSOR = {name: (Spec(name), Spec(name, overall="amax")) for name in formats.BY_NAME}


class Packed(NamedTuple):
    """The real values are the decoded `codes` times `scales`. It takes no part in autograd."""

    codes: Tensor
    scales: Tensor | None
    overall: Tensor | None
    spec: Spec
    shape: Sequence[int]

    @classmethod
    def unquantized(cls, values: Tensor) -> "Packed":
        spec = _UNQUANTIZED.get(values.dtype) or Spec(formats.of_dtype(values.dtype).name)
        return cls(values, None, None, spec, values.shape)

    @classmethod
    def per_tensor(
        cls, codes: Tensor, element: str, scale: Tensor | None, amax: Tensor | None = None
    ) -> "Packed":
        return cls(codes, scale, amax, _PER_TENSOR[element][amax is not None], codes.shape)

    @classmethod
    def from_buffers(cls, buffers: Sequence[Tensor], spec: Spec, shape: Sequence[int]) -> "Packed":
        """The inverse of `buffers`."""
        scales, overall, *_ = (*buffers[1:], None, None)
        return cls(buffers[0], scales, overall, spec, shape)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def block_scales(self) -> Tensor:
        assert self.scales is not None
        return self.scales

    def buffers(self) -> list[Tensor]:
        return [part for part in self[:3] if isinstance(part, Tensor)]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        scales, overall = (x if x is None else function(x) for x in (self.scales, self.overall))
        return Packed(function(self.codes), scales, overall, self.spec, self.shape)

    def shares_memory_with(self, other: "Packed") -> bool:
        pairs = zip(self.buffers(), other.buffers(), strict=True)
        return all(a.untyped_storage() is b.untyped_storage() for a, b in pairs)

    def check(self) -> None:
        """Raises unless a block-scaled tensor's buffers agree with its shape and spec."""
        spec, scales, overall = self.spec, self.block_scales, self.overall
        expected = spec.buffer_shapes(self.shape)
        if (self.codes.shape, scales.shape) != expected or min(self.shape) < 0:
            block = spec.block if spec.height == 1 else f"{spec.height} x {spec.block}"
            raise ValueError(
                f"{spec.element} in blocks of {block}, of shape {tuple(self.shape)}, takes "
                f"codes {expected[0]} and {spec.layout} scales {expected[1]}; "
                f"got {tuple(self.codes.shape)} and {tuple(scales.shape)}"
            )
        dtypes = (formats.BY_NAME[spec.element].storage, formats.SCALES[spec.scale].storage)
        if (self.codes.dtype, scales.dtype) != dtypes:
            raise TypeError(f"the codes and scales must be {dtypes[0]} and {dtypes[1]}")
        is_scalar = overall is not None and overall.numel() == 1 and overall.dtype == torch.float32
        if not (is_scalar if spec.overall else overall is None):
            raise ValueError(
                "a two-level format, and no other, takes one float32 for the whole tensor: "
                "tensor_amax, weight_scale_2 or weight_global_scale"
            )
        if any(part.device != self.device for part in self.buffers()):
            raise ValueError("the codes and all scales must be on one device")

    def dequantize(self, dtype: torch.dtype = torch.float32, zero_is_zero: bool = False) -> Tensor:
        """A new tensor of the real values, rounded once. A blocked axis is innermost in memory."""
        spec = self.spec
        if dtype not in formats.WIDE and dtype.itemsize > 4:
            return self.dequantize(torch.float32, zero_is_zero).to(dtype)
        if not spec.block:
            return ops.dequantize(self.codes, spec.element, self.scales, dtype)
        if spec.axis != -1:
            return self.moved_axis(-1).dequantize(dtype, zero_is_zero).movedim(-1, spec.axis)
        if not layouts.is_built_in(spec.layout):
            return self.with_layout("plain").dequantize(dtype, zero_is_zero)
        if spec.element not in formats.ELEMENTS:  # Only Adam's second moment is so wide.
            factors = ops.mx_decode_scales(self.scales, spec.scale, zero_is_zero)
            values = self.codes * factors.repeat_interleave(spec.block, -1)
            return values[..., : self.shape[-1]].to(dtype)
        is_usual = spec.height == 1 and spec.overall in ("", "amax")
        return ops.mx_dequantize(
            dense(self.codes), self.scales, spec.element, spec.scale, spec.block, spec.layout,
            self.shape[-1], dtype, self.overall, zero_is_zero,
            *(() if is_usual else (spec.height, spec.overall or "amax")),
        )  # fmt: skip

    def moved_axis(self, axis: int) -> "Packed":
        """A view with the blocked axis at `axis`, from the end. The others keep their order."""
        spec, scales = self.spec, self.block_scales
        if axis == spec.axis:
            return self
        shape, is_swap = list(self.shape), axis + spec.axis == -3  # A transpose is quicker.
        shape.insert(len(shape) + axis, shape.pop(spec.axis))
        if spec.layout == "plain":
            scales = scales.mT if is_swap else scales.movedim(spec.axis, axis)
        elif -1 in (axis, spec.axis):
            rows, columns = scales.shape
            scales = scales.reshape(columns, rows)
        codes = self.codes.mT if is_swap else self.codes.movedim(spec.axis, axis)
        return Packed(codes, scales, self.overall, spec.along(axis), shape)

    def with_layout(self, layout: str) -> "Packed":
        """The same codes, with their scales in `layout`."""
        spec = self.spec
        if layout == spec.layout:
            return self
        if spec.scale == "float32":
            raise ValueError("float32 scales have only the plain layout")
        rows = self.moved_axis(-1)
        *others, length = rows.shape
        matrix = (math.prod(others), ceil_div(length, spec.block))
        scales = layouts.unswizzle(rows.with_scale_for_each_row().block_scales, matrix, spec.layout)
        if layout != "plain":
            scales = layouts.swizzle(scales, layout)
        elif spec.height > 1:
            scales = scales.view(*others, matrix[1])[..., :: spec.height, :].contiguous()
        else:
            scales = scales.view(*others, matrix[1])
        changed = rows._replace(scales=scales, spec=rows.spec._replace(layout=layout))
        return changed.moved_axis(spec.axis)

    def with_scale_for_each_row(self) -> "Packed":
        """The same values, in blocks that are one row high."""
        spec, scales = self.spec, self.scales
        if spec.stored_height > 1:
            scales = self.block_scales.repeat_interleave(spec.height, spec.height_axis)
            scales = scales.narrow(spec.height_axis, 0, self.shape[spec.height_axis])
        return self._replace(scales=scales, spec=spec._replace(height=1))

    def is_dense(self) -> bool:
        """Whether the blocks lie as the kernels write them."""
        return all(part.is_contiguous() for part in self.moved_axis(-1).buffers())

    def made_dense(self) -> "Packed":
        return self.moved_axis(-1).mapped(dense).moved_axis(self.spec.axis)

    def second_scale(self) -> Tensor | None:
        """What a two-level format multiplies all values by."""
        spec = self.spec
        if self.overall is None or not spec.block:
            return None
        overall = self.overall.reshape(())
        if spec.overall != "amax":
            return overall if spec.overall == "multiplier" else overall.reciprocal()
        # As in the kernels, an amax near the bottom of float32 is raised.
        return (overall / span_of(spec)).clamp(min=2.0**-108)


def span_of(spec: Spec) -> float:
    """The largest value that an element and its block's scale can make together."""
    return formats.BY_NAME[spec.element].max * formats.SCALES[spec.scale].max


def dense(part: Tensor, extra: int = 0) -> Tensor:
    """`part.contiguous()`, with zeros after each row. torch is slow to transpose bytes."""
    if not extra and part.is_contiguous():
        return part
    if part.ndim != 2 or part.itemsize != 1:
        return (torch.nn.functional.pad(part, (0, extra)) if extra else part).contiguous()
    rows, length = part.shape
    result = part.new_empty(rows, length + extra)
    ops.copy_bytes(part, result.narrow(1, 0, length) if extra else result, None)
    if extra:
        result.narrow(1, length, extra).zero_()
    return result
