"""ScalingParameters under torch's DistributedDataParallel (DDP).

DDP would copy their gradients into float32 buckets, so it is told to ignore them. Hooks on the
model broadcast them once, and exchange their gradients as FP8 when a backward pass ends.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from te_overlay.kernels import ops
from te_overlay.scaling import ScalingMeta, ScalingTensor, cast
from te_overlay.scaling.dtypes import format_of
from te_overlay.training.scaled import GRADIENT_TYPE, ScaledGradient, ScalingParameter

_BUCKET_BYTES = 1 << 26
_FORMAT = format_of(GRADIENT_TYPE)


def prepare(model: nn.Module) -> None:
    named = list(model.named_parameters(remove_duplicate=False))
    scaled = {name: p for name, p in named if isinstance(p, ScalingParameter)}
    if scaled and not any(p.requires_grad for name, p in named if name not in scaled):
        # DDP refuses a model in which it has nothing to do.
        smallest = min(scaled.values(), key=lambda p: (not p.requires_grad, p.numel()))
        scaled = {name: p for name, p in scaled.items() if p is not smallest}
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    # DDP spells a top-level parameter's name in both ways.
    names = {*ignored, *scaled, *(f".{name}" for name in scaled if "." not in name)}
    vars(model)["_ddp_params_and_buffers_to_ignore"] = sorted(names)
    vars(model)["_scaled_weight_names"] = sorted(scaled)
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward)
        model.register_forward_hook(_after_forward)


def _ours(model: nn.Module) -> list[Any]:
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    return [
        p
        for name, p in model.named_parameters()
        if isinstance(p, ScalingParameter) and name in ignored
    ]


def _wrapper_of(model: nn.Module) -> Any:
    """Inside a larger module, DDP sees no list of ignored names, and syncs everything itself."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    is_ours = ddp is not None and getattr(ddp.module, "_orig_mod", ddp.module) is model
    return ddp if is_ours else None


@torch._disable_dynamo
def _before_forward(model: nn.Module, args: Any) -> None:
    ddp = _wrapper_of(model)
    if ddp is not None and ddp._join_config.enable:
        raise NotImplementedError("converted models do not support DDP's join(), for uneven inputs")
    if ddp is None or vars(ddp).get("_has_scaled_weights"):
        return
    for name, param in model.named_parameters():
        if name in vars(model)["_scaled_weight_names"] and not isinstance(param, ScalingParameter):
            raise RuntimeError(
                f"{name} was replaced after the model was converted, so no one would synchronise "
                "it. Change the model first, and convert it afterwards"
            )
    vars(ddp)["_has_scaled_weights"] = True
    broadcast(model, ddp.process_group, dist.get_global_rank(ddp.process_group, 0))


def broadcast(model: nn.Module, group: Any, source_rank: int) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    for param in _ours(model):
        param.narrow_()
        # NCCL cannot send a model that is still on the CPU. DDP's first call will, later.
        if param.is_cuda or dist.get_backend(group) != "nccl":
            for part in (param.stored.value, param.meta.scale_inv, param.meta.amax):
                dist.broadcast(part, source_rank, group)


@torch._disable_dynamo
def _after_forward(model: nn.Module, args: Any, output: Any) -> None:
    ddp = _wrapper_of(model)
    if ddp is None or not ddp.require_backward_grad_sync:
        return
    # Queued from an output's hook, it runs once, after any checkpoint's nested backward passes.
    exchange = functools.partial(average_gradients, _ours(model), ddp.process_group)
    outputs = [x for x in _tensors_in(output) if x.requires_grad]
    if outputs:
        queue = torch.autograd.Variable._execution_engine.queue_callback
        torch.autograd.graph.register_multi_grad_hook(
            outputs, lambda _: queue(exchange), mode="any"
        )
    elif torch.is_grad_enabled() and any(p.requires_grad for p in _ours(model)):
        raise RuntimeError(
            f"no tensor that needs a gradient is visible in the model's {type(output).__name__}"
        )


def _tensors_in(output: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, dict) or hasattr(leaf, "__dataclass_fields__"):
            yield from _tensors_in(dict(leaf) if isinstance(leaf, dict) else vars(leaf))


def average_unless_done(model: nn.Module) -> None:
    if (
        dist.is_available()
        and dist.is_initialized()
        and not isinstance(model, DistributedDataParallel)
    ):
        params = _ours(model)
        if not any(hasattr(getattr(p.grad, "meta", None), "is_averaged") for p in params):
            average_gradients(params, None)


@torch.no_grad()
def average_gradients(params: list[ScalingParameter], group: Any) -> None:
    """Every rank ends with the same bytes. A rank without some gradient counts as zero."""
    bucket: list[ScalingParameter] = []
    for param in params if dist.get_world_size(group) > 1 else ():
        if getattr(param.grad, "holds_average", False):
            _average_running_sum(param.grad, group)
        elif param.requires_grad and param.numel():
            bucket.append(param)
        if sum(each.numel() for each in bucket) >= _BUCKET_BYTES:
            _average(bucket, group)
            bucket = []
    if bucket:
        _average(bucket, group)


def _average_running_sum(gradient: Any, group: Any) -> None:
    """Accumulation without no_sync(). Rounding the sum to FP8 each time would stall its growth."""
    mean = gradient.float() / dist.get_world_size(group)
    dist.all_reduce(mean, group=group)
    _mark_averaged(gradient.copy_(mean))


def _mark_averaged(gradient: ScaledGradient) -> None:
    gradient.holds_average = True
    vars(gradient.meta)["is_averaged"] = True  # Any later write replaces the meta.


def _as_fp8(param: ScalingParameter) -> ScalingTensor:
    gradient = torch.zeros_like(param, dtype=torch.float32) if param.grad is None else param.grad
    return cast(gradient, GRADIENT_TYPE)


def _average(params: list[ScalingParameter], group: Any) -> None:
    """Each rank sums one share of each gradient, in float32. FP8 travels there and back."""
    world, gradients = dist.get_world_size(group), [_as_fp8(param) for param in params]
    shares = [(param.numel() + world - 1) // world for param in params]
    rows = [
        nn.functional.pad(g.value.flatten(), (0, share * world - g.numel()))
        for g, share in zip(gradients, shares, strict=True)
    ]
    sent = torch.cat([row.view(world, -1) for row in rows], 1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)

    # An overflow, which FP8 saturated, travels as a NaN scale.
    scales = torch.stack([g.meta.scale_inv + g.meta.amax[0] * 0 for g in gradients])
    present = torch.tensor([float(p.grad is not None) for p in params]).to(
        scales.device, non_blocking=True
    )
    everyones = scales.new_empty(world, 2, len(params))
    dist.all_gather(list(everyones), torch.stack([scales / world, present]), group=group)
    weights, present = everyones.unbind(1)
    means = [
        (ops.dequantize(codes, _FORMAT.name, None, torch.float32) * weights[:, index, None]).sum(0)
        for index, codes in enumerate(received.split(shares, 1))
    ]

    amax = torch.stack([mean.abs().max() for mean in means]).nan_to_num_(torch.inf, torch.inf)
    dist.all_reduce(amax, dist.ReduceOp.MAX, group=group)
    scale = ScalingMeta.compute_scaling_factor(amax, 1.0, _FORMAT.max, 0)
    own = sent.new_empty(sum(shares))
    for index, (mean, codes) in enumerate(zip(means, own.split(shares), strict=True)):
        ops.cast(mean, _FORMAT.name, codes, None, scale, None, None, index)
    dist.all_gather(list(received), own, group=group)

    for index, (param, codes) in enumerate(zip(params, received.split(shares, 1), strict=True)):
        if param.grad is None and not present[:, index].any():
            continue
        values = codes.flatten()[: param.numel()].view(param.shape).clone()
        meta = ScalingMeta(
            GRADIENT_TYPE, scale[index].clone(), 1 / scale[index], amax[index, None].clone()
        )
        param.grad = ScaledGradient(ScalingTensor(values, meta), param.dtype)
        _mark_averaged(param.grad)
