"""Calibration records amaxes, and changes no result."""

import pytest
import torch
from torch.nn import functional

from tests.helpers import assert_same, needs_no_gpu, needs_te
from tests.overrides.te.reference import KINDS, RECIPES, make, make_recipe, with_gradients
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.te, needs_te(), needs_no_gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")
]  # fmt: skip


def calibrate(te, module, x, *arguments, recipe="delayed"):
    expected = with_gradients(module(x, *arguments), x, module)
    with te.fp8_autocast(enabled=False, calibrating=True, fp8_recipe=make_recipe(recipe)):
        result = module(x, *arguments)
    for actual, unquantized in zip(with_gradients(result, x, module), expected, strict=True):
        assert_same(actual, unquantized)


def assert_amaxes(module, tensors):
    recorded = module.fp8_meta["scaling_fwd"].amax_history[0]
    expected = [each.abs().max().item() if each.numel() else 0 for each in tensors]
    assert recorded[recorded != 0].tolist() == pytest.approx([*filter(None, expected)], rel=1e-5)


@pytest.mark.parametrize("recipe", [*filter(None, RECIPES)])
@pytest.mark.parametrize("kind", KINDS)
def test_inputs_and_weights(te, kind, recipe):
    module, x = make(te, kind), torch.randn(5, 33, requires_grad=True)
    calibrate(te, module, x, recipe=recipe)
    if recipe != "delayed":
        return  # The others keep no amax.
    if kind != "Linear":
        x = functional.layer_norm(x, (33,), module.layer_norm_weight, module.layer_norm_bias)
    if kind == "LayerNormMLP":
        hidden = functional.linear(x, module.fc1_weight, module.fc1_bias)
        hidden = functional.gelu(hidden, approximate="tanh")
        assert_amaxes(module, [x, module.fc1_weight, hidden, module.fc2_weight])
    else:
        assert_amaxes(module, [x, module.weight])


@needs_te(2)
def test_experts_with_and_without_tokens(te):
    module, x = te.GroupedLinear(3, 33, 16), torch.randn(7, 33, requires_grad=True)
    calibrate(te, module, x, [3, 0, 4])
    assert_amaxes(module, [x[:3], module.weight0, x[:0], module.weight1, x[3:], module.weight2])


@needs_te(2)
@on_ranks(2)
def test_sequence_parallelism():
    import transformer_engine.pytorch as te

    options = {"tp_group": torch.distributed.group.WORLD, "sequence_parallel": True}
    x = torch.randn(6, 32, requires_grad=True)
    for kind in KINDS:
        split = {"set_parallel_mode": True} if "MLP" in kind else {"parallel_mode": "column"}
        calibrate(te, make(te, kind, 32, 48, **options, **split), x)
    calibrate(te, make(te, "Linear", 64, 48, **options, parallel_mode="row"), x)
