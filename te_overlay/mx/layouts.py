"""The orders in which tensor cores want to read block scales."""

from collections.abc import Sequence

import torch

from te_overlay.kernels import ops


def swizzle(
    scales: torch.Tensor, layout: str = "nvidia", *, columnwise: bool = False
) -> torch.Tensor:
    """Rearranges one-byte scales of shape [rows, blocks], or [blocks, rows] if `columnwise`.

    The result is contiguous uint8, in the input's shape padded with zeros to whole tiles. Only
    the order of its bytes has meaning.
    """
    return ops.swizzle(scales, layout, columnwise)


def unswizzle(
    swizzled: torch.Tensor,
    shape: Sequence[int],
    layout: str = "nvidia",
    *,
    columnwise: bool = False,
) -> torch.Tensor:
    """The scales, of the unpadded `shape`, that `swizzle` was given."""
    return ops.unswizzle(swizzled, shape, layout, columnwise)
