"""TE's plain and grouped GEMMs, with their epilogues. As in cuBLAS, the result is B by A."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from te_overlay import gemm
from te_overlay.overrides.te.functions import layouts, quantization
from te_overlay.overrides.te.functions.objects import (
    Operand,
    Quantizer,
    is_delayed,
    kind_of,
    matrix_shape,
)
from te_overlay.overrides.te.types import AnyDType, format_of_te, torch_dtype_of
from te_overlay.tensor import Packed, packed_of, views
from te_overlay.tensor.packed import span_of


def _along_k(x: Operand, columnwise: bool) -> Packed:
    """A matrix whose rows are summed over."""
    if kind_of(x) == "other":
        raise TypeError(f"TE's GEMM does not take a {type(x).__name__}")
    if kind_of(x) != "plain":
        return layouts.matrix_of(layouts.as_stored(x), columnwise)
    assert isinstance(x, Tensor)
    matrix = packed_of(x if x.ndim == 2 else x.reshape(matrix_shape(x.shape)))
    return views.transposed(matrix) if columnwise else matrix


def _shape(x: Operand) -> torch.Size:
    is_plain = kind_of(x) == "plain"
    return x.size() if is_plain else layouts.shape_of(layouts.as_stored(x))


def _is_rotated(x: Operand, columnwise: bool) -> bool:
    return columnwise and getattr(getattr(x, "_quantizer", None), "with_rht", False)


def _with_one_multiplier(left: Packed, right: Packed) -> tuple[Packed, Packed]:
    """As TE joins two NVFP4 amaxes, which decides the result's last bit."""
    assert left.overall is not None and right.overall is not None
    joined = left.overall * right.overall / (span_of(left.spec) * span_of(right.spec))
    return (
        left._replace(overall=joined, spec=left.spec._replace(overall="multiplier")),
        right._replace(overall=None, spec=right.spec._replace(overall="")),
    )


def _operands(a: Operand, transa: bool, b: Operand, transb: bool) -> tuple[Packed, Packed]:
    left, right = _along_k(b, transb), _along_k(a, not transa)
    if _is_rotated(b, transb) != _is_rotated(a, not transa):
        raise ValueError(
            "one operand of this NVFP4 GEMM has had the Hadamard transform and the other has not, "
            "so their product would be meaningless; give both quantizers the same with_rht"
        )
    if left.spec.overall == right.spec.overall == "amax":
        left, right = _with_one_multiplier(left, right)
    # An NVFP4 matrix of odd length ends in a zero, and only a partner can tell.
    if kind_of(a) != kind_of(b) and abs(left.shape[1] - right.shape[1]) == 1:
        longer, shorter = (left, right) if left.shape[1] > right.shape[1] else (right, left)
        if longer.spec.element == "e2m1":
            cut = longer._replace(shape=(longer.shape[0], shorter.shape[1]))
            left, right = (cut, right) if longer is left else (left, cut)
    return left, views.transposed(right)


def result_shape(a: Operand, transa: bool, b: Operand, transb: bool) -> torch.Size:
    return torch.Size([matrix_shape(_shape(b))[transb], matrix_shape(_shape(a))[not transa]])


def _given(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is not None and tensor.numel() else None


def generic_gemm(
    A: Operand, transA: bool, B: Operand, transB: bool, D: Operand | None,
    quantizer: Quantizer | None, output_dtype: AnyDType | None, bias: Tensor | None,
    bias_type: AnyDType, gelu: bool, gelu_in: Tensor | None, grad: bool, workspace: Tensor,
    workspace_size: int, accumulate: bool, use_split_accumulator: bool,
    comm_overlap: object = None, comm_type: object = None, extra_output: Tensor | None = None,
    bulk_overlap: bool = False, alpha: float = 1.0, beta: float | None = None,
) -> list[Operand | None]:  # fmt: skip
    """Returns the result, the bias's gradient, the GELU's input, and `extra_output`."""
    if comm_overlap is not None:
        raise NotImplementedError(
            "communication overlap needs TE's own GEMM, which cannot run this recipe or shape here"
        )
    left, right = _operands(A, transA, B, transB)
    matrix = (left.shape[0], right.shape[1])
    shape = matrix if transB else (*_shape(B)[:-1], matrix[1])
    dtype = _output_dtype(A, D, output_dtype)
    if D is not None and matrix_shape(_shape(D)) != matrix:
        raise ValueError(f"the output must have shape {shape}, not {tuple(_shape(D))}")
    if gelu and grad and gelu_in is None:
        raise ValueError("the gradient of a GELU needs gelu_in")

    is_low_precision = kind_of(A) != "plain" or kind_of(B) != "plain"
    # TE's per-tensor FP8 GEMM casts its float32 sums.
    casts_sums = is_delayed(quantizer) and "float8" in (kind_of(A), kind_of(B))
    adds, added = accumulate and D is not None, None if grad else _given(bias)
    is_final = not (gelu or adds or casts_sums or alpha != 1)
    result = gemm.matmul(
        left, right, dtype if is_final else torch.float32, added if alpha == 1 else None,
        fast_accumulation=not use_split_accumulator,
    )  # fmt: skip
    if alpha != 1:
        result = result.mul_(alpha) if added is None else torch.add(added, result, alpha=alpha)
    if adds and D is not None:
        result.add_(quantization.values_of(D).reshape(matrix), alpha=1 if beta is None else beta)

    pre_gelu = bias_gradient = None
    if gelu and gelu_in is not None and grad:
        inputs = gelu_in.float().reshape(matrix)
        result = torch.ops.aten.gelu_backward(result, inputs, approximate="tanh")
    elif gelu:
        pre_gelu = result.to(torch_dtype_of(bias_type) if is_low_precision else dtype).view(shape)
        result = torch.nn.functional.gelu(result, approximate="tanh")
    if grad and bias is not None:
        summed = result.sum(0) if gelu else left.dequantize().sum(1 if transB else 0)
        bias_gradient = summed.to(dtype)

    result = (result if casts_sums else result.to(dtype)).view(shape)
    return [_stored(result, dtype, quantizer, D), bias_gradient, pre_gelu, extra_output]


def _output_dtype(a: Operand, d: Operand | None, given: AnyDType | None) -> torch.dtype:
    if given is not None and format_of_te(given).bits > 8:
        return torch_dtype_of(given)
    source = a if d is None else d
    return getattr(source, "_dtype", None) or getattr(source, "dtype", torch.float32)


def _stored(
    result: Tensor, dtype: torch.dtype, quantizer: Quantizer | None, d: Operand | None
) -> Operand:
    if d is not None and kind_of(d) == "plain":
        assert isinstance(d, Tensor)
        d.detach().copy_(result.view(d.shape))
        return d
    if quantizer is None:
        return result.detach()
    output = None if d is None else layouts.as_stored(d)
    if is_delayed(quantizer):
        return quantization.quantize_as(result, dtype, quantizer, output)
    return sys.modules["transformer_engine_torch"].quantize(result, quantizer, output)


def te_general_grouped_gemm(
    A: Sequence[Operand], transa: bool, B: Sequence[Operand], transb: bool,
    D: Sequence[Tensor] | None, D_type: AnyDType, m_splits: Sequence[int], bias: list[Tensor],
    bias_type: AnyDType, single_output: bool, pre_gelu_out: Sequence[Tensor], grad: bool,
    workspace: Sequence[Tensor], workspace_size: int, accumulate: bool,
    use_split_accumulator: bool, math_sm_count: int,
) -> list[Tensor]:  # fmt: skip
    """Returns `bias`, which with `grad` it has filled with the gradients."""
    if D is None:
        raise ValueError("a grouped GEMM needs its outputs")
    outputs = D
    if single_output:
        rows = [matrix_shape(_shape(b))[transb] for b in B]
        outputs = D[0].detach().view(matrix_shape(D[0].shape))[: sum(rows)].split(rows)
    for a, b, output, own_bias, pre_gelu in zip(A, B, outputs, bias, pre_gelu_out, strict=True):
        gelu_in = _given(pre_gelu)
        _, bias_gradient, before_gelu, _ = generic_gemm(
            a, transa, b, transb, output, None, D_type, _given(own_bias), bias_type,
            gelu_in is not None, gelu_in, grad, workspace[0], workspace_size, accumulate,
            use_split_accumulator,
        )  # fmt: skip
        for buffer, values in ((own_bias, bias_gradient), (pre_gelu, before_gelu)):
            if isinstance(values, Tensor):
                buffer.copy_(values.view_as(buffer))
    return bias
