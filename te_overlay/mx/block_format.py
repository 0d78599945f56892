"""What an MX tensor's bytes mean, and how they are chosen."""

import dataclasses
import operator
from typing import Any

import torch

from te_overlay.formats import ELEMENTS, SCALES

_ROUNDINGS = ("rceil", "floor", "nearest")
_NAME_OF_DTYPE = {each.dtype: each.name for each in (ELEMENTS | SCALES).values() if each.dtype}
_NAME_OF_DTYPE[torch.float4_e2m1fn_x2] = "e2m1"


def _name(kind: Any) -> Any:
    return _NAME_OF_DTYPE.get(kind, kind) if isinstance(kind, torch.dtype) else kind


def _one_of(supported: Any, kind: Any, what: str) -> str:
    name = _name(kind)
    if not isinstance(name, str) or name not in supported:
        raise ValueError(
            f"unsupported {what} {kind!r}; the supported ones are {', '.join(supported)}"
        )
    return name


def element_name(element: str | torch.dtype) -> str:
    return _one_of(ELEMENTS, element, "element type")


def scale_name(scale: str | torch.dtype) -> str:
    return _one_of(SCALES, scale, "scale type")


@dataclasses.dataclass(frozen=True)
class BlockFormat:
    element: str
    block: int = 32
    scale: str = "e8m0"
    rounding: str = "rceil"  # of the scale
    two_level: bool = False  # adds one float32 scale for the whole tensor
    square: bool = False  # each block x block square of a matrix shares one scale

    def __post_init__(self) -> None:
        object.__setattr__(self, "element", element_name(self.element))
        object.__setattr__(self, "scale", scale_name(self.scale))
        object.__setattr__(self, "block", operator.index(self.block))
        _one_of(_ROUNDINGS, self.rounding, "rounding")
        if self.block <= 0:
            raise ValueError(f"the block size must be positive, not {self.block}")
        if self.scale == "e8m0" and (self.two_level or self.rounding == "nearest"):
            raise ValueError("two_level and rounding='nearest' need e4m3 or e5m3 scales")

    @property
    def bits(self) -> int:
        return ELEMENTS[self.element].bits

    def blocks_in(self, length: int) -> int:
        return (length + self.block - 1) // self.block

    def bytes_in(self, length: int) -> int:
        """The packed size of a row, padded to whole blocks. Six-bit codes come in fours."""
        count, bits = self.blocks_in(length) * self.block, self.bits
        return (count + 3) // 4 * 3 if bits == 6 else (count * bits + 7) // 8


NVFP4 = BlockFormat("e2m1", block=16, scale="e4m3", rounding="nearest", two_level=True)

_DEFAULTS = {"nvfp4": NVFP4} | {name: BlockFormat(name) for name in ELEMENTS}

Element = str | torch.dtype | BlockFormat


def resolve(element: Element, **options: Any) -> BlockFormat:
    """The format that `element` names or is, changed by the options that are not None."""
    if isinstance(element, BlockFormat):
        base = element
    else:
        base = _DEFAULTS[_one_of(_DEFAULTS, element, "element type")]
    changes = {name: value for name, value in options.items() if value is not None}
    return dataclasses.replace(base, **changes) if changes else base


def is_mx(element: Any, block: int = 32) -> bool:
    """Whether `element` is one of the five MX types, and comes in blocks."""
    name = _name(element)
    return isinstance(name, str) and name in ELEMENTS and block > 0


def is_mx_matmul(a: Any, b: Any) -> bool:
    """Whether either operand is MX. Each is a tensor of any kind, or a pair (element, block)."""
    return any(
        is_mx(*x) if isinstance(x, tuple) else isinstance(getattr(x, "format", x), BlockFormat)
        for x in (a, b)
    )
