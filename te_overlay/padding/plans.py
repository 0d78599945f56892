"""How much to pad a product, so that it fills whole tensor-core tiles. The rule is TVM's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from te_overlay import hardware

Sizes = tuple[int, int, int]  # (M, K, N). For a convolution: batch, input and output channels.

# Padding is skipped where it would add more than this many times the original work.
MAX_EXTRA_WORK = 2

_THREE_TILES = ((16, 16, 16), (32, 16, 8), (8, 16, 32))  # The earlier one wins a tie.
_INT4_TILES = ((8, 32, 8),)
_MATMUL_TILES: dict[str, tuple[Sizes, ...]] = {
    "half": _THREE_TILES,
    "int8": _THREE_TILES,
    "int4": _INT4_TILES,
}
_CONV_TILES: dict[str, tuple[Sizes, ...]] = dict.fromkeys(_MATMUL_TILES, _THREE_TILES)


class _Layout(NamedTuple):
    data: str  # One letter an axis. M, K and N are the product's, and B is a batch.
    weight: str
    tiles: dict[str, tuple[Sizes, ...]]


# An operation's first layout is its default.
_LAYOUTS = {
    "dense": {"MK_NK": _Layout("MK", "NK", _MATMUL_TILES)},
    "batch_matmul": {
        "BMK_BNK": _Layout("BMK", "BNK", _MATMUL_TILES),
        "BMK_BKN": _Layout("BMK", "BKN", _MATMUL_TILES),
    },
    "conv2d": {
        "NCHW": _Layout("MK..", "NK..", _CONV_TILES),
        "NHWC": _Layout("M..K", "..KN", _CONV_TILES),
        "HWNC": _Layout("..MK", "..NK", {"int8": ((8, 16, 32),), "int4": _INT4_TILES}),
    },
}

_KINDS = {"float16": "half", "bfloat16": "half", "int8": "int8", "uint8": "int8"}
_KINDS |= {"int4": "int4", "uint4": "int4"}
_DEMANDED = dict.fromkeys(("e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"), hardware.FP8.tile)
_DEMANDED |= {"mxfp8": hardware.MXFP8.tile, "nvfp4": hardware.NVFP4.tile}


class Plan(NamedTuple):
    """How much to pad a product.

    Args:
        sizes: M, K and N. For a convolution, the batch and the input and output channels.
        pad: What to add to each.

    Attributes:
        padded_sizes: The sums of the two.
    """

    sizes: Sizes
    pad: Sizes = (0, 0, 0)

    @property
    def padded_sizes(self) -> Sizes:
        return self.sizes[0] + self.pad[0], self.sizes[1] + self.pad[1], self.sizes[2] + self.pad[2]


def to_tile(sizes: Sizes, tile: Sizes) -> Plan:
    return Plan(sizes, (-sizes[0] % tile[0], -sizes[1] % tile[1], -sizes[2] % tile[2]))


def for_int_mm(sizes: Sizes) -> Plan:
    """On a GPU, torch._int_mm demands more than 16 rows, and multiples of 8."""
    (m, k, n), (pad_m, pad_k, pad_n) = to_tile(sizes, (8, 8, 8))
    return Plan((m, k, n), (max(pad_m, 24 - m), pad_k, pad_n))


def plan(
    op: str,
    data_shape: Sequence[int],
    weight_shape: Sequence[int],
    dtype: str | torch.dtype,
    layout: str | None = None,
    *,
    int_mm: bool = False,
) -> Plan:
    """Finds the cheapest padding to a tensor-core tile.

    Args:
        op: "dense", "batch_matmul" or "conv2d".
        data_shape: Of the first operand.
        weight_shape: Of the second.
        dtype: A dtype or its name, or "int4", "mxfp8" or "nvfp4".
        layout: The order of the axes, by default the operation's first.
        int_mm: Also meets the demands of torch's int8 GEMM.

    Returns:
        A Plan. It pads nothing if the shape is aligned, the type has no tiles, or padding would
        more than triple the work. FP8, MXFP8 and NVFP4 are always padded.

    Raises:
        ValueError: A name is unknown, or the shapes disagree.
    """
    if op not in _LAYOUTS:
        raise ValueError(f"unknown operation {op!r}; the known ones are {', '.join(_LAYOUTS)}")
    found = _LAYOUTS[op].get(layout or next(iter(_LAYOUTS[op])))
    if found is None:
        raise ValueError(f"{op} has no layout {layout!r}; it has {', '.join(_LAYOUTS[op])}")
    sizes, name = _sizes(op, found, data_shape, weight_shape), str(dtype).removeprefix("torch.")
    if name in _DEMANDED:
        return to_tile(sizes, _DEMANDED[name])
    if name not in _KINDS and not isinstance(getattr(torch, name, None), torch.dtype):
        raise ValueError(
            f"unknown dtype {dtype!r}; these are padded: {', '.join(_KINDS | _DEMANDED)}"
        )

    best, work = Plan(sizes), math.inf
    for tile in found.tiles.get(_KINDS.get(name, ""), ()):
        candidate = to_tile(sizes, tile)
        if math.prod(candidate.padded_sizes) < work:
            best, work = candidate, math.prod(candidate.padded_sizes)
    if work == 0 or work > (1 + MAX_EXTRA_WORK) * math.prod(sizes):
        best = Plan(sizes)
    if int_mm:
        m, k, n = for_int_mm(best.padded_sizes).padded_sizes
        return Plan(sizes, (m - sizes[0], k - sizes[1], n - sizes[2]))
    return best


def _sizes(
    op: str, layout: _Layout, data_shape: Sequence[int], weight_shape: Sequence[int]
) -> Sizes:
    shapes = (tuple(data_shape), tuple(weight_shape))
    if (len(data_shape), len(weight_shape)) != (len(layout.data), len(layout.weight)):
        raise ValueError(f"{op} takes two {len(layout.data)}-D shapes, not {shapes}")
    data = dict(zip(layout.data, data_shape, strict=True))
    weight = dict(zip(layout.weight, weight_shape, strict=True))
    if any(size < 0 for size in (*data_shape, *weight_shape)):
        raise ValueError(f"sizes cannot be negative: {shapes}")
    if data["K"] != weight["K"]:
        raise ValueError(f"the shapes {shapes} disagree on K: {data['K']} and {weight['K']}")
    return data["M"], data["K"], weight["N"]
