"""Linear, LayerNormLinear and LayerNormMLP, on our quantized linear."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from te_overlay.nn import linear
from te_overlay.overrides.te.modules import layers, recipes
from te_overlay.overrides.te.modules.host import host
from te_overlay.scaling.operands import real_values as attached
from te_overlay.tensor import is_plain, packed_of

_CACHE = "_te_overlay_weights"


def weight_names(module: Any) -> list[str]:
    return vars(module).get("weight_names") or ["fc1_weight", "fc2_weight"]


def unsupported_option(module: Any, recipe: Any, options: dict[str, Any]) -> str | None:
    te, store = host(), getattr(module, "wgrad_store", None)
    debug = getattr(te.base, "TEDebugState", None)
    turned_on = {
        **{name: value is True for name, value in vars(module).items() if name.startswith("ub_")},
        "sequence_parallel": module.sequence_parallel,
        "tensor parallelism (tp_size > 1)": module.tp_size > 1,
        "fp8_output": options.get("fp8_output"),
        "fp8_grad": options.get("fp8_grad"),
        "delay_wgrad_compute": store is not None and store.delay_wgrad_compute(),
        "checkpoint": vars(module).get("checkpoint"),
        "quantized_model_init (fp8_model_init)": module.primary_weights_in_fp8,
        "calibrating": te.manager.is_fp8_calibration() and recipe is None,
        "the debug API": debug is not None and debug.debug_enabled,
    }
    if hasattr(module, "activation") and module.activation not in layers.ACTIVATIONS:
        return f"activation={module.activation!r}"
    return next(
        (name for name, value in turned_on.items() if value), None
    ) or recipes.unsupported_option(recipe)


def activation_dtype(module: Any, inp: Any) -> torch.dtype:
    """As in TE: torch.autocast decides, and without it the input and the parameters must agree."""
    if torch.is_autocast_enabled(inp.device.type):
        return torch.get_autocast_dtype(inp.device.type)
    dtypes = {name: p.dtype for name, p in module._parameters.items() if isinstance(p, Tensor)}
    dtype = inp.dtype if is_plain(inp) else next(iter(dtypes.values()), torch.float32)
    for name, other in dtypes.items():
        if other != dtype:
            raise TypeError(
                f"outside torch.autocast the input must be {other}, like {name}, not {dtype}"
            )
    return dtype


class Call:
    """One forward pass of one module."""

    def __init__(
        self, module: Any, recipe: Any, is_first_microbatch: bool | None, may_cache: bool
    ) -> None:
        self.module, self.recipe, self.is_first_microbatch = module, recipe, is_first_microbatch
        self.caches = may_cache and recipe is not None and is_first_microbatch is not None
        self.has_asked_for_update = False

    def run(self, inp: Any) -> Any:
        module, dtype = self.module, activation_dtype(self.module, inp)
        x = inp.to(dtype) if is_plain(inp) else attached(inp, dtype)
        if self.is_first_microbatch:
            module._fp8_workspaces.clear()  # TE may run the next microbatch. These are stale.
        extras = []
        if hasattr(module, "eps"):
            gamma, beta = module.layer_norm_weight, module.layer_norm_bias
            x = layers.normalize(x, gamma, beta, module.eps, module.zero_centered_gamma)
            extras = [x] if module.return_layernorm_output else []

        is_mlp = hasattr(module, "activation")
        names = ["fc2_bias"] if is_mlp else module.bias_names
        bias = _joined([getattr(module, name) for name in names]).to(dtype)
        applied = bias if module.use_bias and not module.return_bias else None
        with recipes.bookkeeping(module, self.recipe, 1 + is_mlp):
            if is_mlp:
                x = self._linear(
                    x, ["fc1_weight"], module.fc1_bias.to(dtype) if module.use_bias else None, 0
                )
                options = getattr(module, "activation_params", None) or {}
                x = layers.ACTIVATIONS[module.activation](x, **options).to(dtype)
            x = self._linear(
                x, ["fc2_weight"] if is_mlp else module.weight_names, applied, int(is_mlp)
            )
        results = (x, *([bias] if module.return_bias else []), *extras)
        return results if len(results) > 1 else x

    def _linear(self, x: Tensor, names: list[str], bias: Tensor | None, gemm: int) -> Tensor:
        parts = [getattr(self.module, name) for name in names]
        weight = _joined([p if is_plain(p) else attached(p, torch.float32) for p in parts])
        if weight.device != x.device:
            raise ValueError(f"the input is on {x.device}, and {names[0]} is on {weight.device}")
        if self.recipe is None:
            weight = weight.to(x.dtype)
        recipe, options = recipes.translate(self.recipe, self.module, gemm), {}
        if self.caches:
            cache = vars(self.module).setdefault(_CACHE, {})
            made_for = (self.recipe, weight.device, torch.is_inference_mode_enabled())
            if self.is_first_microbatch or cache.get(gemm, (None,))[0] != made_for:
                cache[gemm] = (made_for, recipe.weight(packed_of(weight.detach()), True, True))
            options["quantized_weight"] = cache[gemm][1]
        if self.module.fuse_wgrad_accumulation:
            options["take_weight_gradient"] = partial(
                _into_main_grad, parts, not self.is_first_microbatch
            )
        needs_gradient = any(t is not None and t.requires_grad for t in (x, weight, bias))
        if needs_gradient and torch.is_grad_enabled() and not self.has_asked_for_update:
            self.has_asked_for_update = True
            options["after_backward"] = recipes.end_of_backward(self.recipe)
        return linear.quantized_linear(x, weight, bias, linear.Call(recipe, **options))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _into_main_grad(weights: list[Any], accumulate: bool, gradient: Tensor) -> Tensor | None:
    """Megatron's contract for fuse_wgrad_accumulation."""
    for weight, part in zip(weights, gradient.split([len(w) for w in weights]), strict=True):
        if not weight.requires_grad:
            continue
        main = weight.get_main_grad() if hasattr(weight, "get_main_grad") else weight.main_grad
        adds = accumulate and not getattr(weight, "overwrite_main_grad", False)
        (main.add_ if adds else main.copy_)(part)
        if hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
    # Megatron's hooks run only if autograd gets something.
    has_hooks = any(hasattr(weight, "grad_added_to_main_grad") for weight in weights)
    return gradient.zero_() if has_hooks else None
