"""Turns a model's linear weights into ScalingParameters, and its optimizer into ours."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from te_overlay import formats
from te_overlay.padding.functional import compute_dtype
from te_overlay.scaling import Dtypes, QType
from te_overlay.training import data_parallel
from te_overlay.training.adam import LBAdam, LBAdamW, check_group
from te_overlay.training.linear import Recipe, quantized_linear
from te_overlay.training.quantizers import PowerOfTwoScaling
from te_overlay.training.scaled import ScalingParameter, exact_cast

# For a module, the names of the weights to convert.
WeightFinder = Callable[[nn.Module], Iterable[str]]

_RECIPE = Recipe(*map(PowerOfTwoScaling, (formats.E4M3, formats.E4M3, formats.E5M2)))
_STATE_DTYPES = {"O1": (torch.float32, torch.float32), "O2": (torch.uint8, torch.float16)}


class FP8Linear(nn.Linear):
    """What an nn.Linear becomes: its weight is a ScalingParameter, and its GEMMs take FP8."""

    @torch._disable_dynamo
    def forward(self, input: Tensor) -> Tensor:
        weight, dtype = self.weight, compute_dtype(input)
        if not isinstance(weight, ScalingParameter):
            raise RuntimeError(
                "this layer's ScalingParameter was replaced, so its optimizer no longer trains it. "
                "FSDP and load_state_dict(assign=True) do that, and are not supported; for more "
                "than one process, use DistributedDataParallel"
            )
        bias = None if self.bias is None else self.bias.to(dtype)
        return quantized_linear(
            input.to(dtype), weight, bias, _RECIPE, take_weight_gradient=weight.keep_gradient
        )


def torch_linear_weights(module: nn.Module) -> list[str]:
    """A subclass may use its weight in another way, so it is left alone."""
    return ["weight"] if type(module) is nn.Linear else []


def _plan(model: nn.Module, find: WeightFinder) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """The weights to convert, each with all of its holders. One that is shared with a layer of
    another kind, such as an embedding, stays as it is."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    holders, others = defaultdict(list), set()
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "convert the model first, and wrap it in DistributedDataParallel afterwards"
            )
        wanted = () if getattr(module, "use_fp32_linear", False) else find(module)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if name in wanted and not isinstance(param, ScalingParameter):
                holders[param].append((module, name))
            else:
                others.add(param)
    plan: dict[Any, Any] = {
        param: places for param, places in holders.items() if param not in others
    }
    for param, ((module, name), *_) in plan.items():
        if type(param) is not nn.Parameter or param.is_meta:
            kind = "on the meta device" if param.is_meta else f"a {type(param).__name__}"
            raise ValueError(
                f"cannot convert {type(module).__name__}.{name}, which is {kind}; "
                "sharded (FSDP) and quantized weights are not supported"
            )
        formats.of_dtype(param.dtype)
    return plan


def convert(
    model: nn.Module, find: WeightFinder, qtype: QType = Dtypes.kfloat16
) -> dict[Tensor, Tensor]:
    """Changes the model in place, and returns the new parameter for each old one."""
    plan = _plan(model, find)
    replacements: dict[Tensor, Tensor] = {}
    for old in plan:  # Whatever can fail, such as the kernels' build, fails before any change.
        replacements[old] = ScalingParameter(exact_cast(old, qtype), old.requires_grad, old.dtype)
        vars(replacements[old]).update(vars(old))
    for old, places in plan.items():
        for module, name in places:
            module._parameters[name] = replacements[old]  # type: ignore[assignment]
            if type(module) is nn.Linear:
                module.__class__ = FP8Linear
            if _save_real_values not in module._state_dict_hooks.values():
                module._register_state_dict_hook(_save_real_values)
                module.register_load_state_dict_post_hook(_narrow_loaded_weights)
    data_parallel.prepare(model)
    return replacements


def _save_real_values(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Plain float32 loads into any model. As in torch, writing to it changes the weight."""
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(param, ScalingParameter) and state[prefix + name] is not param:
            state[prefix + name] = param.widened()


def _narrow_loaded_weights(module: nn.Module, incompatible_keys: Any) -> None:
    for param in module.parameters(recurse=False):
        if isinstance(param, ScalingParameter):
            param.narrow_()


def initialize(
    model: nn.Module, optimizer: Any, opt_level: str, find: WeightFinder
) -> tuple[nn.Module, LBAdam]:
    if opt_level not in _STATE_DTYPES:
        raise ValueError(f"opt_level must be O1 or O2, not {opt_level!r}")
    _plan(model, find)
    optimizer = torch.optim.AdamW(model.parameters()) if optimizer is None else optimizer
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise ValueError(
            f"the optimizer must be torch's Adam or AdamW, not {type(optimizer).__name__}"
        )
    for group in optimizer.param_groups:
        check_group(group)

    replacements = convert(model, find)
    # The very same groups, so that a scheduler that was made earlier still steers them.
    for group in optimizer.param_groups:
        group["params"] = [replacements.get(param, param) for param in group["params"]]
    kind = LBAdamW if optimizer.defaults["decoupled_weight_decay"] else LBAdam
    defaults = {
        name: optimizer.defaults[name]
        for name in ("lr", "betas", "eps", "weight_decay", "maximize")
    }
    first, second = _STATE_DTYPES[opt_level]
    ours = kind(optimizer.param_groups, **defaults, exp_avg_dtype=first, exp_avg_sq_dtype=second)
    while optimizer.state:
        old, state = optimizer.state.popitem()
        if state:
            param = replacements.get(old, old)
            ours.state[param] = ours.adopted(param, state)
    return model, ours


def clip_grad_norm_(
    parameters: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """torch's, except that, as in MS-AMP, a `max_norm` of zero or less only measures."""
    limit = max_norm if max_norm > 0 else torch.inf
    return nn.utils.clip_grad_norm_(parameters, limit, norm_type, error_if_nonfinite)
