"""The average of gradients over ranks, at about one byte an element in each direction.

Each rank sums one share of the MXFP8 blocks in float32, and sends it back as MXFP8. All ranks then
decode the same bytes.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from te_overlay.nn import gradient
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.nn.parameter import ScalingParameter
from te_overlay.tensor import Packed, dequantized, packed_of, quantizing
from te_overlay.tensor.spec import ceil_div

_SPEC = gradient.SPEC._replace(overall="")
_BUCKET_ELEMENTS = 1 << 24

Group = dist.ProcessGroup | None


class Average:
    """Starts on construction, and writes to its tensors. All ranks call the methods in one order.

    `exact` tensors travel as float32. `counts` are summed, and the first of them is the divisor.
    """

    def __init__(
        self,
        low_bit: Sequence[Tensor],
        exact: Sequence[Tensor],
        counts: Sequence[float],
        group: Group,
    ) -> None:
        self.low_bit, self.exact, self.group = low_bit, exact, group
        like, world = (*low_bit, *exact)[0], dist.get_world_size(group)
        numbers = [like.new_full((1,), count, dtype=torch.float32) for count in counts]
        self.sums = torch.cat([*numbers, *(x.flatten() for x in exact)])
        self.counts = self.sums[: len(counts)]
        self.started = [dist.all_reduce(self.sums, group=group, async_op=True)]
        if low_bit:
            blocks = [quantizing.quantize(packed_of(x), _SPEC) for x in low_bit]
            self.sent = _message(blocks, world)
            self.received = torch.empty_like(self.sent)
            self.started.append(
                dist.all_to_all_single(self.received, self.sent, group=group, async_op=True)
            )

    def send_back(self) -> None:
        for work in self.started:
            work.wait()
        divisor = self.counts[0]
        sums = self.sums[len(self.counts) :].split([x.numel() for x in self.exact])
        for target, total in zip(self.exact, sums, strict=False):
            target.copy_((total / divisor).view(target.shape))
        if self.low_bit:
            shares = _blocks(self.received).dequantize().view(len(self.received), -1)
            mean = quantizing.quantize(packed_of(shares.div_(divisor).sum(0)), _SPEC)
            own = _message([mean], 1)[0]
            self.started = [dist.all_gather(list(self.sent), own, self.group, async_op=True)]

    def finish(self) -> None:
        if not self.low_bit:
            return
        self.started[0].wait()
        blocks, first = _blocks(self.sent), 0
        for target in self.low_bit:
            codes_shape, scales_shape = _SPEC.buffer_shapes(target.shape)
            last = first + torch.Size(scales_shape).numel()
            codes, scales = blocks.codes[first:last], blocks.block_scales[first:last]
            part = Packed(
                codes.view(codes_shape), scales.view(scales_shape), None, _SPEC, target.shape
            )
            target.copy_(part.dequantize())
            first = last


def _message(parts: Sequence[Packed], shares: int) -> Tensor:
    """One row for each share: its codes, and then their scales."""
    count = sum(part.block_scales.numel() for part in parts)
    each = ceil_div(count, shares)
    columns = []
    for field, width in ((0, _SPEC.block), (1, 1)):
        padding = parts[0].codes.new_zeros((each * shares - count) * width)
        flat = torch.cat([*(part.buffers()[field].flatten() for part in parts), padding])
        columns.append(flat.view(shares, each * width))
    return torch.cat(columns, 1)


def _blocks(message: Tensor) -> Packed:
    """One row for each block."""
    each = message.shape[1] // (_SPEC.block + 1)
    codes, scales = message.split([each * _SPEC.block, each], 1)
    codes = codes.reshape(-1, _SPEC.block)
    return Packed(codes, scales.reshape(-1, 1), None, _SPEC, codes.shape)


def travels_in_low_bits(param: Tensor) -> bool:
    return (
        isinstance(param, ScalingParameter)
        and param.dtype.itemsize <= 4
        and param.ndim > 0
        and param.numel() > 0
    )


def is_averaged_again(param: Tensor) -> bool:
    """Whether its gradient already holds an average. Call it once for each exchange.

    Rounding a running sum to FP8 each time would stall its growth.
    """
    if not isinstance(param, ScalingParameter):
        return False
    storage, held = param._storage, param.grad
    before, storage.exchanged_at = storage.exchanged_at, (param._version, storage.gradients_begun)
    is_empty = held is None or (isinstance(held, LowBitGradient) and held.is_zeroed())
    return before == storage.exchanged_at and not is_empty


@torch.no_grad()
def average_gradients(model: nn.Module, group: Group = None) -> None:
    """Those of the converted weights, unless a DistributedDataParallel in `model` sees to them.

    A rank without some gradient counts as zero.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return
    wrappers = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    wrapped = {param for wrapper in wrappers for param in wrapper.parameters()}
    params = [p for p in model.parameters() if isinstance(p, ScalingParameter) and p not in wrapped]
    if not params:
        return
    marks = [[param.grad is not None, is_averaged_again(param)] for param in params]
    agreed = torch.tensor(marks, dtype=torch.int32, device=params[0].device)
    dist.all_reduce(agreed, dist.ReduceOp.MAX, group)

    bucket: dict[Tensor, bool] = {}
    for param, (is_present, is_sum) in zip(params, agreed.tolist(), strict=True):
        if is_present:
            bucket[param] = travels_in_low_bits(param) and not is_sum
        if bucket and (param is params[-1] or sum(map(torch.numel, bucket)) >= _BUCKET_ELEMENTS):
            _average_bucket(bucket, group)
            bucket = {}


def _average_bucket(is_low_bit: dict[Tensor, bool], group: Group) -> None:
    values = {
        p: p.new_zeros(p.shape, dtype=torch.float32)
        if p.grad is None
        else dequantized(p.grad, torch.float32)
        for p in is_low_bit
    }
    low_bit, exact = (
        [values[p] for p in values if is_low_bit[p] == kind] for kind in (True, False)
    )
    exchange = Average(low_bit, exact, [1], group)
    exchange.send_back()
    exchange.finish()
    for param, average in values.items():
        if param.grad is None:
            param.grad = average.to(param.dtype)
        else:
            param.grad.copy_(average)


def can_send(param: Tensor, group: Group) -> bool:
    """NCCL cannot send a model that is still on the CPU."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return param.device.type in {device for device, _, _ in pairs}


@torch.no_grad()
def broadcast_weights(model: nn.Module, source_rank: int, group: Group) -> None:
    if dist.is_available() and dist.is_initialized():
        for param in model.parameters():
            if isinstance(param, ScalingParameter) and can_send(param, group):
                for part in param.packed.buffers():
                    dist.broadcast(part, source_rank, group)
                param._storage.changed()
