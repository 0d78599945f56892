"""Microscaling (MX): tensors with one scale for each small block of elements."""

from te_overlay.mx.block_format import NVFP4, BlockFormat, is_mx, is_mx_matmul
from te_overlay.mx.products import check_matmul, grouped_matmul, matmul, matmul_route
from te_overlay.mx.quantization import (
    decode_scales,
    empty,
    nbytes,
    quantize,
    quantize_both,
    quantize_into,
)
from te_overlay.mx.tensor import MXTensor
from te_overlay.mx.torchao import from_torchao, to_torchao
from te_overlay.tensor.layouts import register_layout, swizzle, unswizzle

__all__ = [
    "NVFP4",
    "BlockFormat",
    "MXTensor",
    "check_matmul",
    "decode_scales",
    "empty",
    "from_torchao",
    "grouped_matmul",
    "is_mx",
    "is_mx_matmul",
    "matmul",
    "matmul_route",
    "nbytes",
    "quantize",
    "quantize_both",
    "quantize_into",
    "register_layout",
    "swizzle",
    "to_torchao",
    "unswizzle",
]
