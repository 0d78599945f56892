"""A weight is quantized once a step, and its copy is never stale."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import te_overlay
from te_overlay import Dtypes
from te_overlay.kernels import ops
from te_overlay.nn.recipes import RECIPES
from tests.helpers import assert_same, snapshot

SHAPE = (48, 40)


def converted(device, recipe="fp8"):
    return te_overlay.initialize(nn.Linear(*SHAPE[::-1], device=device), None, "O2", recipe=recipe)


def weight_quantizations(job, recipe="fp8"):
    name = "to_fp8" if recipe == "fp8" else "mx_quantize"
    with mock.patch.object(ops, name, wraps=getattr(ops, name)) as spy:
        job()
    return sum(call.args[1] == "float16" for call in spy.call_args_list)


@pytest.mark.parametrize("recipe", RECIPES)
def test_once_a_step(device, recipe):
    layer, optimizer = converted(device, recipe)
    x = torch.randn(4, 8, SHAPE[1], device=device, requires_grad=True)

    def step():
        for microbatch in x:
            layer(microbatch).sum().backward()
        optimizer.step()

    assert [weight_quantizations(step, recipe) for _ in range(3)] == [2, 1, 1]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_without_microbatches_no_copy_is_kept(device, is_checkpointed):
    (layer, optimizer), x = converted(device), torch.randn(8, SHAPE[1], device=device)
    for _ in range(3):
        with torch.no_grad():
            layer(x), layer(x)
        result = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
        result.sum().backward()
        assert layer.weight._storage.reuse.kept is None
        optimizer.step()


WRITES = {
    "step": lambda layer, optimizer: optimizer.step(),
    "another optimizer": lambda layer, _: torch.optim.SGD(layer.parameters(), 0.1).step(),
    "data": lambda layer, _: layer.weight.data.mul_(3),
    "assigned data": lambda layer, _: setattr(
        layer.weight, "data", snapshot(layer.weight).to(layer.bias) * 3
    ),
    "a view": lambda layer, _: layer.weight[3, :5].zero_(),
    "state_dict": lambda layer, _: layer.state_dict()["weight"].mul_(3),
    "load_state_dict": lambda layer, _: layer.load_state_dict(nn.Linear(*SHAPE[::-1]).state_dict()),
    "cast_": lambda layer, _: layer.weight.cast_(Dtypes.kfloat8_e5m2),
    "value": lambda layer, _: layer.weight.value.data.mul_(0.5),
    "meta": lambda layer, _: layer.weight.meta.scale_inv.data.mul_(3),
    "scales": lambda layer, _: layer.weight.detach().scales.data.mul_(3),
}


def assert_write_is_seen(layer, write):
    x = torch.randn(8, SHAPE[1], device=layer.bias.device, requires_grad=True)
    for _ in range(3):
        before = layer(x)
        before.sum().backward()
    with torch.no_grad():
        write()
    after, expected = layer(x), copy.deepcopy(layer)(x)
    assert not torch.equal(after, before)
    assert_same(after, expected)
    assert_same(*(torch.autograd.grad(each.sum(), x)[0] for each in (after, expected)))


@pytest.mark.parametrize("write", WRITES)
def test_every_kind_of_write_is_seen(device, write):
    layer, optimizer = converted(device)
    assert_write_is_seen(layer, lambda: WRITES[write](layer, optimizer))


@pytest.mark.parametrize("hold", [lambda x: x.weight.value, lambda x: x.state_dict()["weight"]])
def test_a_write_through_memory_that_was_handed_out_before_is_seen(device, hold):
    layer = converted(device)[0]
    held = hold(layer)
    assert_write_is_seen(layer, lambda: held.data.mul_(0.5))  # No version counter sees this.


def test_a_copy_from_inference_is_not_used_in_training(device):
    layer, x = converted(device)[0], torch.randn(8, SHAPE[1], device=device, requires_grad=True)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            layer(x), layer(x)
        pair = (torch.autograd.grad(each(x).sum(), x)[0] for each in (layer, copy.deepcopy(layer)))
        assert_same(*pair)
