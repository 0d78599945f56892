"""Between our MXTensor and TE's MXFP8Tensor.

TE flattens a tensor to a matrix, pads even plain scales to whole tiles, and keeps column-wise
codes in row-major order.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from te_overlay import mx
from te_overlay.overrides.te.types import fp8_format_of_te
from te_overlay.tensor import layouts
from te_overlay.tensor.packed import dense

BLOCK = 32


def is_mxfp8(tensor: Any) -> bool:
    return hasattr(tensor, "_with_gemm_swizzled_scales") and type(tensor).__name__.startswith(
        "MXFP8"
    )


def has_data(tensor: Any, columnwise: bool) -> bool:
    return (tensor._columnwise_data if columnwise else tensor._rowwise_data) is not None


def matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def from_te(tensor: Any, *, columnwise: bool = False) -> mx.MXTensor:
    """A view of an MXFP8Tensor's row-wise data, or of its column-wise data as a matrix."""
    if not is_mxfp8(tensor):
        raise TypeError(f"expected an MXFP8Tensor of TE 2.12 or later, not {type(tensor).__name__}")
    direction = "columnwise" if columnwise else "rowwise"
    if not has_data(tensor, columnwise):
        raise ValueError(f"this MXFP8Tensor has no {direction} data")
    codes, scales = (
        getattr(tensor, f"_{direction}_data"),
        getattr(tensor, f"_{direction}_scale_inv"),
    )
    rows, columns = matrix_shape(codes.shape)
    if columnwise:
        codes = codes.reshape(rows, columns)
    shape, padding = codes.shape, (0, 0, 0, -rows % BLOCK) if columnwise else (0, -columns % BLOCK)
    if any(padding):
        codes = pad(codes, padding)
    if not tensor._with_gemm_swizzled_scales:
        if columnwise:
            scales = scales[: codes.shape[0] // BLOCK, :columns]
        else:
            blocks = codes.shape[-1] // BLOCK
            scales = scales[:rows, :blocks].view(*shape[:-1], blocks)
    return mx.MXTensor.from_packed(
        codes,
        scales,
        fp8_format_of_te(tensor._fp8_dtype).name,
        shape=shape,
        axis=0 if columnwise else len(shape) - 1,
        layout="nvidia" if tensor._with_gemm_swizzled_scales else "plain",
        dtype=getattr(tensor, "_dtype", torch.float32),
    )


def te_buffers(tensor: mx.MXTensor, columnwise: bool) -> tuple[Tensor, Tensor]:
    """The codes and scales as TE stores them."""
    codes = dense(tensor.codes.narrow(tensor.axis, 0, tensor.shape[tensor.axis]))
    if tensor.scale_layout != "plain":
        return codes, tensor.packed.block_scales
    scales = tensor.packed.with_scale_for_each_row().block_scales
    scales = scales.reshape(matrix_shape(scales.shape))
    rows, columns = layouts.padded_shape(scales.shape, "nvidia", columnwise)
    padding = (0, columns - scales.shape[1], 0, rows - scales.shape[0])
    return codes, (pad(scales, padding) if any(padding) else scales).contiguous()


def new_te_tensor(
    quantizer: Any,
    shape: torch.Size,
    dtype: torch.dtype,
    rowwise: mx.MXTensor | None,
    columnwise: mx.MXTensor | None,
) -> Any:
    from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Tensor, MXFP8TensorStorage

    fields: dict[str, Any] = {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    for direction, data in (("rowwise", rowwise), ("columnwise", columnwise)):
        codes = scales = None
        if data is not None:
            codes, scales = te_buffers(data, direction == "columnwise")
            codes, device = codes.view(shape), codes.device
            fields["with_gemm_swizzled_scales"] = data.scale_layout != "plain"
        fields |= {f"{direction}_data": codes, f"{direction}_scale_inv": scales}
    if quantizer.internal:
        return MXFP8TensorStorage(**fields, fake_dtype=dtype)
    return MXFP8Tensor(shape=shape, dtype=dtype, device=device, **fields)


def to_te(*tensors: mx.MXTensor) -> Any:
    """TE's MXFP8Tensor, from row-wise data, column-wise data, or both."""
    import transformer_engine_torch as tex
    from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer

    if len({(each.shape, each.element, each.device) for each in tensors}) != 1:
        raise ValueError("to_te takes one MXTensor, or two of the same shape, element and device")
    first, found = tensors[0], {}
    for each in tensors:
        if (each.format.bits, each.spec.block, each.scale) != (8, BLOCK, "e8m0"):
            raise ValueError(f"TE's MXFP8 has FP8 in blocks of 32 with e8m0 scales, unlike {each}")
        is_columnwise = each.axis != each.ndim - 1
        if (is_columnwise and each.ndim != 2) or is_columnwise in found:
            raise ValueError(
                "TE takes one tensor blocked along the last axis, and one matrix along 0"
            )
        found[is_columnwise] = mx.MXTensor.wrap(
            each.packed.with_scale_for_each_row().with_layout(
                "nvidia" if first.scale_layout == "nvidia" else "plain"
            ),
            each.dtype,
        )
    kind = tex.DType.kFloat8E4M3 if first.element == "e4m3" else tex.DType.kFloat8E5M2
    quantizer = MXFP8Quantizer(kind, rowwise=False in found, columnwise=True in found)
    quantizer.optimize_for_gemm = first.scale_layout == "nvidia"
    return new_te_tensor(quantizer, first.shape, first.dtype, found.get(False), found.get(True))
