"""The per-tensor operators, in the forms that allocate their result."""

import torch

from te_overlay.kernels import ops


def empty_codes(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like, dtype=torch.uint8, memory_format=torch.contiguous_format)


def transposed_shape(matrix: torch.Tensor) -> tuple[int, int]:
    shape = matrix.shape
    if len(shape) != 2:
        raise ValueError(f"a transpose needs a 2-D input, not one of shape {tuple(shape)}")
    return shape[1], shape[0]


def empty_transposed_codes(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.new_empty(*transposed_shape(matrix), dtype=torch.uint8)


def transpose(codes: torch.Tensor) -> torch.Tensor:
    """A contiguous transpose of a matrix of one-byte elements."""
    transposed = codes.new_empty(*transposed_shape(codes))
    ops.copy_bytes(codes, None, transposed)
    return transposed
