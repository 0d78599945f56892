"""Products of any two kinds of tensor, with gradients that pass straight through quantization."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from te_overlay import formats, gemm, hardware
from te_overlay.gemm import grouped, support
from te_overlay.mx import block_format
from te_overlay.mx.block_format import Block, Element
from te_overlay.scaling.operands import AnyTensor, as_tensor
from te_overlay.tensor import Packed, dequantized, packed_of, views
from te_overlay.tensor.tracing import traced_whole


def matmul(
    a: AnyTensor,
    b: AnyTensor,
    out_dtype: torch.dtype = torch.float32,
    *,
    bias: Tensor | None = None,
    strict: bool = False,
    fast_accumulation: bool = False,
) -> Tensor:
    """Multiplies MXTensors, ScalingTensors and plain tensors, and sums in float32.

    Gradients pass straight through quantization.

    Args:
        a: Of shape `[..., M, K]`.
        b: Of shape `[..., K, N]`. The batches broadcast.
        out_dtype: float32, float16 or bfloat16.
        bias: Of shape `[N]`.
        strict: Forbids emulation for this call.
        fast_accumulation: Lets a per-tensor FP8 GEMM add with less than float32's precision.

    Returns:
        `a @ b + bias`, as a plain tensor.

    Raises:
        ValueError: The shapes or devices disagree, or an operand's blocks do not run along K.
        TypeError: An operand or `out_dtype` is of another type.
        EmulationError: The device has no GEMM for the operands, and emulation is off.
    """
    formats.of_dtype(out_dtype)
    return _matmul(as_tensor(a), as_tensor(b), out_dtype, bias, strict, fast_accumulation)


def grouped_matmul(
    a: AnyTensor,
    b: AnyTensor,
    offsets: Tensor | Sequence[int],
    out_dtype: torch.dtype = torch.float32,
    *,
    strict: bool = False,
) -> Tensor:
    """Multiplies each expert's rows by its own matrix.

    Args:
        a: Of shape `[M, K]`.
        b: Of shape `[G, K, N]`.
        offsets: Where each of the G groups of rows ends. Groups may be empty.
        out_dtype: float32, float16 or bfloat16.
        strict: Forbids emulation for this call.

    Returns:
        A plain tensor of shape `[M, N]`. Rows after the last offset are zero.

    Raises:
        ValueError: The shapes or devices disagree, or an operand's blocks do not run along K. Or
            the offsets do not rise from 0 to at most M. Those on a GPU are checked there, by an
            assertion.
        EmulationError: The device has no GEMM for the operands, and emulation is off.
    """
    formats.of_dtype(out_dtype)
    if not isinstance(offsets, Tensor):
        offsets = torch.tensor(offsets, dtype=None if len(offsets) else torch.int32, device="cpu")
    return _grouped_matmul(as_tensor(a), as_tensor(b), offsets, out_dtype, strict)


def matmul_route(a: AnyTensor, b: AnyTensor, out_dtype: torch.dtype = torch.float32) -> gemm.Route:
    """Says what `matmul` would do.

    Args:
        a: Of shape `[..., M, K]`.
        b: Of shape `[..., K, N]`.
        out_dtype: float32, float16 or bfloat16.

    Returns:
        A record. If it is `native`, `gemm` is the device's GEMM and `pad` what is added to M, K and
        N. Otherwise `reason` says why not, and `dtype` is what torch's GEMM would get the operands
        in.

    Raises:
        ValueError: The shapes or devices disagree, or an operand's blocks do not run along K.
    """
    return gemm.route_of(*_operands(as_tensor(a), as_tensor(b)), out_dtype)


def check_matmul(
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    element: Element | tuple[Element, Element],
    target: str | torch.device | None = None,
    *,
    block: Block | None = None,
    scale: str | None = None,
) -> support.Support:
    """Says whether a device would multiply two shapes natively, without any tensors.

    Args:
        a_shape: `[..., M, K]`.
        b_shape: `[..., K, N]`.
        element: The type of both operands, or a pair of types.
        target: A device, by default the current one, or "cpu", "ampere", "ada", "hopper",
            "blackwell" or "gfx950".
        block: As in `quantize`. 0 stands for one scale a tensor.
        scale: As in `quantize`.

    Returns:
        A record that is true if it is `supported`. `reasons` lists all that stands in the way, and
        `pad` is what to add to M, K and N.

    Raises:
        ValueError: The target or a type is unknown.
    """

    def operand(element: Element) -> hardware.Operand:
        name = str(element).removeprefix("torch.")
        if name in ("float32", "float16", "bfloat16"):
            return hardware.Operand(name)
        if block == 0:
            return hardware.Operand(block_format.element_name(element))
        spec = block_format.resolve(element, {"block": block, "scale": scale}).spec(
            2, None, "plain"
        )
        return hardware.Operand(spec.element, hardware.Scaling(spec.block, spec.height, spec.scale))

    a, b = element if isinstance(element, tuple | list) else (element, element)
    return support.check(a_shape, b_shape, operand(a), operand(b), hardware.target_named(target))


def _operands(a: Tensor, b: Tensor) -> tuple[Packed, Packed]:
    left, right = packed_of(a), packed_of(b)
    for side, packed, k_axis in (("left", left, -1), ("right", right, -2)):
        spec, rank = packed.spec, len(packed.shape)
        if spec.block and spec.height == 1 and spec.axis != k_axis and rank > 1:
            raise ValueError(
                f"the {side} operand is blocked along axis {rank + spec.axis}, but "
                f"blocks must run along K; quantize it with axis={k_axis}"
            )
    return left, right


class _Context(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    shapes: tuple[torch.Size, torch.Size]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


@traced_whole(
    "matmul(Tensor a, Tensor b, ScalarType dtype, Tensor? bias, bool strict, bool fast) -> Tensor"
)
def _matmul(
    a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None, strict: bool, fast: bool
) -> Tensor:
    bias = None if bias is None else dequantized(bias, bias.dtype)
    if a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad):
        return _Matmul.apply(a, b, bias, dtype, strict, fast)
    return gemm.matmul(*_operands(a, b), dtype, bias, strict, fast)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        strict: bool,
        fast: bool,
    ) -> Tensor:
        for_a, for_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        ctx.shapes = (a.shape, b.shape)
        # Detached, because autograd forbids in-place operations on a view that was made here.
        return gemm.matmul(*_operands(a, b), dtype, bias, strict, fast).detach()

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (for_a, for_b, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        # float16 could overflow on the decoded values alone.
        dtype = torch.bfloat16 if gradients[0].dtype == torch.bfloat16 else torch.float32
        upstream = gradients[0].to(dtype)
        with torch.autocast(upstream.device.type, enabled=False):
            of_a = (
                (upstream @ dequantized(b, dtype).mT).sum_to_size(ctx.shapes[0]) if for_a else None
            )
            of_b = None
            if for_b and len(ctx.shapes[1]) == 2:
                of_b = dequantized(a, dtype).flatten(0, -2).mT @ upstream.flatten(0, -2)
            elif for_b:
                of_b = (dequantized(a, dtype).mT @ upstream).sum_to_size(ctx.shapes[1])
        of_bias = upstream.flatten(0, -2).sum(0) if for_bias else None
        return of_a, of_b, of_bias, None, None, None


@traced_whole(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets, ScalarType dtype, bool strict) -> Tensor"
)
def _grouped_matmul(
    a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype, strict: bool
) -> Tensor:
    _operands(a, b)
    return _GroupedMatmul.apply(a, b, offsets, dtype, strict)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype, strict: bool
    ) -> Tensor:
        for_a, for_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if for_b else None, b if for_a else None, offsets)
        return gemm.grouped_matmul(packed_of(a), packed_of(b), offsets, dtype, strict)

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("grouped_matmul has no second derivative; pass create_graph=False")
        (a, b, offsets), upstream = ctx.saved_tensors, gradients[0]
        dtype = torch.bfloat16 if upstream.dtype == torch.bfloat16 else torch.float32
        upstream, of_a, of_b = upstream.to(dtype), None, None
        if ctx.needs_input_grad[0]:
            turned = views.transposed(packed_of(b))
            of_a = gemm.grouped_matmul(packed_of(upstream), turned, offsets, dtype)
        if ctx.needs_input_grad[1]:
            of_b = grouped.sum_by_group(dequantized(a, dtype), upstream, offsets)
        return of_a, of_b, None, None, None
