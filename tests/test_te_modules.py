"""Unchanged TE modules, against a linear layer that is written here, on ml_dtypes."""

import contextlib
import copy
import functools
import io
import itertools
import math
import warnings
from unittest import mock

import pytest
import torch
from torch.nn import functional

import te_overlay
from te_overlay import Dtypes, cast
from te_overlay.overrides.modules import host, routing
from te_overlay.training.scaled import ScalingParameter
from tests import reference
from tests.helpers import TE_VERSION, assert_same, needs_te

pytestmark = [pytest.mark.te, needs_te(), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

IS_TE2 = bool(TE_VERSION) and TE_VERSION[0] > 1
RECIPES = [None, "delayed", *(["current", "mxfp8", "nvfp4"] if IS_TE2 else [])]
KINDS = ["Linear", "LayerNormLinear", "LayerNormMLP"]


@pytest.fixture
def te(monkeypatch):
    import transformer_engine.pytorch as te

    # TE 2.21 unpickles delayed scaling's state only when it is told to.
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    host.host().manager.reset()
    return te


def make_recipe(name, **options):
    from transformer_engine.common import recipe

    if name == "nvfp4":
        return recipe.NVFP4BlockScaling(**{"disable_stochastic_rounding": True, **options})
    kinds = {
        "delayed": "DelayedScaling",
        "current": "Float8CurrentScaling",
        "mxfp8": "MXFP8BlockScaling",
    }
    return name and getattr(recipe, kinds[name])(**options)


def autocast(te, recipe):
    recipe = make_recipe(recipe) if isinstance(recipe, str) else recipe
    return te.fp8_autocast(enabled=recipe is not None, fp8_recipe=recipe)


def make(te, kind, inputs=33, outputs=40, device="cpu", **options):
    module = getattr(te, kind)(inputs, outputs, device=device, **options)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 2 else 1))
    return module


def hadamard(x):
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1.0])
    matrix = torch.tensor([[1.0, 1], [1, -1]])
    matrix = torch.kron(torch.kron(matrix, matrix), torch.kron(matrix, matrix))
    x = functional.pad(x, (0, -x.shape[1] % 16))
    return (x.reshape(-1, 16) @ (signs[:, None] * matrix / 4)).view(x.shape)


def quantized(x, recipe, role, in_weight_gradient=False):
    """The values that a GEMM sees, when it sums along the rows of `x`."""
    fp8 = "e5m2" if role == "gradient" else "e4m3"
    if recipe is None or x.numel() == 0:
        return x.double()
    if recipe == "mxfp8":
        return reference.mx_quantize(x, "e4m3")[2]
    if recipe == "nvfp4":
        x = hadamard(x) if in_weight_gradient else x
        padded = functional.pad(x, (0, -x.shape[1] % 16, 0, -x.shape[0] % 16)).contiguous()
        return reference.nvfp4_quantize(padded, role == "weight")[2][
            : len(x), : x.shape[1]
        ].double()
    scale = (
        1.0
        if recipe == "delayed"
        else (torch.tensor(reference.largest(fp8)) / x.abs().max()).item()
    )
    return reference.decode(reference.encode(x, fp8, scale), fp8).double() / scale


class ReferenceLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.saved = (x, weight, recipe)
        return (quantized(x, recipe, "input") @ quantized(weight, recipe, "weight").t()).float()

    @staticmethod
    def backward(ctx, upstream):
        x, weight, recipe = ctx.saved
        for_input = (
            quantized(upstream, recipe, "gradient") @ quantized(weight.t(), recipe, "weight").t()
        )
        for_weight = (
            quantized(upstream.t(), recipe, "gradient", True)
            @ quantized(x.t(), recipe, "input", True).t()
        )
        return for_input.float(), for_weight.float(), None


def reference_forward(
    module, x, recipe, activation=lambda x: functional.gelu(x, approximate="tanh")
):
    def linear(x, weight, bias):
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        return ReferenceLinear.apply(rows, weight, recipe).view(*x.shape[:-1], len(weight)) + (
            bias if bias.numel() else 0
        )

    if hasattr(module, "eps"):
        gamma = module.layer_norm_weight + module.zero_centered_gamma
        if module.layer_norm_bias is None:
            x = functional.rms_norm(x, gamma.shape, gamma, module.eps)
        else:
            x = functional.layer_norm(x, gamma.shape, gamma, module.layer_norm_bias, module.eps)
    if hasattr(module, "fc1_weight"):
        return linear(
            activation(linear(x, module.fc1_weight, module.fc1_bias)),
            module.fc2_weight,
            module.fc2_bias,
        )
    weight, bias = (
        torch.cat([getattr(module, n) for n in names])
        for names in (module.weight_names, module.bias_names)
    )
    return linear(x, weight, bias)


def with_gradients(result, x, module):
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    return [result, *torch.autograd.grad(result, [x, *module.parameters()], upstream)]


def assert_all_close(actuals, expecteds, tolerance=1e-5):
    """By norm: a sum that differs in its last bit can move a later element to another code."""
    for actual, expected in zip(actuals, expecteds, strict=True):
        assert actual.shape == expected.shape
        assert (
            actual.float().cpu() - expected.float().cpu()
        ).norm() <= tolerance * expected.float().norm()


def check_against_reference(te, module, shape, recipe, **options):
    x = torch.randn(shape, requires_grad=True)
    with autocast(te, recipe):
        result = module(x)
    expected = with_gradients(reference_forward(module, x, recipe, **options), x, module)
    tolerance = 2e-3 if recipe and hasattr(module, "fc1_weight") else 1e-5
    assert_all_close(with_gradients(result, x, module), expected, tolerance)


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


def gated(function):
    return lambda x: function(x[..., :40]) * x[..., 40:]


def quick_gelu(x):
    return x / (1 + torch.exp(-1.702 * x))


def tanh_gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "gelu": tanh_gelu,
    "qgelu": quick_gelu,
    "relu": lambda x: x * (x > 0),
    "srelu": lambda x: x * x * (x > 0),
    "geglu": gated(tanh_gelu),
    "reglu": gated(lambda x: x * (x > 0)),
    "swiglu": gated(lambda x: x * x.sigmoid()),
}
if IS_TE2:
    ACTIVATIONS |= {
        "silu": lambda x: x * x.sigmoid(),
        "qgeglu": gated(quick_gelu),
        "sreglu": gated(lambda x: x * x * (x > 0)),
        "clamped_swiglu": lambda x: (
            quick_gelu(x[..., :40].clamp(max=0.5)) * (x[..., 40:].clamp(-0.5, 0.5) + 1)
        ),
    }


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
    with torch.no_grad(), torch.autocast("cpu"):
        results = module(x)
    assert [result.dtype for result in results] == [torch.bfloat16] * 3
    normalized = functional.layer_norm(x, (33,), module.layer_norm_weight, module.layer_norm_bias)
    assert_all_close(
        [results[0] + results[1], results[2]],
        [reference_forward(module, x, None), normalized],
        0.02,
    )
    with pytest.raises(TypeError, match=r"outside torch\.autocast"):
        module(x.bfloat16())


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_only_quantized_activations_are_saved(te, recipe):
    module, saved = make(te, "Linear", 64, 64), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        autocast(te, recipe),
    ):
        module(torch.randn(128, 64, requires_grad=True))
    assert 0.5 < sum(t.nbytes for t in saved) / (192 * 64) < 1.05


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
    assert_all_close(*([p.grad for p in module.parameters()] for module in (recomputed, plain)), 0)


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
    expected = cast(plain.weight.grad, Dtypes.kfloat8_e4m3) if as_parameter else plain.weight.grad
    assert_same(module.weight.grad.float(), expected.float())


def test_what_our_route_cannot_do_is_named(te):
    x = torch.randn(4, 32)
    with pytest.raises(NotImplementedError, match="tensor parallelism"):
        te.Linear(32, 32, tp_size=2, parallel_mode="column", device="cpu")(x)
    with pytest.raises(NotImplementedError, match="fp8_output"):
        te.Linear(32, 32, device="cpu")(x, fp8_output=True)
    module = te.Linear(32, 32, device="cpu")
    module.ub_overlap_ag = True
    with pytest.raises(NotImplementedError, match="ub_overlap_ag"):
        module(x)
    with pytest.raises(ValueError, match="takes 32 features"):
        te.Linear(32, 32, device="cpu")(x[:, 1:])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tes_defaults_and_refusals_stay(te):
    with te.fp8_autocast():
        assert type(host.host().recipe()).__name__ == "DelayedScaling"
        assert not host.host().manager.is_fp8_available()[0]
        with pytest.raises(RuntimeError, match="GroupedLinear cannot run under DelayedScaling"):
            te.GroupedLinear(2, 32, 32, device="cpu")(torch.ones(32, 32), [16, 16])
        with pytest.raises(RuntimeError, match=r"pytorch\.ops cannot run"):
            te.ops.Identity()(torch.ones(32, 32))

    te_overlay.allow_emulation(False)
    try:
        with pytest.raises(te_overlay.EmulationError, match="there is no GPU"), te.fp8_autocast():
            pass
        assert host.host().recipe() is None
        with pytest.raises(te_overlay.EmulationError, match="no CPU kernels"):
            te.Linear(4, 4, device="cpu")(torch.ones(4))
    finally:
        te_overlay.allow_emulation(True)


@contextlib.contextmanager
def pretending_te_runs_it():
    """CPU tensors claim to be on a GPU that has every recipe."""
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(host.host(), "refusal", lambda recipe: None),
    ):
        yield


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", KINDS)
def test_padded_tokens_change_no_result_gradient_or_scale(te, kind, recipe):
    """The reference stands in for TE's kernels, and refuses what they would refuse."""
    if recipe == "nvfp4" and kind != "Linear":
        pytest.skip("this takes our own route")
    seen = []

    def te_forward(module, inp, is_first_microbatch=None):
        seen.append(inp)
        assert (
            type(module._parameters[module.weight_names[0] if kind != KINDS[2] else "fc1_weight"])
            is torch.nn.Parameter
        )
        return reference_forward(module, inp, recipe)

    module = make(te, kind, 64, 32)
    if kind != "Linear":
        module.layer_norm_bias.data[0], module.layer_norm_weight.data[0] = 30, 0.5
    x, aligned = torch.randn(3, 7, 64, requires_grad=True), torch.randn(64, 64)
    x.data[..., 0] = -9  # No real row comes as far as beta.
    with autocast(te, recipe), pretending_te_runs_it():
        forward = routing.wrap_forward(te_forward)
        result = forward(module, x)
        forward(module, aligned, True)
    assert seen[0].shape[:-1].numel() == (32 if recipe else 21) and seen[1] is aligned
    assert_all_close(
        with_gradients(result, x, module),
        with_gradients(reference_forward(module, x, recipe), x, module),
    )


@pytest.mark.parametrize("zero_centered", [False, True])
def test_norms_on_the_cpu(te, zero_centered):
    x = torch.randn(5, 33)
    options = {"device": "cpu", "zero_centered_gamma": zero_centered}
    layer, rms = te.LayerNorm(33, **options), te.RMSNorm(33, **options)
    torch.testing.assert_close(
        layer(x), (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt()
    )
    torch.testing.assert_close(rms(x), x / (x.square().mean(1, True) + 1e-5).sqrt())
    layer.load_state_dict(layer.state_dict())


@pytest.mark.parametrize(
    ("mask_type", "window"),
    [("causal", None), ("no_mask", None), ("padding_causal", None), ("causal", (2, 0))],
)
def test_attention_on_the_cpu(te, mask_type, window):
    query, key, value = torch.randn(7, 2, 4, 8), torch.randn(7, 2, 2, 8), torch.randn(7, 2, 2, 8)
    lengths = (7, 4) if "padding" in mask_type else (7, 7)
    padding = (torch.arange(7) >= torch.tensor(lengths)[:, None])[:, None, None]
    attention = te.DotProductAttention(
        4, 8, num_gqa_groups=2, attn_mask_type=mask_type, window_size=window
    )
    result = attention(query, key, value, padding if "padding" in mask_type else None).view(
        7, 2, 4, 8
    )
    for batch, head in itertools.product(range(2), range(4)):
        for at in range(lengths[batch]):
            keys = slice(max(at - 2, 0) if window else 0, at + 1 if "causal" in mask_type else 7)
            weights = (key[keys, batch, head // 2] @ query[at, batch, head] / 8**0.5).softmax(0)
            torch.testing.assert_close(
                result[at, batch, head], weights @ value[keys, batch, head // 2]
            )
    with pytest.raises(NotImplementedError, match="alibi"):
        attention(query, key, value, core_attention_bias_type="alibi")


@pytest.mark.parametrize("recipe", RECIPES[-2:])
def test_a_transformer_layer_on_the_cpu(te, recipe):
    layer = te.TransformerLayer(40, 72, 4, hidden_dropout=0, attention_dropout=0, device="cpu")
    x, angles = torch.randn(7, 2, 40, requires_grad=True), torch.randn(7, 1, 1, 10)
    with torch.compiler.set_stance("force_eager"):
        exact = layer(x, rotary_pos_emb=angles)
        with autocast(te, recipe):
            result = layer(x, rotary_pos_emb=angles)
    assert (recipe is None) == torch.equal(result, exact)
    assert_all_close([result - x], [exact - x], 0.3)
    assert all(gradient.isfinite().all() for gradient in with_gradients(result, x, layer))
    assert not torch.autograd.grad(exact[3].sum(), x)[0][4:].any(), "it must be causal"


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 5743, 1, 0])
@pytest.mark.parametrize("features", [64, 33])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_agrees_with_the_cpu(te, kind, recipe, features, tokens):
    """On the GPU this is TE's own route wherever TE has one, with or without padding."""
    dtype = torch.bfloat16
    on_cpu, results = make(te, kind, features, 96, params_dtype=dtype), []
    x = torch.randn(tokens, features, dtype=dtype)
    for module, inp in ((copy.deepcopy(on_cpu).cuda(), x.cuda()), (on_cpu, x)):
        for _ in range(2):
            with autocast(te, recipe):
                result = module(inp.requires_grad_())
            outcome = with_gradients(result, inp, module)
        results.append(
            outcome
            + (
                [module.fp8_meta[key].scale for key in ("scaling_fwd", "scaling_bwd")]
                if recipe == "delayed"
                else []
            )
        )
    assert_all_close(*results, 0.15 if recipe == "nvfp4" else 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES[:3])
@pytest.mark.parametrize("kind", KINDS)
def test_aligned_calls_give_tes_own_bytes(te, kind, recipe):
    if recipe and host.host().refusal(make_recipe(recipe)):
        pytest.skip("TE cannot run this recipe on this GPU")
    module, x = (
        make(te, kind, 128, 256, "cuda", params_dtype=torch.bfloat16),
        torch.randn(64, 128).to("cuda", torch.bfloat16),
    )

    def run(module):
        with autocast(te, recipe):
            result = module(x.requires_grad_())
        return with_gradients(result, x, module)

    twin = copy.deepcopy(module)
    patched = run(module)
    te_overlay.uninstall()
    try:
        assert_all_close(patched, run(twin), 0)
    finally:
        te_overlay.install()
