"""On TE 1.x, sends each GEMM to TE if cuBLASLt would take it, and to our function if not."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.mx.operands import is_plain
from te_overlay.overrides.te1 import gemms
from te_overlay.overrides.te1.types import format_of_te
from te_overlay.padding import targets

_ALIGNMENT = 16  # bytes
_GELU_WIDTH_STEP = 8


def route(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    te_takes: Callable[..., bool] = _takes_fp8_gemm if ours is gemms.fp8_gemm else _takes_te_gemm

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return (original if te_takes(*args, **kwargs) else ours)(*args, **kwargs)

    return routed


def _are_cuda_matrices(a: Any, b: Any) -> bool:
    return is_plain(a) and is_plain(b) and a.is_cuda and a.ndim == b.ndim == 2


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.storage_offset() * tensor.itemsize % _ALIGNMENT == 0


def _is_addressable(buffer: Tensor | None) -> bool:
    """TE hands over the address alone, and does not tell cuBLASLt how a bias is aligned."""
    return buffer is None or (buffer.is_contiguous() and _is_aligned(buffer))


def _takes_fp8(
    a: Tensor, a_type: Any, b: Tensor, b_type: Any, out: formats.Format, bias: Tensor | None
) -> bool:
    """For A [N, K] and B [M, K]."""
    pair = (format_of_te(a_type).name, format_of_te(b_type).name)
    bias_types = {32: (torch.bfloat16,), 16: (out.dtype,), 8: (torch.bfloat16, torch.float16)}
    return (
        targets.FP8 in targets.gemms_on(a.device)
        and pair in targets.FP8.element_pairs
        and a.shape[1] % _ALIGNMENT == 0
        and a.shape[0] * out.bits // 8 % _ALIGNMENT == 0
        and all(_is_aligned(x) or not x.is_contiguous() for x in (a, b))  # TE copies the latter.
        and (bias is None or bias.numel() == 0 or bias.dtype in bias_types[out.bits])
    )


def _takes_te_gemm(
    A: Any, A_scale_inverse: Any, A_type: Any, transa: bool,
    B: Any, B_scale_inverse: Any, B_type: Any, transb: bool,
    D: Tensor, D_scale: Any, D_type: Any, D_amax: Any,
    bias: Tensor | None, bias_type: Any, pre_gelu_out: Tensor | None, grad: bool,
    *rest: Any, **named: Any,
) -> bool:  # fmt: skip
    if not _are_cuda_matrices(A, B) or bias is None or pre_gelu_out is None or named:
        return False
    if pre_gelu_out.numel() and D.shape[-1] % _GELU_WIDTH_STEP:
        return False
    if not (D.is_contiguous() and _is_addressable(bias) and _is_addressable(pre_gelu_out)):
        return False
    out = format_of_te(D_type)
    if A.itemsize > 1 and B.itemsize > 1:
        return A.dtype == B.dtype and (D.dtype == A.dtype or out is formats.FLOAT32)
    has_gradient_epilogue = grad and (bias.numel() > 0 or pre_gelu_out.numel() > 0)
    is_usual = transa and not transb and not has_gradient_epilogue and _is_aligned(D)
    return is_usual and _takes_fp8(A, A_type, B, B_type, out, bias)


def _takes_fp8_gemm(
    A: Any, A_scale_inv: Any, A_fp8_tensor: Any, A_dtype: Any,
    B: Any, B_scale_inv: Any, B_fp8_tensor: Any, B_dtype: Any,
    out_dtype: torch.dtype, workspace: Any, gelu: bool = False, accumulate: bool = False,
    out: Tensor | None = None, out_index: Any = None, fp8_meta_tensor: Any = None,
    bias: Tensor | None = None, use_bias: bool = False, use_split_accumulator: bool = False,
    D_dtype: Any = None, *rest: Any, **named: Any,
) -> bool:  # fmt: skip
    if not (_are_cuda_matrices(A, B) and A.dtype == B.dtype == torch.uint8):
        return False
    bias = bias if use_bias else None
    result = D_dtype if D_dtype is not None else out_dtype if out is None else out.dtype
    return (
        A.shape[0] % 8 == B.shape[0] % 8 == 0
        and _is_addressable(bias)
        and _is_addressable(out)
        and _takes_fp8(A, A_dtype, B, B_dtype, format_of_te(result), bias)
    )
