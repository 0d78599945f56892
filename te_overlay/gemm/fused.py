"""Our own kernel, which decodes the right operand while it multiplies."""

import math

import torch
from torch import Tensor

from te_overlay import hardware
from te_overlay.gemm import decoded
from te_overlay.gemm.problem import Problem, without_tensor_scale
from te_overlay.kernels import ops
from te_overlay.tensor import Packed, layouts

# For each matrix. With more, torch's GEMM gains more than decoding costs.
_MOST_ROWS_ON_CPU, _MOST_ROWS_ON_GPU = 128, 8
_MOST_ROWS_FOR_A_WIDE_MATRIX = 512  # On a CPU, against torch's float32 GEMM.
_STEP, _LONGEST_BLOCK = 16, 128


class FusedDecoding:
    """For a few rows, where reading the matrix is most of the work. It rounds no operand.

    It also takes what a CPU can multiply in bfloat16 and must sum in float32, which torch cannot.
    """

    emulates = True

    def supports(self, problem: Problem) -> bool:
        a, b, _, _, _, offsets = problem
        codes, _, _, spec, shape = b
        is_readable = codes.itemsize == 1 and spec.axis == -1 and spec.block % _STEP == 0
        if not is_readable or len(a.shape) != 2 or len(shape) != (2 if offsets is None else 3):
            return False
        if offsets is not None and codes.stride(-1) != 1:  # A stack is slow to transpose.
            return False
        rows, groups = a.shape[0], 1 if offsets is None else shape[0]
        if not codes.is_cpu:
            return rows <= _MOST_ROWS_ON_GPU * groups and problem.native_gemm() is None
        if rows <= _MOST_ROWS_ON_CPU * groups:
            return True
        is_torchs = offsets is None and decoded.working_dtype(problem) == torch.bfloat16
        is_wide = offsets is None and rows <= min(_MOST_ROWS_FOR_A_WIDE_MATRIX, shape[0] // 2)
        return (is_wide or _takes_bfloat16(problem)) and not is_torchs

    def run(self, problem: Problem) -> Tensor:
        a, b, dtype, bias, _, offsets = problem
        fits = _takes_bfloat16(problem)
        if a.spec.block:
            a, a_scale = without_tensor_scale(a)
            a = Packed.unquantized(a.dequantize(torch.bfloat16 if fits else torch.float32))
        else:
            a_scale = a.scales
        operands = (a.codes, a.spec.element, b.codes, b.spec.element, a_scale)
        if not b.spec.block and offsets is None:
            return ops.decoding_matmul(*operands, b.scales, bias, dtype, fits)
        b, b_scale = without_tensor_scale(b)
        _, scales, _, spec, _ = _with_tuned_blocks(b) if b.spec.block else b
        blocks = (scales, spec.scale, spec.block or _STEP, spec.layout, spec.height)
        return ops.decoding_matmul(*operands, b_scale, bias, dtype, fits, *blocks, offsets)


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
