"""torch's own products, such as F.linear and matmul, when an operand is quantized."""

import torch
from torch import Tensor
from torch._ops import OpOverload

from te_overlay import formats
from te_overlay.gemm.dispatch import linear, matmul
from te_overlay.gemm.grouped import grouped_matmul
from te_overlay.tensor import QuantizedTensor, dequantized, packed_of, views
from te_overlay.tensor.operators import implements, on_real_values

aten = torch.ops.aten


def _result_dtype(a: Tensor, b: Tensor) -> torch.dtype | None:
    """A plain operand's, or None if the product is not one of codes."""
    quantized = [x for x in (a, b) if isinstance(x, QuantizedTensor)]
    has_codes = any(x._storage.packed.spec.bits <= 8 for x in quantized)
    if not has_codes or a.dtype not in formats.WIDE or b.dtype not in formats.WIDE:
        return None
    if len(quantized) == 2:
        return torch.promote_types(a.dtype, b.dtype)
    return b.dtype if quantized[0] is a else a.dtype


@implements(aten.mm.default, aten.bmm.default, aten.addmm.default)
def _product(func: OpOverload, args: tuple, kwargs: dict) -> object:
    *biases, a, b = args
    dtype, rank = _result_dtype(a, b), 3 if func is aten.bmm.default else 2
    fits = a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    if dtype is None or not fits or kwargs or any(x.shape != b.shape[-1:] for x in biases):
        return on_real_values(func, args, kwargs)
    bias = dequantized(biases[0], biases[0].dtype) if biases else None
    if isinstance(b, QuantizedTensor) and b._steps is views.TURN:
        return linear(packed_of(a), b._storage.current(), dtype, bias)
    return matmul(packed_of(a), packed_of(b), dtype, bias)


@implements(aten._grouped_mm.default)
def _grouped_product(func: OpOverload, args: tuple, kwargs: dict) -> object:
    a, b, *rest = args
    dtype = _result_dtype(a, b)
    if dtype is None or (a.ndim, b.ndim, len(rest)) != (2, 3, 1) or kwargs:
        return on_real_values(func, args, kwargs)
    return grouped_matmul(packed_of(a), packed_of(b), rest[0], dtype)
