"""TE takes other paths where a gradient is not needed. They must give the same numbers."""

import pytest
import torch

from tests.helpers import needs_no_gpu, needs_te
from tests.overrides.te.reference import KINDS, RECIPES, assert_all_close, autocast

pytestmark = [
    pytest.mark.te,
    needs_te(),
    needs_no_gpu,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

SPLITS = [7, 0, 11, 1]
FROZEN = {
    "input": lambda name: name == "input",
    "weights": lambda name: "weight" in name,
    "biases": lambda name: "bias" in name,
    "parameters": lambda name: name != "input",
    "all but biases": lambda name: "bias" not in name,
    "all but weights": lambda name: "weight" not in name,
    "first weight": lambda name: name in ("weight0", "fc1_weight"),
    "last weight": lambda name: name in ("weight3", "fc2_weight"),
    "everything": lambda name: True,
}


def three_steps(te, kind, recipe, is_frozen=lambda name: False, **options):
    """The output and the gradients of each, by name. After the first, no delayed scale is 1."""
    torch.manual_seed(0)
    te.fp8.FP8GlobalStateManager.reset()
    is_grouped = kind == "GroupedLinear"
    module = getattr(te, kind)(*[len(SPLITS)] * is_grouped, 33, 40, **options)
    x = torch.randn(19, 33) * torch.logspace(-2, 2, 19)[:, None]
    tensors = {"input": x, **dict(module.named_parameters())}
    for name, tensor in tensors.items():
        tensor.requires_grad_(not is_frozen(name))
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    upstream, results = torch.randn(19, 33 if kind == "LayerNormMLP" else 40), []
    for _ in range(3):
        with autocast(te, recipe):
            y = module(x, *[SPLITS] * is_grouped)
        if options.get("return_bias"):
            y, bias = y
            y = y + (sum(bias) if is_grouped else bias) * 3
        if trained:
            y.backward(upstream)
        results.append({"output": y, **{name: x.grad.clone() for name, x in trained.items()}})
    return results


def check_against_unfrozen(te, kind, recipe, frozen, **options):
    found = three_steps(te, kind, recipe, FROZEN[frozen], **options)
    for part, whole in zip(found, three_steps(te, kind, recipe, **options), strict=True):
        assert_all_close(part.values(), map(whole.get, part))


@pytest.mark.parametrize("frozen", FROZEN)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", [*KINDS, "GroupedLinear"])
def test_freezing_changes_no_other_result(te, kind, recipe, frozen):
    skips_biases = recipe is None and frozen in ("weights", "all but biases")
    if kind == "GroupedLinear" and (skips_biases or frozen == "first weight"):
        with pytest.raises(NotImplementedError, match="weight0 is frozen"):
            three_steps(te, kind, recipe, FROZEN[frozen])
    else:
        check_against_unfrozen(te, kind, recipe, frozen)


@pytest.mark.parametrize("recipe", RECIPES[:2])
@pytest.mark.parametrize("kind", [*KINDS, "GroupedLinear"])
def test_a_returned_bias_gets_only_the_callers_gradient(te, kind, recipe):
    check_against_unfrozen(te, kind, recipe, "weights", return_bias=True)


@pytest.mark.parametrize("recipe", RECIPES[:2])
@pytest.mark.parametrize("activation", ["relu", "swiglu"])
def test_both_biases_of_a_frozen_mlp(te, activation, recipe):
    check_against_unfrozen(te, "LayerNormMLP", recipe, "all but biases", activation=activation)


@pytest.mark.parametrize("shape", [(0, 33), (33,), (2, 5, 33)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bias_of_a_frozen_weight_sums_over_all_tokens(te, shape, dtype):
    module = te.Linear(33, 40, params_dtype=dtype)
    module.weight.requires_grad_(False)
    upstream = torch.randint(-8, 8, (*shape[:-1], 40)).to(dtype)
    module(torch.randn(shape, dtype=dtype)).backward(upstream)
    assert torch.equal(module.bias.grad, upstream.view(-1, 40).double().sum(0).to(dtype))
