"""Quantizing the tokens of all experts in one launch, each with its own quantizer."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from te_overlay import hardware
from te_overlay.kernels import ops
from te_overlay.overrides.te.functions import layouts, nvfp4, quantization
from te_overlay.overrides.te.functions.objects import Operand, Quantizer, is_delayed, kind_of
from te_overlay.overrides.te.types import fp8_format_of_te
from te_overlay.tensor import groups
from te_overlay.tensor.spec import ceil_div

# The experts' quantizers must agree in all of these that they have.
_SETTINGS = (
    "__class__", "dtype", "rowwise_usage", "columnwise_usage", "force_pow_2_scales", "amax_epsilon",
    "block_scaling_dim", "with_2d_quantization", "with_rht", "with_post_rht_amax",
    "rht_matrix_random_sign_mask_t", "stochastic_rounding", "scale_dtype", "internal",
)  # fmt: skip


def split_quantize(
    tensor: Tensor, split_sections: Sequence[int], quantizer_list: Sequence[Quantizer],
    disable_bulk_allocation: bool = False,
) -> list[Operand]:  # fmt: skip
    sizes = list(split_sections)
    if len(sizes) != len(quantizer_list) or sum(sizes) != len(tensor) or min(sizes, default=0) < 0:
        raise ValueError(
            f"cannot split the first axis of shape {tuple(tensor.shape)} into {sizes} "
            f"for {len(quantizer_list)} quantizers"
        )
    for each in quantizer_list:
        quantization.check_quantizer(each)
    x = quantization.values_of(tensor)
    is_shared = x.ndim == 2 and len(sizes) > 1 and x.numel()
    if not (is_shared and _can_share_a_launch(quantizer_list)):
        pairs = zip(x.split(sizes) if sizes else (), quantizer_list, strict=True)
        return [quantization.quantize_as(part, tensor.dtype, each) for part, each in pairs]
    first = quantizer_list[0]
    if kind_of(first) == "float8":
        results = _with_one_scale_each(x, sizes, quantizer_list)
    else:
        # Slices of shared buffers suit only our own GEMM: TE's ignores strides.
        reaches_te = kind_of(first) == "nvfp4" and hardware.has_mx_instructions(x.device)
        may_share = first.internal and not (disable_bulk_allocation or reaches_te)
        results = _in_blocks(x, sizes, first, may_share)
    return [
        layouts.new_tensor(quantizer, torch.Size([size, x.shape[1]]), tensor.dtype, fields)
        for quantizer, size, fields in zip(quantizer_list, sizes, results, strict=True)
    ]


def _can_share_a_launch(quantizers: Sequence[Quantizer]) -> bool:
    first = quantizers[0]
    settings = {tuple(getattr(each, name, None) for name in _SETTINGS) for each in quantizers}
    if len(settings) > 1:
        return False
    if getattr(first, "with_2d_quantization", False) or getattr(first, "block_scaling_dim", 1) > 1:
        return False
    if any(
        getattr(each, "with_amax_reduction", False) or getattr(each, "use_existing_amax", False)
        for each in quantizers
    ):
        return False
    return kind_of(first) != "nvfp4" or all(map(nvfp4.is_usual, quantizers))


def _with_one_scale_each(
    x: Tensor, sizes: list[int], quantizers: Sequence[Quantizer]
) -> list[layouts.Fields]:
    first, count, parts = quantizers[0], len(sizes), x.split(sizes)
    scale_invs = x.new_ones(count, dtype=torch.float32).split(1)
    fields = [*map(quantization.float8_fields, parts, quantizers, scale_invs)]
    if is_delayed(first):
        scales, amaxes = [each.scale for each in quantizers], [each.amax for each in quantizers]
    else:
        measured = x.new_full((count,), first.amax_epsilon, dtype=torch.float32)
        ops.measure_many(parts, measured)
        scales, amaxes = [*quantization.current_scales(measured, quantizers).unbind()], []
    outputs = (
        [each[name] for each in fields if each[name] is not None]
        for name in ("data", "data_transpose")
    )
    target = fp8_format_of_te(first.dtype).name
    ops.cast_many(parts, target, *outputs, scales, amaxes, scale_invs, [0, 0, 0] * count)
    return [{**each} for each in fields]


def _in_blocks(
    x: Tensor, sizes: list[int], quantizer: Quantizer, may_share: bool
) -> list[layouts.Fields]:
    """TE's layout is made once for all experts, and each gets slices of it, or their copies."""
    kind = kind_of(quantizer)
    if kind == "nvfp4":
        rows, columns = nvfp4.quantize_experts(x, sizes, quantizer)
    else:
        rows, columns = groups.quantize(
            x, sizes, quantization.block_spec(quantizer, "plain"),
            quantization.options_of(quantizer), quantizer.rowwise_usage, quantizer.columnwise_usage,
        )  # fmt: skip
    stepped = torch.Size([sum(groups.rounded_up(sizes, groups.CODES_STEP)), x.shape[1]])
    fields = layouts.block_fields(kind, x.shape, [rows, None])
    for name, value in layouts.block_fields(kind, stepped, [None, columns]).items():
        if value is not None:
            fields[name] = value

    results = [dict(fields) for _ in sizes]
    for name, buffer in fields.items():
        if isinstance(buffer, Tensor):
            for own, part in zip(results, _slices(buffer, name, sizes, quantizer), strict=True):
                own[name] = part if may_share else part.clone(memory_format=torch.contiguous_format)
    return results


def _slices(buffer: Tensor, field: str, sizes: list[int], quantizer: Quantizer) -> Sequence[Tensor]:
    if field.startswith("amax"):
        return buffer.split(1)
    if field == "rowwise_data":
        return buffer.split(sizes)
    axis, tokens_each = _token_axis(kind_of(quantizer), field)
    step = groups.CODES_STEP if field.endswith("data") else groups.SCALES_STEP
    starts = itertools.accumulate(groups.rounded_up(sizes, step), initial=0)
    kept = groups.rounded_up(sizes, _stored_multiple(quantizer, field))
    cuts = [
        ceil_div(token, tokens_each)
        for start, count in zip(starts, kept, strict=False)
        for token in (start, start + count)
    ]
    return buffer.tensor_split(cuts, axis)[1::2]


def _token_axis(kind: str, field: str) -> tuple[int, int]:
    """The axis of a buffer that runs over the tokens, and how many each entry stands for."""
    is_columnwise, is_data = field.startswith("columnwise"), field.endswith("data")
    if kind == "nvfp4":
        return (1, 2 if is_data else 16) if is_columnwise else (0, 1)
    if is_data:
        return int(is_columnwise and kind == "fp8_blocks"), 1
    if kind == "mxfp8":
        return 0, 32 if is_columnwise else 1
    return (0, 128) if is_columnwise else (1, 1)


def _stored_multiple(quantizer: Quantizer, field: str) -> int:
    """What TE pads a buffer's tokens to."""
    if kind_of(quantizer) == "nvfp4" and field.startswith("columnwise"):
        return 64 if field.endswith("scale_inv") else 16 if quantizer.with_rht else 1
    if kind_of(quantizer) == "fp8_blocks" and field == "rowwise_scale_inv":
        return 4
    return 1 if field.endswith("data") else groups.SCALES_STEP
