"""Our own kernel, which decodes the right operand while it multiplies."""

import math

import torch
from torch import Tensor

from te_overlay import hardware
from te_overlay.gemm import decoded
from te_overlay.gemm.problem import Problem, without_tensor_scale
from te_overlay.kernels import ops
from te_overlay.padding.functional import padded
from te_overlay.tensor import Packed, layouts
from te_overlay.tensor.packed import dense

# For each matrix. With more, torch's GEMM gains more than decoding costs.
_MOST_ROWS_ON_CPU, _MOST_ROWS_ON_GPU = 128, 8
_LEAST_WORK_TO_COPY = 1 << 20  # A smaller product is over before its operand is rearranged.
_STEP, _LONGEST_BLOCK = 16, 128


class FusedDecoding:
    """For a few rows, where reading the matrix is most of the work. It rounds no operand.

    It also takes what a CPU can multiply in bfloat16 and must sum in float32, which torch cannot.
    """

    emulates = True

    def supports(self, problem: Problem) -> bool:
        a, b, offsets = problem.a, problem.b, problem.offsets
        spec, codes = b.spec, b.codes
        is_readable = spec.bits <= 8 and spec.axis == -1 and spec.block % _STEP == 0
        if not is_readable or len(a.shape) != 2 or len(b.shape) != (2 if offsets is None else 3):
            return False
        rows, groups = a.shape[0], 1 if offsets is None else b.shape[0]
        if not codes.is_cpu:
            is_few = rows <= _MOST_ROWS_ON_GPU * groups
            return is_few and codes.is_contiguous() and problem.native_gemm() is None
        is_ready = codes.is_contiguous() and (spec.block or b.shape[-1] % _STEP == 0)
        if not is_ready and (offsets is not None or rows * codes.numel() < _LEAST_WORK_TO_COPY):
            return False
        return rows <= _MOST_ROWS_ON_CPU * groups or (
            _takes_bfloat16(problem) and decoded.working_dtype(problem) != torch.bfloat16
        )

    def run(self, problem: Problem) -> Tensor:
        (a, a_scale), (b, b_scale) = map(without_tensor_scale, problem[:2])
        if a.spec.bits <= 8 and a.spec.axis == -1 and not a.codes.is_contiguous():
            a = a._replace(codes=dense(a.codes))
        rows = decoded.decode(a, torch.bfloat16 if _takes_bfloat16(problem) else torch.float32)
        codes, scales, _, spec, (*_, length) = _with_tuned_blocks(b) if b.spec.block else b
        codes, extra = dense(codes), -length % (b.spec.block or _STEP)
        if extra:
            rows, codes = padded(rows, extra), codes if spec.block else padded(codes, extra)
        product = ops.decoding_matmul(
            rows, codes, scales, spec.element, spec.scale, spec.block or _STEP, spec.layout,
            spec.height, a_scale, b_scale, problem.bias, problem.offsets,
        )  # fmt: skip
        return product if problem.dtype == torch.float32 else product.to(problem.dtype)


def _takes_bfloat16(problem: Problem) -> bool:
    return (
        hardware.CPU_DOTS_BFLOAT16
        and problem.b.codes.is_cpu
        and decoded.fits(problem.a, torch.bfloat16)
        and decoded.fits(problem.b, torch.bfloat16)
    )


def _with_tuned_blocks(packed: Packed) -> Packed:
    """The same codes. A block of another shape is cut up, and its scale repeated."""
    spec = packed.spec
    block = math.gcd(spec.block, _LONGEST_BLOCK)
    if block == spec.block and spec.height in (1, block) and layouts.is_built_in(spec.layout):
        return packed
    packed = packed.with_layout("plain").with_scale_for_each_row()
    scales = packed.block_scales.repeat_interleave(spec.block // block, -1)
    return packed._replace(scales=scales, spec=packed.spec._replace(block=block))
