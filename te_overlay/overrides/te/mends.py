"""Places where TE's own Python goes wrong, mostly silently, on the paths that the overlay opens."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor, nn

from te_overlay.overrides.patching.patch import Function, NotApplicable, Patch, Supplied
from te_overlay.overrides.te import without_gpu
from te_overlay.overrides.te.types import TE_PYTORCH


class _Recipe(Protocol):
    def nvfp4(self) -> bool: ...


class _Attention(Protocol):
    attn_mask_type: str
    window_size: tuple[int, int] | None
    pad_between_seqs: bool


def _forget_transpose(te_get_meta: Function) -> Function:
    """FusedAdam asks for this before it rewrites a weight's codes, but not their transpose."""

    @functools.wraps(te_get_meta)
    def get_fp8_meta(weight: Tensor) -> object:
        weight._reset_caches()  # type: ignore[attr-defined]
        return te_get_meta(weight)

    return get_fp8_meta


def _refuse_remainders(te_initialize: Function) -> Function:
    @functools.wraps(te_initialize)
    def initialize_state(self: object, param: Tensor, store_param_remainders: bool) -> object:
        local = getattr(param, "_local_tensor", param)
        if store_param_remainders and param.is_cpu and hasattr(local, "_quantizer"):
            raise ValueError("store_param_remainders needs bfloat16 weights, not quantized ones")
        return te_initialize(self, param, store_param_remainders)

    return initialize_state


def _refusing(is_wrong: Callable[[_Attention], bool], what: str) -> Callable[..., Function]:
    def wrap(te_choose: Function) -> Function:
        def get_attention_backend(attention_params: _Attention) -> object:
            if is_wrong(attention_params):
                raise NotImplementedError(f"with no GPU, this release of TE cannot attend {what}")
            return te_choose(attention_params)

        return without_gpu.instead(get_attention_backend)(te_choose)

    return wrap


def _has_padded_window(attention: _Attention) -> bool:
    is_whole = attention.window_size in (None, (-1, -1), (-1, 0))
    return "padding" in attention.attn_mask_type and not is_whole


def _refuse_skipped_weights(te_get_momentums: Function) -> Function:
    """FusedSGD calls this in each step, and then passes over weights of other dtypes."""

    @functools.wraps(te_get_momentums)
    def get_momentums(self: torch.optim.Optimizer, params: list[Tensor]) -> object:
        for param in (param for group in self.param_groups for param in group["params"]):
            is_stepped = param.dtype in (torch.float16, torch.float32)
            if param.is_cpu and param.grad is not None and not is_stepped:
                raise TypeError(f"TE's FusedSGD does not update {param.dtype}; use torch.optim.SGD")
        return te_get_momentums(self, params)

    return get_momentums


def _count_operations(te_has_modules: Function) -> Function:
    """Without a yes, `te.checkpoint` recomputes outside the recipe's autocast."""

    @functools.wraps(te_has_modules)
    def has_te_modules(network: nn.Module) -> object:
        operation = sys.modules[f"{TE_PYTORCH}.ops"].FusibleOperation
        return te_has_modules(network) or any(isinstance(x, operation) for x in network.modules())

    return has_te_modules


_IS_CHECKPOINTED = "is_fp8_activation_recompute_enabled"


def _save_the_same_twice(module: ModuleType) -> Supplied:
    """A checkpoint's first pass adds the weight's columns, and the second may not.

    Non-reentrant passes must save the same tensors. Other modules ask for other reasons.
    """
    is_checkpointed = getattr(module, _IS_CHECKPOINTED)
    is_reentrant = sys.modules[f"{TE_PYTORCH}.distributed"].use_reentrant_activation_recompute
    return Supplied(module, _IS_CHECKPOINTED, lambda: is_checkpointed() and is_reentrant())


def _pair_quantizers(te_reset: Function) -> Function:
    """Without roles, TE makes each third quantizer a weight's. GroupedLinear's is each second."""
    grouped = getattr(sys.modules[f"{TE_PYTORCH}.ops"], "GroupedLinear", None)
    if grouped is None or "get_quantizer_roles" in vars(grouped):
        raise NotApplicable("this release has no such fault")

    @functools.wraps(te_reset)
    def reset_recipe_state(self: nn.Module, *, recipe: _Recipe | None) -> None:
        te_reset(self, recipe=recipe)
        if isinstance(self, grouped) and recipe is not None and recipe.nvfp4():
            forward = vars(self)["_quantizers"]["forward"]
            forward[2:] = [forward[index % 2].copy() for index in range(2, len(forward))]

    return reset_recipe_state


_ADAM = f"{TE_PYTORCH}.optimizers.fused_adam"
_SHARED = [
    Patch(_ADAM, "get_fp8_meta", _forget_transpose),
    Patch(f"{TE_PYTORCH}.optimizers.fused_sgd", "FusedSGD.get_momentums", _refuse_skipped_weights),
]

TE1 = [
    *_SHARED,
    Patch(
        f"{TE_PYTORCH}.attention",
        "get_attention_backend",
        _refusing(_has_padded_window, "in a sliding window under a padding mask"),
    ),
]
TE2 = [
    *_SHARED,
    Patch(f"{TE_PYTORCH}.distributed", "has_te_modules", _count_operations),
    *(
        Patch(f"{TE_PYTORCH}.module.{name}", _IS_CHECKPOINTED, change=_save_the_same_twice)
        for name in ("linear", "grouped_linear")
    ),
    Patch(f"{TE_PYTORCH}.ops.op", "BasicOperation.reset_recipe_state", _pair_quantizers),
    Patch(_ADAM, "FusedAdam.initialize_state", _refuse_remainders),
    Patch(
        f"{TE_PYTORCH}.attention.dot_product_attention.utils",
        "get_attention_backend",
        _refusing(lambda call: call.pad_between_seqs, "with padding between packed sequences"),
    ),
]
