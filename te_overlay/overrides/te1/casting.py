"""The one cast behind all of TE 1.x's spellings of it."""

from typing import Any, NamedTuple

import torch

from te_overlay import formats, mx
from te_overlay.kernels import casts, ops
from te_overlay.mx.operands import is_plain, plain_values
from te_overlay.overrides.te1 import mx_buffers
from te_overlay.overrides.te1.types import format_of_te, fp8_format_of_te
from te_overlay.scaling import Dtypes, ScalingMeta, ScalingTensor
from te_overlay.scaling.dtypes import format_of
from te_overlay.scaling.tensor import is_scaling_tensor

# As an output buffer: allocate one. None means that the output is not wanted.
NEW = "new"

Codes = torch.Tensor | None


class Slots(NamedTuple):
    """TE's three scalars, each an element of a longer tensor."""

    scale: torch.Tensor | None
    amax: torch.Tensor | None
    scale_inv: torch.Tensor | None
    scale_index: int = 0
    amax_index: int = 0
    scale_inv_index: int = 0


def cast(
    inp: Any, otype: Any, slots: Slots, output: Any, transposed: Any = None, noop: Any = None
) -> tuple[Any, Any]:
    """Fills and returns the two buffers, with TE's effects on amax and scale_inv."""
    if isinstance(output, mx.MXTensor) or isinstance(transposed, mx.MXTensor):
        return _cast_to_mx(inp, otype, output, transposed, noop)
    if isinstance(inp, mx.MXTensor):
        # Its values take TE's scale, or without one, the scale that a ScalingTensor would get.
        inp = inp.dequantize(torch.float32)
        if slots.scale is None:
            inp = ScalingTensor(inp, ScalingMeta(Dtypes.kfloat32, device=inp.device))
    if is_plain(inp):
        values, route = inp, _cast_plain
    elif is_scaling_tensor(inp):
        values, route = inp.value, _cast_scaled
    else:
        kind = type(inp).__name__
        raise TypeError(f"the input must be a tensor, ScalingTensor or MXTensor, not {kind}")
    if slots.scale_inv is None:
        raise ValueError("a cast needs scale_inv, or a meta that holds it")
    if slots.scale_inv.is_cpu is values.is_cpu:
        return route(inp, otype, slots, output, transposed, noop)

    # ScalingMeta puts its tensors on the GPU even when the input will be on the CPU.
    scale, amax, scale_inv = (x if x is None else x.to(values.device) for x in slots[:3])
    results = route(inp, otype, Slots(scale, amax, scale_inv, *slots[3:]), output, transposed, noop)
    for original, updated in ((slots.amax, amax), (slots.scale_inv, scale_inv)):
        if original is not None and updated is not None:
            original.copy_(updated)
    return results


def _cast_to_mx(inp: Any, otype: Any, output: Any, transposed: Any, noop: Any) -> tuple[Any, Any]:
    """MX data carries its own scales, so TE's three scalars play no part."""
    if output is NEW:
        output = mx_buffers.counterpart(transposed, inp.shape)
    if transposed is NEW:
        transposed = mx_buffers.counterpart(output, inp.shape[::-1])
    mx_buffers.fill(inp, format_of_te(otype), output, transposed, noop)
    return output, transposed


def _cast_plain(
    inp: torch.Tensor, otype: Any, slots: Slots, output: Any, transposed: Any, noop: Any
) -> tuple[Any, Any]:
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
    ops.cast(inp, fp8_format_of_te(otype).name, codes, codes_t, *slots, noop)
    return output, transposed


def _viewed(buffer: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """TE ignores a buffer's shape, so a flat one will do. The operator refuses other misfits."""
    if not isinstance(buffer, torch.Tensor):
        raise TypeError(f"an output buffer must be a tensor, not {type(buffer).__name__}")
    if buffer.shape != shape and buffer.is_contiguous():
        return buffer.view(shape) if buffer.numel() == torch.Size(shape).numel() else buffer
    return buffer


def _cast_scaled(
    inp: Any, otype: Any, slots: Slots, output: Any, transposed: Any, noop: Any
) -> tuple[Any, Any]:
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
    buffer: Any, value: torch.Tensor, shape: tuple[int, ...], target: formats.Format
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


def _rebound(buffer: Any, codes: Codes) -> Any:
    if buffer is NEW or buffer is codes:
        return codes
    _rebind(buffer, codes)
    return buffer


def _rebind(buffer: torch.Tensor, codes: Any) -> None:
    if torch.compiler.is_compiling():
        # A compiled graph cannot change its input's dtype or shape, so this step leaves it.
        torch.compiler.disable(setattr)(buffer, "data", codes)
    else:
        buffer.data = codes


def bias_gradient(grad_output: Any) -> torch.Tensor:
    return plain_values(grad_output).detach().sum(0)
