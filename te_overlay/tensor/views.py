"""Which views of a tensor are views of its buffers too.

A view is kept as the steps that lead to it from the whole tensor. Where they keep blocks whole,
the same steps lead to its codes and scales. Any other view takes them on the decoded values.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_overlay.tensor.packed import Packed
from te_overlay.tensor.spec import ceil_div

aten = torch.ops.aten


class Step(NamedTuple):
    operator: Callable[..., Tensor]
    arguments: tuple[object, ...]


# From a matrix to its transpose, as F.linear takes it in every call.
TURN = (Step(aten.permute.default, ([1, 0],)),)


def replay(steps: Sequence[Step], whole: Tensor) -> Tensor:
    for operator, arguments in steps:
        whole = operator(whole, *arguments)
    return whole


def follow(steps: Sequence[Step], whole: Packed) -> Packed | None:
    """The buffers of a view, or None if it cuts through blocks."""
    if not whole.spec.block:
        codes = replay(steps, whole.codes)
        return Packed(codes, whole.scales, whole.overall, whole.spec, codes.shape)
    part: Packed | None = whole
    for operator, arguments in steps:
        if part is None or operator not in _RULES:
            return None
        part = _RULES[operator](part, *arguments)
    return part


def transposed(packed: Packed) -> Packed:
    """With the last two axes swapped."""
    rank = len(packed.shape)
    if packed.spec.block and packed.spec.axis >= -2:
        return packed.moved_axis(packed.spec.height_axis)
    if packed.spec.block:
        return _permute(packed, [*range(rank - 2), rank - 1, rank - 2]) or packed
    codes = packed.codes.mT
    return Packed(codes, packed.scales, packed.overall, packed.spec, codes.shape)


def reshaped(packed: Packed, shape: Sequence[int]) -> Packed | None:
    """The blocked axis, and the other axis of a block, must stay as they are."""
    spec, old = packed.spec, packed.shape
    if not spec.block:
        return Packed(packed.codes.reshape(shape), packed.scales, packed.overall, spec, shape)
    after = math.prod(old[len(old) + spec.axis + 1 :])
    axes = [
        axis
        for axis in (spec.axis, *range(-1, -len(shape) - 1, -1))
        if -axis <= len(shape)
        and shape[axis] == old[spec.axis]
        and math.prod(shape[len(shape) + axis + 1 :]) == after
    ]
    if not axes or (spec.height > 1 and tuple(shape[-2:]) != tuple(old[-2:])):
        return None
    spec = spec._replace(axis=axes[0])
    codes_shape, scales_shape = spec.buffer_shapes(shape)
    if math.prod(codes_shape) != packed.codes.numel():  # Only an empty tensor can differ.
        return None
    codes, scales = packed.codes.reshape(codes_shape), packed.block_scales.reshape(scales_shape)
    return Packed(codes, scales, packed.overall, spec, shape)


def narrowed(packed: Packed, axis: int, start: int, end: int, step: int = 1) -> Packed | None:
    """For an axis that counts from the end, and bounds that lie within it."""
    spec, shape = packed.spec, list(packed.shape)
    is_all = (start, end, step) == (0, shape[axis], 1)
    side = spec.block if axis == spec.axis else spec.height if axis == spec.height_axis else 1
    is_aligned = step == 1 and start % side == 0 and (end % side == 0 or end == shape[axis])
    shape[axis] = ceil_div(end - start, step)
    if is_all or not spec.block:
        codes = aten.slice(packed.codes, axis, start, end, step) if not is_all else packed.codes
        return Packed(codes, packed.scales, packed.overall, spec, shape)
    if (side > 1 and not is_aligned) or (axis == spec.axis and spec.bits < 8 and side % 4):
        return None
    packed = packed.with_layout("plain")
    first, last = (spec.codes_in(start), spec.codes_in(end)) if axis == spec.axis else (start, end)
    codes = aten.slice(packed.codes, axis, first, last, step)
    scales = aten.slice(packed.scales, axis, start // side, ceil_div(end, side), step)
    return Packed(codes, scales, packed.overall, packed.spec, shape)


def _slice(packed: Packed, dim: int, start: int, end: int, step: int) -> Packed | None:
    return narrowed(packed, dim - len(packed.shape), start, end, step)


def _select(packed: Packed, dim: int, index: int) -> Packed | None:
    axis = dim - len(packed.shape)
    if axis == packed.spec.axis or (packed.spec.height > 1 and axis >= -2):
        return None
    packed, shape = packed.with_layout("plain"), [*packed.shape[:dim], *packed.shape[dim + 1 :]]
    spec = packed.spec._replace(axis=packed.spec.axis + (axis > packed.spec.axis))
    codes, scales = packed.codes.select(dim, index), packed.block_scales.select(dim, index)
    return Packed(codes, scales, packed.overall, spec, shape)


def _permute(packed: Packed, order: list[int]) -> Packed | None:
    rank = len(order)
    blocked = rank + packed.spec.axis
    axis, others = order.index(blocked) - rank, [dim for dim in order if dim != blocked]
    if packed.spec.height > 1 and min(order[-2:]) != rank - 2:
        return None
    if others == sorted(others):
        return packed.moved_axis(axis)
    packed = packed.with_layout("plain")
    codes, scales = packed.codes.permute(order), packed.block_scales.permute(order)
    shape = [packed.shape[dim] for dim in order]
    return Packed(codes, scales, packed.overall, packed.spec._replace(axis=axis), shape)


def _expand(packed: Packed, shape: list[int]) -> Packed | None:
    if list(packed.shape) == shape:
        return packed
    blocked = (-1, -2) if packed.spec.height > 1 else (packed.spec.axis,)
    if any(shape[axis] != packed.shape[axis] for axis in blocked):
        return None
    packed = packed.with_layout("plain")
    codes_shape, scales_shape = packed.spec.buffer_shapes(shape)
    codes, scales = packed.codes.expand(codes_shape), packed.block_scales.expand(scales_shape)
    return Packed(codes, scales, packed.overall, packed.spec, shape)


_RULES: dict[Callable[..., Tensor], Callable[..., Packed | None]] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.permute.default: _permute,
    aten.view.default: reshaped,
    aten.expand.default: _expand,
}

_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}


def steps_of(
    operator: Callable[..., Tensor], shape: Sequence[int], arguments: tuple, views: list[Tensor]
) -> list[Step]:
    """One step to each of an operator's `views`, by one of the few operators that have rules."""
    rank = max(len(shape), 1)
    if operator in _RESHAPES or operator is aten.expand.default:
        kind = operator if operator is aten.expand.default else aten.view.default
        return [Step(kind, (list(views[0].shape),))]
    if operator in (aten.t.default, aten.transpose.int) and shape:
        order, (i, j) = list(range(rank)), arguments or (0, -1)
        order[i], order[j] = order[j], order[i]
        return [Step(aten.permute.default, (order,))]
    if operator is aten.permute.default:
        return [Step(operator, ([dim % rank for dim in arguments[0]],))]
    if operator is aten.select.int:
        return [Step(operator, (arguments[0] % rank, arguments[1]))]
    if operator is aten.unbind.int:
        dim = arguments[0] % rank if arguments else 0
        return [Step(aten.select.int, (dim, index)) for index in range(len(views))]
    if operator is aten.slice.Tensor:
        dim, start, _, step = arguments + (0, None, None, 1)[len(arguments) :]
        start = min(max((start or 0) + (shape[dim] if (start or 0) < 0 else 0), 0), shape[dim])
        end = min(start + views[0].shape[dim] * step, shape[dim])
        return [Step(operator, (dim % rank, start, end, step))]
    if operator in _SPLITS:
        dim, steps, start = arguments[1] % rank if arguments[1:] else 0, [], 0
        for view in views:
            steps.append(Step(aten.slice.Tensor, (dim, start, start + view.shape[dim], 1)))
            start += view.shape[dim]
        return steps
    return [Step(operator, arguments)]
