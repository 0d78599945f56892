"""Gives each product to the first back end that supports it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_overlay import emulation, hardware
from te_overlay.gemm import decoded, native, support
from te_overlay.gemm.fused import FusedDecoding
from te_overlay.gemm.problem import BackEnd, Problem, along_k, operand_of
from te_overlay.padding import plans
from te_overlay.tensor import Packed, views

BACK_ENDS: list[BackEnd] = [
    native.ScaledMm(),
    FusedDecoding(),
    decoded.DecodedInPanels(),
    decoded.Decoded(),
]


class Route(NamedTuple):
    gemm: hardware.Gemm | None  # The native GEMM, if that is the route.
    pad: tuple[int, int, int]  # What it adds to M, K and N.
    dtype: torch.dtype | None  # Otherwise, the type that the operands are decoded to,
    reason: str  # and why.

    @property
    def native(self) -> bool:
        return self.gemm is not None


def problem_of(
    a: Packed, b: Packed, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = False
) -> Problem:
    """For a [..., M, K] and b [..., K, N]."""
    faults = support.shape_faults(a.shape, b.shape)
    if faults:
        raise ValueError("; ".join(faults))
    return _prepared(Problem(a, views.transposed(b), dtype, bias, fast))


def _prepared(problem: Problem) -> Problem:
    a, b, _, bias, _, _ = problem
    device = a.codes.device
    if b.codes.device != device:
        raise ValueError(f"the operands are on {device} and {b.device}")
    if bias is not None and (bias.shape != (b.shape[-2],) or bias.device != device):
        raise ValueError(
            f"the bias must have shape ({b.shape[-2]},) and be on {device}, "
            f"not {tuple(bias.shape)} on {bias.device}"
        )
    if (a.spec.axis, b.spec.axis) != (-1, -1) and hardware.gemms_on(device):
        return problem._replace(a=along_k(a), b=along_k(b))
    return problem


def _why_not_native(problem: Problem) -> str:
    if problem.a.spec.axis != -1 or problem.b.spec.axis != -1:
        return "an operand's blocks do not run along K"
    target = hardware.target_of(problem.device)
    return support.no_gemm(target, operand_of(problem.a), operand_of(problem.b))


def route_of(a: Packed, b: Packed, dtype: torch.dtype) -> Route:
    problem = problem_of(a, b, dtype)
    gemm = problem.native_gemm()
    if gemm is None:
        return Route(None, (0, 0, 0), decoded.working_dtype(problem), _why_not_native(problem))
    return Route(gemm, plans.to_tile(problem.sizes, gemm.tile).pad, None, "")


def run(problem: Problem, back_ends: Sequence[BackEnd], strict: bool = False) -> Tensor:
    for back_end in back_ends:
        if back_end.supports(problem):
            break
    is_news = back_end.emulates and emulation.wants_reason(strict)
    if is_news and problem.is_quantized and problem.native_gemm() is None:
        emulation.announce("scaled matmuls", _why_not_native(problem), strict)
    if not torch._C._is_any_autocast_enabled():
        return back_end.run(problem)
    with torch._C._DisableAutocast():
        return back_end.run(problem)


def linear(a: Packed, b: Packed, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """[M, K] @ [N, K].t() + bias, outside autograd, for a caller that has compared the shapes."""
    return run(_prepared(Problem(a, b, dtype, bias)), BACK_ENDS)


def matmul(
    a: Packed,
    b: Packed,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    strict: bool = False,
    fast_accumulation: bool = False,
) -> Tensor:
    """[..., M, K] @ [..., K, N] + bias, outside autograd."""
    problem = problem_of(a, b, dtype, bias, fast_accumulation)
    if len(a.shape) > 2 and len(b.shape) == 2:
        rows = views.reshaped(problem.a, (math.prod(a.shape[:-1]), a.shape[-1]))
        if rows is not None:
            product = run(problem._replace(a=rows), BACK_ENDS, strict)
            return product.view(*a.shape[:-1], b.shape[-1])
    return run(problem, BACK_ENDS, strict)
