"""The one cast behind all of TE 1.x's spellings of it."""

import enum
from collections.abc import Sequence
from typing import Final, NamedTuple

import torch
from torch import Tensor

from te_overlay import formats, mx
from te_overlay.kernels import casts, ops
from te_overlay.overrides.te.te1 import mx_buffers
from te_overlay.overrides.te.types import (
    AnyDType,
    format_of_te,
    fp8_format_of_te,
)
from te_overlay.scaling import Dtypes, ScalingMeta, ScalingTensor
from te_overlay.scaling.dtypes import format_of
from te_overlay.scaling.operands import (
    AnyTensor,
    ScalingTensorLike,
    is_scaling_tensor,
    real_values,
)
from te_overlay.tensor import is_plain


class _New(enum.Enum):
    NEW = "new"


NEW: Final = _New.NEW

Codes = Tensor | None
Buffer = Tensor | _New | None  # NEW asks for one to be allocated. None means that it is not wanted.


class Slots(NamedTuple):
    """TE's three scalars, each an element of a longer tensor."""

    scale: torch.Tensor | None
    amax: torch.Tensor | None
    scale_inv: torch.Tensor | None
    scale_index: int = 0
    amax_index: int = 0
    scale_inv_index: int = 0


def cast(
    inp: AnyTensor,
    otype: AnyDType,
    slots: Slots,
    output: Buffer,
    transposed: Buffer = None,
    noop: Tensor | None = None,
) -> tuple[Codes, Codes]:
    """Fills and returns the two buffers, with TE's effects on amax and scale_inv."""
    if isinstance(output, mx.MXTensor) or isinstance(transposed, mx.MXTensor):
        return _cast_to_mx(inp, otype, output, transposed, noop)
    source = inp if is_plain(inp) or is_scaling_tensor(inp) else _stand_in(inp, slots)
    if slots.scale_inv is None:
        raise ValueError("a cast needs scale_inv, or a meta that holds it")
    values = source if isinstance(source, Tensor) else source.value
    if slots.scale_inv.is_cpu is values.is_cpu:
        return _cast(source, otype, slots, output, transposed, noop)

    # ScalingMeta puts its tensors on the GPU even when the input will be on the CPU.
    scale, amax, scale_inv = (x if x is None else x.to(values.device) for x in slots[:3])
    results = _cast(
        source, otype, Slots(scale, amax, scale_inv, *slots[3:]), output, transposed, noop
    )
    for original, updated in ((slots.amax, amax), (slots.scale_inv, scale_inv)):
        if original is not None and updated is not None:
            original.copy_(updated)
    return results


def cast_many(
    inputs: Sequence[AnyTensor], otype: AnyDType, jobs: Sequence[tuple[Slots, Buffer, Buffer]]
) -> list[tuple[Codes, Codes]]:
    """`cast` for each input. Nothing is written if any entry is refused."""
    pairs = list(zip(inputs, jobs, strict=True))
    if pairs and all(_is_usual(inp, inputs[0], *job) for inp, job in pairs):
        prepared = [_prepared(inp, *job) for inp, job in pairs]  # type: ignore[arg-type]
        codes = [list(each) for each in zip(*(views for _, views in prepared), strict=True)]
        scalars = [[slots[at] for slots, _, _ in jobs] for at in range(3)]
        indices = [index for slots, _, _ in jobs for index in slots[3:]]
        ops.cast_many(list(inputs), fp8_format_of_te(otype).name, *codes, *scalars, indices)
        return [results for results, _ in prepared]

    # A rehearsal with the no-op flag set finds a bad entry before a good one is written.
    for inp, (slots, *buffers) in pairs[1:]:
        aliases = [each.detach() if isinstance(each, Tensor) else each for each in buffers]
        skip = torch.ones(1, dtype=torch.float32, device=getattr(inp, "device", None))
        cast(inp, otype, slots, aliases[0], aliases[1], skip)
    return [cast(inp, otype, *job) for inp, job in pairs]


def _is_usual(inp: AnyTensor, first: AnyTensor, slots: Slots, *buffers: Buffer) -> bool:
    """Whether it has only plain tensors, on the first input's device."""
    tensors = (first, inp, *slots[:3], *(each for each in buffers if each is not NEW))
    return all(is_plain(each) and each.device == first.device for each in tensors)


def _stand_in(inp: AnyTensor, slots: Slots) -> AnyTensor:
    """An MXTensor's values take TE's scale, or else the one that a ScalingTensor would get."""
    values = real_values(inp, torch.float32).detach()
    if slots.scale is not None:
        return values
    return ScalingTensor(values, ScalingMeta(Dtypes.kfloat32, device=values.device))


def _cast_to_mx(
    inp: AnyTensor, otype: AnyDType, output: Buffer, transposed: Buffer, noop: Tensor | None
) -> tuple[Codes, Codes]:
    """MX data carries its own scales, so TE's three scalars play no part."""
    rows = mx_buffers.counterpart(transposed, inp.shape) if output is NEW else output
    columns = mx_buffers.counterpart(output, inp.shape[::-1]) if transposed is NEW else transposed
    mx_buffers.fill(inp, format_of_te(otype), rows, columns, noop)
    return rows, columns


def _cast(
    inp: AnyTensor,
    otype: AnyDType,
    slots: Slots,
    output: Buffer,
    transposed: Buffer,
    noop: Tensor | None,
) -> tuple[Codes, Codes]:
    if not is_plain(inp):
        assert is_scaling_tensor(inp)
        return _cast_scaled(inp, otype, slots, output, transposed, noop)
    results, views = _prepared(inp, slots, output, transposed)
    ops.cast(inp, fp8_format_of_te(otype).name, *views, *slots, noop)
    return results


def _prepared(
    inp: Tensor, slots: Slots, output: Buffer, transposed: Buffer
) -> tuple[tuple[Codes, Codes], tuple[Codes, Codes]]:
    """The two buffers as the caller gets them, and as the operator does."""
    if slots.scale is None or slots.amax is None:
        raise ValueError("scale and amax may be None only when the input is a ScalingTensor")
    codes = codes_t = None
    if output is NEW:
        output = codes = casts.empty_codes(inp)
    elif output is not None:
        codes = _viewed(output, inp.shape)
    if transposed is NEW:
        transposed = codes_t = casts.empty_transposed_codes(inp)
    elif transposed is not None:
        codes_t = _viewed(transposed, casts.transposed_shape(inp))
    return (output, transposed), (codes, codes_t)


def _viewed(buffer: Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """TE ignores a buffer's shape, so a flat one will do. The operator refuses other misfits."""
    if not is_plain(buffer):
        raise TypeError(f"an output buffer must be a plain tensor, not {type(buffer).__name__}")
    if buffer.shape != shape and buffer.is_contiguous():
        return buffer.view(shape) if buffer.numel() == torch.Size(shape).numel() else buffer
    return buffer


def _cast_scaled(
    inp: ScalingTensorLike,
    otype: AnyDType,
    slots: Slots,
    output: Buffer,
    transposed: Buffer,
    noop: Tensor | None,
) -> tuple[Codes, Codes]:
    """The input's own amax decides the scale, as in MS-AMP. TE's `scale` plays no part."""
    value, meta, target = inp.value, inp.meta, format_of_te(otype)
    codes = _fitting(output, value, value.shape, target)
    codes_t = None
    if transposed is not None:
        codes_t = _fitting(transposed, value, casts.transposed_shape(value), target)
    amax = slots.amax if slots.amax is not None and slots.amax.numel() else None
    ops.cast_dynamic(
        value, format_of(meta.qtype).name, target.name, codes, codes_t, meta.scale_inv, meta.amax,
        None, amax, slots.scale_inv, True, slots.amax_index, slots.scale_inv_index, noop,
    )  # fmt: skip
    return _rebound(output, codes), _rebound(transposed, codes_t)


def _fitting(
    buffer: Buffer, value: torch.Tensor, shape: tuple[int, ...], target: formats.Format
) -> Codes:
    """As much of `buffer` as can be kept: itself, else its memory, else nothing."""
    if buffer is None:
        return None
    dtypes = (torch.uint8, torch.int8, target.dtype) if target.bits == 8 else (target.dtype,)
    if buffer is not NEW:
        buffer = _viewed(buffer, shape)
        if buffer.shape == shape and buffer.dtype in dtypes and buffer.device == value.device:
            return buffer
        if buffer.requires_grad:
            raise ValueError("an output buffer that requires gradients cannot be rebound")
    return value.new_empty(size=shape, dtype=dtypes[0])


def _rebound(buffer: Buffer, codes: Codes) -> Codes:
    if buffer is NEW or buffer is None or buffer is codes:
        return codes
    _rebind(buffer, codes)
    return buffer


def _rebind(buffer: torch.Tensor, codes: Codes) -> None:
    if torch.compiler.is_compiling():
        # A compiled graph cannot change its input's dtype or shape, so this step leaves it.
        torch.compiler.disable(setattr)(buffer, "data", codes)
    else:
        buffer.data = codes  # type: ignore[assignment]


def bias_gradient(grad_output: AnyTensor) -> torch.Tensor:
    return real_values(grad_output).detach().sum(0)
