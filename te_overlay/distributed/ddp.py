"""Gives DistributedDataParallel (DDP) a communication hook when it wraps a converted model.

DDP does all else as it does for any parameter. Without the hook it is still right, and sends more.
"""

import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from te_overlay.distributed import averaging
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.nn.parameter import ScalingParameter


def watch_for_wrapping() -> RemovableHandle:
    return nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not (name == "module" and child is not None and isinstance(parent, DistributedDataParallel)):
        return
    parameters: list[Tensor] = list(child.parameters())
    weights = [param for param in parameters if isinstance(param, ScalingParameter)]
    if weights and not hasattr(parent, "reducer"):
        _include_ignored_weights(parent, child)
        _keep_hidden_bits(
            [param for param in weights if param.dtype.itemsize < 4], parent.process_group
        )
        _Attachment(parent)


def _include_ignored_weights(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """A whole model that was pickled in format version 1 tells DDP to ignore them."""
    names = getattr(model, "_scaled_weight_names", ())
    ddp.parameters_to_ignore -= {*names, *(f".{name}" for name in names)}
    named = model.named_parameters()
    ddp._module_parameters = [p for name, p in named if name not in ddp.parameters_to_ignore]


def _keep_hidden_bits(weights: list[ScalingParameter], group: dist.ProcessGroup) -> None:
    """DDP first broadcasts weights in the dtype that they show. Equal replicas need not round."""
    if not weights:
        return
    sums = torch.stack([_checksum(param.real_values(torch.float32)) for param in weights])
    extremes = torch.stack([sums, ~sums])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    for param, is_same in zip(weights, (extremes[0] == ~extremes[1]).tolist(), strict=True):
        param._storage.expects_own_values = is_same


def _checksum(values: Tensor) -> Tensor:
    bits = values.flatten().view(torch.int32).long()
    return (bits * torch.arange(1, 2 * len(bits), 2, device=bits.device)).sum()


class _Attachment:
    """Waits until DDP is first used, so that the program may register a hook of its own."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self.handle = ddp.register_forward_pre_hook(self.attach)
        ddp.join_hook = self.join_hook  # type: ignore[method-assign]

    def join_hook(self, **options: object) -> JoinHook:
        """A rank that has no input at all joins without ever calling the model."""
        self.attach()
        return self.ddp.join_hook(**options)

    @torch._disable_dynamo
    def attach(self, *call: object) -> None:
        ddp = self.ddp
        self.handle.remove()
        del ddp.join_hook
        for param in ddp.parameters():
            if isinstance(param, ScalingParameter):
                param._storage.expects_own_values = False
        has_hook = "comm_hook" in ddp._get_ddp_logging_data()
        if not (has_hook or ddp._use_python_reducer or ddp.process_group.size() == 1):
            ddp.register_comm_hook(_Exchange(ddp), _exchange)


class _Bucket(NamedTuple):
    average: averaging.Average
    buffer: Tensor
    result: torch.futures.Future


class _Exchange:
    """Each bucket that becomes ready moves the two before it one stage on, and the last ends all.

    So the ranks start all collectives in one order, and the backward pass goes on meanwhile.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = weakref.proxy(ddp)
        self.going_out: _Bucket | None = None
        self.coming_back: _Bucket | None = None
        # Whether gradients accumulate without no_sync(). The ranks learn of it together, from the
        # backward pass before, so that no host waits for its device.
        self.is_exact = False
        self.reports: list[Tensor] = []
        self.reported: torch.Event | None = None

    def __reduce__(self) -> tuple:
        return type(None), ()  # A DDP that is loaded from a pickle has no hook.

    def start(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        ddp, buffer = self.ddp, bucket.buffer()
        if bucket.index() == 0:
            self._read_reports()
        result: torch.futures.Future = torch.futures.Future(
            devices=[buffer.device] if buffer.is_cuda else None
        )
        if buffer.is_sparse:
            dist.all_reduce(buffer.div_(ddp.process_group.size()), group=ddp.process_group)
            result.set_result(buffer)
        else:
            self._move_on(_Bucket(self._average(bucket), buffer, result))
        if bucket.is_last() or getattr(ddp, "skip_all_reduce_unused_params", False):
            self._move_on(None)
            self._move_on(None)
        return result

    def _average(self, bucket: dist.GradBucket) -> averaging.Average:
        params = bucket.parameters()
        is_training = torch._C._current_graph_task_id() != -1  # A rank that has joined is not.
        sums = sum(map(averaging.is_averaged_again, params)) if is_training else 0
        by_kind: dict[bool, list[Tensor]] = {True: [], False: []}
        for param, gradient in zip(params, bucket.gradients(), strict=True):
            by_kind[averaging.travels_in_low_bits(param) and not self.is_exact].append(gradient)
            if self.is_exact and isinstance(param.grad, LowBitGradient):
                param.grad.widen()  # Or a rank that added nothing to it would round the average.
        counts = [is_training or self.ddp._divide_by_initial_world_size, sums]
        return averaging.Average(by_kind[True], by_kind[False], counts, self.ddp.process_group)

    def _move_on(self, started: _Bucket | None) -> None:
        ended, self.coming_back, self.going_out = self.coming_back, self.going_out, started
        if self.coming_back is not None:
            average = self.coming_back.average
            average.send_back()
            self.reports.append(average.counts[1].to("cpu", non_blocking=True, copy=True))
            if average.counts.is_cuda:
                self.reported = torch.accelerator.current_stream().record_event()
        if ended is not None:
            ended.average.finish()
            ended.result.set_result(ended.buffer)

    def _read_reports(self) -> None:
        if self.reported is not None:
            self.reported.synchronize()
        self.is_exact |= any(report > 0 for report in self.reports)
        self.reports = []


def _exchange(state: _Exchange, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    with torch.no_grad():
        return state.start(bucket)
