"""A linear layer whose three GEMMs take quantized operands, and which saves only those."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_overlay import mx
from te_overlay.mx.operands import Source
from te_overlay.training.quantizers import Quantized, Quantizer


class Recipe(NamedTuple):
    input: Quantizer
    weight: Quantizer
    gradient: Quantizer


class _Call(NamedTuple):
    recipe: Recipe
    quantized_weight: Quantized | None
    take_weight_gradient: Callable[[Tensor], Tensor | None] | None
    after_backward: Callable[[], Any] | None
    is_grad_enabled: bool


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    *,
    quantized_weight: Quantized | None = None,
    take_weight_gradient: Callable[[Tensor], Tensor | None] | None = None,
    after_backward: Callable[[], Any] | None = None,
) -> Tensor:
    """x @ weight.t() + bias, in the dtype of `x`.

    `quantized_weight` saves quantizing the weight again. `take_weight_gradient` gets that gradient
    in float32, and returns what autograd should have instead.
    """
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"the layer takes {weight.shape[1]} features, not shape {tuple(x.shape)}")
    call = _Call(
        recipe, quantized_weight, take_weight_gradient, after_backward, torch.is_grad_enabled()
    )
    with torch.autocast(x.device.type, enabled=False):
        matrix = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        return _QuantizedLinear.apply(matrix, weight, bias, call).view(*x.shape[:-1], len(weight))


class _QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        for_input, for_weight = (call.is_grad_enabled and need for need in ctx.needs_input_grad[:2])
        inputs = call.recipe.input(x, True, for_weight)
        weights = call.quantized_weight or call.recipe.weight(weight, True, for_input)
        # Through save_for_backward, so that checkpointing and offloading see them.
        kept = (inputs.columns if for_weight else None, weights.columns if for_input else None)
        tensors, ctx.rebuilders = zip(*map(_taken_apart, kept), strict=True)
        ctx.save_for_backward(*tensors[0], *tensors[1])
        ctx.call, ctx.weight_dtype = call._replace(quantized_weight=None), weight.dtype
        # Detached, because autograd forbids in-place operations on a view that was made here.
        return mx.matmul(inputs.rows, weights.rows.t(), x.dtype, bias=bias).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        inputs, weights = ctx.rebuilders[0](*saved[:3]), ctx.rebuilders[1](*saved[3:])
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        input_gradient = weight_gradient = None
        with torch.autocast(upstream.device.type, enabled=False):
            gradients = call.recipe.gradient(upstream, for_input, for_weight)
        if for_input:
            input_gradient = mx.matmul(gradients.rows, weights, upstream.dtype)
        if for_weight and call.take_weight_gradient:
            weight_gradient = call.take_weight_gradient(mx.matmul(gradients.columns.t(), inputs))
        elif for_weight:
            weight_gradient = mx.matmul(gradients.columns.t(), inputs, ctx.weight_dtype)
        if call.after_backward:
            call.after_backward()
        return input_gradient, weight_gradient, upstream.sum(0) if for_bias else None, None


def _taken_apart(operand: Any) -> tuple[tuple[Tensor | None, ...], Callable[..., Any]]:
    """Three tensors, and a function that holds none and rebuilds the operand from them."""
    if isinstance(operand, mx.MXTensor):
        rest = (operand.shape, operand.format, operand.axis, operand.layout)
        parts = (operand.codes, operand.scales, operand.tensor_amax)
        return parts, lambda codes, scales, amax: mx.MXTensor(codes, scales, *rest, amax)
    if isinstance(operand, Source):
        name, dtype = operand.format, operand.dtype
        parts = (operand.values, operand.scale_inv, None)  # type: ignore[assignment]
        return parts, lambda values, scale_inv, _: Source(values, name, scale_inv, dtype)
    return (operand, None, None), lambda values, *_: values
