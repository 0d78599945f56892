"""Turns a model's weights into ScalingParameters, in place."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from te_overlay import formats
from te_overlay.nn import shards
from te_overlay.nn.layers import FP8Linear, GemmWeight
from te_overlay.nn.parameter import ScalingParameter, convert_in_place
from te_overlay.nn.recipes import RECIPES
from te_overlay.nn.weight_storage import WeightStorage
from te_overlay.scaling import Dtypes, QType
from te_overlay.scaling.dtypes import format_of
from te_overlay.tensor import dequantized

_log = logging.getLogger("te_overlay")

# For a module, the names of the weights that can be converted.
WeightFinder = Callable[[nn.Module], Collection[str]]
# For a module and its name in the model, whether to convert it.
Filter = Callable[[nn.Module, str], bool]


def linear_weights(module: nn.Module) -> list[str]:
    return ["weight"] if isinstance(module, nn.Linear) else []


def known_weights(module: nn.Module) -> list[str]:
    """Of linear layers, embeddings, attention, Hugging Face's Conv1D, and stacks of experts."""
    if isinstance(module, nn.Embedding):
        return [] if module.sparse else ["weight"]
    if isinstance(module, nn.MultiheadAttention):
        return ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"]
    names = [cls.__name__ for cls in type(module).__mro__]
    if isinstance(module, nn.Linear) or "Conv1D" in names:
        return ["weight"]
    own = module.named_parameters(recurse=False)
    is_experts = any("Expert" in name or "MoE" in name or "Moe" in name for name in names)
    return [name for name, param in own if param.ndim == 3] if is_experts else []


class Plan(NamedTuple):
    holders: dict[nn.Parameter, list[tuple[nn.Module, str]]]  # of each weight to convert
    left_alone: dict[str, list[nn.Parameter]]  # by the reason


def plan_for(
    model: nn.Module, find: WeightFinder, filter: Filter | None, recipe: str | None
) -> Plan:
    """Raises what conversion would. A shared weight stays as it is if any holder is excluded."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if recipe is not None and recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; the known ones are {', '.join(RECIPES)}")
    holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = defaultdict(list)
    excluded, unknown = {}, {}
    for path, module in model.named_modules():
        if _has_run_sharded(module):
            raise ValueError("convert a model that FSDP2 shards before its first forward pass")
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "convert the model first, and wrap it in DistributedDataParallel afterwards"
            )
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        wanted = [name for name in find(module) if name in own]
        is_excluded = bool(wanted) and (
            getattr(module, "use_fp32_linear", False) or (filter and not filter(module, path))
        )
        for name, param in own.items():
            if name not in wanted:
                unknown[param] = f"{type(module).__name__}.{name}"
            elif is_excluded:
                excluded[param] = "excluded"
            else:
                holders[param].append((module, name))

    left_alone = defaultdict(list)
    for param, reason in (unknown | excluded).items():
        if param in excluded:
            holders.pop(param, None)
        if param not in holders and not is_converted(param):
            left_alone[reason].append(param)
    for param, ((module, name), *_) in holders.items():
        _check_convertible(param, f"{type(module).__name__}.{name}")
    return Plan(dict(holders), dict(left_alone))


def _has_run_sharded(module: nn.Module) -> bool:
    """FSDP2 has then decided how to gather each weight."""
    get_state = getattr(module, "_get_fsdp_state", None)
    return get_state is not None and get_state()._is_root is not None


def is_converted(param: Tensor) -> bool:
    return isinstance(shards.local_of(param), ScalingParameter)


def _check_convertible(param: nn.Parameter, name: str) -> None:
    if is_converted(param):
        return
    local = shards.local_of(param)
    if type(local) is not (Tensor if shards.is_distributed(param) else nn.Parameter):
        raise ValueError(
            f"cannot convert {name}, which is a {type(local).__name__}; quantized weights and "
            "those of FSDP 1 are not supported"
        )
    formats.of_dtype(param.dtype)
    if local is not param:
        return
    # One more user may be the node that accumulates its gradient, which a swap deals with.
    is_held = param._use_count() > 1 + param.requires_grad  # type: ignore[attr-defined]
    if is_held or weakref.getweakrefs(param):
        raise ValueError(
            f"cannot convert {name} in place, because a view, an autograd graph or torch.compile "
            "still refers to it; convert the model before using it, or delete those first"
        )


def convert(
    model: nn.Module,
    recipe: str | None = "fp8",
    *,
    filter: Filter | None = None,
    find: WeightFinder = known_weights,
    weight_qtype: QType = Dtypes.kfloat16,
) -> nn.Module:
    """Stores a model's weights as scaled float16 and their gradients as FP8, in place.

    Each parameter keeps its identity, so any optimizer still trains it. A language model's head is
    stored so too, and multiplied unquantized.

    Args:
        model: A module that is not yet compiled or wrapped in `DistributedDataParallel`.
        recipe: How the GEMMs are quantized: "fp8", "fp8_blocks", "mxfp8", "nvfp4", or None for not
            at all.
        filter: `filter(module, name)` returns False to leave a layer as it is.
        find: `find(module)` names the weights of that module to convert. By default, those of
            linear layers, embeddings, attention and experts.
        weight_qtype: The type that weights are stored in. `LBAdam` needs `Dtypes.kfloat16`.

    Returns:
        `model`.

    Raises:
        ValueError: The recipe is unknown, or a weight is quantized already, or a view or a graph
            still refers to one. Nothing has changed.
        TypeError: A weight is not float32, float16 or bfloat16.
    """
    plan = plan_for(model, find, filter, recipe)
    element, vocabularies = format_of(weight_qtype).name, _vocabulary_layers(model)
    # Whatever can fail, such as the kernels' build, fails before any change.
    storages = {
        param: WeightStorage.of(shards.local_of(param), element)
        for param in plan.holders
        if not is_converted(param)
    }
    for param, places in plan.holders.items():
        local = shards.local_of(param)
        storage = local._storage if isinstance(local, ScalingParameter) else storages.pop(param)
        own_recipe = None if any(module in vocabularies for module, _ in places) else recipe
        finds_gemms = own_recipe and not all(_is_ours(module) for module, _ in places)
        storage.recipe = own_recipe if finds_gemms else storage.recipe
        storage.is_only_multiplied = bool(own_recipe)
        if shards.is_distributed(param) and not is_converted(param):
            param._local_tensor = shards.shard_of(storage, param.dtype)
        elif not is_converted(param):
            kind = GemmWeight if finds_gemms else ScalingParameter
            convert_in_place(param, kind.holding(storage, param.dtype, param.requires_grad))
        for module, name in places:
            _adopt(module, name, own_recipe)
    _log.warning("te_overlay %s", _summary(plan))
    return model


def _vocabulary_layers(model: nn.Module) -> set[nn.Module]:
    """Embeddings and declared heads. A quantized head costs more loss than all the other layers."""
    finders = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    embeddings = {module for module in model.modules() if isinstance(module, nn.Embedding)}
    return embeddings | {find() for find in finders if find is not None}


def _linear_class(module: nn.Module) -> type | None:
    """nn.Linear or FP8Linear, if it is one. `fully_shard` gives a module a class of its own."""
    cls = type(module)
    cls = cls.__bases__[-1] if hasattr(cls, "_get_fsdp_state") else cls
    return cls if cls in (nn.Linear, FP8Linear) else None


def _is_ours(module: nn.Module) -> bool:
    """Whether it has no GEMM, or gets our `forward`."""
    return _linear_class(module) is not None or isinstance(module, nn.Embedding)


def _adopt(module: nn.Module, name: str, recipe: str | None) -> None:
    if (old := _linear_class(module)) is not None:
        cls = type(module)
        new: type = FP8Linear if recipe else nn.Linear
        if cls is not old:
            own = {key: x for key, x in vars(cls).items() if key not in ("__dict__", "__weakref__")}
            new = type(f"FSDP{new.__name__}", (*cls.__bases__[:-1], new), own)
        module.__class__ = new
        if isinstance(module, FP8Linear) and recipe:
            module.recipe = recipe
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _NoticeReplacement):
            hook.names = tuple({*hook.names, name})
            return
    module.register_forward_pre_hook(_NoticeReplacement(name))
    module._register_state_dict_hook(lend_real_values)


class _NoticeReplacement:
    def __init__(self, *names: str) -> None:
        self.names = names

    def __call__(self, module: nn.Module, inputs: object) -> None:
        for name in self.names:
            # torch.func and parametrizations put other tensors there for a while.
            weight = module._parameters.get(name)
            if isinstance(weight, nn.Parameter) and not isinstance(
                shards.local_of(weight), ScalingParameter | shards.GatheredWeight
            ):
                raise RuntimeError(
                    f"{type(module).__name__}.{name} was replaced after it was converted, so its "
                    "optimizer no longer trains it. FSDP 1, load_state_dict(assign=True) and "
                    "remove_parametrizations do that. Convert the model again, and give the new "
                    "weight to the optimizer"
                )


def watch_for_parallelizing() -> RemovableHandle:
    return nn.modules.module.register_module_parameter_registration_hook(_convert_shard)


def _convert_shard(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
    """`parallelize_module` puts a DTensor of real values in a converted weight's place."""
    old = module._parameters.get(name)
    if isinstance(old, ScalingParameter) and shards.is_distributed(new):
        local, stored = new._local_tensor, old._storage
        storage = WeightStorage.of(dequantized(local, torch.float32), stored.packed.spec.element)
        new._local_tensor = shards.shard_of(storage.used_as(stored), new.dtype)


def lend_real_values(
    module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object
) -> None:
    """Plain float32 loads into any model. As in torch, writing to it changes the weight."""
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if (
            isinstance(param, ScalingParameter)
            and not param.is_meta
            and state.get(prefix + name, param) is not param
        ):
            state[prefix + name] = param._storage.lend()


def _summary(plan: Plan) -> str:
    converted = sum(param.numel() for param in plan.holders)
    left = {reason: sum(p.numel() for p in params) for reason, params in plan.left_alone.items()}
    total = converted + sum(left.values())
    rest = ", ".join(
        f"{reason} ({left[reason]:,})" for reason in sorted(left, key=lambda r: -left[r])
    )
    return (
        f"converted {converted:,} of {total:,} parameters ({converted / max(total, 1):.1%}). "
        f"Left as they were: {rest or 'none'}."
    )


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """torch's `clip_grad_norm_`, with MS-AMP's reading of `max_norm`.

    Args:
        parameters: Those whose gradients are clipped together.
        max_norm: The largest norm that they keep. Zero or less only measures.
        norm_type: The order of the norm.
        error_if_nonfinite: Whether a norm that is NaN or infinite raises.

    Returns:
        The norm before clipping.

    Raises:
        RuntimeError: The norm is not finite, and `error_if_nonfinite` is set.
    """
    limit = max_norm if max_norm > 0 else torch.inf
    return nn.utils.clip_grad_norm_(parameters, limit, norm_type, error_if_nonfinite)
