"""TE 2.x's quantize, dequantize and swizzle, for the inputs and devices that TE refuses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_overlay import emulation, mx
from te_overlay.kernels import ops
from te_overlay.overrides.te.te2 import float8, mxfp8
from te_overlay.overrides.te.types import format_of_te, fp8_format_of_te
from te_overlay.scaling import ScalingTensor, operands
from te_overlay.scaling.operands import is_scaling_tensor
from te_overlay.tensor import is_plain

Function = Callable[..., Any]


@functools.cache
def _lacks_mx_kernels(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "TE has no CPU kernels"
    is_blackwell = torch.cuda.get_device_capability(device) >= (10, 0)
    return None if is_blackwell else "TE's MXFP8 kernels need a Blackwell GPU"


def _why_not_te(device: torch.device, shape: torch.Size) -> str | None:
    rows, columns = mxfp8.matrix_shape(shape)
    is_ragged = rows % mxfp8.BLOCK or columns % mxfp8.BLOCK
    return _lacks_mx_kernels(device) or ("TE needs multiples of 32" if is_ragged else None)


def _is_ours(tensor: Any) -> bool:
    return mxfp8.is_mxfp8(tensor) and _why_not_te(*_device_and_shape(tensor)) is not None


def _device_and_shape(tensor: Any) -> tuple[torch.device, torch.Size]:
    data = tensor._rowwise_data if tensor._rowwise_data is not None else tensor._columnwise_data
    if data is None:
        raise ValueError("this MXFP8Tensor has no data")
    return data.device, data.shape


def wrap_quantize(te_quantize: Function) -> Function:
    @functools.wraps(te_quantize)
    def quantize(tensor: Any, quantizer: Any, output: Any = None, noop: Any = None) -> Any:
        kind = type(quantizer).__name__
        if kind == "MXFP8Quantizer" and hasattr(quantizer, "optimize_for_gemm"):
            reason = _why_not_te(tensor.device, tensor.shape)
            if reason is not None:
                emulation.announce("MXFP8 quantization", reason)
                return _quantize_mxfp8(tensor, quantizer, output, noop)
        if not is_plain(tensor):
            needs_bfloat16 = getattr(quantizer, "with_rht", False)
            tensor = operands.real_values(tensor, torch.bfloat16 if needs_bfloat16 else None)
        if tensor.is_cuda or quantizer is None:
            return te_quantize(tensor, quantizer, output, noop)
        emulation.announce(f"{kind} on the CPU", "TE has no CPU kernels")
        return float8.quantize(tensor, quantizer, output, noop)

    return quantize


def _as_matrix(x: Any) -> Any:
    if len(x.shape) == 2:
        return x
    shape = mxfp8.matrix_shape(x.shape)
    if isinstance(x, ScalingTensor):
        return ScalingTensor(x.value.reshape(shape), x.meta)
    return operands.real_values(x, torch.float32).reshape(shape)


def _quantize_mxfp8(x: Any, quantizer: Any, output: Any, noop: Any) -> Any:
    matrix, element = _as_matrix(x), fp8_format_of_te(quantizer.dtype).name
    options = {
        "layout": "nvidia" if quantizer.optimize_for_gemm else "plain",
        "square": getattr(quantizer, "with_2d_quantization", False),
        "device": x.device,
    }
    usages = {-1: quantizer.rowwise_usage, 0: quantizer.columnwise_usage}
    if not any(usages.values()):
        raise ValueError("the quantizer has neither row-wise nor column-wise usage")
    data = {
        axis: mx.empty(matrix.shape, element, axis=axis, **options)
        for axis in usages
        if usages[axis]
    }
    mx.quantize_into(matrix, *data.values())
    dtype = torch.float32 if is_scaling_tensor(x) else x.dtype
    result = mxfp8.new_te_tensor(quantizer, x.shape, dtype, data.get(-1), data.get(0))
    if output is None:
        return result

    if not mxfp8.is_mxfp8(output) or _device_and_shape(output) != (x.device, x.shape):
        raise ValueError(
            f"the output must be an MXFP8Tensor of shape {tuple(x.shape)} on {x.device}"
        )
    # The buffers are written in place: a CUDA graph may hold their addresses.
    for field in (
        "_rowwise_data",
        "_rowwise_scale_inv",
        "_columnwise_data",
        "_columnwise_scale_inv",
    ):
        old, new = getattr(output, field), getattr(result, field)
        if old is not None and new is not None and old.shape == new.shape:
            ops.copy_bytes(new, old, None, noop)
        else:
            setattr(output, field, new)
    output._fp8_dtype = result._fp8_dtype
    output._with_gemm_swizzled_scales = result._with_gemm_swizzled_scales
    return output


def _dequantize(tensor: Any, dtype: torch.dtype | None) -> Tensor:
    data = mxfp8.from_te(tensor, columnwise=not mxfp8.has_data(tensor, columnwise=False))
    return data.dequantize(dtype or data.dtype).contiguous().view(_device_and_shape(tensor)[1])


def wrap_dequantize(te_dequantize: Function) -> Function:
    @functools.wraps(te_dequantize)
    def dequantize(input: Any, otype: Any) -> Tensor:
        if _is_ours(input):
            return _dequantize(input, format_of_te(otype).dtype)
        if float8.is_on_cpu(input):
            return float8.dequantize(input, format_of_te(otype).dtype)
        return te_dequantize(input, otype)

    return dequantize


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, dtype: torch.dtype | None) -> Tensor:
        return _dequantize(tensor, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def wrap_dequantize_method(te_method: Function) -> Function:
    """TE's own would copy a CPU tensor to the GPU before it calls `tex.dequantize`."""

    @functools.wraps(te_method)
    def dequantize(self: Any, **options: Any) -> Tensor:
        if _is_ours(self):
            return _StraightThrough.apply(self, options.get("dtype"))
        return te_method(self, **options)

    return dequantize


def wrap_swizzle(te_swizzle: Function) -> Function:
    @functools.wraps(te_swizzle)
    def swizzle_scales_for_gemm_(tensor: Any) -> None:
        if isinstance(tensor, mx.MXTensor):
            tensor._storage.packed = tensor._storage.packed.with_layout("nvidia")
        elif not _is_ours(tensor):
            te_swizzle(tensor)
        elif not tensor._with_gemm_swizzled_scales:
            swizzled = {
                field: mxfp8.from_te(tensor, columnwise=columnwise).with_layout("nvidia").scales
                for field, columnwise in (
                    ("_rowwise_scale_inv", False),
                    ("_columnwise_scale_inv", True),
                )
                if mxfp8.has_data(tensor, columnwise)
            }
            for field, scales in swizzled.items():
                setattr(tensor, field, scales)
            tensor._with_gemm_swizzled_scales = True

    return swizzle_scales_for_gemm_


def wrap_new(te_new: Function) -> Function:
    """Some releases put a quantized tensor on the current GPU even when its data is on the CPU."""

    @functools.wraps(te_new)
    def __new__(cls: type, *args: Any, **fields: Any) -> Any:
        if fields.get("device") is None:
            for name in ("data", "rowwise_data", "columnwise_data"):
                if getattr(fields.get(name), "is_cpu", False):
                    fields["device"] = torch.device("cpu")
        return te_new(cls, *args, **fields)

    return __new__
