"""Converted models on several ranks. The replicas start different, and see different data."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import te_overlay
from te_overlay import Dtypes, cast
from te_overlay.distributed import averaging
from tests.helpers import ROOT, relative_error, snapshot
from tests.ranks import assert_replicas_agree, gathered, on_ranks


def make(bias=True, width=64, dtype=None):
    layers = (
        nn.Linear(32, width, bias),
        nn.Tanh(),
        nn.Linear(width, width, bias),
        nn.Linear(width, 5, bias),
    )
    return te_overlay.initialize(nn.Sequential(*layers).to(dtype), None, "O2")


def train(optimizer, loss_of, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(torch.randn(16, 32)).backward()
        optimizer.step()


def assert_is_average(model, local, error=0.045):
    for ours, theirs in zip(model.parameters(), local.parameters(), strict=True):
        assert relative_error(ours.grad, gathered(theirs.grad).mean(0)) < (
            error if ours.ndim == 2 else 1e-5
        )
    assert_replicas_agree(p.grad for p in model.parameters())


@contextlib.contextmanager
def collectives(log):
    """Records the name of each, and the bytes that this rank gives it."""

    def logging(name, position):
        real = getattr(dist, name)
        return mock.patch.object(
            dist,
            name,
            lambda *args, **options: (
                log.append((name, args[position].nbytes)) or real(*args, **options)
            ),
        )

    with logging("all_reduce", 0), logging("all_to_all_single", 1), logging("all_gather", 1):
        yield


@on_ranks(3)
@pytest.mark.parametrize("as_views", [False, True])
def test_the_average_with_and_without_no_sync(as_views):
    model, _ = make()
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=as_views)
    assert_replicas_agree(model.parameters())
    local, batches = copy.deepcopy(model), torch.randn(2, 16, 32) * (1 + 3 * dist.get_rank())
    for _ in range(2):
        model.zero_grad(), local.zero_grad()
        with collectives(log := []), ddp.no_sync():
            ddp(batches[0]).square().sum().backward()
        assert not log
        ddp(batches[1]).square().sum().backward()
        for x in batches:
            local(x).square().sum().backward()
        assert_is_average(model, local)

    model.zero_grad(), local.zero_grad()
    for _ in range(64):
        ddp(batches[0]).sum().backward()
    (local(batches[0]).sum() * 64).backward()
    assert_is_average(model, local, 0.04)


@on_ranks(2)
def test_about_one_byte_an_element_travels_during_the_backward_pass():
    model, optimizer = make(width=256)
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.004)
    train(optimizer, lambda x: ddp(x).sum())
    log = []
    model[0].weight.register_hook(lambda _: log.append(("the first layer", 0)))
    with collectives(log):
        train(optimizer, lambda x: ddp(x).sum(), 1)
    count, names = sum(p.numel() for p in model.parameters()), [name for name, _ in log]
    assert names.index("all_gather") < names.index("the first layer")
    assert count < sum(size for name, size in log if name != "all_gather") < 1.06 * count
    assert sum(size for name, size in log if name == "all_gather") < 1.06 * count / 2
    assert model[0].weight.grad.qtype == Dtypes.kfloat8_e4m3


class Unusual(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.net, self.spare = how, make()[0], make()[0]

    def forward(self, x):
        y = self.net(x) + self.spare(x)
        self.stashed = y.square().mean()
        return {
            "distribution": torch.distributions.Normal(y, 1),
            "parameter": (y, self.net[0].weight),
        }.get(self.how, y)


LOSSES = {
    "in place": lambda ddp, output: output.div_(2).square().mean(),
    "distribution": lambda ddp, output: -output.log_prob(torch.ones(5)).mean(),
    "stashed": lambda ddp, output: ddp.module.stashed,
    "parameter": lambda ddp, output: output[0].square().mean() + output[1].square().mean(),
}


@on_ranks(2)
@pytest.mark.parametrize("how", LOSSES)
def test_the_loss_may_come_from_anywhere(how):
    ddp = DistributedDataParallel(Unusual(how))
    optimizer, weight = te_overlay.LBAdamW(ddp.parameters()), ddp.module.net[0].weight
    start, hooks = snapshot(weight), len(weight._backward_hooks)
    train(optimizer, lambda x: LOSSES[how](ddp, ddp(x)))
    assert_replicas_agree(ddp.parameters())
    assert len(weight._backward_hooks) == hooks and not torch.equal(weight, start)


@on_ranks(2)
def test_what_one_rank_does_alone_changes_nothing():
    model, _ = make()
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(3):
        if dist.get_rank() == 0:
            with torch.no_grad():
                ddp(torch.ones(1, 32))
                saved = copy.deepcopy(model.state_dict())
                model.load_state_dict({name: value * 1.001 for name, value in saved.items()})
                model.load_state_dict(saved)
        else:
            model.load_state_dict(model.state_dict())
        train(optimizer, lambda x: ddp.to("cpu")(x).square().mean(), 1)
        assert_replicas_agree(model.parameters())


@on_ranks(2)
def test_a_weight_that_one_rank_does_not_use():
    model, _ = make()
    model.forward = lambda x: model[0](x) if dist.get_rank() else model[2](model[0](x))
    ddp, optimizer = (
        DistributedDataParallel(model, find_unused_parameters=True),
        te_overlay.LBAdam(model.parameters()),
    )
    for set_to_none in (True, False, False):
        optimizer.zero_grad(set_to_none)
        ddp(torch.randn(4, 32)).square().sum().backward()
        optimizer.step()
    assert model[3].weight.grad is None and model[2].weight.grad.abs().max() > 0
    assert_replicas_agree(model.parameters())


@on_ranks(2)
def test_accumulating_while_one_rank_leaves_a_weight_out():
    model, optimizer = make()
    model.forward = lambda x, is_used: model[2](model[0](x)) if is_used else model[0](x)
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(3):
        optimizer.zero_grad()
        for is_used in (True, dist.get_rank() == 0):
            ddp(torch.randn(4, 32), is_used).square().sum().backward()
        assert_replicas_agree([model[2].weight.grad])
        optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize("short_steps", [0, 2])
@pytest.mark.parametrize("by_initial_size", [True, False])
def test_join(short_steps, by_initial_size):
    model, optimizer = make()
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.004)
    with ddp.join(divide_by_initial_world_size=by_initial_size):
        train(optimizer, lambda x: ddp(x).square().mean(), short_steps + 2 * dist.get_rank())
        if dist.get_rank():
            optimizer.zero_grad()
            local, x = copy.deepcopy(model), torch.randn(4, 32)
            ddp(x).sum().backward(), (local(x).sum() / (1 + by_initial_size)).backward()
            assert relative_error(model[0].weight.grad, local[0].weight.grad) < 1e-6
    assert_replicas_agree(model.parameters())


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    (model, optimizer), scaler = make(), torch.amp.GradScaler("cpu")
    ddp = DistributedDataParallel(model)
    model[0].weight.register_hook(
        lambda g: g + (torch.inf if (step, dist.get_rank()) == (1, 1) else 0)
    )
    for step in range(3):
        optimizer.zero_grad()
        before = snapshot(model[0].weight)
        scaler.scale(ddp(torch.randn(16, 32)).square().mean()).backward()
        scaler.step(optimizer), scaler.update()
        assert torch.equal(model[0].weight, before) == (step == 1)
        assert_replicas_agree(model.parameters())


@on_ranks(2)
def test_a_hook_of_the_programs_own_is_used_instead():
    model, optimizer = make()
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    with collectives(log := []):
        train(optimizer, lambda x: ddp(x).sum())
    assert {name for name, _ in log} == {"all_reduce"}
    assert_replicas_agree(model.parameters())


@on_ranks(2)
@pytest.mark.parametrize("same_start", [True, False])
def test_wrapping_a_bfloat16_model(same_start):
    torch.manual_seed(0 if same_start else dist.get_rank())
    model, optimizer = make(dtype=torch.bfloat16)
    train(optimizer, lambda x: model(x.bfloat16()).sum())
    before = snapshot(model[0].weight)
    DistributedDataParallel(model)
    assert_replicas_agree(model.parameters())
    assert torch.equal(snapshot(model[0].weight), before) == same_start


@on_ranks(2)
def test_a_model_pickled_in_format_version_1():
    saved = torch.load(ROOT / "tests/saved/version_1_model.pt", weights_only=False)
    ddp = DistributedDataParallel(saved["model"])
    train(saved["optimizer"], lambda x: ddp(x[:, :6]).square().sum())
    assert_replicas_agree(ddp.parameters())


@on_ranks(2)
@pytest.mark.parametrize("wrap", ["nested", "compiled", "bare"])
def test_all_reduce_grads(wrap):
    wrap = {"nested": nn.Sequential, "compiled": torch.compile, "bare": lambda model: model}[wrap]
    torch.manual_seed(0)
    model, optimizer = make(bias=False)
    local, x = copy.deepcopy(model), torch.randn(2, 16, 32)[dist.get_rank()]
    for _ in range(32):
        model(x).square().sum().backward()
        optimizer.all_reduce_grads(wrap(model))
    (local(x).square().sum() * 32).backward()
    assert_is_average(model, local)

    model.zero_grad()
    if dist.get_rank() == 0:
        model[0](x).sum().backward()
    optimizer.all_reduce_grads(wrap(model))
    assert model[0].weight.grad.abs().max() > 0 and model[2].weight.grad is None
    assert_replicas_agree([model[0].weight.grad])


@on_ranks(2)
def test_a_programs_own_collectives_write_to_the_weights():
    model, _ = make()
    model(torch.ones(1, 32)).sum().backward()
    expected = gathered(model[0].weight)[0], gathered(model[0].weight.grad).sum(0)
    dist.broadcast(model[0].weight.data, 0), dist.all_reduce(model[0].weight.grad)
    assert torch.equal(model[0].weight, expected[0]) and torch.equal(
        model[0].weight.grad, expected[1]
    )


@on_ranks(2)
def test_the_replacer_broadcasts():
    from msamp.nn import LinearReplacer

    assert_replicas_agree([LinearReplacer.replace(nn.Linear(4, 4), src_rank=1).weight])
    with pytest.raises(ValueError, match="afterwards"):
        te_overlay.initialize(DistributedDataParallel(nn.Linear(4, 4)))


@pytest.mark.parametrize(
    ("config", "expected"),
    [("cuda:nccl", False), ("cpu:gloo,cuda:nccl", True), ("cpu:gloo,cuda:gloo", True)],
)
def test_whether_a_back_end_sends_cpu_tensors(monkeypatch, config, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert averaging.can_send(torch.ones(1), None) == expected


@on_ranks(2)
def test_ranks_agree_on_a_scale():
    rank = dist.get_rank()
    result = cast(torch.full((3,), [1.0, 100.0][rank]), Dtypes.kfloat8_e4m3, sync=True)
    assert (result.meta.amax.item(), result.meta.scale_inv.item()) == (100, 0.25)
    assert result.float().tolist() == [[1, 96][rank]] * 3
    assert (
        cast(torch.ones(rank * 3), Dtypes.kfloat8_e4m3, sync=True).meta.scale_inv.item() == 1 / 256
    )
    assert cast(
        torch.full((3,), [torch.nan, 1.0][rank]), Dtypes.kfloat16, sync=True
    ).has_inf_or_nan()


@on_ranks(2)
def test_receiving_into_a_converted_weight_raises_and_does_not_hang():
    layer = te_overlay.convert(nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="use copy_"):
        dist.recv(layer.weight.data, 1 - dist.get_rank())
