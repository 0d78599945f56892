"""Between our MXTensor and TE's MXFP8Tensor."""

import torch

from te_overlay import mx
from te_overlay.overrides.te.functions import layouts
from te_overlay.overrides.te.functions.objects import Stored, kind_of, matrix_shape
from te_overlay.tensor import Packed, views


def from_te(tensor: Stored, *, columnwise: bool = False) -> mx.MXTensor:
    """Views TE's MXFP8Tensor as an MXTensor.

    Args:
        tensor: From TE 2.12 or later.
        columnwise: Takes its column-wise data, as a matrix, and not the row-wise.

    Returns:
        An MXTensor. It shares the memory, unless the last block is ragged.

    Raises:
        TypeError: `tensor` is of another class.
        ValueError: It lacks that data.
    """
    if kind_of(tensor) != "mxfp8" or not hasattr(tensor, "_with_gemm_swizzled_scales"):
        raise TypeError(f"expected an MXFP8Tensor of TE 2.12 or later, not {type(tensor).__name__}")
    matrix = layouts.matrix_of(tensor, columnwise)
    shape = layouts.shape_of(tensor)
    packed = views.transposed(matrix) if columnwise else _reshaped(matrix, shape)
    packed.check()
    return mx.MXTensor.wrap(packed, getattr(tensor, "_dtype", torch.float32))


def _reshaped(packed: Packed, shape: torch.Size | tuple[int, int]) -> Packed:
    result = views.reshaped(packed, shape)
    assert result is not None  # The last axis stays as it is.
    return result


def to_te(*tensors: mx.MXTensor) -> Stored:
    """Makes TE's MXFP8Tensor.

    Args:
        *tensors: An MXTensor blocked along its last axis, a matrix blocked along axis 0, or both.

    Returns:
        An MXFP8Tensor, which shares their memory where the layouts agree.

    Raises:
        ValueError: They are not MXFP8, or differ in shape, element or device.
    """
    import transformer_engine_torch as tex
    from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer

    if len({(each.shape, each.element, each.device) for each in tensors}) != 1:
        raise ValueError("to_te takes one MXTensor, or two of the same shape, element and device")
    first, pair = tensors[0], dict[bool, Packed]()
    layout = "nvidia" if first.scale_layout == "nvidia" else "plain"
    for each in tensors:
        if (each.format.bits, each.spec.block, each.scale) != (8, 32, "e8m0"):
            raise ValueError(f"TE's MXFP8 has FP8 in blocks of 32 with e8m0 scales, unlike {each}")
        is_columnwise = each.axis != each.ndim - 1
        if (is_columnwise and each.ndim != 2) or is_columnwise in pair:
            raise ValueError(
                "TE takes one tensor blocked along the last axis, and one matrix along 0"
            )
        rows = each.packed.with_scale_for_each_row().with_layout(layout).moved_axis(-1)
        pair[is_columnwise] = _reshaped(rows, matrix_shape(torch.Size(rows.shape)))
    element = tex.DType.kFloat8E4M3 if first.element == "e4m3" else tex.DType.kFloat8E5M2
    quantizer = MXFP8Quantizer(element, rowwise=False in pair, columnwise=True in pair)
    quantizer.optimize_for_gemm = layout == "nvidia"
    fields = layouts.block_fields("mxfp8", first.shape, (pair.get(False), pair.get(True)))
    return layouts.new_tensor(quantizer, first.shape, first.dtype, fields)
