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
    skip: Tensor | None = None  # 1.0 leaves the outputs as they are.


_USUAL = Options()


def empty(shape: Sequence[int], spec: Spec, device: Device) -> Packed:
    """Uninitialised buffers, which lie as the kernels write them."""
    turned = list(shape)
    turned.append(turned.pop(spec.axis))
    return _empty_rows(turned, spec._replace(axis=-1), device).moved_axis(spec.axis)


def _empty_rows(shape: Sequence[int], spec: Spec, device: Device) -> Packed:
    if spec.block > MAX_BLOCK or spec.height > MAX_BLOCK:
        for side, size in zip((spec.block, spec.height), reversed(shape), strict=False):
            if side > max(size, MAX_BLOCK):
                raise ValueError(
                    f"a block's side is at most {MAX_BLOCK}, or the length of its axis, not {side}"
                )
    codes_shape, scales_shape = spec.buffer_shapes(shape)
    codes = torch.empty(codes_shape, dtype=formats.BY_NAME[spec.element].storage, device=device)
    scales = codes.new_empty(scales_shape, dtype=formats.SCALES[spec.scale].storage)
    overall = codes.new_empty((), dtype=torch.float32) if spec.overall else None
    return Packed(codes, scales, overall, spec, shape)


def quantize(source: Packed, spec: Spec, options: Options = _USUAL) -> Packed:
    source, axis = _readable(source), spec.axis
    values = source.codes
    if axis != -1:
        values, spec = values.movedim(axis, -1), spec._replace(axis=-1)
    rows = _empty_rows(values.shape, spec, values.device)
    _fill(source, values, [rows], options)
    return rows if axis == -1 else rows.moved_axis(axis)


def quantize_both(source: Packed, spec: Spec, options: Options = _USUAL) -> tuple[Packed, Packed]:
    """Packed along the last axis as `spec` says, and along the one before it."""
    if spec.height not in (1, spec.block):
        turned = spec._replace(block=spec.height, height=spec.block, axis=-2)
        return quantize(source, spec, options), quantize(source, turned, options)
    source = _readable(source)
    values = source.codes
    *leading, rows, columns = shape = values.shape
    pair = [_empty_rows(each, spec, values.device) for each in (shape, (*leading, columns, rows))]
    _fill(source, values, pair, options)
    return pair[0], pair[1].moved_axis(-2)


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
        _fill(source, values, rows, Options(skip=skip), all(map(Packed.is_dense, rows)))


def _readable(source: Packed) -> Packed:
    return Packed.unquantized(source.dequantize()) if source.spec.block else source


def _fill(
    source: Packed,
    values: Tensor,
    outputs: list[Packed],
    options: Options,
    is_dense: bool = True,
) -> None:
    """The first output takes `values`, and a second one its transpose. Blocks run along rows."""
    spec, (seeds, amax, least_amax, skip) = outputs[0].spec, options
    if amax is None and spec.overall and spec.scale in ("e4m3", "e5m3"):
        amax = finite_amax(source)

    # The kernels write dense buffers in their own layouts. Any others are copied afterwards.
    written, layout = outputs, spec.layout
    if not (is_dense and layouts.is_built_in(layout)):
        layout = "plain"
        plain = spec._replace(layout=layout)
        written = [_empty_rows(output.shape, plain, values.device) for output in outputs]
    second = written[1][:2] if len(written) > 1 else (None, None)
    is_usual = (
        source.scales is amax is seeds is skip is None and spec.height == 1 and not least_amax
    )
    ops.mx_quantize(
        values, source.spec.element, spec.element, spec.scale, spec.block, spec.rounding, layout,
        *written[0][:2], *second,
        *(() if is_usual else (source.scales, amax, seeds, skip, spec.height, least_amax)),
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
    if amax is None:  # These scales span float32 by themselves.
        return like.new_ones((), dtype=torch.float32)
    if spec.overall == "amax":
        return amax
    multiplier = (amax / span_of(spec)).clamp(min=2.0**-108)
    return multiplier if spec.overall == "multiplier" else multiplier.reciprocal()
