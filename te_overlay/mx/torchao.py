"""To and from torchao's MXTensor, sharing storage. Only FP6 codes, which it unpacks, are copied."""

from typing import Any

import torch

from te_overlay.formats import ELEMENTS
from te_overlay.kernels import ops
from te_overlay.mx.block_format import BlockFormat
from te_overlay.mx.tensor import MXTensor

_THEIR_TYPES: dict[str, Any] = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}


def from_torchao(theirs: Any) -> MXTensor:
    if not hasattr(theirs, "elem_dtype"):
        raise TypeError(f"expected torchao's MXTensor, not {type(theirs).__name__}")
    element = next(name for name, kind in _THEIR_TYPES.items() if kind == theirs.elem_dtype)
    format, codes, scales = BlockFormat(element, theirs.block_size), theirs.qdata, theirs.scale
    # torchao has no axis: a tensor that it has transposed is one whose codes are.
    is_transposed = codes.ndim > 1 and not codes.is_contiguous() and codes.stride(-2) == 1
    if is_transposed:
        codes, scales = codes.mT, scales.mT
    if format.bits == 6:
        codes = ops.mx_repack(codes, 8, 6)
    layout = "nvidia" if theirs.is_swizzled_scales else "plain"
    ours = MXTensor.from_packed(codes, scales, format, layout=layout, dtype=theirs.dtype)
    return ours.mT if is_transposed else ours


def to_torchao(ours: MXTensor) -> Any:
    from torchao.prototype.mx_formats.mx_tensor import KernelPreference
    from torchao.prototype.mx_formats.mx_tensor import MXTensor as TheirTensor

    is_transposed = ours.axis != ours.ndim - 1
    length, bits = ours.shape[ours.axis], ours.format.bits
    if ours.scale != "e8m0" or length % ours.block or (bits < 8 and length % 4):
        raise ValueError(f"torchao needs e8m0 scales, whole blocks and whole bytes, unlike {ours}")
    if is_transposed and (ours.ndim != 2 or 1 in ours.codes.shape):
        raise ValueError(
            f"torchao's blocks run along the last axis, or down a matrix, unlike {ours}"
        )

    is_swizzled = ours.layout == "nvidia" and ours.ndim == 2
    rows = ours.blocked_last().with_layout("nvidia" if is_swizzled else "plain").contiguous()
    codes = ops.mx_repack(rows.codes, 6, 8) if bits == 6 else rows.codes
    codes = codes.view(ELEMENTS[ours.element].dtype or torch.uint8)
    scales = rows.scales.view(torch.float8_e8m0fnu)
    if is_swizzled:
        scales = scales.view(scales.shape[0] // 4, scales.shape[1] * 4)
    if is_transposed:
        codes, scales = codes.t(), scales.t()
    kind = _THEIR_TYPES[ours.element]
    return TheirTensor(
        codes, scales, kind, ours.block, ours.dtype, KernelPreference.EMULATED, None, is_swizzled
    )
