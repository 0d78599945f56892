"""The one matmul: a native scaled GEMM where the device has one, and decoding where it has not."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_overlay import emulation, formats
from te_overlay.mx import native_matmul, support
from te_overlay.mx.factors import Factor, factor_of
from te_overlay.mx.operands import shape_of
from te_overlay.padding import targets

# With this few rows a CPU spends its time on decoding, which is faster in cache-sized panels.
_FEW_ROWS = 128
_PANEL_ELEMENTS = 1 << 20

_CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


class Route(NamedTuple):
    gemm: targets.Gemm | None  # The native GEMM, if that is the route.
    pad: tuple[int, int, int]  # What it adds to M, K and N.
    dtype: torch.dtype | None  # Otherwise, the type that the operands are decoded to,
    reason: str  # and why.

    @property
    def native(self) -> bool:
        return self.gemm is not None


def _factors(a: Any, b: Any) -> tuple[Factor, Factor]:
    faults = support.shape_faults(shape_of(a), shape_of(b))
    if faults:
        raise ValueError("; ".join(faults))
    left, right = factor_of(a, is_right=False), factor_of(b, is_right=True)
    if left.rows.device != right.rows.device:
        raise ValueError(f"the operands are on {left.rows.device} and {right.rows.device}")
    return left, right


def _needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


def _route(a: Factor, b: Factor, out_dtype: torch.dtype) -> Route:
    target = targets.of_device(a.rows.device)
    b_shape = (b.rows.shape[-1], b.rows.shape[-2])
    found = support.check(a.rows.shape[-2:], b_shape, a.kind, b.kind, target)
    if found.gemm is not None:
        return Route(found.gemm, found.pad, None, "")
    # A CPU can only return 16-bit products as 16 bits, and is slow at them without instructions.
    is_unscaled = a.scale is None and b.scale is None
    narrow = (
        [torch.bfloat16]
        if _CPU_HAS_BFLOAT16 and is_unscaled and out_dtype == torch.bfloat16
        else []
    )
    if a.rows.is_cuda:
        narrow = [] if _needs_gradient(a.rows, b.rows) else [torch.bfloat16, torch.float16]
    exact = [dtype for dtype in narrow if a.fits(dtype) and b.fits(dtype)]
    return Route(None, (0, 0, 0), exact[0] if exact else torch.float32, found.reasons[0])


def matmul_route(a: Any, b: Any, out_dtype: torch.dtype = torch.float32) -> Route:
    """What `matmul` would do with these operands."""
    return _route(*_factors(a, b), out_dtype)


def matmul(
    a: Any,
    b: Any,
    out_dtype: torch.dtype = torch.float32,
    *,
    bias: Tensor | None = None,
    strict: bool = False,
    fast_accumulation: bool = False,
) -> Tensor:
    """[..., M, K] @ [..., K, N] + bias, for MXTensors, ScalingTensors and plain tensors.

    Blocks must run along K. `strict` raises where there is no native GEMM. `fast_accumulation`
    lets a per-tensor FP8 GEMM add with less than float32's precision.
    """
    left, right = _factors(a, b)
    formats.of_dtype(out_dtype)
    if bias is not None and (
        bias.shape != right.rows.shape[-2:-1] or bias.device != left.rows.device
    ):
        raise ValueError(
            f"the bias must have shape ({right.rows.shape[-2]},) and be on {left.rows.device}, "
            f"not {tuple(bias.shape)} on {bias.device}"
        )
    route = _route(left, right, out_dtype)
    if not route.native and (left.is_quantized or right.is_quantized):
        emulation.announce("scaled matmuls", route.reason, strict)

    # Scales and a bias that the GEMM cannot apply are applied to its float32 result.
    scales = (
        [] if route.gemm is targets.FP8 else [s for s in (left.scale, right.scale) if s is not None]
    )
    can_fuse = bias is None or (bias.dtype == out_dtype and not _needs_gradient(bias))
    is_fused = not scales and can_fuse and (bias is None or out_dtype != torch.float32)
    device_type = left.rows.device.type
    is_cast = torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, enabled=False) if is_cast else contextlib.nullcontext():
        if is_fused:
            return _product(route, left, right, bias, out_dtype, fast_accumulation)
        result = _product(route, left, right, None, torch.float32, fast_accumulation)
        if scales:
            result.mul_(scales[0] if len(scales) == 1 else scales[0] * scales[1])
        return (result if bias is None else result.add_(bias)).to(out_dtype)


def _product(
    route: Route, a: Factor, b: Factor, bias: Any, dtype: torch.dtype, fast: bool
) -> Tensor:
    """a @ b.mT + bias, with batches broadcast."""
    batch = a.rows.shape[:-2]
    if b.rows.ndim > 2:
        batch = torch.broadcast_shapes(batch, b.rows.shape[:-2])
    shape = (*batch, a.rows.shape[-2], b.rows.shape[-2])
    if a.rows.numel() == 0 or b.rows.numel() == 0:
        product = a.decoded(torch.float32) @ b.decoded(torch.float32).mT
        return (product if bias is None else product + bias).to(dtype)
    if b.rows.shape[:-2].numel() == 1:
        return _matrix_product(route, a.as_matrix(), b.as_matrix(), bias, dtype, fast).view(shape)
    if route.dtype is not None:
        left, right = (x.decoded(route.dtype).expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
        return _plain_product(left, right.mT, bias, dtype).view(shape)

    pieces = [x.as_matrix().split(x.rows.shape[-2]) for x in (a, b)]
    order = [_broadcast_order(x.rows.shape[:-2], batch) for x in (a, b)]
    products = [
        _matrix_product(route, pieces[0][i], pieces[1][j], bias, dtype, fast)
        for i, j in zip(*order, strict=True)
    ]
    return torch.stack(products).view(shape)


def _broadcast_order(own: torch.Size, batch: torch.Size) -> list[int]:
    """For each matrix of `batch`, which of an operand's own matrices takes part."""
    order = [0]
    for size, wanted in zip([1] * (len(batch) - len(own)) + list(own), batch, strict=True):
        order = [index * size + step % size for index in order for step in range(wanted)]
    return order


def _matrix_product(
    route: Route, a: Factor, b: Factor, bias: Any, dtype: torch.dtype, fast: bool
) -> Tensor:
    if route.gemm is not None:
        return native_matmul.scaled_mm(route.gemm, a, b, bias, dtype, fast)
    assert route.dtype is not None
    left = a.decoded(route.dtype)
    if (
        left.is_cuda
        or len(left) > _FEW_ROWS
        or not b.is_quantized
        or b.rows.numel() <= _PANEL_ELEMENTS
    ):
        return _plain_product(left, b.decoded(route.dtype).t(), bias, dtype)
    count = max(_PANEL_ELEMENTS // left.shape[1], 16)
    panels = b.split(count)
    biases = [None] * len(panels) if bias is None else bias.split(count)
    products = [
        _plain_product(left, panel.decoded(route.dtype).t(), part, dtype)
        for panel, part in zip(panels, biases, strict=True)
    ]
    return torch.cat(products, 1)


def _plain_product(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Of two matrices or two stacks, rounded once."""
    if a.dtype == dtype and a.ndim == 2 and bias is not None:
        return torch.addmm(bias, a, b)
    if a.dtype == torch.float32 or (a.dtype == dtype and bias is None):
        product = torch.matmul(a, b)
    elif a.is_cuda:
        product = (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    else:
        product = torch.matmul(a.float(), b.float())
    return (product if bias is None else product.add_(bias)).to(dtype)
