"""Current scaling: the scale that takes a tensor's own amax to the top of an FP8 format."""

from collections.abc import Callable

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.formats import Format
from te_overlay.kernels import ops

_EXPONENT_BITS = 0x7F800000


def current_scale(
    x: Tensor,
    target: Format,
    power_of_two: bool = False,
    epsilon: float = 0.0,
    reduce_amax: Callable[[Tensor], object] | None = None,
) -> Tensor:
    """One float32. It is NaN if `x` holds an infinity, which saturation would otherwise hide."""
    amax = x.new_full((1,), epsilon, dtype=torch.float32)
    ops.measure(x, formats.of_dtype(x.dtype).name, amax)
    if reduce_amax is not None:
        reduce_amax(amax.nan_to_num_(nan=torch.inf, posinf=torch.inf))
    return scale_for(amax, target, power_of_two)


def scale_for(amax: Tensor, target: Format, power_of_two: bool) -> Tensor:
    # A tensor divided by a tensor is rounded once; a number divided by one is rounded twice.
    scale = (torch.full_like(amax, target.max) / amax).clamp_(max=formats.FLOAT32.max)
    if power_of_two:
        scale = (scale.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return torch.where(amax == 0, 1.0, scale) + amax * 0
