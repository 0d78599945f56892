"""What the low-bit Adam does for parameters that are DTensors."""

from collections import OrderedDict
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict
from torch.utils.hooks import unserializable_hook

from te_overlay.nn import gradient
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.nn.parameter import OUR_HOOK, ScalingParameter
from te_overlay.nn.shards import is_distributed, local_of
from te_overlay.optim import moments
from te_overlay.tensor import QuantizedTensor, is_plain

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def local_gradient(param: Tensor) -> Tensor | None:
    grad = param.grad
    if is_distributed(grad) and is_distributed(param) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return None if grad is None else local_of(grad)


def keep_gradient_small(param: "DTensor") -> None:
    """FSDP2 calls a sharded parameter's hooks too."""
    if param.requires_grad:
        hooks = param._post_accumulate_grad_hooks or OrderedDict()
        hooks[OUR_HOOK] = _shrink_gradient
        param._post_accumulate_grad_hooks = hooks


@unserializable_hook
def _shrink_gradient(param: "DTensor") -> None:
    """FSDP2's gradients are views of one float32 buffer, which any of them would keep alive."""
    grad = param.grad
    if not (is_distributed(grad) and grad.placements == param.placements):
        return
    local = grad._local_tensor
    if not is_plain(local) or type(local) is not Tensor or local.requires_grad:
        return
    if isinstance(param._local_tensor, ScalingParameter):
        grad._local_tensor = LowBitGradient.of(local)
    elif local.untyped_storage().nbytes() > local.nbytes:
        grad._local_tensor = local.clone()


def saved(param: "DTensor", state: StateDict) -> StateDict:
    """DTensors over the moments' own buffers, which another number of ranks can load."""
    length, block = param.shape[-1], gradient.SPEC.block
    cuts = 1
    for axis, placement in enumerate(param.placements):
        cuts *= (
            param.device_mesh.size(axis) if getattr(placement, "dim", -1) == param.ndim - 1 else 1
        )
    own = {name: x for name, x in state.items() if name != "step"}
    if isinstance(own[moments.FIRST], QuantizedTensor) and (
        cuts == 1 or length % (cuts * block) == 0
    ):
        blocks = -(-length // block)
        # Nested, so that torch cannot take them for extras beside a plain Adam's moments.
        parts: StateDict = {
            name: {
                "codes": _like(param, moment.codes, blocks * block),
                "scales": _like(param, moment.scales, blocks),
            }
            for name, moment in own.items()
        }
    else:
        pair = moments.real(own, param._local_tensor.shape)
        parts = {name: _like(param, x, length) for name, x in zip(moments.PAIR, pair, strict=True)}
    return {**parts, "step": torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")}


def _like(param: "DTensor", local: Tensor, length: int) -> "DTensor":
    shape = torch.Size([*param.shape[:-1], length])
    strides = torch.empty(shape, device="meta").stride()
    return type(param).from_local(
        local, param.device_mesh, param.placements, shape=shape, stride=strides
    )
