"""One product for each expert, over the rows that were routed to it."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from te_overlay import hardware
from te_overlay.gemm import decoded, dispatch, native
from te_overlay.gemm.fused import FusedDecoding
from te_overlay.gemm.problem import BackEnd, Problem, matrices_of, rows_of
from te_overlay.tensor import Packed, Spec, tracing


class DecodedGroupedMm:
    """torch's bfloat16 grouped GEMM, where that is exact and needs no wait for the offsets."""

    emulates = True

    def supports(self, problem: Problem) -> bool:
        (m, k, n), step = problem.sizes, hardware.CUBLAS_ALIGNMENT // 2
        return (
            bool(hardware.grouped_gemms_on(problem.device))
            and problem.native_gemm() is None
            and problem.dtype == decoded.working_dtype(problem) == torch.bfloat16
            and not any(map(decoded.has_tensor_scale, problem[:2]))
            and k % step == n % step == 0
            and min(m, k, n) > 0
        )

    def run(self, problem: Problem) -> Tensor:
        a, b = (native.aligned(decoded.decode(x, problem.dtype)) for x in (problem.a, problem.b))
        return functional.grouped_mm(a, b.mT, offs=problem.offsets)


class GroupByGroup:
    """Each group goes through the dispatch by itself. The host waits for the offsets."""

    emulates = True

    def supports(self, problem: Problem) -> bool:
        return True

    def run(self, problem: Problem) -> Tensor:
        a, b = problem.a, problem.b
        return torch.ops.te_overlay_tensor.group_by_group(
            a.buffers(), a.spec.as_text(), a.shape, b.buffers(), b.spec.as_text(), b.shape,
            problem.offsets, problem.dtype,
        )  # fmt: skip


BACK_ENDS: list[BackEnd] = [
    native.ScaledGroupedMm(),
    FusedDecoding(),
    DecodedGroupedMm(),
    GroupByGroup(),
]


def grouped_matmul(
    a: Packed, b: Packed, offsets: Tensor, dtype: torch.dtype, strict: bool = False
) -> Tensor:
    """[M, K] by [G, K, N], outside autograd. Rows after the last offset give zeros."""
    if (len(a.shape), len(b.shape)) != (2, 3):
        raise ValueError(
            f"a grouped matmul takes [M, K] and [G, K, N], "
            f"not {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if offsets.shape != (b.shape[0],) or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{b.shape[0]} groups take as many integer offsets, "
            f"not {tuple(offsets.shape)} of {offsets.dtype}"
        )
    problem = dispatch.problem_of(a, b, dtype)._replace(offsets=offsets)
    if len(offsets) == 0 or not any(each.supports(problem) for each in BACK_ENDS[:-1]):
        return dispatch.run(problem, BACK_ENDS[-1:], strict)

    # torch's kernels trust the offsets, and leave the rows after them unwritten.
    rows, is_known = a.shape[0], offsets.is_cpu and not tracing.is_traced(offsets)
    uses_every_row = is_known and _bounds(offsets, rows)[-1][1] == rows
    offsets = offsets.to(a.device, torch.int32).contiguous()
    if not is_known:
        sizes = offsets.diff(prepend=offsets.new_zeros(1), append=offsets.new_full((1,), rows))
        torch._assert_async((sizes >= 0).all(), _BAD_OFFSETS)
    product = dispatch.run(problem._replace(offsets=offsets), BACK_ENDS, strict)
    if uses_every_row:
        return product
    is_unused = torch.arange(rows, device=a.device) >= offsets[-1:]
    return product.masked_fill(is_unused.unsqueeze(1), 0)


_BAD_OFFSETS = "offsets say where each group ends, so they must rise from 0 to the number of rows"


def _bounds(offsets: Tensor, rows: int) -> list[tuple[int, int]]:
    ends = offsets.tolist()
    if any(end < start for start, end in itertools.pairwise([0, *ends, rows])):
        raise ValueError(f"{_BAD_OFFSETS}; got {ends} for {rows} rows")
    return list(itertools.pairwise([0, *ends]))


# These two read the offsets, so the compiler must not look inside them.


def _group_by_group(
    a_parts: list[Tensor], a_spec: str, a_shape: list[int],
    b_parts: list[Tensor], b_spec: str, b_shape: list[int],
    offsets: Tensor, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    a, b = _rebuilt(a_parts, a_spec, a_shape), _rebuilt(b_parts, b_spec, b_shape)
    bounds, result = (
        _bounds(offsets, a_shape[0]),
        a.codes.new_empty(a_shape[0], b_shape[1], dtype=dtype),
    )
    result[bounds[-1][1] if bounds else 0 :] = 0
    a = a.with_layout("plain") if a.spec.axis == -1 else Packed.unquantized(a.dequantize())
    for (start, end), matrix in zip(bounds, matrices_of(b), strict=True):
        if start < end:
            problem = Problem(rows_of(a, start, end), matrix, dtype)
            result[start:end] = dispatch.run(problem, dispatch.BACK_ENDS)
    return result


def _rebuilt(parts: list[Tensor], spec: str, shape: list[int]) -> Packed:
    return Packed.from_buffers(parts, Spec.from_text(spec), shape)


def _sum_by_group(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    result = _empty_sums(a, b, offsets)
    for out, (start, end) in zip(result, _bounds(offsets, len(a)), strict=True):
        torch.mm(a[start:end].t(), b[start:end], out=out)
    return result


def _empty_sums(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(offsets.shape[0], a.shape[1], b.shape[1])


def sum_by_group(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """a.t() @ b over each group's rows: the gradient of the experts' matrices."""
    return torch.ops.te_overlay_tensor.sum_by_group(a, b, offsets)


_OPERAND = "Tensor[] {0}, str {0}_spec, SymInt[] {0}_shape"
tracing.opaque(
    f"group_by_group({_OPERAND.format('a')}, {_OPERAND.format('b')}, Tensor offsets, "
    "ScalarType dtype) -> Tensor",
    _group_by_group,
    lambda a, _, a_shape, b, __, b_shape, offsets, dtype: a[0].new_empty(
        a_shape[0], b_shape[1], dtype=dtype
    ),
)
tracing.opaque(
    "sum_by_group(Tensor a, Tensor b, Tensor offsets) -> Tensor", _sum_by_group, _empty_sums
)
