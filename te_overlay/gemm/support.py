"""Whether a device runs a scaled matmul natively, and what would mend it if not."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from te_overlay import hardware
from te_overlay.hardware import Gemm, Operand
from te_overlay.padding import plans


class Support(NamedTuple):
    reasons: tuple[str, ...]  # Everything that stands in the way.
    pad: tuple[int, int, int]  # What to add to M, K and N.
    gemm: Gemm | None  # The GEMM that would take it: padded, and one batch at a time.

    @property
    def supported(self) -> bool:
        return not self.reasons

    def __bool__(self) -> bool:
        return self.supported


def shape_faults(a_shape: Sequence[int], b_shape: Sequence[int]) -> list[str]:
    """Why no device could multiply these."""
    if len(a_shape) == len(b_shape) == 2 and a_shape[1] == b_shape[0]:
        return []
    if len(a_shape) < 2 or len(b_shape) < 2:
        return [
            f"both operands need two axes or more, unlike {tuple(a_shape)} and {tuple(b_shape)}"
        ]
    faults = []
    if a_shape[-1] != b_shape[-2]:
        faults.append(f"the operands disagree on K: {a_shape[-1]} and {b_shape[-2]}")
    batches = zip(reversed(a_shape[:-2]), reversed(b_shape[:-2]), strict=False)
    if any(left != right and left != 1 and right != 1 for left, right in batches):
        faults.append(
            f"the batches {tuple(a_shape[:-2])} and {tuple(b_shape[:-2])} do not broadcast"
        )
    return faults


def no_gemm(target: str, a: Operand, b: Operand) -> str:
    names = ", ".join(each.name for each in hardware.gemms_of(target)) or "none"
    return f"{target} has no GEMM for {a} x {b}; its scaled GEMMs are: {names}"


def check(
    a_shape: Sequence[int], b_shape: Sequence[int], a: Operand, b: Operand, target: str
) -> Support:
    reasons, gemm = shape_faults(a_shape, b_shape), hardware.gemm_for(target, a, b)
    if gemm is None:
        reasons.append(no_gemm(target, a, b))
    # Without a GEMM for these types, the shape is held against one with scales of the same kind.
    alike = (
        g for g in hardware.gemms_of(target) if _kind(*g.scalings) == _kind(a.scaling, b.scaling)
    )
    rules = gemm or next(alike, None)
    if rules is None or len(a_shape) < 2 or len(b_shape) < 2:
        return Support(tuple(reasons), (0, 0, 0), None)

    batch = max(math.prod(a_shape[:-2]), math.prod(b_shape[:-2]))
    if batch != 1:
        reasons.append(f"the batch is {batch}, and {target} takes one matrix at a time")
    found = plans.to_tile((a_shape[-2], a_shape[-1], b_shape[-1]), rules.tile)
    for name, size, step, extra in zip("MKN", found.sizes, rules.tile, found.pad, strict=True):
        if extra:
            reasons.append(f"{name} is {size}, not a multiple of {step}; pad it to {size + extra}")
    return Support(tuple(reasons), found.pad, gemm)


def _kind(*scalings: hardware.Scaling) -> set[bool]:
    return {scaling.scale == "float32" for scaling in scalings if scaling.block}
