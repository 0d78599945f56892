"""A tensor of packed elements with one scale for each block."""

import copyreg
import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from te_overlay.formats import ELEMENTS, SCALES, WIDE
from te_overlay.mx import block_format, saved_form
from te_overlay.mx.block_format import Block, BlockFormat, Element
from te_overlay.tensor import (
    Packed,
    QuantizedTensor,
    Spec,
    layouts,
    packed_of,
    quantizing,
    saved,
    views,
)
from te_overlay.tensor.packed import span_of
from te_overlay.tensor.tracing import traced_whole


@saved.saved_as("te_overlay.mx")
class MXTensor(QuantizedTensor):
    """A QuantizedTensor with one scale for each block. Make one with `quantize` or `from_packed`.

    It shows the dtype of the original values. `codes` and `scales` have its axes, with the blocked
    ones shorter. Swizzled scales are one padded matrix, whose rows run over all the other axes.

    Attributes:
        format: Its BlockFormat.
        element: The name of its element type.
        block: A length, or a pair for the last two axes.
        scale: The name of its scale type.
        scale_layout: The name of its scales' layout.
        axis: The axis that the codes are packed along.
        tensor_amax: The largest magnitude that a two-level format allows, or else None.
    """

    @classmethod
    def from_packed(
        cls,
        codes: Tensor,
        scales: Tensor,
        element: Element,
        *,
        block: Block | None = None,
        scale: str | None = None,
        shape: Sequence[int] | None = None,
        axis: int | None = None,
        layout: str = "plain",
        tensor_amax: Tensor | float | None = None,
        weight_scale_2: Tensor | float | None = None,
        weight_global_scale: Tensor | float | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "MXTensor":
        """Wraps existing buffers, such as those of another library's checkpoint.

        Args:
            codes: The packed elements. gpt-oss's `[..., G, 16]` is taken too.
            scales: One for each block.
            element: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "nvfp4", or a BlockFormat.
            block: As in `quantize`.
            scale: As in `quantize`. Scales of a 16- or 32-bit dtype mean "float32".
            shape: Of the values. It is needed where the codes are padded.
            axis: The axis that blocks run along, by default the last.
            layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.
            tensor_amax: A second scale, given as the tensor's largest magnitude.
            weight_scale_2: A second scale that multiplies, as ModelOpt stores it.
            weight_global_scale: A second scale that divides, as compressed-tensors stores it.
            dtype: The dtype that it shows to torch.

        Returns:
            An MXTensor. Codes are copied only if the last block is ragged and they lack its
            padding.

        Raises:
            ValueError: The sizes disagree, or a second scale is missing or given twice.
            TypeError: A buffer's dtype does not hold the format.
        """
        kinds = {"amax": tensor_amax, "multiplier": weight_scale_2, "divisor": weight_global_scale}
        given = [(kind, overall) for kind, overall in kinds.items() if overall is not None]
        if len(given) > 1:
            raise ValueError("give one of tensor_amax, weight_scale_2 and weight_global_scale")
        kind, overall = given[0] if given else (None, None)
        if isinstance(overall, int | float):
            overall = codes.new_full((), overall, dtype=torch.float32)
        if scale in (None, "float32") and scales.dtype in WIDE:
            scale, scales = "float32", scales.float()
        two_level = True if given else None
        format = block_format.resolve(
            element, {"block": block, "scale": scale, "two_level": two_level}
        )
        codes = _checked_bytes(codes, ELEMENTS[format.element].dtype or torch.float4_e2m1fn_x2)
        if format.scale != "float32":
            scales = _checked_bytes(scales, SCALES[format.scale].dtype)
        is_grouped = codes.ndim > 1 and codes.shape[:-1] == scales.shape
        if layout == "plain" and is_grouped and axis in (None, -1):
            codes = codes.flatten(-2)
        spec = format.spec(codes.ndim, axis, layout)
        spec = spec._replace(overall=kind or spec.overall)
        return _from_buffers(codes, scales, overall, spec, shape and list(shape), dtype)

    # The format

    @property
    def format(self) -> BlockFormat:
        return BlockFormat.of(self.spec)

    @property
    def element(self) -> str:
        return self.spec.element

    @property
    def block(self) -> Block:
        return self.format.block

    @property
    def scale(self) -> str:
        return self.spec.scale

    @property
    def scale_layout(self) -> str:
        return self.spec.layout

    @property
    def axis(self) -> int:
        """The one that the codes are packed along."""
        return self.ndim + self.spec.axis

    @property
    def tensor_amax(self) -> Tensor | None:
        """The largest magnitude that a two-level format's second scale allows."""
        packed = self.packed
        scale = None if packed.spec.overall == "amax" else packed.second_scale()
        return packed.overall if scale is None else scale * span_of(packed.spec)

    def __repr__(self) -> str:  # type: ignore[override]
        where = f"axis={self.axis}, layout={self.scale_layout!r}, device='{self.device}'"
        return f"MXTensor(shape={tuple(self.shape)}, {self.format}, {where})"

    # The values

    def value_at(self, *index: int, zero_is_zero: bool = False) -> float:
        """Decodes one element.

        Args:
            *index: One for each axis.
            zero_is_zero: As in `dequantize`.

        Returns:
            Its value.

        Raises:
            IndexError: There is no such element.
        """
        if len(index) != self.ndim:
            raise IndexError(f"expected {self.ndim} indices, not {len(index)}")
        part, spec, within = self.packed, self.spec, []
        for axis, (at, size) in enumerate(zip(index, self.shape, strict=True), -self.ndim):
            if not -size <= at < size:
                raise IndexError(f"shape {tuple(self.shape)} has no element {index}")
            at %= size
            side = size if axis == spec.axis else spec.height if axis == spec.height_axis else 1
            start = at - at % side
            part = views.narrowed(part, axis, start, min(start + side, size)) or part
            within.append(at - start)
        return part.dequantize(zero_is_zero=zero_is_zero)[tuple(within)].item()

    def with_layout(self, layout: str) -> "MXTensor":
        """Rearranges the scales.

        Args:
            layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.

        Returns:
            A copy with the same values, or `self` if it has that layout.

        Raises:
            ValueError: The layout is unknown, or the scales are float32.
        """
        if layout == self.scale_layout:
            return self
        packed = self.packed.with_layout(layout)
        overall = packed.overall if packed.overall is None else packed.overall.clone()
        return attached(
            packed._replace(codes=packed.codes.clone(), overall=overall), self.dtype, self
        )

    # Views and writes

    def move_axis(self, axis: int) -> "MXTensor":
        """Moves the blocked axis. The other axes keep their order.

        Args:
            axis: Its new place.

        Returns:
            A view.

        Raises:
            ValueError: Two-dimensional blocks would leave the last two axes.
        """
        moved = self.movedim(self.axis, axis)
        if not isinstance(moved, MXTensor):
            raise ValueError("two-dimensional blocks lie in the last two axes")
        return moved

    def class_of_view(self, steps: tuple[views.Step, ...]) -> type[QuantizedTensor]:
        keeps_blocks = steps is views.TURN or views.follow(steps, self._storage.packed) is not None
        return MXTensor if keeps_blocks else QuantizedTensor

    def assign(self, source: Tensor) -> None:
        """Takes the bytes of a tensor in the same format, and quantizes any other."""
        target = self.target_of_write()
        if isinstance(source, MXTensor) and source.shape == self.shape:
            theirs = source.packed
            if target.spec.holds_bytes_of(theirs.spec):
                theirs = theirs.with_layout(target.spec.layout)
                theirs = theirs.mapped(torch.clone) if self._storage is source._storage else theirs
                for ours, new in zip(target.buffers(), theirs.buffers(), strict=True):
                    ours.copy_(new.reshape(ours.shape))
                return
        values = (
            source.real_values(torch.float32) if isinstance(source, QuantizedTensor) else source
        )
        dtype = values.dtype if values.dtype in (torch.float16, torch.bfloat16) else torch.float32
        quantizing.quantize_into(
            packed_of(values.to(self.device, dtype).expand(self.shape)), [target]
        )

    def target_of_write(self) -> Packed:
        """Its buffers, if writing to them changes this view, and nothing outside it."""
        whole, part = self._storage.packed, self.packed
        if self._steps:
            if not part.shares_memory_with(whole):
                self._refuse_write("its scales are swizzled together with the others")
            if whole.overall is not None and self.numel() != math.prod(whole.shape):
                self._refuse_write("it shares its second scale with the rest")
        return part

    def _refuse_write(self, reason: str) -> NoReturn:
        raise RuntimeError(f"cannot write to this part of an MXTensor: {reason}; write all of it")

    # The saved form

    def __reduce_ex__(self, protocol: object) -> tuple:
        return copyreg.__newobj__, (MXTensor,), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> saved.State:
        return saved_form.write(self)

    def __setstate__(self, state: saved.State) -> None:
        packed, dtype, requires_grad, is_parameter = saved_form.read(state)
        loaded = self.wrap(packed, dtype)
        torch._C._swap_tensor_impl(self, loaded)  # `data =` would refuse another kind of device.
        self._storage = loaded._storage
        self.requires_grad_(requires_grad)
        if is_parameter:
            self._is_param = True


def attached(packed: Packed, dtype: torch.dtype, source: Tensor) -> MXTensor:
    """An MXTensor whose gradient passes straight through to `source`."""
    if source.requires_grad:
        return _StraightThrough.apply(source, [packed], dtype)
    return MXTensor.wrap(packed, dtype)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, source: Tensor, holder: list[Packed], dtype: torch.dtype) -> MXTensor:
        return MXTensor.wrap(holder[0], dtype)

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0], None, None


@traced_whole(
    "from_buffers(Tensor codes, Tensor scales, Tensor? overall, str spec, SymInt[]? shape, "
    "ScalarType dtype) -> Tensor"
)
def _from_buffers(
    codes: Tensor,
    scales: Tensor,
    overall: Tensor | None,
    spec: Spec,
    shape: Sequence[int] | None,
    dtype: torch.dtype,
) -> MXTensor:
    axis, is_plain = spec.axis, spec.layout == "plain" and scales.ndim == codes.ndim
    if (
        is_plain
        and spec.height > 1
        and scales.shape[spec.height_axis] == codes.shape[spec.height_axis] > 1
    ):
        spec = spec._replace(height=1)  # The scales are repeated for each row.
    held = codes.shape[axis] * 8 // spec.bits
    if shape is None:
        blocks = scales.shape[axis] if is_plain else -(-held // spec.block)
        length = (
            held if (blocks - 1) * spec.block < held < blocks * spec.block else blocks * spec.block
        )
        shape = list(codes.shape)
        shape[axis] = length
    if len(shape) != codes.ndim:
        raise ValueError(
            f"shape {tuple(shape)} takes codes with as many axes, not {tuple(codes.shape)}"
        )
    codes_shape, scales_shape = spec.buffer_shapes(shape)
    if shape[axis] <= held and codes.shape[axis] < codes_shape[axis]:
        padding = [0, 0] * -axis
        padding[-1] = codes_shape[axis] - codes.shape[axis]
        codes = torch.nn.functional.pad(codes, padding)
    if spec.layout != "plain" and scales.numel() == math.prod(scales_shape):
        scales = scales.reshape(scales_shape)
    if overall is not None and overall.dtype in (torch.float16, torch.bfloat16):
        overall = overall.float()
    packed = Packed(codes, scales, overall, spec, shape).mapped(Tensor.detach)
    packed.check()
    return MXTensor.wrap(packed, dtype)


def _checked_bytes(tensor: Tensor, own_dtype: torch.dtype | None) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype != own_dtype:
        raise TypeError(f"a {tensor.dtype} buffer does not hold this format; pass its uint8 bytes")
    return layouts.as_bytes(tensor)
