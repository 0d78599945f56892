"""From tensors and ScalingTensors to MX tensors."""

from typing import Any

import torch
from torch import Tensor

from te_overlay.kernels import ops
from te_overlay.mx import block_format, layouts
from te_overlay.mx.block_format import BlockFormat, Element
from te_overlay.mx.operands import Source, source_of
from te_overlay.mx.tensor import MXTensor, allocate, normalized_axis


def quantize(
    x: Any,
    element: Element,
    *,
    block: int | None = None,
    scale: str | None = None,
    axis: int = -1,
    rounding: str | None = None,
    layout: str = "plain",
    two_level: bool | None = None,
    square: bool | None = None,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
) -> MXTensor:
    """`x` in blocks along `axis`. By default block=32, scale="e8m0" and rounding="rceil".

    `element` may also be "nvfp4" or a BlockFormat, which set other defaults. `stochastic` rounds
    the elements at random, drawing from `generator` or from torch's own.
    """
    format = block_format.resolve(
        element, block=block, scale=scale, rounding=rounding, two_level=two_level, square=square
    )
    source = source_of(x)
    values = _blocked_last(source.values, axis, format)
    result = allocate(values.shape, format, layout, values.device, source.dtype)
    _fill(source, values, [result], seeds=_seeds(values, stochastic, generator))
    return result if values is source.values else result.move_axis(axis)


def quantize_both(
    x: Any,
    element: Element,
    *,
    layout: str = "plain",
    stochastic: bool = False,
    generator: torch.Generator | None = None,
    **format_options: Any,
) -> tuple[MXTensor, MXTensor]:
    """`quantize` along the last axis and along the one before it, from one read of `x`."""
    format, source = block_format.resolve(element, **format_options), source_of(x)
    values = source.values
    shapes = (values.shape, _blocked_last(values, -2, format).shape)
    outputs = [allocate(shape, format, layout, values.device, source.dtype) for shape in shapes]
    _fill(source, values, outputs, seeds=_seeds(values, stochastic, generator))
    return outputs[0], outputs[1].move_axis(-2)


def quantize_into(x: Any, *outputs: MXTensor, skip: Tensor | None = None) -> None:
    """Fills each output, in its own format, axis and layout, unless `skip` holds 1.0."""
    source = source_of(x)
    for output in outputs:
        output.check()
        if output.shape != source.values.shape or output.device != source.values.device:
            raise ValueError(
                f"cannot quantize a tensor of shape {tuple(source.values.shape)} on "
                f"{source.values.device} into {output}"
            )
    last = source.values.ndim - 1
    kinds = {(output.format, output.layout) for output in outputs}
    is_pair = len(kinds) == 1 and [output.axis for output in outputs] == [last, last - 1]
    for group in [outputs] if is_pair else [(output,) for output in outputs]:
        values = _blocked_last(source.values, group[0].axis, group[0].format)
        rows = [output.blocked_last() for output in group]
        _fill(source, values, rows, skip=skip, is_dense=all(map(MXTensor.is_contiguous, rows)))


def _blocked_last(values: Tensor, axis: int, format: BlockFormat) -> Tensor:
    ndim = values.ndim
    axis = normalized_axis(axis, ndim)
    if format.square and (ndim < 2 or axis < ndim - 2):
        raise ValueError("square blocks lie in the last two axes")
    return values if axis == ndim - 1 else values.movedim(axis, -1)


def _seeds(values: Tensor, stochastic: bool, generator: torch.Generator | None) -> Tensor | None:
    if not stochastic:
        if generator is not None:
            raise ValueError("a generator is only used with stochastic=True")
        return None
    if generator is None:
        return torch.randint(2**62, (2,), device=values.device)
    seeds = torch.randint(2**62, (2,), generator=generator, device=generator.device)
    return seeds.to(values.device)


def _fill(
    source: Source,
    values: Tensor,
    outputs: list[MXTensor],
    seeds: Tensor | None = None,
    skip: Tensor | None = None,
    is_dense: bool = True,
) -> None:
    """The first output takes `values`, and a second one its transpose. Blocks run along rows."""
    format, layout = outputs[0].format, outputs[0].layout
    amax = _tensor_amax(source) if format.two_level else None

    # The kernels write dense buffers in their own layouts. Any others are copied afterwards.
    written = outputs
    if format.square or not (is_dense and layouts.is_built_in(layout)):
        layout = "plain"
        written = [allocate(out.shape, format, layout, out.device, out.dtype) for out in outputs]
    codes, scales = written[0].codes, written[0].scales
    codes_t, scales_t = (written[1].codes, written[1].scales) if written[1:] else (None, None)
    how = (source.format, format.element, format.scale, format.block, format.rounding, layout)

    if format.square:
        ops.mx_quantize(values, *how, None, scales, None, scales_t, source.scale_inv, amax)
        for out in written:
            _share_scales_in_squares(out.scales, format.block)
    rare = (source.scale_inv, amax, seeds, skip, format.square)
    ops.mx_quantize(values, *how, codes, scales, codes_t, scales_t, *rare)

    if written is not outputs:
        for output, result in zip(outputs, written, strict=True):
            ops.copy_bytes(result.codes, output.codes, None, skip)
            ops.copy_bytes(result.with_layout(output.layout).scales, output.scales, None, skip)
    if amax is not None:
        for output in outputs:
            ops.copy_bytes(_bytes_of(amax), _bytes_of(output.tensor_amax), None, skip)


def _bytes_of(scalar: Any) -> Tensor:
    return scalar.view(1).view(torch.uint8)


def _tensor_amax(source: Source) -> Tensor:
    """Of the finite values, so that a NaN or an infinity spoils only its own block."""
    amax = source.values.new_zeros((), dtype=torch.float32)
    ops.measure(source.values, source.format, amax, True)
    return amax if source.scale_inv is None else amax * source.scale_inv.abs().reshape(())


def _share_scales_in_squares(scales: Tensor, block: int) -> None:
    """A larger amax never gets a smaller code, so a square's code is the largest of its rows'."""
    rows = scales.shape[-2]
    padded = torch.nn.functional.pad(scales, (0, 0, 0, -rows % block))
    largest = padded.unflatten(-2, (padded.shape[-2] // block, block)).amax(-2)
    scales.copy_(largest.repeat_interleave(block, -2)[..., :rows, :])
