"""Quantize, dequantize, transpose and swizzle, in TE's own tensor classes."""

import functools
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from te_overlay import formats, mx
from te_overlay.kernels import casts, ops
from te_overlay.overrides.te.functions import layouts, nvfp4
from te_overlay.overrides.te.functions.objects import (
    Operand,
    Quantizer,
    Stored,
    is_delayed,
    kind_of,
    matrix_shape,
)
from te_overlay.overrides.te.types import AnyDType, fp8_format_of_te, torch_dtype_of
from te_overlay.scaling.operands import real_values
from te_overlay.tensor import Packed, Spec, quantizing, views
from te_overlay.tensor.packed import dense


def quantize(
    tensor: Tensor, quantizer: Quantizer | None, output: Stored | None = None,
    noop: Tensor | None = None,
) -> Operand:  # fmt: skip
    return quantize_as(values_of(tensor), tensor.dtype, quantizer, output, noop)


def quantize_as(
    x: Tensor, dtype: torch.dtype, quantizer: Quantizer | None, output: Stored | None = None,
    noop: Tensor | None = None,
) -> Operand:  # fmt: skip
    """The result shows `dtype`, whichever type `x` was computed in."""
    quantizer, kind = check_quantizer(quantizer), kind_of(quantizer)
    if output is not None:
        _check_output(x, quantizer, output)
    if kind == "float8":
        return _quantize_float8(x, dtype, quantizer, output, noop)
    pair = blocks_of(x.reshape(matrix_shape(x.shape)), quantizer, _layout_for(quantizer))
    fields = layouts.block_fields(kind, x.shape, pair)
    if output is None:
        return layouts.new_tensor(quantizer, x.shape, dtype, fields)
    write = functools.partial(quantizing.copy_unless, skip=noop)
    layouts.update_tensor(output, quantizer, fields, write)
    return layouts.with_shape(output, x.shape)


def check_quantizer(quantizer: Quantizer | None) -> Quantizer:
    if quantizer is None or kind_of(quantizer) in ("plain", "other"):
        raise TypeError(f"expected one of TE's own quantizers, not {type(quantizer).__name__}")
    if not (quantizer.rowwise_usage or quantizer.columnwise_usage):
        raise ValueError("the quantizer has neither row-wise nor column-wise usage")
    return quantizer


def _check_output(x: Tensor, quantizer: Quantizer, output: Stored) -> None:
    if kind_of(output) != kind_of(quantizer):
        raise TypeError(f"a {type(quantizer).__name__} cannot fill a {type(output).__name__}")
    shape, device = layouts.shape_of(output), layouts.any_data_of(output).device
    is_vague = kind_of(output) == "nvfp4" and not isinstance(output, Tensor)
    if device != x.device or not (is_vague or matrix_shape(shape) == matrix_shape(x.shape)):
        raise ValueError(
            f"the output must have shape {tuple(x.shape)} and be on {x.device}, "
            f"not {tuple(shape)} on {device}"
        )


def _layout_for(quantizer: Quantizer) -> str:
    swizzles = quantizer.optimize_for_gemm and kind_of(quantizer) != "fp8_blocks"
    return "nvidia" if swizzles else "plain"


def block_spec(quantizer: Quantizer, layout: str) -> Spec:
    element = fp8_format_of_te(quantizer.dtype).name
    if kind_of(quantizer) == "mxfp8":
        height = 32 if getattr(quantizer, "with_2d_quantization", False) else 1
        return Spec(element, 32, height, "e8m0", layout, rounding="rceil")
    rounding = "rceil" if quantizer.force_pow_2_scales else "nearest"
    return Spec(element, 128, 128 if quantizer.block_scaling_dim == 2 else 1, rounding=rounding)


def options_of(quantizer: Quantizer) -> quantizing.Options:
    return quantizing.Options(least_amax=getattr(quantizer, "amax_epsilon", 0.0))


def blocks_of(matrix: Tensor, quantizer: Quantizer, layout: str) -> list[Packed | None]:
    if kind_of(quantizer) == "nvfp4":
        return nvfp4.quantize(matrix, quantizer, layout)
    spec, source = block_spec(quantizer, layout), Packed.unquantized(matrix)
    options = options_of(quantizer)
    if quantizer.rowwise_usage and quantizer.columnwise_usage:
        rows, columns = quantizing.quantize_both(source, spec, options)
        return [rows, views.transposed(columns)]
    if quantizer.rowwise_usage:
        return [quantizing.quantize(source, spec, options), None]
    return [None, quantizing.quantize(views.transposed(source), spec, options)]


def float8_fields(
    like: Tensor, quantizer: Quantizer, scale_inv: Tensor | None = None
) -> dict[str, Tensor | None]:
    """Where the GEMM reads both orders, TE keeps no transpose."""
    reads_both = sys.modules["transformer_engine.pytorch.utils"].is_non_tn_fp8_gemm_supported()
    has_transpose = quantizer.columnwise_usage and not reads_both
    turned = like.movedim(-1, 0) if like.ndim else like
    return {
        "data": casts.empty_codes(like) if quantizer.rowwise_usage or reads_both else None,
        "data_transpose": casts.empty_codes(turned) if has_transpose else None,
        "fp8_scale_inv": like.new_ones(1, dtype=torch.float32) if scale_inv is None else scale_inv,
    }


def _quantize_float8(
    x: Tensor, dtype: torch.dtype, quantizer: Quantizer, output: Stored | None, noop: Tensor | None
) -> Stored:
    fields, target = float8_fields(x, quantizer), fp8_format_of_te(quantizer.dtype)
    if output is None:
        output = layouts.new_tensor(quantizer, x.shape, dtype, {**fields})
    else:
        for name, new in (("_data", fields["data"]), ("_transpose", fields["data_transpose"])):
            old = getattr(output, name)
            if old is None or new is None or old.numel() != new.numel():
                setattr(output, name, new)
        output._fp8_dtype, output._transpose_invalid = quantizer.dtype, output._transpose is None
    scale, amax = (
        (quantizer.scale, quantizer.amax) if is_delayed(quantizer) else (_scale(x, quantizer), None)
    )
    codes, transposed, matrix = output._data, output._transpose, matrix_shape(x.shape)
    ops.cast(
        x.reshape(matrix), target.name, codes if codes is None else codes.view(matrix),
        transposed if transposed is None else transposed.view(matrix[::-1]),
        scale, amax, output._scale_inv, 0, 0, 0, noop,
    )  # fmt: skip
    return output


def _scale(x: Tensor, quantizer: Quantizer) -> Tensor:
    measured = quantizer.amax if getattr(quantizer, "use_existing_amax", False) else x
    amax = x.new_full((1,), quantizer.amax_epsilon, dtype=torch.float32)
    ops.measure(measured, formats.of_dtype(measured.dtype).name, amax)
    if quantizer.with_amax_reduction:
        group = quantizer._canonicalized_amax_reduction_group()
        dist.all_reduce(amax.nan_to_num_(torch.inf, torch.inf), dist.ReduceOp.MAX, group)
    return current_scales(amax, [quantizer])


def current_scales(amaxes: Tensor, quantizers: Sequence[Quantizer]) -> Tensor:
    """For quantizers with the same settings. Earlier releases also keep both in the quantizer."""
    first = quantizers[0]
    scales = ops.current_scale(amaxes, fp8_format_of_te(first.dtype).name, first.force_pow_2_scales)
    if hasattr(first, "amax"):
        kept = [*(each.amax for each in quantizers), *(each.scale for each in quantizers)]
        torch._foreach_copy_([each.view(1) for each in kept], [*amaxes.split(1), *scales.split(1)])
    return scales


def create_empty_quantized_tensor(
    quantizer: Quantizer, shape: Sequence[int], dtype: torch.dtype, device: torch.device,
    pin_memory: bool,
) -> Stored:  # fmt: skip
    like, kind = torch.empty(shape, dtype=torch.float32, device="meta"), kind_of(quantizer)
    if kind == "float8":
        fields: layouts.Fields = {**float8_fields(like, quantizer)}
    else:
        matrix = like.reshape(matrix_shape(like.shape))
        pair = blocks_of(matrix, _without_reduction(quantizer), _layout_for(quantizer))
        fields = layouts.block_fields(kind, like.shape, pair)
    for name, blank in fields.items():
        if isinstance(blank, Tensor):
            options = {"dtype": blank.dtype, "device": device, "pin_memory": pin_memory}
            fields[name] = torch.zeros(blank.shape, **options)  # type: ignore[call-overload]
    return layouts.new_tensor(quantizer, like.shape, dtype, fields)


def _without_reduction(quantizer: Quantizer) -> Quantizer:
    twin = object.__new__(type(quantizer))
    vars(twin).update(vars(quantizer), with_amax_reduction=False, stochastic_rounding=False)
    return twin


def values_of(x: Operand, dtype: torch.dtype | None = None) -> Tensor:
    """A plain tensor, from one of any kind."""
    if kind_of(x) == "plain":
        assert isinstance(x, Tensor)
        return real_values(x, dtype)
    stored = layouts.as_stored(x)
    shape, is_turned = layouts.shape_of(stored), layouts.data_of(stored, False) is None
    dtype = dtype or getattr(x, "_dtype", None) or getattr(x, "dtype", torch.float32)
    values, (rows, length) = (
        layouts.matrix_of(stored, is_turned).dequantize(dtype),
        matrix_shape(shape),
    )
    if is_turned:
        values = nvfp4.unrotated(values.t(), stored._quantizer)
    return values[:rows, :length].contiguous().view(shape)


def dequantize(input: Operand, otype: AnyDType) -> Tensor:
    dtype = torch_dtype_of(otype)
    return values_of(input, dtype).to(dtype)


def compute_amax(input: Tensor, amax: Tensor) -> None:
    source = Packed.unquantized(values_of(input))
    ops.measure(source.codes, source.spec.element, amax.zero_())


def fp8_transpose(input: Tensor, dtype: AnyDType, *, out: Tensor | None) -> Tensor:
    result = casts.transpose(input.reshape(matrix_shape(input.shape)).view(torch.uint8))
    result = result.view(input.shape[-1:] + input.shape[:-1])
    return result if out is None else out.copy_(result.view_as(out))


def swap_first_dims(tensor: Tensor, *, out: Tensor | None) -> Tensor:
    swapped = tensor.transpose(0, 1)
    return swapped.contiguous() if out is None else out.copy_(swapped.reshape(out.shape))


def nvfp4_data_transpose(input: Tensor, *, out: Tensor | None) -> Tensor:
    rows, width = matrix_shape(input.shape)
    # Codes are repacked in fours.
    codes = ops.mx_repack(dense(input.reshape(rows, width), width % 2), 4, 8)[:, : 2 * width]
    result = dense(ops.mx_repack(dense(codes.t(), -rows % 4), 8, 4)[:, : (rows + 1) // 2])
    return result if out is None else out.copy_(result)


def nvfp4_2d_scale_transpose(input: Tensor, output: Tensor, M_tiles: int, K_tiles: int) -> None:
    squares = input[: M_tiles * 16 : 16, :K_tiles]
    output.zero_()[: K_tiles * 16, :M_tiles] = squares.t().repeat_interleave(16, 0)


def swizzle_scales_for_gemm_(tensor: Operand) -> None:
    if isinstance(tensor, mx.MXTensor):
        tensor._storage.packed = tensor._storage.packed.with_layout("nvidia")
    stored, kind = layouts.as_stored(tensor), kind_of(tensor)
    if kind not in ("mxfp8", "nvfp4") or stored._with_gemm_swizzled_scales:
        return
    for direction in layouts.DIRECTIONS:
        if (scales := getattr(stored, f"_{direction}_scale_inv")) is not None:
            is_turned = kind == "mxfp8" and direction == "columnwise"
            setattr(stored, f"_{direction}_scale_inv", mx.swizzle(scales, columnwise=is_turned))
    stored._with_gemm_swizzled_scales = True


def finished(
    values: Tensor, dtype: torch.dtype, quantizer: Quantizer | None, output: Operand | None = None
) -> Operand:
    """The float32 result of a fused function. TE rounds it first, except under delayed scaling."""
    if quantizer is not None:
        rounded = values if is_delayed(quantizer) else values.to(dtype)
        return quantize_as(
            rounded, dtype, quantizer, output if output is None else layouts.as_stored(output)
        )
    return output.copy_(values) if isinstance(output, Tensor) else values.to(dtype).detach()
