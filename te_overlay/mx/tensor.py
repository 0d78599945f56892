"""A tensor of packed elements with one scale for each block along one axis."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_overlay import saved
from te_overlay.formats import ELEMENTS, SCALES
from te_overlay.kernels import casts, ops
from te_overlay.mx import block_format, layouts
from te_overlay.mx.block_format import BlockFormat, Element


def normalized_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise IndexError(f"a tensor with {ndim} axes has no axis {axis} to make blocks along")
    return axis % ndim


def _buffer_shapes(
    shape: Sequence[int], format: BlockFormat, axis: int, layout: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    before, after, blocks = shape[:axis], shape[axis + 1 :], format.blocks_in(shape[axis])
    codes = (*before, format.bytes_in(shape[axis]), *after)
    if layout == "plain":
        return codes, (*before, blocks, *after)
    padded = layouts.padded_shape((math.prod((*before, *after)), blocks), layout)
    return codes, tuple(padded[::-1] if after else padded)


@saved.saved_as("te_overlay.mx")
class MXTensor:
    """Not a torch.Tensor. `codes` and plain `scales` have its axes, with the blocked one shorter.

    Swizzled scales are one padded matrix, whose rows run over all the other axes. `dtype` is the
    type that the values came from. A two-level format also has `tensor_amax`.
    """

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        shape: Sequence[int],
        format: BlockFormat,
        axis: int = -1,
        layout: str = "plain",
        tensor_amax: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.codes, self.scales, self.tensor_amax = codes, scales, tensor_amax
        self.shape, self.axis = torch.Size(shape), normalized_axis(axis, len(shape))
        self.format, self.layout, self.dtype = format, layout, dtype

    @classmethod
    def from_packed(
        cls,
        codes: Tensor,
        scales: Tensor,
        element: Element,
        *,
        block: int | None = None,
        scale: str | None = None,
        shape: Sequence[int] | None = None,
        axis: int = -1,
        layout: str = "plain",
        tensor_amax: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "MXTensor":
        """Wraps existing buffers, without a copy, after checking their sizes.

        Takes gpt-oss's `blocks` [..., G, 16] and `scales` [..., G] too. `shape` is needed only
        where the last block is ragged.
        """
        two_level = True if tensor_amax is not None else None
        format = block_format.resolve(element, block=block, scale=scale, two_level=two_level)
        codes = _checked_bytes(codes, ELEMENTS[format.element].dtype or torch.float4_e2m1fn_x2)
        scales = _checked_bytes(scales, SCALES[format.scale].dtype)
        if layout == "plain" and codes.ndim > 1 and codes.shape[:-1] == scales.shape and axis == -1:
            codes = codes.flatten(-2)
        axis = normalized_axis(axis, codes.ndim)
        if shape is None:
            held = codes.shape[axis] * 8 // format.bits // format.block
            blocks = scales.shape[axis] if layout == "plain" and scales.ndim > axis else held
            shape = (*codes.shape[:axis], blocks * format.block, *codes.shape[axis + 1 :])
        result = cls(codes, scales, shape, format, axis, layout, tensor_amax, dtype)
        expected = _buffer_shapes(result.shape, format, axis, layout)[1]
        if layout != "plain" and scales.numel() == math.prod(expected):
            result.scales = scales.reshape(expected)
        result.check()
        return result

    def check(self) -> None:
        """Raises unless the buffers agree with the shape and the format."""
        expected = _buffer_shapes(self.shape, self.format, self.axis, self.layout)
        if (self.codes.shape, self.scales.shape) != expected or min(self.shape) < 0:
            raise ValueError(
                f"{self.element} in blocks of {self.block}, of shape {tuple(self.shape)}, takes "
                f"codes {expected[0]} and {self.layout} scales {expected[1]}; "
                f"got {tuple(self.codes.shape)} and {tuple(self.scales.shape)}"
            )
        if self.codes.dtype != torch.uint8 or self.scales.dtype != torch.uint8:
            raise TypeError("an MXTensor's codes and scales must be uint8")
        amax = self.tensor_amax
        is_scalar = amax is not None and amax.numel() == 1 and amax.dtype == torch.float32
        if not (is_scalar if self.format.two_level else amax is None):
            raise ValueError("a two-level format, and no other, takes one float32 as tensor_amax")
        if any(part.device != self.device for part in self._buffers()):
            raise ValueError("an MXTensor's codes, scales and tensor_amax must be on one device")

    @property
    def element(self) -> str:
        return self.format.element

    @property
    def block(self) -> int:
        return self.format.block

    @property
    def scale(self) -> str:
        return self.format.scale

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def is_cuda(self) -> bool:
        return self.codes.is_cuda

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._buffers())

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __repr__(self) -> str:
        where = f"axis={self.axis}, layout={self.layout!r}, device='{self.device}'"
        return f"MXTensor(shape={tuple(self.shape)}, {self.format}, {where})"

    # Values

    def dequantize(self, dtype: torch.dtype | None = None, *, zero_is_zero: bool = False) -> Tensor:
        """The values, as float32 by default. In memory, the blocked axis is the innermost."""
        rows = self.blocked_last()
        if not layouts.is_built_in(rows.layout):
            rows = rows.with_layout("plain")
        values = ops.mx_dequantize(
            dense(rows.codes), rows.scales, self.element, self.scale, self.block, rows.layout,
            rows.shape[-1], dtype or torch.float32, self.tensor_amax, zero_is_zero,
        )  # fmt: skip
        return values if self.axis == self.ndim - 1 else values.movedim(-1, self.axis)

    def float(self) -> Tensor:
        return self.dequantize(torch.float32)

    def value_at(self, *index: int, zero_is_zero: bool = False) -> Any:
        """One element's value, as a Python float. Only its row is decoded."""
        if len(index) != self.ndim:
            raise IndexError(f"expected {self.ndim} indices, not {len(index)}")
        rows, row = self.with_layout("plain").blocked_last(), list(index)
        position = row.pop(self.axis)
        codes, scales = rows.codes[tuple(row)], rows.scales[tuple(row)]
        line = rows._with(codes=codes, scales=scales, shape=rows.shape[-1:], axis=0)
        return line.dequantize(zero_is_zero=zero_is_zero)[position].item()

    # The same values in another form. Buffers are shared wherever they can be.

    def _buffers(self) -> list[Tensor]:
        return [part for part in (self.codes, self.scales, self.tensor_amax) if part is not None]

    def _with(self, **changes: Any) -> "MXTensor":
        return MXTensor(**{**vars(self), **changes})

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "MXTensor":
        amax = None if self.tensor_amax is None else function(self.tensor_amax)
        return self._with(
            codes=function(self.codes), scales=function(self.scales), tensor_amax=amax
        )

    def move_axis(self, axis: int) -> "MXTensor":
        """A view with the blocked axis in another place. The other axes keep their order."""
        shape = list(self.shape)
        axis = normalized_axis(axis, len(shape))
        if axis == self.axis:
            return self
        shape.insert(axis, shape.pop(self.axis))
        scales = self.scales
        if self.layout == "plain":
            scales = scales.movedim(self.axis, axis)
        elif len(shape) - 1 in (axis, self.axis):
            rows, columns = scales.shape
            scales = scales.reshape(columns, rows)
        codes, rest = self.codes.movedim(self.axis, axis), (self.tensor_amax, self.dtype)
        return MXTensor(codes, scales, shape, self.format, axis, self.layout, *rest)

    def blocked_last(self) -> "MXTensor":
        return self.move_axis(-1)

    @property
    def mT(self) -> "MXTensor":
        """A view with the last two axes swapped. One of them must be the blocked one."""
        if self.ndim < 2 or self.axis < self.ndim - 2:
            raise ValueError(
                f"cannot transpose {self}: blocks must run along one of the last two axes"
            )
        return self.move_axis(-2 if self.axis == self.ndim - 1 else -1)

    def t(self) -> "MXTensor":
        if self.ndim != 2:
            raise ValueError(f"t() needs a 2-D tensor, not one of shape {tuple(self.shape)}")
        return self.mT

    def with_layout(self, layout: str) -> "MXTensor":
        """The same codes, with their scales in `layout`. `self`, if they already are."""
        if layout == self.layout:
            return self
        rows = self.blocked_last()
        *others, length = rows.shape
        matrix = (math.prod(others), self.format.blocks_in(length))
        scales = layouts.unswizzle(rows.scales, matrix, self.layout)
        if layout == "plain":
            scales = scales.view(*others, matrix[1])
        else:
            scales = layouts.swizzle(scales, layout)
        return rows._with(scales=scales, layout=layout).move_axis(self.axis)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "MXTensor":
        if isinstance(device, torch.dtype):
            raise TypeError("an MXTensor moves to a device; for a dtype, call dequantize(dtype)")
        return self._mapped(lambda part: part.to(device, non_blocking=non_blocking))

    def cpu(self) -> "MXTensor":
        return self.to("cpu")

    def cuda(self) -> "MXTensor":
        return self.to("cuda")

    def clone(self) -> "MXTensor":
        return self._mapped(torch.clone)

    def is_contiguous(self) -> bool:
        """Whether each block's codes and scales lie as the kernels write them."""
        return all(part.is_contiguous() for part in self.blocked_last()._buffers())

    def contiguous(self) -> "MXTensor":
        return self.blocked_last()._mapped(dense).move_axis(self.axis)

    def __getstate__(self) -> dict[str, Any]:
        plain = {"shape": list(self.shape), "dtype": str(self.dtype).removeprefix("torch.")}
        state = {**vars(self), **plain, "format": dataclasses.asdict(self.format)}
        return saved.stamped(**state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved.check_version(state)
        fields = {name: value for name, value in state.items() if name != "version"}
        fields |= {
            "format": BlockFormat(**state["format"]),
            "dtype": getattr(torch, state["dtype"]),
        }
        MXTensor.__init__(self, **fields)
        self.check()


def dense(part: Tensor) -> Tensor:
    """`part.contiguous()`, through our own transpose where that is what it takes."""
    if part.ndim == 2 and not part.is_contiguous():
        return casts.transpose(part.t())
    return part.contiguous()


def _checked_bytes(tensor: Tensor, own_dtype: torch.dtype | None) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype != own_dtype:
        raise TypeError(f"a {tensor.dtype} buffer does not hold this format; pass its uint8 bytes")
    return layouts.as_bytes(tensor)


def empty(
    shape: Sequence[int],
    element: Element,
    *,
    axis: int = -1,
    layout: str = "plain",
    device: torch.device | str | int | None = None,
    dtype: torch.dtype = torch.float32,
    **format_options: Any,
) -> MXTensor:
    """An uninitialised MXTensor, to pass as an output buffer. Options are those of `quantize`."""
    format = block_format.resolve(element, **format_options)
    axis = normalized_axis(axis, len(shape))
    moved = (*shape[:axis], *shape[axis + 1 :], shape[axis])
    return allocate(moved, format, layout, device, dtype).move_axis(axis)


def allocate(
    shape: Sequence[int], format: BlockFormat, layout: str, device: Any, dtype: torch.dtype
) -> MXTensor:
    """Dense buffers, for blocks along the last axis."""
    codes_shape, scales_shape = _buffer_shapes(tuple(shape), format, len(shape) - 1, layout)
    codes = torch.empty(*codes_shape, dtype=torch.uint8, device=device)
    amax = codes.new_empty((), dtype=torch.float32) if format.two_level else None
    return MXTensor(codes, codes.new_empty(*scales_shape), shape, format, -1, layout, amax, dtype)


def nbytes(shape: Sequence[int], element: Element, **options: Any) -> int:
    """The bytes that `quantize` would return for `shape`: codes, scales and padding."""
    return empty(shape, element, device="meta", **options).nbytes


def decode_scales(scales: Tensor, scale: str = "e8m0", *, zero_is_zero: bool = False) -> Tensor:
    """The float32 value of each scale byte. E8M0's byte 0 is 2^-127, or zero in AMD's reading."""
    return ops.mx_decode_scales(scales, block_format.scale_name(scale), zero_is_zero)
