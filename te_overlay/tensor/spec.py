"""What a quantized tensor's bytes mean."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from te_overlay import formats
from te_overlay.tensor import layouts

Shape = tuple[int, ...]

_BITS = {name: format.bits for name, format in formats.BY_NAME.items()}


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


class Spec(NamedTuple):
    """Without a block, one scale serves the whole tensor, or it has none."""

    element: str
    block: int = 0  # along `axis`
    height: int = 1  # along the other one of the last two axes
    scale: str = "float32"
    layout: str = "plain"
    axis: int = -1  # Codes are packed along it. It counts from the end.
    rounding: str = "nearest"  # How scales are chosen. "rceil" makes float32 ones powers of two.
    # What one more float32, for the whole tensor, is: an "amax", a "multiplier" or a "divisor".
    # With blocks it gives a second scale. Without them, an amax is only a record.
    overall: str = ""

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def height_axis(self) -> int:
        return -3 - self.axis

    @property
    def stored_height(self) -> int:
        """Tensor cores read a scale for each row, so the swizzled layouts repeat a block's."""
        return self.height if self.layout == "plain" else 1

    def along(self, axis: int) -> "Spec":
        return Spec(*self[:5], axis, *self[6:])

    def codes_in(self, length: int) -> int:
        """The packed size of a row, padded to whole blocks. Six-bit codes come in fours."""
        count, bits = ceil_div(length, self.block) * self.block, min(self.bits, 8)
        return ceil_div(count, 4) * 3 if bits == 6 else ceil_div(count * bits, 8)

    def buffer_shapes(self, shape: Sequence[int]) -> tuple[Shape, Shape]:
        """Of the codes and the scales, which keep the tensor's axes unless they are swizzled."""
        codes, scales, length = list(shape), list(shape), shape[self.axis]
        codes[self.axis] = self.codes_in(length)
        scales[self.axis] = ceil_div(length, self.block)
        if self.layout != "plain":
            blocks = scales.pop(self.axis)
            scales = layouts.padded_shape((math.prod(scales), blocks), self.layout)
            return tuple(codes), tuple(scales if self.axis == -1 else scales[::-1])
        if self.height > 1:
            scales[self.height_axis] = ceil_div(shape[self.height_axis], self.height)
        return tuple(codes), tuple(scales)

    def holds_bytes_of(self, other: "Spec") -> bool:
        """Whether the other's codes and scales mean the same here, in whichever layout."""
        needs_powers = self.scale == "float32" and self.rounding == "rceil"
        rounding = self.rounding if needs_powers else other.rounding
        return self._replace(layout=other.layout, rounding=rounding) == other

    def as_text(self) -> str:
        """For operators' schemas, which take no records. The layout's name may hold anything."""
        fields = (*self[:4], *self[5:], self.layout)
        return ",".join([str(field) for field in fields])

    @classmethod
    def from_text(cls, text: str) -> "Spec":
        element, block, height, scale, axis, rounding, overall, layout = text.split(",", 7)
        return cls(element, int(block), int(height), scale, layout, int(axis), rounding, overall)
