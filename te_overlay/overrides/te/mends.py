"""Places where TE's own Python goes wrong, mostly silently, on the paths that the overlay opens."""

import functools
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import noop_context_fn

from te_overlay.overrides.patching.patch import Function, NotApplicable, Patch, Supplied
from te_overlay.overrides.te import without_gpu
from te_overlay.overrides.te.types import TE_PYTORCH


class _Recipe(Protocol):
    def nvfp4(self) -> bool: ...


class _Adam(Protocol):
    master_weights: bool


class _Cache(Protocol):
    sequences: dict[int, int]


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


def _refuse_unstepped_weights(te_initialize: Function) -> Function:
    @functools.wraps(te_initialize)
    def initialize_state(self: _Adam, param: Tensor, *args: bool, **kwargs: bool) -> object:
        local = getattr(param, "_local_tensor", param)
        has_remainders = any((*args, *kwargs.values()))  # TE 1.x has no such argument.
        if has_remainders and param.is_cpu and hasattr(local, "_quantizer"):
            raise ValueError("store_param_remainders needs bfloat16 weights, not quantized ones")
        is_fp8 = isinstance(local, sys.modules[_ADAM].Float8Tensor)
        if is_fp8 and param.requires_grad and not self.master_weights:
            raise ValueError("TE's FusedAdam updates FP8 weights only with master_weights=True")
        return te_initialize(self, param, *args, **kwargs)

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


_CHECKPOINT_OPTIONS = (
    "use_reentrant", "distribute_saved_activations", "tp_group", "get_rng_state_tracker",
    "context_fn", "determinism_check", "debug",
)  # fmt: skip


def _skip_without_gradients(te_checkpoint: Function) -> Function:
    """It would queue delayed scales that no backward pass takes, so all later ones came late."""

    @functools.wraps(te_checkpoint)
    def checkpoint(function: Function, *args: object, **kwargs: Callable) -> object:
        if torch.is_grad_enabled():
            return te_checkpoint(function, *args, **kwargs)
        if len(args) > 3 and isinstance(args[0], bool) and callable(args[1]):
            args = args[3:]  # TE's deprecated way to pass three of the options.
        context, _ = kwargs.get("context_fn", noop_context_fn)()
        with context:
            own = {name: x for name, x in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
            return function(*args, **own)

    return checkpoint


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


def _advance_by_every_token(te_pre_step: Function) -> Function:
    """TE advances a running sequence by one token, however many it gets."""

    @functools.wraps(te_pre_step)
    def pre_step(self: _Cache, step_dict: Mapping[int, int]) -> object:
        goals = {key: self.sequences.get(key, 0) + count for key, count in step_dict.items()}
        result = te_pre_step(self, step_dict)
        behind = [key for key, goal in goals.items() if self.sequences[key] != goal]
        self.sequences.update(goals)
        if behind and isinstance(self, sys.modules[_INFERENCE].PagedKVCacheManager):
            for key in behind:
                while len(self.allocated_pages[key]) * self.page_size < goals[key]:
                    self.allocate_page(key)
            self.page_table = self.get_page_table(list(self.sequences))
        return result

    return pre_step


def _refuse_twice_biased_gelu(te_forward: Function) -> Function:
    """The backward pass would add fc1_bias to a GELU input that already holds it."""

    @functools.wraps(te_forward)
    def forward(ctx: object, *args: object) -> object:
        result = te_forward(ctx, *args)
        saved = {} if ctx is None else vars(ctx)
        is_biased_gelu = (
            saved.get("fp8") and saved["activation"] == "gelu" and saved["use_fc1_bias"]
        )
        if is_biased_gelu and saved["fp8_meta"]["recipe"].override_linear_precision.wgrad:
            raise NotImplementedError(
                "TE 1.x's LayerNormMLP gives wrong gradients with a bias, GELU and a recipe that "
                "overrides the weight gradient's precision; drop one of the three"
            )
        return result

    return forward


_INFERENCE = f"{TE_PYTORCH}.attention.inference"
_ADAM = f"{TE_PYTORCH}.optimizers.fused_adam"
_SHARED = [
    Patch(_ADAM, "get_fp8_meta", _forget_transpose),
    Patch(_ADAM, "FusedAdam.initialize_state", _refuse_unstepped_weights),
    Patch(f"{TE_PYTORCH}.distributed", "checkpoint", _skip_without_gradients),
    Patch(f"{TE_PYTORCH}.optimizers.fused_sgd", "FusedSGD.get_momentums", _refuse_skipped_weights),
]

TE1 = [
    *_SHARED,
    Patch(f"{TE_PYTORCH}.module.layernorm_mlp", "_LayerNormMLP.forward", _refuse_twice_biased_gelu),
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
    *(
        Patch(_INFERENCE, f"{kind}KVCacheManager.pre_step", _advance_by_every_token)
        for kind in ("NonPaged", "Paged")
    ),
    Patch(
        f"{TE_PYTORCH}.attention.dot_product_attention.utils",
        "get_attention_backend",
        _refusing(lambda call: call.pad_between_seqs, "with padding between packed sequences"),
    ),
]
