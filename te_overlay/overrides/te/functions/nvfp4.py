"""NVFP4 as TE's quantizer describes it."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from te_overlay import formats
from te_overlay.kernels import ops
from te_overlay.mx.quantization import random_seeds
from te_overlay.nn.quantizers import rotated
from te_overlay.overrides.te.functions import layouts
from te_overlay.overrides.te.functions.objects import Quantizer
from te_overlay.overrides.te.types import te_release
from te_overlay.padding.functional import padded
from te_overlay.tensor import Packed, Spec, groups, quantizing

_BLOCK = 16
_TOP = formats.E2M1.max


def quantize(x: Tensor, quantizer: Quantizer, layout: str) -> list[Packed | None]:
    """The row-wise and the column-wise matrix."""
    rows, columns = _sources(x, quantizer)
    turned = columns if columns is None else columns.t()
    return [x if x is None else _quantize(x, quantizer, layout) for x in (rows, turned)]


def quantize_experts(x: Tensor, sizes: list[int], quantizer: Quantizer) -> list[Packed | None]:
    """The same for groups of rows, each with its own amax."""

    def quantized(source: Tensor | None, sizes: list[int], is_turned: bool) -> Packed | None:
        if source is None:
            return None
        seeds = random_seeds(x, quantizer.stochastic_rounding, count=2 * len(sizes))
        options = quantizing.Options(seeds, groups.finite_amaxes(source, sizes))
        spec = _spec(quantizer, "plain")
        return groups.quantize(source, sizes, spec, options, not is_turned, is_turned)[is_turned]

    spans, apart = sizes, x
    if quantizer.with_rht and quantizer.columnwise_usage:  # It must not mix two experts' rows.
        spans = groups.rounded_up(sizes, _BLOCK)
        apart = x if spans == sizes else _with_zeros_after_each(x, sizes, spans)
    rows = x if quantizer.rowwise_usage else None
    return [quantized(rows, sizes, False), quantized(_sources(apart, quantizer)[1], spans, True)]


def _with_zeros_after_each(x: Tensor, sizes: list[int], spans: list[int]) -> Tensor:
    zeros = x.new_zeros(_BLOCK, x.shape[1])
    gaps = (zeros[: span - size] for size, span in zip(sizes, spans, strict=True))
    return torch.cat([piece for pair in zip(x.split(sizes), gaps, strict=True) for piece in pair])


def is_usual(quantizer: Quantizer) -> bool:
    """Whether it has one amax, and the kernels choose its scales."""
    return not (
        getattr(quantizer, "disable_second_level_scale", False) or _has_own_scales(quantizer)
    )


def _has_own_scales(quantizer: Quantizer) -> bool:
    return (
        getattr(quantizer, "row_scaled_nvfp4", False)
        or getattr(quantizer, "nvfp4_use_4over6", False)
        or layouts.nvfp4_span(quantizer) != _TOP * formats.SCALES[layouts.scale_name(quantizer)].max
    )


def _sources(x: Tensor, quantizer: Quantizer) -> tuple[Tensor | None, Tensor | None]:
    """What is quantized along rows, and down columns. Only that gets the Hadamard transform."""
    if quantizer.with_rht and not quantizer.with_post_rht_amax:
        raise NotImplementedError("TE's Hadamard transform needs with_post_rht_amax=True")
    rows = x if quantizer.rowwise_usage else None
    if not quantizer.columnwise_usage:
        return rows, None
    return rows, rotated(
        x, quantizer.rht_matrix_random_sign_mask_t != 0
    ) if quantizer.with_rht else x


def unrotated(columns: Tensor, quantizer: Quantizer | None) -> Tensor:
    """The values that column-wise data stands for."""
    if quantizer is None or not getattr(quantizer, "with_rht", False):
        return columns
    is_signed = quantizer.rht_matrix_random_sign_mask_t != 0
    return rotated(columns, is_signed, back=True).to(columns.dtype)


def _spec(quantizer: Quantizer, layout: str) -> Spec:
    height = _BLOCK if quantizer.with_2d_quantization else 1
    rounding = "nearest" if te_release() >= (2, 14) else "nearest_quotient"
    scale = layouts.scale_name(quantizer)
    return Spec("e2m1", _BLOCK, height, scale, layout, rounding=rounding, overall="amax")


def _quantize(x: Tensor, quantizer: Quantizer, layout: str) -> Packed:
    spec, span = _spec(quantizer, layout), layouts.nvfp4_span(quantizer)
    has_one_level = getattr(quantizer, "disable_second_level_scale", False)
    is_row_scaled = getattr(quantizer, "row_scaled_nvfp4", False)
    if has_one_level:
        amax = x.new_full((1,), span, dtype=torch.float32)
    elif is_row_scaled:
        amax = padded(x.abs(), 1).float().nan_to_num_(0, 0).amax(1)
    else:
        amax = quantizing.finite_amax(Packed.unquantized(x)).view(1)
        if quantizer.with_amax_reduction:
            group = quantizer._canonicalized_amax_reduction_group()
            dist.all_reduce(amax, dist.ReduceOp.MAX, group)

    seeds = random_seeds(x, quantizer.stochastic_rounding)
    if _has_own_scales(quantizer):
        is_four_over_six = getattr(quantizer, "nvfp4_use_4over6", False)
        error = quantizer.nvfp4_4over6_err_mode if is_four_over_six else None
        result = _with_own_scales(x, spec, amax, span, error, seeds).with_layout(layout)
    else:
        result = quantizing.quantize(Packed.unquantized(x), spec, quantizing.Options(seeds, amax))
    return result._replace(overall=None if has_one_level else amax)


def _with_own_scales(
    x: Tensor, spec: Spec, amax: Tensor, span: float, error: str | None, seeds: Tensor | None
) -> Packed:
    """For TE's variants that choose scales in other ways than the kernels do.

    With an `error` of "MAE" or "MSE", each block maps its amax to 6 or to 4, whichever errs less.
    """
    if spec.scale != "e4m3":
        raise NotImplementedError("row scaling and nvfp4_e4m3_max need E4M3 scales")
    rows, length = x.shape
    blocks = padded(x.float(), -length % _BLOCK).unflatten(1, (-(-length // _BLOCK), _BLOCK))
    largest, amax = _over_squares(blocks.abs().amax(2), spec.height, torch.amax), amax[:, None]
    to_tensor = (torch.full_like(amax, span) / amax).clamp(max=formats.FLOAT32.max)
    if error is None:
        codes, scales = _encoded(blocks, largest * (to_tensor * (1 / _TOP)), to_tensor, seeds)
    else:
        wanted = largest / _TOP * to_tensor
        six, four = (_encoded(blocks, each, to_tensor, seeds) for each in (wanted, wanted * 1.5))
        of_six, of_four = (
            _over_squares(_error(blocks, *each, amax, span, error), spec.height, torch.sum)
            for each in (six, four)
        )
        codes = torch.where((of_four < of_six)[..., None], four[0], six[0])
        scales = torch.where(of_four < of_six, four[1], six[1])
    plain = spec._replace(height=1, layout="plain", overall="")
    return Packed(codes.flatten(1), scales, None, plain, (rows, length))


def _over_squares(values: Tensor, height: int, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    whole = padded(values, -len(values) % height, 0)
    squares = reduce(whole.unflatten(0, (len(whole) // height, height)), 1)
    return squares.repeat_interleave(height, 0)[: len(values)]


def _encoded(
    blocks: Tensor, wanted: Tensor, to_tensor: Tensor, seeds: Tensor | None
) -> tuple[Tensor, Tensor]:
    scales = torch.empty_like(wanted, dtype=torch.uint8, memory_format=torch.contiguous_format)
    # Saturation must not hide an infinity.
    ops.cast((wanted + wanted * 0).abs(), "e4m3", scales, None, None, None, None)
    factors = 1 / (ops.mx_decode_scales(scales, "e4m3", False) * (1 / to_tensor))
    scaled = (blocks * factors.clamp(max=formats.FLOAT32.max)[..., None]).clamp(-_TOP, _TOP)
    # Beside a six, an MX block's scale is one, so the kernel only encodes.
    beside_sixes = torch.nn.functional.pad(scaled, (0, _BLOCK), value=_TOP)
    spec = Spec("e2m1", 2 * _BLOCK, scale="e8m0", rounding="floor")
    result = quantizing.quantize(Packed.unquantized(beside_sixes), spec, quantizing.Options(seeds))
    return result.codes[..., : _BLOCK // 2].contiguous(), scales


def _error(
    blocks: Tensor, codes: Tensor, scales: Tensor, amax: Tensor, span: float, kind: str
) -> Tensor:
    packed = Packed(codes, scales[..., None], None, Spec("e2m1", _BLOCK, 1, "e4m3"), blocks.shape)
    if os.environ.get("NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH", "0") == "0":
        differences = packed.dequantize() * amax[..., None] / span - blocks
    else:
        differences = packed.dequantize() - blocks * (torch.full_like(amax, span) / amax)[..., None]
    errors = differences.square() if kind == "MSE" else differences.abs()
    return sum(errors.unbind(2), torch.zeros_like(errors[..., 0]))  # In TE's order.
