"""Hands a product of two matrices to torch's scaled GEMM, in the shapes and orders it demands."""

import torch
from torch import Tensor

from te_overlay.formats import ELEMENTS, SCALES
from te_overlay.kernels import ops
from te_overlay.mx import layouts
from te_overlay.mx.factors import Factor
from te_overlay.padding import plans, targets
from te_overlay.padding.functional import padded

_ALIGNMENT = 16  # bytes


def _codes(factor: Factor, rows: int, length: int) -> Tensor:
    """Row-major codes, with zeros up to `rows` x `length`."""
    element, held = ELEMENTS[factor.kind.element], factor.rows
    codes = held if isinstance(held, Tensor) else held.codes
    count, width = held.shape[1], length * element.bits // 8
    is_ready = codes.stride() == (width, 1) and codes.storage_offset() % _ALIGNMENT == 0
    if not (is_ready and (held.shape[0], count) == (rows, length)):
        used, source = (count * element.bits + 7) // 8, codes
        codes = source.new_empty(rows, width, dtype=torch.uint8)
        top = codes.narrow(0, 0, held.shape[0])
        ops.copy_bytes(source.narrow(1, 0, used), top.narrow(1, 0, used), None)
        if used < width:
            top.narrow(1, used, width - used).zero_()
        if held.shape[0] < rows:
            codes.narrow(0, held.shape[0], rows - held.shape[0]).zero_()
        if count * element.bits % 8:
            top.select(1, used - 1).bitwise_and_(0x0F)  # Its high nibble is beyond the row.
    return codes.view(element.dtype or torch.float4_e2m1fn_x2)


def _scales(factor: Factor) -> Tensor:
    """Padding to a GEMM's tile never leaves the layout's own, larger, tile."""
    if isinstance(factor.rows, Tensor):
        assert factor.scale is not None
        is_aligned = factor.scale.storage_offset() % (_ALIGNMENT // 4) == 0
        return factor.scale if is_aligned else factor.scale.clone()
    swizzled = layouts.as_bytes(factor.rows.with_layout("nvidia").scales).contiguous()
    return swizzled.view(SCALES[factor.kind.scale].dtype).flatten()  # type: ignore[arg-type]


def scaled_mm(
    gemm: targets.Gemm,
    a: Factor,
    b: Factor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accumulation: bool,
) -> Tensor:
    """a @ b.t() + bias. It applies per-tensor FP8's scales, but not the second scale of NVFP4."""
    found = plans.to_tile((a.rows.shape[0], a.rows.shape[1], b.rows.shape[0]), gemm.tile)
    m, k, n = found.padded_sizes
    left, right = _codes(a, m, k), _codes(b, n, k).t()
    bias = None if bias is None else padded(bias, found.pad[2]).contiguous()
    product = torch._scaled_mm(
        left, right, _scales(a), _scales(b), bias=bias, out_dtype=out_dtype,
        use_fast_accum=fast_accumulation and gemm is targets.FP8,
    )  # fmt: skip
    if found.pad[0] == found.pad[2] == 0:
        return product
    wanted = product.narrow(0, 0, found.sizes[0]).narrow(1, 0, found.sizes[2])
    return wanted.clone(memory_format=torch.contiguous_format)
