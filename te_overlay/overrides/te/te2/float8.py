"""TE 2.x's per-tensor FP8 quantizers, on the CPU."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_overlay.kernels import casts, ops
from te_overlay.overrides.te.types import fp8_format_of_te
from te_overlay.scaling.current import current_scale


def _scale_and_amax(x: Tensor, quantizer: Any) -> tuple[Tensor, Tensor | None]:
    kind = type(quantizer).__name__
    if kind == "Float8Quantizer":
        return quantizer.scale, quantizer.amax
    if kind != "Float8CurrentScalingQuantizer":
        raise NotImplementedError(f"{kind} needs a CUDA tensor, and this one is on {x.device}")
    if getattr(quantizer, "use_existing_amax", False):
        raise NotImplementedError("use_existing_amax is not supported on the CPU")
    reduce = None
    if quantizer.with_amax_reduction:
        reduce = partial(
            dist.all_reduce, op=dist.ReduceOp.MAX, group=quantizer.amax_reduction_group
        )
    target = fp8_format_of_te(quantizer.dtype)
    return current_scale(
        x, target, quantizer.force_pow_2_scales, quantizer.amax_epsilon, reduce
    ), None


def _new_tensor(x: Tensor, quantizer: Any) -> Any:
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Tensor

    # Row-wise data is always made: without it, older releases cannot dequantize.
    has_transpose = quantizer.columnwise_usage and x.ndim > 0
    return Float8Tensor(
        shape=x.shape,
        dtype=x.dtype,
        device=x.device,
        data=casts.empty_codes(x),
        data_transpose=casts.empty_codes(x.movedim(-1, 0)) if has_transpose else None,
        fp8_scale_inv=x.new_ones(1, dtype=torch.float32),
        fp8_dtype=quantizer.dtype,
        quantizer=quantizer,
    )


def quantize(x: Tensor, quantizer: Any, output: Any, noop: Tensor | None) -> Any:
    scale, amax = _scale_and_amax(x, quantizer)
    output = _new_tensor(x, quantizer) if output is None else output
    codes, transposed = output._data, output._transpose
    if transposed is not None:
        if x.numel() == 0 or transposed.shape != x.movedim(-1, 0).shape:
            transposed = output._transpose = casts.empty_codes(x.movedim(-1, 0))
        matrix = (x.shape[:-1].numel(), x.shape[-1])
        x, transposed = x.reshape(matrix), transposed.view(matrix[::-1])
        codes = None if codes is None else codes.view(matrix)
    target = fp8_format_of_te(quantizer.dtype).name
    ops.cast(x, target, codes, transposed, scale, amax, output._scale_inv, skip=noop)
    output._fp8_dtype, output._transpose_invalid = quantizer.dtype, transposed is None
    return output


def is_on_cpu(tensor: Any) -> bool:
    return hasattr(tensor, "_transpose_invalid") and getattr(tensor._data, "is_cpu", False)


def dequantize(tensor: Any, dtype: torch.dtype | None) -> Tensor:
    source = fp8_format_of_te(tensor._fp8_dtype).name
    return ops.dequantize(tensor._data, source, tensor._scale_inv, dtype)
