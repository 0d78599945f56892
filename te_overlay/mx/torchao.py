"""To and from torchao's MXTensor and NVFP4Tensor, sharing storage. FP6 codes alone are copied."""

from typing import Protocol

import torch
from torch import Tensor

from te_overlay.formats import ELEMENTS, SCALES
from te_overlay.kernels import ops
from te_overlay.mx.block_format import BlockFormat
from te_overlay.mx.tensor import MXTensor

_THEIR_TYPES: dict[str, torch.dtype | str] = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}


class TorchaoTensor(Protocol):
    qdata: Tensor
    scale: Tensor
    block_size: int
    is_swizzled_scales: bool
    dtype: torch.dtype
    elem_dtype: torch.dtype | str  # of an MXTensor
    per_tensor_scale: Tensor | None  # of an NVFP4Tensor


def from_torchao(theirs: TorchaoTensor) -> MXTensor:
    """Views torchao's tensor as ours.

    Args:
        theirs: Its MXTensor or NVFP4Tensor.

    Returns:
        An MXTensor that shares the memory. FP6 codes alone are copied.

    Raises:
        TypeError: It is of another class.
        ValueError: It has a second scale for each expert.
    """
    overall = getattr(theirs, "per_tensor_scale", None)
    if hasattr(theirs, "elem_dtype"):
        element = next(name for name, kind in _THEIR_TYPES.items() if kind == theirs.elem_dtype)
        format = BlockFormat(element, theirs.block_size)
    elif hasattr(theirs, "per_tensor_scale"):
        format = BlockFormat("e2m1", theirs.block_size, "e4m3", "nearest")
    else:
        raise TypeError(f"expected torchao's MXTensor or NVFP4Tensor, not {type(theirs).__name__}")
    if overall is not None and overall.numel() > 1:
        raise ValueError("this NVFP4Tensor has a scale for each expert; convert them one by one")
    codes, scales = theirs.qdata, theirs.scale
    # torchao has no axis: a tensor that it has transposed is one whose codes are.
    is_transposed = codes.ndim > 1 and not codes.is_contiguous() and codes.stride(-2) == 1
    if is_transposed:
        codes, scales = codes.mT, scales.mT
    if format.bits == 6:
        codes = ops.mx_repack(codes, 8, 6)
    layout = "nvidia" if theirs.is_swizzled_scales else "plain"
    ours = MXTensor.from_packed(
        codes, scales, format, layout=layout, weight_scale_2=overall, dtype=theirs.dtype
    )
    return MXTensor.wrap(ours.packed.moved_axis(-2), ours.dtype) if is_transposed else ours


def to_torchao(ours: MXTensor) -> Tensor:
    """Views our tensor as torchao's.

    Args:
        ours: With E8M0 scales, or NVFP4.

    Returns:
        torchao's MXTensor or NVFP4Tensor. It shares the memory where the layouts agree.

    Raises:
        TypeError: `ours` is no MXTensor.
        ValueError: torchao cannot hold its format, its axis or its ragged blocks.
    """
    from torchao.prototype.mx_formats.mx_tensor import KernelPreference
    from torchao.prototype.mx_formats.mx_tensor import MXTensor as TheirMXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    if not isinstance(ours, MXTensor):
        raise TypeError(f"expected an MXTensor, not {type(ours).__name__}")
    packed, spec = ours.packed, ours.spec
    is_nvfp4 = (spec.element, spec.block, spec.scale) == ("e2m1", 16, "e4m3")
    is_transposed, length = spec.axis != -1, ours.shape[spec.axis]
    is_known = spec.scale == "e8m0" or (is_nvfp4 and ours.ndim > 1)
    if not is_known or length % spec.block or (spec.bits < 8 and length % 4):
        raise ValueError(
            "torchao needs e8m0 scales or NVFP4 matrices, whole blocks and whole bytes, "
            f"unlike {ours}"
        )
    if is_transposed and (ours.ndim != 2 or 1 in packed.codes.shape):
        raise ValueError(
            f"torchao's blocks run along the last axis, or down a matrix, unlike {ours}"
        )

    is_swizzled = spec.layout == "nvidia" and ours.ndim == 2
    rows = packed.moved_axis(-1).with_scale_for_each_row()
    rows = rows.with_layout("nvidia" if is_swizzled else "plain").made_dense()
    codes = ops.mx_repack(rows.codes, 6, 8) if spec.bits == 6 else rows.codes
    codes = codes.view(ELEMENTS[spec.element].dtype or torch.uint8)
    scales = rows.block_scales.view(SCALES[spec.scale].dtype or torch.uint8)
    if is_swizzled:
        scales = scales.view(scales.shape[0] // 4, scales.shape[1] * 4)
    if is_transposed:
        codes, scales = codes.t(), scales.t()
    if is_nvfp4:
        return NVFP4Tensor(codes, scales, 16, ours.dtype, packed.second_scale(), None, is_swizzled)
    kind = _THEIR_TYPES[spec.element]
    return TheirMXTensor(
        codes, scales, kind, spec.block, ours.dtype, KernelPreference.EMULATED, None, is_swizzled
    )
