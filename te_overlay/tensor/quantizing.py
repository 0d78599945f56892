"""From values to blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.kernels import ops
from te_overlay.tensor import layouts
from te_overlay.tensor.packed import Packed, span_of
from te_overlay.tensor.spec import Spec

# Rows are padded to whole blocks, so a block that is far longer than its axis only wastes memory.
MAX_BLOCK = 1 << 16

Device = torch.device | str | int | None


class Options(NamedTuple):
    seeds: Tensor | None = None  # Two of them turn stochastic rounding on.
    amax: Tensor | None = None  # For a two-level format, in place of the tensor's own.
    least_amax: float = 0.0  # of a block with a float32 scale


USUAL = Options()


def empty(shape: Sequence[int], spec: Spec, device: Device) -> Packed:
    """Uninitialised buffers, which lie as the kernels write them."""
    turned = list(shape)
    turned.append(turned.pop(spec.axis))
    return _empty_rows(turned, spec._replace(axis=-1), device).moved_axis(spec.axis)


def _check_block(shape: Sequence[int], spec: Spec) -> None:
    for side, axis in ((spec.block, spec.axis), (spec.height, spec.height_axis)):
        if side > MAX_BLOCK and side > shape[axis]:
            raise ValueError(
                f"a block's side is at most {MAX_BLOCK}, or the length of its axis, not {side}"
            )


def _empty_rows(shape: Sequence[int], spec: Spec, device: Device) -> Packed:
    _check_block(shape, spec)
    codes_shape, scales_shape = spec.buffer_shapes(shape)
    codes = torch.empty(codes_shape, dtype=formats.BY_NAME[spec.element].storage, device=device)
    scales = codes.new_empty(scales_shape, dtype=formats.SCALES[spec.scale].storage)
    overall = codes.new_empty((), dtype=torch.float32) if spec.overall else None
    return Packed(codes, scales, overall, spec, shape)


def quantize(source: Packed, spec: Spec, options: Options = USUAL) -> Packed:
    return _quantize(source, spec, options, False)[0]


def quantize_both(source: Packed, spec: Spec, options: Options = USUAL) -> Sequence[Packed]:
    """Packed along the last axis as `spec` says, and along the one before it."""
    if spec.height not in (1, spec.block):
        turned = spec._replace(block=spec.height, height=spec.block, axis=-2)
        return quantize(source, spec, options), quantize(source, turned, options)
    return _quantize(source, spec, options, True)


def _quantize(source: Packed, spec: Spec, options: Options, both: bool) -> Sequence[Packed]:
    element, block, height, scale, layout, axis, rounding, has_overall = spec
    if layout not in formats.SCALE_TILES:
        layouts.padded_shape((0, 0), layout)  # Refuses an unknown one before any work.
        plain = _quantize(source, spec._replace(layout="plain"), options, both)
        return [each.with_layout(layout) for each in plain]
    source = _readable(source)
    values, unscale, _, stored, shape = source
    if block > MAX_BLOCK or height > MAX_BLOCK:
        _check_block(shape, spec)
    amax = _amax_for(source, spec, options.amax) if has_overall else None
    if options is USUAL and unscale is amax is None and height == 1:
        parts = ops.mx_quantize(
            values, stored.element, element, scale, block, rounding, layout, axis, both
        )
    else:
        parts = ops.mx_quantize(
            values, stored.element, element, scale, block, rounding, layout, axis, both, height,
            unscale, amax, options.seeds, options.least_amax,
        )  # fmt: skip
    overall = _overall(spec, amax, values) if has_overall else None
    first = Packed(parts[0], parts[1], overall, spec, shape)
    if not both:
        return (first,)
    overall = overall if overall is None else overall.clone()
    return first, Packed(parts[2], parts[3], overall, spec.along(-2), shape)


def _describe(
    input: Tensor, source: str, element: str, scale: str = "e8m0", block: int = 32,
    rounding: str = "rceil", layout: str = "plain", axis: int = -1, both: bool = False,
    height: int = 1, *others: object,
) -> list[Tensor]:  # fmt: skip
    specs = [Spec(element, block, height, scale, layout, each) for each in (axis, -2)[: 1 + both]]
    return [part for spec in specs for part in empty(input.shape, spec, input.device).buffers()]


ops.describe_results("mx_quantize", _describe)


def quantize_into(source: Packed, outputs: Sequence[Packed], skip: Tensor | None = None) -> None:
    """Fills each output, as its own spec says, unless `skip` holds 1.0."""
    source, specs = _readable(source), [output.spec for output in outputs]
    is_pair = (
        len(specs) == 2
        and (specs[0].axis, specs[1]) == (-1, specs[0]._replace(axis=-2))
        and specs[0].height in (1, specs[0].block)
    )
    for group in [outputs] if is_pair else [(output,) for output in outputs]:
        values = source.codes.movedim(group[0].spec.axis, -1)
        rows = [output.moved_axis(-1) for output in group]
        _fill(source, values, rows, skip)


def _readable(source: Packed) -> Packed:
    return Packed.unquantized(source.dequantize()) if source.spec.block else source


def _amax_for(source: Packed, spec: Spec, given: Tensor | None = None) -> Tensor | None:
    """Other scales than these span float32 by themselves."""
    if not spec.overall or spec.scale not in ("e4m3", "e5m3"):
        return None
    return finite_amax(source) if given is None else given


def _fill(source: Packed, values: Tensor, outputs: list[Packed], skip: Tensor | None) -> None:
    """The first output takes `values`, and a second one its transpose. Blocks run along rows."""
    spec = outputs[0].spec
    amax, is_dense = _amax_for(source, spec), all(map(Packed.is_dense, outputs))

    # The kernels write dense buffers in their own layouts. Any others are copied afterwards.
    written, layout = outputs, spec.layout
    if not (is_dense and layouts.is_built_in(layout)):
        layout = "plain"
        plain = spec._replace(layout=layout)
        written = [_empty_rows(output.shape, plain, values.device) for output in outputs]
    second = written[1][:2] if len(written) > 1 else (None, None)
    ops.mx_quantize_into(
        values, source.spec.element, spec.element, spec.scale, spec.block, spec.rounding, layout,
        *written[0][:2], *second, source.scales, amax, None, skip, spec.height,
    )  # fmt: skip

    if written is not outputs:
        for output, result in zip(outputs, written, strict=True):
            copy_unless(result.codes, output.codes, skip)
            copy_unless(result.with_layout(spec.layout).block_scales, output.block_scales, skip)
    for output in outputs if spec.overall else ():
        assert output.overall is not None
        copy_unless(_overall(spec, amax, values).view(output.overall.shape), output.overall, skip)


def copy_unless(source: Tensor, target: Tensor, skip: Tensor | None) -> None:
    """Unless `skip` holds 1.0, which the host does not read."""
    if target.itemsize == 1:
        ops.copy_bytes(source, target, None, skip)
    elif skip is None or skip.numel() == 0:
        target.copy_(source)
    else:
        target.copy_(torch.where(skip.reshape(()) == 1, target, source))


def finite_amax(source: Packed) -> Tensor:
    """So that a NaN or an infinity spoils only its own block."""
    amax = source.codes.new_zeros((), dtype=torch.float32)
    ops.measure(source.codes, source.spec.element, amax, True)
    return amax if source.scales is None else amax * source.scales.abs().reshape(())


def _overall(spec: Spec, amax: Tensor | None, like: Tensor) -> Tensor:
    if amax is None:
        return like.new_ones((), dtype=torch.float32)
    if spec.overall == "amax":
        return amax
    multiplier = (amax / span_of(spec)).clamp(min=2.0**-108)
    return multiplier if spec.overall == "multiplier" else multiplier.reciprocal()
