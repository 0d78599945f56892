"""Converts a model, and replaces its optimizer with ours."""

import torch
from torch import nn

from te_overlay.nn import conversion
from te_overlay.nn.conversion import Filter, WeightFinder
from te_overlay.optim.adam import LBAdam, LBAdamW, check_group

_STATE_DTYPES = {"O1": (torch.float32, torch.float32), "O2": (torch.uint8, torch.float16)}

_HOOKS = ("step", "state_dict", "load_state_dict")


def initialize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    opt_level: str,
    recipe: str | None,
    filter: Filter | None,
    find: WeightFinder,
) -> tuple[nn.Module, LBAdam]:
    if opt_level not in _STATE_DTYPES:
        raise ValueError(f"opt_level must be O1 or O2, not {opt_level!r}")
    conversion.plan_for(model, find, filter, recipe)
    optimizer = torch.optim.AdamW(model.parameters()) if optimizer is None else optimizer
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise ValueError(
            f"the optimizer must be torch's Adam or AdamW, not {type(optimizer).__name__}"
        )
    for group in optimizer.param_groups:
        check_group(group)

    conversion.convert(model, recipe, filter=filter, find=find)
    kind = LBAdamW if optimizer.defaults["decoupled_weight_decay"] else LBAdam
    defaults = {
        name: optimizer.defaults[name]
        for name in ("lr", "betas", "eps", "weight_decay", "maximize")
    }
    first, second = _STATE_DTYPES[opt_level]
    # The very same groups and hooks, so that earlier schedulers and handles still steer them.
    ours = kind(optimizer.param_groups, **defaults, exp_avg_dtype=first, exp_avg_sq_dtype=second)
    for name in (f"_optimizer_{what}_{when}_hooks" for what in _HOOKS for when in ("pre", "post")):
        setattr(ours, name, getattr(optimizer, name))
    while optimizer.state:
        param, state = optimizer.state.popitem()
        if state:
            ours.state[param] = ours.adopted(param, state)
    ours.places = {
        param: (module, name)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
    }
    return model, ours
