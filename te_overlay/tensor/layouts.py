"""The orders in which tensor cores want to read block scales."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_overlay.formats import SCALE_TILES
from te_overlay.kernels import ops


class _Registered(NamedTuple):
    tile: tuple[int, int]
    swizzle: Callable[[Tensor], Tensor]
    unswizzle: Callable[[Tensor], Tensor]


_registered: dict[str, _Registered] = {}


def register_layout(
    name: str,
    *,
    tile: tuple[int, int],
    swizzle: Callable[[Tensor], Tensor],
    unswizzle: Callable[[Tensor], Tensor],
) -> None:
    """Adds a layout of scales, for wherever `layout=` is taken.

    Args:
        name: What `layout=` calls it.
        tile: The rows and the blocks that it keeps together.
        swizzle: Gets a contiguous uint8 matrix `[rows, blocks]`, padded with zeros to whole tiles,
            and returns as many bytes in the layout's order.
        unswizzle: Its inverse.

    Raises:
        ValueError: The name is taken, or the tile is not two positive numbers.
    """
    if name in SCALE_TILES or name in _registered:
        raise ValueError(f"there is already a scale layout named {name!r}")
    if len(tile) != 2 or min(tile) < 1:
        raise ValueError(f"a tile is a positive number of rows and of blocks, not {tile}")
    _registered[name] = _Registered((tile[0], tile[1]), swizzle, unswizzle)


def is_built_in(layout: str) -> bool:
    return layout in SCALE_TILES


def padded_shape(shape: Sequence[int], layout: str, columnwise: bool = False) -> list[int]:
    if len(shape) != 2:
        raise ValueError(f"scales must be a 2-D matrix, not of shape {tuple(shape)}")
    tile = _registered[layout].tile if layout in _registered else SCALE_TILES.get(layout)
    if tile is None:
        known = ", ".join([*SCALE_TILES, *_registered])
        raise ValueError(f"unknown scale layout {layout!r}; the known ones are {known}")
    return ops.padded_shape(shape, tile, columnwise)


def swizzle(scales: Tensor, layout: str = "nvidia", *, columnwise: bool = False) -> Tensor:
    """Rearranges one-byte scales into the order that tensor cores read.

    Args:
        scales: A matrix of shape `[rows, blocks]`.
        layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.
        columnwise: Takes `[blocks, rows]` instead.

    Returns:
        Contiguous uint8, in the input's shape padded with zeros to whole tiles. Only the order of
        its bytes has meaning.

    Raises:
        ValueError: `scales` is no matrix, or the layout is unknown.
        TypeError: Its elements are not one byte each.
    """
    if layout in ("nvidia", "gfx950"):
        return ops.swizzle(scales, layout, columnwise)
    shape = padded_shape(scales.shape, layout, columnwise)
    if layout == "plain":
        return as_bytes(scales).contiguous()
    padding = (0, shape[1] - scales.shape[1], 0, shape[0] - scales.shape[0])
    padded = torch.nn.functional.pad(as_bytes(scales), padding)
    return _reordered(_registered[layout].swizzle, padded.t() if columnwise else padded).view(shape)


def unswizzle(
    swizzled: Tensor, shape: Sequence[int], layout: str = "nvidia", *, columnwise: bool = False
) -> Tensor:
    """Undoes `swizzle`.

    Args:
        swizzled: What `swizzle` returned.
        shape: Of the scales that it was given.
        layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.
        columnwise: As in `swizzle`.

    Returns:
        The scales, as uint8.

    Raises:
        ValueError: The sizes disagree, or the layout is unknown.
    """
    if layout in ("nvidia", "gfx950"):
        return ops.unswizzle(swizzled, shape, layout, columnwise)
    rows, columns = padded_shape(shape, layout, columnwise)
    if swizzled.numel() != rows * columns:
        raise ValueError(
            f"{list(shape)} scales take {rows * columns} bytes in the {layout} layout, "
            f"not {swizzled.numel()}"
        )
    if layout == "plain":
        return as_bytes(swizzled).reshape(rows, columns)
    matrix = as_bytes(swizzled).reshape((columns, rows) if columnwise else (rows, columns))
    plain = _reordered(_registered[layout].unswizzle, matrix)
    return (plain.t() if columnwise else plain)[: shape[0], : shape[1]].contiguous()


def as_bytes(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.uint8:
        return tensor
    if tensor.element_size() != 1 or tensor.dtype == torch.bool:
        raise TypeError(f"codes and scales take one byte each, so they cannot be {tensor.dtype}")
    return tensor.view(torch.uint8)


def _reordered(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    if matrix.numel() == 0:
        return matrix.contiguous()
    result = function(matrix.contiguous())
    if (result.dtype, result.numel(), result.device) != (
        torch.uint8,
        matrix.numel(),
        matrix.device,
    ):
        raise ValueError(
            f"a layout's function must return {matrix.numel()} uint8 values on {matrix.device}, "
            f"not {result.numel()} of {result.dtype} on {result.device}"
        )
    return result.contiguous().view(matrix.shape)
