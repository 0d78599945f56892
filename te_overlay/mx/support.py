"""Whether a device runs a scaled matmul natively, and what would mend it if not."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from te_overlay.mx import block_format
from te_overlay.padding import plans, targets
from te_overlay.padding.targets import Gemm, Operand

_UNQUANTIZED = ("float32", "float16", "bfloat16")


class Support(NamedTuple):
    reasons: tuple[str, ...]  # Everything that stands in the way.
    pad: tuple[int, int, int]  # What to add to M, K and N.
    gemm: Gemm | None  # The GEMM that would take it: padded, and one batch at a time.

    @property
    def supported(self) -> bool:
        return not self.reasons

    def __bool__(self) -> bool:
        return self.supported


def _operand(element: Any, block: int | None, scale: str | None) -> Operand:
    name = str(element).removeprefix("torch.")
    if name in _UNQUANTIZED:
        return Operand(name)
    if block == 0:
        return Operand(block_format.element_name(element))
    format = block_format.resolve(element, block=block, scale=scale)
    return Operand(format.element, format.block, format.scale)


def check_matmul(
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    element: Any,
    target: str | torch.device | None = None,
    *,
    block: int | None = None,
    scale: str | None = None,
) -> Support:
    """For [..., M, K] @ [..., K, N]. `element` is one type, or a pair; block=0 means per tensor.

    `target` is a device, by default the current one, or a name such as "hopper" or "gfx950".
    """
    pair = element if isinstance(element, tuple | list) else (element, element)
    a, b = (_operand(each, block, scale) for each in pair)
    return check(a_shape, b_shape, a, b, targets.resolve(target))


def shape_faults(a_shape: Sequence[int], b_shape: Sequence[int]) -> list[str]:
    """Why no device could multiply these."""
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


def check(
    a_shape: Sequence[int], b_shape: Sequence[int], a: Operand, b: Operand, target: str
) -> Support:
    reasons, gemm = shape_faults(a_shape, b_shape), targets.gemm_for(target, a, b)
    offered = targets.GEMMS.get(target, ())
    if gemm is None:
        names = ", ".join(each.name for each in offered) or "none"
        reasons.append(f"{target} has no GEMM for {a} x {b}; its scaled GEMMs are: {names}")
    # Without a GEMM for these types, the shape is held against the target's other block GEMMs.
    rules = gemm or next(
        (each for each in offered if bool(each.block) == bool(a.block or b.block)), None
    )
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
