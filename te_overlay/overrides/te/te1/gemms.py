"""TE 1.x's GEMMs. In cuBLAS's column-major terms the result is A x B; in torch's, B @ A.t()."""

import torch
from torch import Tensor

from te_overlay import formats, mx
from te_overlay.kernels import ops
from te_overlay.overrides.te.types import AnyDType, FP8TensorMeta, Index, format_of_te, index_of
from te_overlay.scaling.operands import AnyTensor, as_tensor, real_values, with_one_scale
from te_overlay.tensor import is_plain


def _given(tensor: Tensor | None) -> Tensor | None:
    """TE spells "none" as an empty tensor."""
    return tensor if tensor is not None and tensor.numel() else None


def _operand(
    x: AnyTensor, scale_inv: Tensor | None, dtype: AnyDType, name: str, transpose: bool
) -> Tensor:
    if len(x.shape) != 2:
        raise ValueError(f"{name} must be a matrix, not of shape {tuple(x.shape)}")
    if not is_plain(x):  # It has scales of its own.
        return as_tensor(x).t() if transpose else as_tensor(x)
    format, values = format_of_te(dtype), x.detach().t() if transpose else x.detach()
    if x.dtype != format.dtype and not (format.bits == 8 and x.dtype in (torch.uint8, torch.int8)):
        raise TypeError(f"{name} has dtype {x.dtype}, but its type is given as {format.name}")
    if format.bits > 8:
        return values
    if scale_inv is None or scale_inv.numel() == 0 or scale_inv.dtype != torch.float32:
        raise ValueError(f"{name} is FP8, so it needs a float32 inverse scale")
    return with_one_scale(values, format.name, scale_inv.flatten()[0].to(x.device))


def _check_buffer(
    buffer: Tensor | None, name: str, shape: tuple[int, ...], device: torch.device
) -> None:
    if buffer is not None and (buffer.shape != shape or buffer.device != device):
        raise ValueError(
            f"{name} must have shape {shape} on {device}, "
            f"not {tuple(buffer.shape)} on {buffer.device}"
        )


@torch.no_grad()
def te_gemm(
    A: AnyTensor,
    A_scale_inverse: Tensor | None,
    A_type: AnyDType,
    transa: bool,
    B: AnyTensor,
    B_scale_inverse: Tensor | None,
    B_type: AnyDType,
    transb: bool,
    D: Tensor,
    D_scale: Tensor | None,
    D_type: AnyDType,
    D_amax: Tensor | None,
    bias: Tensor | None,
    bias_type: object,
    pre_gelu_out: Tensor | None,
    grad: bool,
    workspace: object,
    workspaceSize: int,
    accumulate: bool,
    use_split_accumulator: bool,
    math_sm_count: int = 0,
) -> None:
    """With `grad`, `bias` receives the bias gradient, and `pre_gelu_out` is GELU's saved input.

    torch owns the workspace and the multiprocessors, so those three arguments are not needed.
    """
    left = _operand(B, B_scale_inverse, B_type, "B", transb)
    right = _operand(A, A_scale_inverse, A_type, "A", transa)
    bias, pre_gelu, target = _given(bias), _given(pre_gelu_out), format_of_te(D_type)
    shape, sums_b = (left.shape[0], right.shape[1]), grad and pre_gelu is None
    _check_buffer(D, "the output", shape, B.device)
    _check_buffer(pre_gelu, "pre_gelu_out", shape, B.device)
    _check_buffer(bias, "the bias", (shape[0 if sums_b else 1],), B.device)
    if target.bits == 8 and accumulate:
        raise ValueError("an FP8 output cannot be accumulated into")
    if target.bits > 8 and formats.of_dtype(D.dtype) is not target:
        raise TypeError(f"the output has dtype {D.dtype}, but its type is given as {target.name}")

    is_final = target.bits > 8 and pre_gelu is None and not accumulate
    result = mx.matmul(
        left, right, D.dtype if is_final else torch.float32,
        bias=None if grad else bias, fast_accumulation=not use_split_accumulator,
    )  # fmt: skip
    if accumulate:
        result += D
    activated = result
    if pre_gelu is not None and grad:
        activated = torch.ops.aten.gelu_backward(result, pre_gelu.float(), approximate="tanh")
    elif pre_gelu is not None:
        activated = torch.nn.functional.gelu(result, approximate="tanh")

    if target.bits == 8:
        ops.cast(activated, target.name, D, None, _given(D_scale), _given(D_amax), None)
    else:
        D.copy_(activated)
    if pre_gelu is not None and not grad:
        pre_gelu.copy_(result)
    if grad and bias is not None:
        summed = real_values(left).t() if sums_b else activated
        bias.copy_(summed.sum(0, dtype=torch.float32))


def _slot(scale_inv: Tensor | None, index: Index) -> Tensor | None:
    if scale_inv is None or scale_inv.numel() == 0:
        return None
    return scale_inv.flatten()[0 if index is None else index_of(index)]


def fp8_gemm(
    A: AnyTensor,
    A_scale_inv: Tensor | None,
    A_fp8_tensor: Index,
    A_dtype: AnyDType,
    B: AnyTensor,
    B_scale_inv: Tensor | None,
    B_fp8_tensor: Index,
    B_dtype: AnyDType,
    out_dtype: torch.dtype,
    workspace: object,
    gelu: bool = False,
    accumulate: bool = False,
    out: Tensor | None = None,
    out_index: Index = None,
    fp8_meta_tensor: FP8TensorMeta | None = None,
    bias: Tensor | None = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: AnyDType | None = None,
    ub_algo: object = None,
    ub: object = None,
    extra_output_tensor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """B @ A.t(), and GELU's input."""
    for name, value in (
        ("ub_algo", ub_algo),
        ("ub", ub),
        ("extra_output_tensor", extra_output_tensor),
    ):
        if value is not None:
            raise NotImplementedError(f"{name}: te_overlay has no communication overlap")
    if use_bias and bias is None:
        raise ValueError("use_bias is set, but there is no bias")
    a_scale, b_scale = _slot(A_scale_inv, A_fp8_tensor), _slot(B_scale_inv, B_fp8_tensor)
    D_dtype = D_dtype if D_dtype is not None else out_dtype if out is None else out.dtype
    is_fp8, used_bias = format_of_te(D_dtype).bits == 8, _given(bias) if use_bias else None
    if out is None and not (gelu or is_fp8) and format_of_te(D_dtype).dtype == out_dtype:
        left, right = (
            _operand(B, b_scale, B_dtype, "B", False),
            _operand(A, a_scale, A_dtype, "A", True),
        )
        with torch.no_grad():
            fast = not use_split_accumulator
            product = mx.matmul(left, right, out_dtype, bias=used_bias, fast_accumulation=fast)
        return product, torch.Tensor()

    scale = amax = None
    if is_fp8:
        if fp8_meta_tensor is None or fp8_meta_tensor.amax_history is None or out_index is None:
            raise ValueError("an FP8 output needs fp8_meta_tensor and out_index")
        scale = _slot(fp8_meta_tensor.scale, out_index)
        amax = fp8_meta_tensor.amax_history[0][index_of(out_index)]
    if out is None:
        out, accumulate = (
            torch.empty(B.shape[0], A.shape[0], dtype=out_dtype, device=B.device),
            False,
        )
    gelu_input = torch.Tensor()
    if gelu:
        gelu_input = torch.empty_like(out, dtype=torch.bfloat16 if bias is None else bias.dtype)
    te_gemm(
        A, a_scale, A_dtype, True, B, b_scale, B_dtype, False, out, scale, D_dtype, amax,
        used_bias, None, gelu_input, False, workspace, 0, accumulate, use_split_accumulator,
    )  # fmt: skip
    return out, gelu_input
