"""TE's linear modules on our own route, against the reference."""

import copy
import functools
import io
import math
import warnings

import pytest
import torch
from torch.nn import functional

from te_overlay import Dtypes, ScalingParameter, cast, mx
from tests.helpers import assert_same, needs_no_gpu, needs_te
from tests.overrides.te.reference import (
    ACTIVATIONS,
    IS_TE2,
    KINDS,
    RECIPES,
    assert_all_close,
    autocast,
    check_against_reference,
    make,
    make_recipe,
    quantized,
    reference_forward,
    with_gradients,
)

pytestmark = [
    pytest.mark.te,
    needs_te(),
    needs_no_gpu,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.parametrize("shape", [(0, 33), (33,), (3, 19, 33), (5743, 712)])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", KINDS)
def test_any_shape_under_any_recipe(te, kind, recipe, shape):
    check_against_reference(te, make(te, kind, shape[-1]), shape, recipe)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"normalization": "RMSNorm"},
        {"zero_centered_gamma": True},
        {"normalization": "RMSNorm", "zero_centered_gamma": True},
        {"parameters_split": {"query": 7, "key": 33}},
    ],
)
def test_options(te, options):
    check_against_reference(te, make(te, "LayerNormLinear", **options), (9, 33), RECIPES[-1])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(te, name):
    options = {"activation_params": {"limit": 0.5}} if name == "clamped_swiglu" else {}
    module = make(te, "LayerNormMLP", activation=name, **options)
    check_against_reference(te, module, (9, 33), None, activation=ACTIVATIONS[name])


@pytest.mark.parametrize("kind", KINDS[1:])
def test_returned_bias_and_layernorm_output_under_torch_autocast(te, kind):
    module, x = (
        make(te, kind, return_bias=True, return_layernorm_output=True),
        torch.randn(2, 5, 33),
    )
    with torch.autocast("cpu"):
        results = module(x)
    assert [result.dtype for result in results] == [torch.bfloat16] * 3
    normalized = functional.layer_norm(x, (33,), module.layer_norm_weight, module.layer_norm_bias)
    assert_all_close(
        [results[0] + results[1], results[2]],
        [reference_forward(module, x, None), normalized],
        0.02,
    )
    with pytest.raises((TypeError, AssertionError), match="Data types for parameters must match"):
        make(te, kind)(x.bfloat16())


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_only_quantized_activations_are_saved(te, recipe):
    module, saved = make(te, "Linear", 64, 64), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        autocast(te, recipe),
    ):
        module(torch.randn(128, 64, requires_grad=True))
        for_fewer, saved[:] = sum(t.nbytes for t in saved), []
        module(torch.randn(384, 64, requires_grad=True))
    assert 0.5 < (sum(t.nbytes for t in saved) - for_fewer) / (256 * 64) < 1.07


@needs_te(2)
def test_nvfp4_gradients_are_rounded_at_random_without_bias(te):
    module, x, upstream = (
        make(te, "Linear", 32, 32),
        torch.randn(32, 32, requires_grad=True),
        torch.randn(32, 32),
    )

    def gradient():
        with autocast(te, make_recipe("nvfp4", disable_stochastic_rounding=False)):
            return torch.autograd.grad(module(x), x, upstream)[0]

    exact = upstream.double() @ quantized(module.weight.t(), "nvfp4", "weight").t()
    samples = torch.stack([gradient() for _ in range(100)])
    assert (samples.mean(0) - exact).norm() < (samples[0] - exact).norm() / 4


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_delayed_scaling_keeps_tes_history(te, algorithm):
    module, recipe = (
        make(te, "LayerNormMLP"),
        make_recipe("delayed", amax_history_len=3, margin=1, amax_compute_algo=algorithm),
    )
    sizes, amax = (8.0, 1.0, 2.0, 0.5), 0
    for step, size in enumerate(sizes):
        with autocast(te, recipe):
            result = module(torch.randn(5, 33))
        result.backward(torch.full_like(result, size))
        amax = max(sizes[max(step - 2, 0) : step + 1]) if algorithm == "max" else size
        backward, slot = module.fp8_meta["scaling_bwd"], 2 if IS_TE2 else 0
        assert backward.scale[slot].item() == 57344 / 2 / amax
    assert backward.amax_history[:, slot].tolist() == [0, 2, 0.5]
    weight_amax, forward = module.fc2_weight.abs().max().item(), module.fp8_meta["scaling_fwd"]
    assert forward.amax_history[:, 4].tolist() == [0, weight_amax, weight_amax]
    assert forward.scale[[2, 4, 5]].tolist() == [1, pytest.approx(224 / weight_amax), 1]


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_a_checkpoint_resumes_exactly(te, recipe):
    def step(module):
        with autocast(te, recipe):
            result = module(x)
        return with_gradients(result, x, module)

    module, resumed, x = (
        make(te, "LayerNormMLP"),
        make(te, "LayerNormMLP"),
        torch.randn(7, 33, requires_grad=True),
    )
    first = step(module)
    torch.save(module.state_dict(), file := io.BytesIO())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    second = step(module)
    assert torch.equal(first[0], second[0]) == (recipe != "delayed")
    assert_all_close(step(resumed), second, 0)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("recipe", RECIPES)
def test_activation_checkpointing(te, recipe, reentrant):
    plain, x = make(te, "LayerNormMLP"), torch.randn(7, 33, requires_grad=True)
    recomputed = copy.deepcopy(plain)
    checkpointed = functools.partial(te.distributed.checkpoint, recomputed, use_reentrant=reentrant)
    for module, call in ((plain, plain), (recomputed, checkpointed)):
        module.eval()
        with torch.inference_mode(), autocast(te, recipe):  # This must leave nothing in the way.
            call(x * 3)
        module.train()
        for step in range(1, 4):
            with autocast(te, recipe):
                loss = call(x * 3 * step).square().sum()
            loss.backward()
    assert_all_close(
        *([p.grad for p in module.parameters()] for module in (recomputed, plain)), 1e-6
    )


def test_microbatches_reuse_the_weight_and_accumulate_into_main_grad(te):
    module, x = (
        make(te, "Linear", fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16),
        torch.randn(7, 33).bfloat16(),
    )
    module.weight.main_grad = torch.full((40, 33), math.nan)
    recipe, results = RECIPES[min(3, len(RECIPES) - 1)], []
    with autocast(te, recipe):
        for is_first in (True, False, True):
            results.append(module(x, is_first_microbatch=is_first))
            module.weight.data.neg_()
            module.weight.data.mul_(2)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    torch.cat(results[:1]).sum().backward()
    first = module.weight.main_grad.clone()
    results[1].sum().backward()
    assert module.weight.grad is None
    assert_all_close([first], [quantized(x.t(), recipe, "input").sum(1).expand(40, 33)])
    assert_all_close([module.weight.main_grad], [first * 2])


@pytest.mark.parametrize("as_parameter", [True, False])
@pytest.mark.parametrize("recipe", RECIPES)
def test_scaling_tensors_as_input_and_weight(te, recipe, as_parameter):
    module = make(te, "LayerNormLinear")
    # These are normal numbers under both its own scale, which TE 1.x's casts use, and TE's.
    module.weight.data += module.weight.sign() * 0.02
    x, weight = (
        cast(value, Dtypes.kfloat16).requires_grad_()
        for value in (torch.randn(9, 33), module.weight)
    )
    plain, plain_x = copy.deepcopy(module), x.float().requires_grad_()
    plain.weight.data = weight.float()
    del module.weight
    module.weight = ScalingParameter(weight) if as_parameter else weight
    with autocast(te, recipe):
        results = module(x), plain(plain_x)
    sum(results).square().sum().backward()
    assert_same(*results)
    assert_same(x.grad, plain_x.grad)
    expected = mx.quantize(plain.weight.grad, "e4m3") if as_parameter else plain.weight.grad
    assert_same(module.weight.grad.float(), expected.float())
