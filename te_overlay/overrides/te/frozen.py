"""TE's linear modules with frozen weights, where their own Python silently goes wrong."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from torch import Tensor

from te_overlay.overrides.patching.patch import Patch, Supplied, Wrapped
from te_overlay.overrides.te.types import CPP_EXTENSIONS, TE_PYTORCH, AnyDType, FP8TensorMeta

Gradients = tuple[Tensor | None, ...]
Backward = Callable[..., Gradients]


class _Context(Protocol):
    needs_input_grad: tuple[bool, ...]


def _adding_bias_gradient(te_backward: Backward, inputs: list[str]) -> Backward:
    """Unquantized, TE sums it in the weight gradient's GEMM, which a frozen weight skips."""
    layer = "fc2_" if "fc2_bias" in inputs else ""
    weight, bias = inputs.index(f"{layer}weight"), inputs.index(f"{layer}bias")
    is_added = f"use_{layer}bias"  # TE 1.x also passes a bias that the caller adds.

    @functools.wraps(te_backward)
    def backward(ctx: _Context, grad_output: Tensor, *others: Tensor | None) -> Gradients:
        gradients, is_needed = te_backward(ctx, grad_output, *others), ctx.needs_input_grad
        is_skipped = gradients[bias] is None and is_needed[bias] and not is_needed[weight]
        if is_skipped and getattr(ctx, is_added, True):
            summed = grad_output.sum_to_size(grad_output.shape[-1])
            return (*gradients[:bias], summed, *gradients[bias + 1 :])
        return gradients

    return backward


def _refusing_skipped_experts(te_backward: Backward, inputs: list[str]) -> Backward:
    """TE lets the first expert's weight decide for all. Its `ops.GroupedLinear` refuses a mix."""
    first = inputs.index("weights_and_biases")

    @functools.wraps(te_backward)
    def backward(ctx: _Context, *grad_outputs: Tensor | None) -> Gradients:
        is_needed = ctx.needs_input_grad[first:]
        if is_needed[0]:
            return te_backward(ctx, *grad_outputs)
        if not getattr(getattr(ctx, "backward_objects", ctx), "use_bias", False):
            is_needed = is_needed[: len(is_needed) // 2]  # Any biases are the caller's to add.
        gradients = te_backward(ctx, *grad_outputs)
        if any(needed and gradients[first + i] is None for i, needed in enumerate(is_needed)):
            raise NotImplementedError(
                "while weight0 is frozen, TE's GroupedLinear skips the gradients of its other "
                "parameters; freeze them too, or let weight0 require gradients and leave it "
                "out of the optimizer"
            )
        return gradients

    return backward


def _backward_patch(file: str, name: str, wrap: Callable[[Backward, list[str]], Backward]) -> Patch:
    def change(module: ModuleType) -> Wrapped:
        _, *inputs = inspect.signature(getattr(module, name).forward).parameters
        return Wrapped(module, f"{name}.backward", lambda te_backward: wrap(te_backward, inputs))

    return Patch(f"{TE_PYTORCH}.module.{file}", f"{name}.backward", change=change)


def _cast_for_expert(
    inp: Tensor, meta: FP8TensorMeta, expert: int, otype: AnyDType, scale_inv: Tensor | None = None
) -> Tensor:
    """With no weight gradient to prepare, each expert would write the first one's `scale_inv`."""
    own = None if scale_inv is None else scale_inv[expert:]
    return sys.modules[CPP_EXTENSIONS].cast_to_fp8(inp, meta, expert, otype, scale_inv=own)


TE2 = [
    _backward_patch("linear", "_Linear", _adding_bias_gradient),
    _backward_patch("layernorm_linear", "_LayerNormLinear", _adding_bias_gradient),
    _backward_patch("layernorm_mlp", "_LayerNormMLP", _adding_bias_gradient),
    _backward_patch("grouped_linear", "_GroupedLinear", _refusing_skipped_experts),
]
TE1 = [
    *TE2,
    Patch(
        f"{TE_PYTORCH}.module.grouped_linear",
        "cast_to_fp8",
        change=lambda module: Supplied(module, "cast_to_fp8", _cast_for_expert),
    ),
]
