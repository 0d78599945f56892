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
from te_overlay.scaling.current import scale_for

_TILE_ROWS = 128

# The experts' quantizers must agree in all of these that they have.
_SETTINGS = (
    "__class__", "dtype", "rowwise_usage", "columnwise_usage", "force_pow_2_scales", "amax_epsilon",
    "block_scaling_dim", "with_2d_quantization", "with_rht", "with_post_rht_amax",
    "rht_matrix_random_sign_mask_t", "stochastic_rounding", "scale_dtype",
)  # fmt: skip


def split_quantize(
    tensor: Tensor, split_sections: Sequence[int], quantizer_list: Sequence[Quantizer],
    disable_bulk_allocation: bool = False,
) -> list[Operand]:  # fmt: skip
    sizes = list(split_sections)
    if len(sizes) != len(quantizer_list) or sum(sizes) != len(tensor) or min(sizes, default=0) < 0:
        raise ValueError(
            f"cannot split {len(tensor)} rows into {sizes} for {len(quantizer_list)} quantizers"
        )
    x = quantization.values_of(tensor)
    is_shared = x.ndim == 2 and len(sizes) > 1 and x.numel() and not disable_bulk_allocation
    if not (is_shared and _can_share_a_launch(quantizer_list, x.device)):
        pairs = zip(x.split(sizes) if sizes else (), quantizer_list, strict=True)
        return [quantization.quantize_as(part, tensor.dtype, each) for part, each in pairs]
    together = _with_one_scale_each if kind_of(quantizer_list[0]) == "float8" else _in_blocks
    return [
        layouts.new_tensor(quantizer, torch.Size([size, x.shape[1]]), tensor.dtype, fields)
        for quantizer, size, fields in zip(
            quantizer_list, sizes, together(x, sizes, quantizer_list), strict=True
        )
    ]


def _can_share_a_launch(quantizers: Sequence[Quantizer], device: torch.device) -> bool:
    first = quantizers[0]
    settings = {tuple(getattr(each, name, None) for name in _SETTINGS) for each in quantizers}
    if len(settings) > 1 or kind_of(first) in ("plain", "other"):
        return False
    if any(
        getattr(each, "with_amax_reduction", False) or getattr(each, "use_existing_amax", False)
        for each in quantizers
    ):
        return False
    # Where TE's own GEMM may get the results, they must be contiguous.
    if kind_of(first) == "nvfp4" and hardware.has_mx_instructions(device):
        return False
    is_usual = kind_of(first) != "nvfp4" or all(map(nvfp4.is_usual, quantizers))
    return is_usual and (first.rowwise_usage or first.columnwise_usage)


def _with_one_scale_each(
    x: Tensor, sizes: list[int], quantizers: Sequence[Quantizer]
) -> list[layouts.Fields]:
    first, count, width = quantizers[0], len(sizes), x.shape[1]
    target, whole = fp8_format_of_te(first.dtype), quantization.float8_fields(x, first)
    codes, turned = (
        None if each is None else each.view(-1) for each in (whole["data"], whole["data_transpose"])
    )
    amaxes = x.new_full((count,), getattr(first, "amax_epsilon", 0.0), dtype=torch.float32)
    scale_invs = torch.ones_like(amaxes)
    if is_delayed(first):
        scales = torch.cat([each.scale.reshape(1) for each in quantizers])
        ops.cast_groups(x, target.name, sizes, codes, turned, scales, amaxes, scale_invs)
        torch._foreach_maximum_([each.amax for each in quantizers], amaxes.unbind())
    else:
        ops.cast_groups(x, target.name, sizes, None, None, None, amaxes, None, True)
        scales = scale_for(
            amaxes.nan_to_num_(torch.inf, torch.inf), target, first.force_pow_2_scales
        )
        ops.cast_groups(x, target.name, sizes, codes, turned, scales, None, scale_invs)
        if hasattr(first, "amax"):  # Earlier releases keep both in the quantizer.
            torch._foreach_copy_([each.amax for each in quantizers], amaxes.unbind())
            torch._foreach_copy_([each.scale for each in quantizers], scales.unbind())
    ends = itertools.accumulate(size * width for size in sizes)
    return [
        {
            "data": None if codes is None else codes[end - size * width : end].view(size, width),
            "data_transpose": (
                None if turned is None else turned[end - size * width : end].view(width, size)
            ),
            "fp8_scale_inv": scale_inv,
        }
        for size, end, scale_inv in zip(sizes, ends, scale_invs.split(1), strict=True)
    ]


def _in_blocks(
    x: Tensor, sizes: list[int], quantizers: Sequence[Quantizer]
) -> list[layouts.Fields]:
    """Each expert starts a new tile, so that its codes and scales are slices of the whole."""
    first, kind = quantizers[0], kind_of(quantizers[0])
    gaps = [-size % _TILE_ROWS for size in sizes]
    zeros = x.new_zeros(max(gaps), x.shape[1])
    pieces = zip(x.split(sizes), (zeros[:gap] for gap in gaps), strict=True)
    whole = torch.cat(list(itertools.chain(*pieces))) if any(gaps) else x
    spans = [size + gap for size, gap in zip(sizes, gaps, strict=True)]
    if kind == "nvfp4":
        pair = nvfp4.quantize_experts(whole, first, [span // _TILE_ROWS for span in spans])
    else:
        pair = quantization.blocks_of(whole, first, "plain")
    fields = layouts.block_fields(kind, whole.shape, pair)

    results = [dict(fields) for _ in sizes]
    for name, buffer in fields.items():
        if not isinstance(buffer, Tensor):
            continue
        axis, tokens_each = _token_axis(kind, name, bool(fields.get("is_2D_scaled")))
        starts = itertools.accumulate(spans, initial=0)
        for expert, (own, size, start) in enumerate(zip(results, sizes, starts, strict=False)):
            if name.startswith("amax"):
                own[name] = buffer[expert : expert + 1]
            else:
                tokens = size + -size % _stored_multiple(first, name)
                own[name] = buffer.narrow(axis, start // tokens_each, -(-tokens // tokens_each))
    return results


def _token_axis(kind: str, field: str, has_squares: bool) -> tuple[int, int]:
    """The axis of a buffer that runs over the tokens, and how many each entry stands for."""
    is_columnwise, is_data = field.startswith("columnwise"), field.endswith("data")
    if kind == "nvfp4":
        return (1, 2 if is_data else 16) if is_columnwise else (0, 1)
    if is_data:
        return int(is_columnwise and kind == "fp8_blocks"), 1
    if kind == "mxfp8":
        return 0, 32 if is_columnwise else 1
    if has_squares:
        return int(is_columnwise), 128
    return (0, 128) if is_columnwise else (1, 1)


def _stored_multiple(quantizer: Quantizer, field: str) -> int:
    """What TE pads a buffer's tokens to."""
    if kind_of(quantizer) == "nvfp4" and field.startswith("columnwise"):
        return 64 if field.endswith("scale_inv") else 16 if quantizer.with_rht else 1
    return 1 if field.endswith("data") else _TILE_ROWS
