"""MS-AMP's names, its checkpoints, and the libraries that look for it."""

import importlib
import importlib.metadata
import io
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import te_overlay
from te_overlay import Dtypes, cast
from tests.helpers import relative_error, run_python
from tests.ranks import on_ranks


def as_msamp_saves_it(make):
    """With classes of MS-AMP's names and fields, which pickle by their dictionaries."""
    places = {
        "ScalingTensor": "tensor.tensor",
        "ScalingMeta": "tensor.meta",
        "HookManager": "tensor.hook",
        "QType": "dtype.dtypes",
    }
    classes = {
        name: type(name, (), {"__module__": f"msamp.common.{place}"})
        for name, place in places.items()
    }
    modules = {
        cls.__module__: types.SimpleNamespace(**{name: cls}) for name, cls in classes.items()
    }

    def new(kind, /, **fields):
        vars(made := classes[kind]()).update(fields)
        return made

    def scaled(x, qtype):
        ours = cast(x, qtype)
        meta = new(
            "ScalingMeta", qtype=new("QType", name=qtype.name, value=qtype.value), scale=ours.meta.scale,
            scale_inv=ours.meta.scale_inv, amax=ours.meta.amax, amax_counter=torch.ones((), dtype=torch.int32),
            window_size=1, group=None, locked=False,
        )  # fmt: skip
        hooks = new("HookManager", hooks={}, history_counter=0)
        return new(
            "ScalingTensor",
            value=ours.value,
            meta=meta,
            _grad=None,
            _backward_post_hooks=hooks,
            _requires_grad=False,
        )

    importlib.import_module("msamp")
    with mock.patch.dict(sys.modules, modules):
        torch.save(make(scaled), file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("is_converted", [True, False])
def test_a_checkpoint_of_msamps_trains_on(weights_only, is_converted):
    plain, x = nn.Linear(32, 32), torch.randn(64, 32)
    adam = torch.optim.AdamW(plain.parameters())

    def step(model, optimizer):
        optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()

    step(plain, adam), step(plain, adam)

    def checkpoint(scaled):
        states = {
            index: {"step": 2, "exp_avg": scaled(state["exp_avg"], Dtypes.kfloat8_e4m3), "exp_avg_sq": scaled(state["exp_avg_sq"], Dtypes.kfloat16)}
            for index, state in enumerate(adam.state.values())
        }  # fmt: skip
        group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "amsgrad": False, "maximize": False, "params": [0, 1]}  # fmt: skip
        weights = {"weight": scaled(plain.weight.data, Dtypes.kfloat16), "bias": plain.bias.data}
        return weights, {"state": states, "param_groups": [group]}

    weights, states = torch.load(as_msamp_saves_it(checkpoint), weights_only=weights_only)
    model = te_overlay.convert(nn.Linear(32, 32)) if is_converted else nn.Linear(32, 32)
    optimizer = te_overlay.LBAdamW(model.parameters())
    model.load_state_dict(weights), optimizer.load_state_dict(states)
    before = [p.detach().clone() for p in plain.parameters()]
    step(plain, adam), step(model, optimizer)
    for ours, theirs, old in zip(model.parameters(), plain.parameters(), before, strict=True):
        assert relative_error(ours - old, theirs - old) < 0.15


def test_its_distribution_is_there_while_its_module_is():
    assert importlib.metadata.version("ms-amp") == "0.4.0"
    assert "ms-amp" not in {each.name for each in importlib.metadata.distributions()}
    te_overlay.uninstall()
    try:
        with pytest.raises(importlib.metadata.PackageNotFoundError):
            importlib.metadata.metadata("ms-amp")
    finally:
        te_overlay.install()


@pytest.mark.slow
def test_accelerates_back_end():
    utils = pytest.importorskip("accelerate.utils")
    if not hasattr(utils, "MSAMPRecipeKwargs"):
        pytest.skip("this release of accelerate has no MS-AMP back end")
    program = """
        import torch, te_overlay
        from accelerate import Accelerator
        from accelerate.utils import MSAMPRecipeKwargs

        accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[MSAMPRecipeKwargs(opt_level="O2")])
        model, x = torch.nn.Linear(32, 8), torch.randn(16, 32)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
        assert isinstance(model.weight, te_overlay.ScalingParameter)
        losses = []
        for _ in range(20):
            losses.append(model(x.to(accelerator.device)).square().mean())
            accelerator.backward(losses[-1]), optimizer.step(), optimizer.zero_grad()
        assert losses[-1] < losses[0] / 2
    """
    run_python(program)


def test_its_gemm():
    from msamp.operators.gemm import Gemm

    a, b = (cast(torch.randn(rows, 7), Dtypes.kfloat8_e4m3) for rows in (4, 3))
    bias, out = torch.randn(4), torch.ones(3, 4)
    assert Gemm.fp8_gemm(a, b, Dtypes.kfloat32, bias, True, out) is out
    torch.testing.assert_close(out, b.float() @ a.float().t() + bias + 1)


@pytest.mark.parametrize("is_decoupled", [False, True])
def test_deepspeeds_adam(is_decoupled):
    from msamp.optim import DSAdam

    pair = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    theirs = (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(pair[1:], weight_decay=9.0)
    for param, optimizer in zip(
        pair, (DSAdam(pair[:1], adam_w_mode=is_decoupled, weight_decay=9.0), theirs), strict=True
    ):
        param.grad = -torch.ones(3)
        optimizer.step()
    torch.testing.assert_close(*pair)


@on_ranks(2)
def test_its_collectives():
    from msamp.common.tensor import TensorDist

    x = torch.full((3,), 1.0 + 2 * dist.get_rank())
    tensors = [cast(x, Dtypes.kfloat8_e4m3), x]
    TensorDist.all_reduce_avg(tensors)
    assert [each.float().tolist() for each in tensors] == [[2, 2, 2]] * 2


@pytest.mark.parametrize("statement", ["import msamp.fsdp", "from msamp import deepspeed"])
def test_a_refused_part_shows_what_replaces_it(statement):
    with pytest.raises(ImportError, match=r"fully_shard\(model\)"):
        exec(statement)
