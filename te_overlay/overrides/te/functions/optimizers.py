"""The multi-tensor functions behind FusedAdam and FusedSGD, and the updates of FP8 scales.

Each takes a chunk size that does not matter here, a flag, and lists of as many tensors each.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.kernels import ops
from te_overlay.overrides.te.types import AnyDType, fp8_format_of_te

Lists = Sequence[Sequence[Tensor]]
Number = float | Tensor


def _rows(lists: Lists) -> list[list[Tensor]]:
    return [[x.detach() for x in row] for row in zip(*lists, strict=True)]


def _adam(
    gradient: Tensor, weight: Tensor, first: Tensor, second: Tensor, lr: Number, beta1: float,
    beta2: float, eps: float, step: Number, is_decoupled: int, corrects_bias: int, decay: float,
) -> Tensor:  # fmt: skip
    """Updates the moments, and returns the new weight in float32."""
    gradient, weight = gradient.float(), weight.float()
    if not is_decoupled:
        gradient = gradient + decay * weight
    mean = beta1 * first.float() + (1 - beta1) * gradient
    variance = beta2 * second.float() + (1 - beta2) * gradient * gradient
    first.copy_(mean)
    second.copy_(variance)
    if corrects_bias:
        mean, variance = mean / (1 - beta1 ** int(step)), variance / (1 - beta2 ** int(step))
    update = mean / (variance.sqrt() + eps)
    return weight - float(lr) * (update + decay * weight if is_decoupled else update)


def multi_tensor_adam(chunk_size: int, noop_flag: Tensor, lists: Lists, *settings: float) -> None:
    for gradient, weight, first, second, *master in _rows(lists):
        new = _adam(gradient, (master or [weight])[0], first, second, *settings)  # type: ignore[arg-type]
        for target in (weight, *master):
            target.copy_(new)


def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, lists: Lists, *settings: float
) -> None:
    """The last setting unscales the gradients. The flag skips the step."""
    if not noop_flag.item():
        for gradient in lists[0]:
            gradient.detach().copy_(gradient.float() * float(settings[-1]))
        multi_tensor_adam(chunk_size, noop_flag, lists, *settings[:-1])


def multi_tensor_adam_param_remainder(
    chunk_size: int, noop_flag: Tensor, lists: Lists, *settings: float
) -> None:
    """The bits of the float32 weight are the bfloat16 one's, plus a signed remainder."""
    for gradient, weight, first, second, remainder in _rows(lists):
        bits = (weight.view(torch.int16).int() << 16) + remainder
        new = _adam(gradient, bits.view(torch.float32), first, second, *settings).view(torch.int32)  # type: ignore[arg-type]
        remainder.copy_(new.short())
        weight.view(torch.int16).copy_((new - remainder) >> 16)


def multi_tensor_adam_fp8(
    chunk_size: int, noop_flag: Tensor, lists: Lists, *settings: float
) -> None:
    target = fp8_format_of_te(settings[-1]).name  # type: ignore[arg-type]
    for gradient, codes, first, second, master, *scaling in _rows(lists):
        master.copy_(_adam(gradient, master, first, second, *settings[:-1]))  # type: ignore[arg-type]
        ops.cast(master, target, codes, None, *scaling)


def multi_tensor_sgd(
    chunk_size: int, noop_flag: Tensor, lists: Lists, decay: float, momentum: float,
    dampening: float, lr: float, nesterov: bool, first_run: bool, decays_after: bool, scale: float,
) -> None:  # fmt: skip
    for gradient, weight, velocity, *copies in [] if noop_flag.item() else _rows(lists):
        decayed = decay * weight.float()
        update = gradient.float() * scale + (0 if decays_after else decayed)
        if momentum:
            moved = update if first_run else velocity.float() * momentum + (1 - dampening) * update
            velocity.copy_(moved)
            update = update + momentum * moved if nesterov else moved
        new = weight.float() - lr * (update + decayed if decays_after else update)
        for target in (weight, *copies):
            target.copy_(new)


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, lists: Lists, scale: Number) -> None:
    """Sets the flag if any input is not finite."""
    for source, target in _rows(lists):
        noop_flag.masked_fill_(~source.isfinite().all(), 1)
        target.copy_(source.float() * float(scale))


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, lists: Lists, inv_scale: Number, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    norms = torch.stack([(x.double() * float(inv_scale)).norm() for x in lists[0]])
    total = norms.norm().float().view(1)
    noop_flag.masked_fill_(~total.isfinite().all(), 1)
    return total, norms.float() if per_tensor else total.new_empty(0)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, lists: Lists, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    return multi_tensor_unscale_l2norm(chunk_size, noop_flag, lists, 1.0, per_tensor)


def update_delayed_scales(
    reduced: Tensor, histories: Sequence[Tensor], scales: Sequence[Tensor], algorithm: str,
    dtype: AnyDType, margin: float,
) -> None:  # fmt: skip
    """A slot that saw nothing stays as it is."""
    limit = reduced.new_tensor(fp8_format_of_te(dtype).max * 2.0**-margin)
    latests = reduced.split([len(scale) for scale in scales])
    for history, scale, latest in zip(histories, scales, latests, strict=True):
        rolled = torch.cat([history[1:], latest[None]])
        amax = rolled.nan_to_num(0.0, torch.inf).amax(0) if algorithm == "max" else latest
        rolled[0] = 0
        history.copy_(torch.where(latest != 0, rolled, history))
        is_usable = (latest != 0) & (amax > 0) & amax.isfinite()
        scale.copy_(torch.where(is_usable, limit / amax, scale).clamp(max=formats.FLOAT32.max))
