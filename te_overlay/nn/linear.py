"""A linear layer whose three GEMMs take quantized operands, and which saves only those."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from te_overlay import gemm
from te_overlay.gemm import grouped
from te_overlay.nn.recipes import RECIPES, Recipe
from te_overlay.padding.functional import compute_dtype
from te_overlay.tensor import Packed, QuantizedTensor, Spec, dequantized, packed_of, views
from te_overlay.tensor.tracing import traced_whole


class Call(NamedTuple):
    recipe: Recipe
    offsets: Tensor | None = None  # For a stack of experts' weights: where each one's rows end.


class _Context(Protocol):
    saved_tensors: tuple[Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]
    call: Call
    forms: list[tuple[Spec, Sequence[int]] | None]
    weight: Tensor | None
    weight_dtype: torch.dtype

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
    """x @ weight.mT + bias, in the dtype of `x`."""
    if x.ndim == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"the layer takes {weight.shape[-1]} features, not shape {tuple(x.shape)}")
    with torch._C._DisableAutocast():
        matrix = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
        result = _QuantizedLinear.apply(matrix, weight, bias, call, torch.is_grad_enabled())[0]
        return result if x.ndim == 2 else result.view(*x.shape[:-1], weight.shape[-2])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, offsets: Tensor | None = None
) -> Tensor:
    """F.linear, or with `offsets` F.grouped_mm of `weight.mT`, under a named recipe."""
    if not x.is_nested:
        return _linear(x, weight, bias, recipe, offsets)
    if x.layout != torch.jagged or not x.is_contiguous():
        return torch.nn.functional.linear(x, dequantized(weight, weight.dtype), bias)
    values = _linear(x.values(), weight, bias, recipe, None)
    return torch.nested.nested_tensor_from_jagged(values, x.offsets())  # type: ignore[attr-defined]


@traced_whole(
    "linear(Tensor x, Tensor weight, Tensor? bias, str recipe, Tensor? offsets) -> Tensor"
)
def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, offsets: Tensor | None
) -> Tensor:
    dtype = compute_dtype(x)
    bias = None if bias is None else dequantized(bias, dtype)
    call = Call(RECIPES[recipe], offsets=offsets)
    return quantized_linear(dequantized(x, dtype), weight, bias, call)


def _product(
    a: Packed | None, b: Packed | None, dtype: torch.dtype, offsets: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    assert a is not None and b is not None
    if offsets is None:
        return gemm.matmul(a, b, dtype, bias)
    return gemm.grouped_matmul(a, b, offsets, dtype)


def _turned(packed: Packed | None) -> Packed | None:
    return packed and views.transposed(packed)


class _QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call, is_trained: bool
    ) -> tuple[Tensor, Tensor]:
        for_input, for_weight = (is_trained and need for need in ctx.needs_input_grad[:2])
        # Blocks down a column would span experts, so their gradient is summed from the rows.
        is_grouped = call.offsets is not None
        inputs = call.recipe.input(packed_of(x), True, for_weight and not is_grouped)
        keeps_weight = for_input and not getattr(weight, "IS_GATHERED_AGAIN", False)
        weights = call.recipe.weight(packed_of(weight), True, keeps_weight)
        kept = (
            inputs[not is_grouped] if for_weight else None,
            weights.columns if keeps_weight else None,
        )
        # A tensor whose history is this call, for errors in higher derivatives to hang on.
        anchor = x.new_empty(0)
        # Through save_for_backward, so that checkpointing and offloading see them.
        ctx.save_for_backward(anchor, *(part for each in kept for part in (each or [None] * 3)[:3]))
        ctx.forms = [each and (each.spec, each.shape) for each in kept]
        ctx.call, ctx.weight_dtype = call, weight.dtype
        ctx.weight = weight if isinstance(weight, QuantizedTensor) else None
        result = _product(inputs.rows, _turned(weights.rows), x.dtype, call.offsets, bias)
        # Detached, because autograd forbids in-place operations on a view that was made here.
        return result.detach(), anchor

    @staticmethod
    def backward(ctx: _Context, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (anchor, *saved), upstream = ctx.saved_tensors, upstreams[0]
        inputs, weights = (
            form and Packed(*saved[first : first + 3], *form)  # type: ignore[arg-type, call-arg]
            for form, first in zip(ctx.forms, (0, 3), strict=True)
        )
        with torch._C._DisableAutocast():
            with torch.no_grad():
                of_input, of_weight = _gradients(ctx, upstream.detach(), inputs, weights)
            if torch.is_grad_enabled():
                of_input, of_weight = (
                    x if x is None else _NoDerivative.apply(x, anchor, upstream)
                    for x in (of_input, of_weight)
                )
                if of_input is not None and ctx.weight is not None and ctx.call.offsets is None:
                    # A gradient penalty differentiates this one. Quantization passes it through.
                    exact = upstream @ dequantized(ctx.weight, upstream.dtype)
                    of_input = of_input.detach() + (exact - exact.detach())
        return of_input, of_weight, upstream.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _gradients(
    ctx: _Context, upstream: Tensor, inputs: Packed | None, weights: Packed | None
) -> tuple[Tensor | None, Tensor | None]:
    call, offsets, (for_input, for_weight) = ctx.call, ctx.call.offsets, ctx.needs_input_grad[:2]
    is_grouped = offsets is not None
    if for_input and weights is None and ctx.weight is not None:
        weights = call.recipe.weight(packed_of(ctx.weight), False, True).columns
    rows, columns = call.recipe.gradient(
        packed_of(upstream), for_input or is_grouped, for_weight and not is_grouped
    )
    of_input = _product(rows, weights, upstream.dtype, offsets) if for_input else None
    if not for_weight:
        return of_input, None
    if offsets is not None:
        assert rows is not None and inputs is not None
        dtype = torch.bfloat16 if upstream.dtype == torch.bfloat16 else torch.float32
        return of_input, grouped.sum_by_group(
            rows.dequantize(dtype), inputs.dequantize(dtype), offsets
        )
    return of_input, _product(_turned(columns), inputs, ctx.weight_dtype)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "this second derivative needs operands that a quantized linear layer does not keep; "
            "convert the model with recipe=None"
        )
