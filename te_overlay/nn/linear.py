"""A linear layer whose three GEMMs take quantized operands, and which saves only those."""

from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from te_overlay import gemm
from te_overlay.gemm import grouped
from te_overlay.nn.recipes import RECIPES, Recipe
from te_overlay.nn.reuse import quantized_weight
from te_overlay.padding.functional import compute_dtype
from te_overlay.tensor import Packed, QuantizedTensor, dequantized, packed_of, views
from te_overlay.tensor.tracing import traced_whole


class _Call(NamedTuple):
    recipe: Recipe
    offsets: Tensor | None  # For a stack of experts' weights: where each one's rows end.
    is_trained: bool


class _Context(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    call: _Call
    forms: tuple[tuple, tuple]  # The spec and the shape of the input, and of the weight.
    weight: Tensor | None
    weight_dtype: torch.dtype

    def save_for_backward(self, *tensors: object) -> None: ...


_NOTHING = (None,) * len(Packed._fields)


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
    dtype, shape, (*_, outputs, features) = compute_dtype(x), x.shape, weight.shape
    if not shape or shape[-1] != features:
        raise ValueError(f"the layer takes {features} features, not shape {tuple(shape)}")
    x, bias = dequantized(x, dtype), None if bias is None else dequantized(bias, dtype)
    matrix = x if len(shape) == 2 else x.reshape(shape[:-1].numel(), features)
    call = _Call(RECIPES[recipe], offsets, torch.is_grad_enabled())
    result = _QuantizedLinear.apply(matrix, weight, bias, call)[0]
    return result if len(shape) == 2 else result.view(*shape[:-1], outputs)


def _product(
    a: Packed | None, b: Packed | None, dtype: torch.dtype, offsets: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """a @ b.mT"""
    assert a is not None and b is not None
    if offsets is None:
        return gemm.linear(a, b, dtype, bias)
    return gemm.grouped_matmul(a, views.transposed(b), offsets, dtype)


class _QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call
    ) -> tuple[Tensor, Tensor]:
        recipe, offsets, is_trained = call
        for_input, for_weight = ctx.needs_input_grad[:2] if is_trained else (False, False)
        # Blocks down a column would span experts, so their gradient is summed from the rows.
        is_grouped = offsets is not None
        inputs = recipe.input(packed_of(x), True, for_weight and not is_grouped)
        keeps_weight = for_input and not getattr(weight, "IS_GATHERED_AGAIN", False)
        weights = quantized_weight(weight, recipe.weight, keeps_weight, is_trained)
        kept_input = (for_weight and inputs[not is_grouped]) or _NOTHING
        kept_weight = (keeps_weight and weights.columns) or _NOTHING
        # A tensor whose history is this call, for errors in higher derivatives to hang on.
        anchor = x.new_empty(0)
        # Through save_for_backward, so that checkpointing and offloading see them.
        ctx.save_for_backward(anchor, *kept_input[:3], *kept_weight[:3])
        ctx.forms, ctx.call, ctx.weight_dtype = (
            (kept_input[3:], kept_weight[3:]),
            call,
            weight.dtype,
        )
        ctx.weight = weight if isinstance(weight, QuantizedTensor) else None
        result = _product(inputs.rows, weights.rows, x.dtype, offsets, bias)
        # Detached, because autograd forbids in-place operations on a view that was made here.
        return result.detach(), anchor

    @staticmethod
    def backward(ctx: _Context, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        saved, upstream, (input_form, weight_form) = ctx.saved_tensors, upstreams[0], ctx.forms
        inputs = input_form[0] and Packed._make(saved[1:4] + input_form)
        weights = weight_form[0] and Packed._make(saved[4:] + weight_form)
        of_bias = upstream.sum(0) if ctx.needs_input_grad[2] else None
        if not torch.is_grad_enabled():
            return *_gradients(ctx, upstream, inputs, weights), of_bias, None
        with torch.no_grad():
            gradients = _gradients(ctx, upstream.detach(), inputs, weights)
        of_input, of_weight = (
            x if x is None else _NoDerivative.apply(x, saved[0], upstream) for x in gradients
        )
        if of_input is not None and ctx.weight is not None and ctx.call.offsets is None:
            # A gradient penalty differentiates this one. Quantization passes it through.
            with torch._C._DisableAutocast():
                exact = upstream @ dequantized(ctx.weight, upstream.dtype)
            of_input = of_input.detach() + (exact - exact.detach())
        return of_input, of_weight, of_bias, None


def _gradients(
    ctx: _Context, upstream: Tensor, inputs: Packed | None, weights: Packed | None
) -> tuple[Tensor | None, Tensor | None]:
    (recipe, offsets, _), (for_input, for_weight) = ctx.call, ctx.needs_input_grad[:2]
    is_grouped = offsets is not None
    if for_input and weights is None and ctx.weight is not None:
        weights = recipe.weight(packed_of(ctx.weight), False, True).columns
    rows, columns = recipe.gradient(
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
    return of_input, _product(columns, inputs, ctx.weight_dtype)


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
