"""On TE 1.x, sends each GEMM to TE if cuBLASLt would take it, and to our function if not."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from te_overlay import formats, hardware
from te_overlay.overrides.patching.patch import Function
from te_overlay.overrides.te.te1 import gemms
from te_overlay.overrides.te.types import (
    AnyDType,
    Index,
    format_of_te,
)
from te_overlay.tensor import is_plain

_ALIGNMENT = 16  # bytes
_GELU_WIDTH_STEP = 8


def route(original: Function, ours: Function) -> Function:
    te_takes: Callable[..., bool] = _takes_fp8_gemm if ours is gemms.fp8_gemm else _takes_te_gemm

    @functools.wraps(original)
    def routed(*args: object, **kwargs: object) -> object:
        return (original if te_takes(*args, **kwargs) else ours)(*args, **kwargs)

    return routed


def _are_cuda_matrices(a: object, b: object) -> bool:
    return is_plain(a) and is_plain(b) and a.is_cuda and a.ndim == b.ndim == 2


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.storage_offset() * tensor.itemsize % _ALIGNMENT == 0


def _is_addressable(buffer: Tensor | None) -> bool:
    """TE hands over the address alone, and does not tell cuBLASLt how a bias is aligned."""
    return buffer is None or (buffer.is_contiguous() and _is_aligned(buffer))


def _takes_fp8(
    a: Tensor,
    a_type: AnyDType,
    b: Tensor,
    b_type: AnyDType,
    out: formats.Format,
    bias: Tensor | None,
) -> bool:
    """For A [N, K] and B [M, K]."""
    pair = (format_of_te(a_type).name, format_of_te(b_type).name)
    bias_types = {32: (torch.bfloat16,), 16: (out.dtype,), 8: (torch.bfloat16, torch.float16)}
    return (
        hardware.FP8 in hardware.gemms_on(a.device)
        and pair in hardware.FP8.element_pairs
        and a.shape[1] % _ALIGNMENT == 0
        and a.shape[0] * out.bits // 8 % _ALIGNMENT == 0
        and all(_is_aligned(x) or not x.is_contiguous() for x in (a, b))  # TE copies the latter.
        and (bias is None or bias.numel() == 0 or bias.dtype in bias_types[out.bits])
    )


def _takes_te_gemm(
    A: Tensor, A_scale_inverse: object, A_type: AnyDType, transa: bool,
    B: Tensor, B_scale_inverse: object, B_type: AnyDType, transb: bool,
    D: Tensor, D_scale: object, D_type: AnyDType, D_amax: object,
    bias: Tensor | None, bias_type: AnyDType, pre_gelu_out: Tensor | None, grad: bool,
    *rest: object, **named: object,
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
    A: Tensor, A_scale_inv: object, A_fp8_tensor: Index, A_dtype: AnyDType,
    B: Tensor, B_scale_inv: object, B_fp8_tensor: Index, B_dtype: AnyDType,
    out_dtype: torch.dtype, workspace: object, gelu: bool = False, accumulate: bool = False,
    out: Tensor | None = None, out_index: Index = None, fp8_meta_tensor: object = None,
    bias: Tensor | None = None, use_bias: bool = False, use_split_accumulator: bool = False,
    D_dtype: AnyDType | None = None, *rest: object, **named: object,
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
