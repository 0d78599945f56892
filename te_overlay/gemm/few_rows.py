"""A few rows by a large quantized matrix. Reading that is all the work, so our kernel does it."""

import torch
from torch import Tensor

from te_overlay.gemm.decoded import decode
from te_overlay.gemm.problem import Problem, finished, without_tensor_scale
from te_overlay.kernels import ops
from te_overlay.padding.functional import padded

_MOST_ROWS = 8  # for each matrix. With more, torch's GEMM gains more than decoding costs.
_BLOCKS = (0, 16, 32, 64, 128)
_STEP = 32


class FewRows:
    """Exact: the sums are float32, and the rows are not rounded."""

    emulates = True

    def supports(self, problem: Problem) -> bool:
        a, b = problem.a, problem.b
        spec, groups = b.spec, 1 if problem.offsets is None else b.shape[0]
        return (
            spec.bits <= 8
            and len(a.shape) == 2
            and len(b.shape) == (2 if problem.offsets is None else 3)
            and a.shape[0] <= _MOST_ROWS * groups
            and spec.axis == -1
            and spec.block in _BLOCKS
            and spec.height in (1, spec.block)
            and spec.layout in ("plain", "nvidia", "gfx950")
            and b.codes.shape[-1] * 8 // spec.bits % _STEP == 0
            and b.codes.is_contiguous()
            and problem.native_gemm() is None
        )

    def run(self, problem: Problem) -> Tensor:
        (a, a_scale), (b, b_scale) = map(without_tensor_scale, (problem.a, problem.b))
        spec, rows = b.spec, decode(a, torch.float32)
        rows = padded(rows, b.codes.shape[-1] * 8 // spec.bits - rows.shape[1])
        product = ops.few_rows_matmul(
            rows, b.codes, b.scales, spec.element, spec.scale, spec.block or _STEP, spec.layout,
            spec.height, problem.offsets,
        )  # fmt: skip
        return finished(product, (a_scale, b_scale), problem.bias, problem.dtype)
