"""The options that choose an MX format, checked and turned into a Spec."""

import dataclasses
import operator
from collections.abc import Collection
from typing import TypedDict

import torch

from te_overlay.formats import ELEMENTS, SCALES
from te_overlay.tensor import Spec

Block = int | tuple[int, int]

_ROUNDINGS = ("rceil", "floor", "nearest")
_NAME_OF_DTYPE = {each.dtype: each.name for each in (ELEMENTS | SCALES).values() if each.dtype}
_NAME_OF_DTYPE[torch.float4_e2m1fn_x2] = "e2m1"


def _name(kind: object) -> object:
    return _NAME_OF_DTYPE.get(kind, kind) if isinstance(kind, torch.dtype) else kind


def _one_of(supported: Collection[str], kind: object, what: str) -> str:
    name = _name(kind)
    if not isinstance(name, str) or name not in supported:
        raise ValueError(
            f"unsupported {what} {kind!r}; the supported ones are {', '.join(supported)}"
        )
    return name


def element_name(element: object) -> str:
    return _one_of(ELEMENTS, element, "element type")


def scale_name(scale: object) -> str:
    return _one_of(SCALES, scale, "scale type")


def _checked_block(block: Block, square: bool) -> Block:
    sides = tuple(block) if isinstance(block, tuple | list) else (block if square else 1, block)
    if len(sides) != 2:
        raise ValueError(f"a block is a length, or a pair for the last two axes, not {block}")
    rows, columns = operator.index(sides[0]), operator.index(sides[1])
    if min(rows, columns) <= 0:
        raise ValueError(f"the block size must be positive, not {block}")
    is_length = rows == 1 and not isinstance(block, tuple | list)
    return columns if is_length or rows == columns == 1 else (rows, columns)


@dataclasses.dataclass(frozen=True)
class BlockFormat:
    """The options that decide what an MX tensor's bytes mean. It serves wherever `element` is
    taken.

    Args:
        element: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1", or torch's dtype for one.
        block: A length, or a pair for the last two axes.
        scale: "e8m0", "e4m3", "e5m3" or "float32".
        rounding: How a one-byte scale is rounded: "rceil", "floor" or "nearest".
        two_level: Adds a float32 scale for the whole tensor.
        square: Makes `block=n` mean `(n, n)`.
        power_of_two: Rounds float32 scales up to powers of two.

    Raises:
        ValueError: An option is unknown, or does not go with the others.
    """

    element: str
    block: Block = 32
    scale: str = "e8m0"
    rounding: str = "rceil"
    two_level: bool = False
    square: bool = False
    power_of_two: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "element", element_name(self.element))
        object.__setattr__(self, "scale", scale_name(self.scale))
        block = _checked_block(self.block, self.square)
        object.__setattr__(self, "block", block)
        object.__setattr__(self, "square", isinstance(block, tuple) and block[0] == block[1])
        _one_of(_ROUNDINGS, self.rounding, "rounding")
        is_short = self.scale in ("e4m3", "e5m3")
        if not is_short and (self.two_level or self.rounding == "nearest"):
            raise ValueError("two_level and rounding='nearest' need e4m3 or e5m3 scales")
        if self.scale == "float32" and self.rounding == "floor":
            raise ValueError("float32 scales are not rounded, except by power_of_two=True")
        if is_short and self.power_of_two:
            raise ValueError("power_of_two needs float32 scales")

    @property
    def bits(self) -> int:
        return ELEMENTS[self.element].bits

    def spec(self, ndim: int, axis: int | None, layout: str) -> Spec:
        """For `ndim` axes. By default, codes are packed along the last blocked one."""
        rows, columns = (1, self.block) if isinstance(self.block, int) else self.block
        if axis is None:
            axis = -2 if columns == 1 < rows else -1
        if not -ndim <= axis < ndim:
            raise IndexError(f"a tensor with {ndim} axes has no axis {axis} to make blocks along")
        axis = axis % ndim - ndim
        is_pair = not isinstance(self.block, int)
        if (is_pair and axis < -2) or (rows > 1 and ndim < 2):
            raise ValueError("square and other two-dimensional blocks lie in the last two axes")
        if is_pair and axis == -2:
            rows, columns = columns, rows
        rounding = self.rounding
        if self.scale == "float32":
            rounding = "rceil" if self.power_of_two else "nearest"
            if layout != "plain":
                raise ValueError("float32 scales have only the plain layout")
        overall = "amax" if self.two_level else ""
        return Spec(self.element, columns, rows, self.scale, layout, axis, rounding, overall)

    @classmethod
    def of(cls, spec: Spec) -> "BlockFormat":
        sides = (spec.height, spec.block) if spec.axis == -1 else (spec.block, spec.height)
        is_float32 = spec.scale == "float32"
        return cls(
            spec.element,
            spec.block if spec.height == 1 else sides,
            spec.scale,
            "rceil" if is_float32 else spec.rounding,
            two_level=bool(spec.overall) and spec.scale in ("e4m3", "e5m3"),
            power_of_two=is_float32 and spec.rounding == "rceil",
        )


class Options(TypedDict, total=False):
    """Changes to a BlockFormat. None changes nothing."""

    block: Block | None
    scale: str | None
    rounding: str | None
    two_level: bool | None
    square: bool | None
    power_of_two: bool | None


NVFP4 = BlockFormat("e2m1", block=16, scale="e4m3", rounding="nearest", two_level=True)

_DEFAULTS = {"nvfp4": NVFP4} | {name: BlockFormat(name) for name in ELEMENTS}

Element = str | torch.dtype | BlockFormat


def resolve(element: Element, options: Options | None = None) -> BlockFormat:
    """The format that `element` names or is, changed by the options."""
    if isinstance(element, BlockFormat):
        base = element
    else:
        known = _DEFAULTS.get(element) if isinstance(element, str) else None
        base = known or _DEFAULTS[_one_of(_DEFAULTS, element, "element type")]
    if not options:
        return base
    changes: dict = {name: value for name, value in options.items() if value is not None}
    if not changes:
        return base
    if unknown := changes.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected options: {', '.join(sorted(unknown))}")
    if base.square and not changes.get("square", True) and isinstance(base.block, tuple):
        changes.setdefault("block", base.block[1])
    return dataclasses.replace(base, **changes)


def is_mx(element: object, block: int = 32) -> bool:
    """Tells MX types from others.

    Args:
        element: The name or dtype of an element type. "nvfp4" names a format, whose element is
            "e2m1".
        block: Its block size. 0 stands for one scale a tensor.

    Returns:
        Whether it is one of the five MX element types, and comes in blocks.
    """
    name = _name(element)
    return isinstance(name, str) and name in ELEMENTS and block > 0


def is_mx_matmul(a: object, b: object) -> bool:
    """Tells MX products from others.

    Args:
        a: A tensor of any kind, or a pair `(element, block)`.
        b: The same.

    Returns:
        Whether either operand is MX.
    """
    return any(
        is_mx(*x) if isinstance(x, tuple) else isinstance(getattr(x, "format", x), BlockFormat)
        for x in (a, b)
    )
