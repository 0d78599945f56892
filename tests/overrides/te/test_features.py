"""What TE's own modules can do once they have kernels."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist

import te_overlay
from tests.helpers import TE_VERSION, needs_no_gpu, needs_te
from tests.overrides.te.reference import (
    KINDS,
    RECIPES,
    ReferenceLinear,
    assert_all_close,
    autocast,
    make,
    make_recipe,
    with_gradients,
)
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.te, needs_te(), needs_no_gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")
]  # fmt: skip


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("features", [34, 33])
def test_ragged_and_empty_experts(te, recipe, features):
    module, sizes = te.GroupedLinear(4, features, features + 36, bias=False), [20, 0, 150, 1]
    x = torch.randn(sum(sizes), features, requires_grad=True)
    with autocast(te, recipe):
        result = module(x, sizes)
    weights = [p for p in module.parameters() if p.ndim == 2]
    pairs = zip(x.split(sizes), weights, strict=True)
    expected = torch.cat([ReferenceLinear.apply(part, weight, recipe) for part, weight in pairs])
    assert_all_close(with_gradients(result, x, module), with_gradients(expected, x, module))


@needs_te(2)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(19, 34), (3, 5, 33)])
def test_fusible_operations_equal_the_module(te, recipe, shape):
    if recipe == "fp8_blocks" and TE_VERSION < (2, 19):
        pytest.skip("this release's operations refuse it")
    features = shape[-1]
    module, x = make(te, "LayerNormMLP", features), torch.randn(shape, requires_grad=True)
    for bias in (module.fc1_bias, module.fc2_bias):
        bias.data = bias.bfloat16().float()  # Only the module rounds it.
    width = len(module.fc1_weight)
    chain = te.ops.Sequential(
        te.ops.LayerNorm(features),
        te.ops.Linear(features, width),
        te.ops.GELU(),
        te.ops.Linear(width, features),
    )
    for ours, theirs in zip(chain.parameters(), module.parameters(), strict=True):
        ours.data.copy_(theirs)
    with autocast(te, recipe):
        results = [(layer(x), layer) for layer in (chain, module)]
    assert_all_close(*(with_gradients(y, x, layer) for y, layer in results), 2e-3)


@needs_te(2)
@pytest.mark.parametrize("recipe", RECIPES[2:])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (33, 17)])
def test_quantized_model_init(te, recipe, inputs, outputs):
    with te.quantized_model_init(recipe=make_recipe(recipe), preserve_high_precision_init_val=True):
        module = te.Linear(inputs, outputs)
    twin, x = te.Linear(inputs, outputs), torch.randn(21, inputs, requires_grad=True)
    twin.weight.data.copy_(module.weight.get_high_precision_init_val())
    assert isinstance(module.weight, te.QuantizedTensor)
    assert module.weight.shape == module.weight.detach().clone().size() == (outputs, inputs)
    with autocast(te, recipe):
        assert_all_close(*(with_gradients(layer(x), x, layer) for layer in (module, twin)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(2, 0, 33), (0, 3, 33)])
def test_an_empty_batch_of_sequences(te, kind, shape):
    module, x = make(te, kind), torch.randn(shape, requires_grad=True)
    with autocast(te, "delayed"):
        result, of_input, *of_parameters = with_gradients(module(x), x, module)
    assert result.shape[:-1] == shape[:-1] and of_input.shape == shape
    assert not any(each.any() for each in of_parameters)


def test_graphed_callables_run_eagerly(te):
    module, x = te.Linear(32, 16), torch.randn(8, 32)
    assert torch.equal(te.make_graphed_callables(module, (x,))(x), x @ module.weight.t())


@needs_te(2)
@pytest.mark.parametrize("kind", KINDS)
def test_delayed_scaling_casts_a_norms_float32_result(te, kind):
    if kind == "Linear":
        pytest.skip("it has no norm")
    module = make(te, kind, 64, params_dtype=torch.bfloat16)
    x, bias = torch.randn(8, 64).bfloat16(), module.layer_norm_bias.float()
    with torch.no_grad(), autocast(te, "delayed"):
        module(x)
    exact = torch.nn.functional.layer_norm(x.float(), (64,), module.layer_norm_weight.float(), bias)
    amax = module.fp8_meta["scaling_fwd"].amax_history[0, 0]
    assert (
        amax.item() == pytest.approx(exact.abs().max().item(), rel=1e-6) and amax != amax.bfloat16()
    )


@pytest.mark.skipif((TE_VERSION or (0,)) < (2, 21), reason="needs TE 2.21")
@pytest.mark.parametrize("kind", KINDS)
def test_mxfp8_with_square_weight_blocks_serves_both_directions(te, kind):
    from transformer_engine.common.recipe import MXFP8BlockScaling

    module = make(te, kind, 64, 96)
    with te.autocast(recipe=MXFP8BlockScaling(enable_2d_quantization=True)):
        module(torch.randn(8, 64, requires_grad=True), is_first_microbatch=True)
    for weight in module._fp8_workspaces.values():
        rows, columns = (
            te_overlay.from_te(weight, columnwise=c).dequantize() for c in (False, True)
        )
        assert torch.equal(rows, columns)


@pytest.mark.skipif((TE_VERSION or (0,)) < (2, 21), reason="needs TE 2.21")
@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_tes_autocast_compiles_whole(te, recipe):
    used = make_recipe(recipe)

    def job(x):
        with te.autocast(recipe=used):
            return x + te.fp8.FP8GlobalStateManager.is_fp8_enabled()

    torch.compiler.reset()
    assert torch.compile(job, fullgraph=True, backend="aot_eager")(torch.ones(1)).item() == 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_converted_layers_follow_their_twins(te, recipe):
    """The attention's three weights are one matrix to TE."""
    plain = te.TransformerLayer(32, 48, 4, hidden_dropout=0, attention_dropout=0)
    model, _ = te_overlay.initialize(copy.deepcopy(plain), use_te=True)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        theirs.data.copy_(ours)
    x = torch.randn(5, 2, 32, requires_grad=True)
    with autocast(te, recipe), torch.compiler.set_stance("force_eager"):
        results = [(layer(x), layer) for layer in (model, plain)]
        # TE 1.x's casts give a ScalingTensor a scale of its own.
        tolerance = 0.15 if recipe and TE_VERSION < (2, 0) else 1e-5
        outcomes = (
            [each for each in with_gradients(y, x, layer) if each.ndim > 1] for y, layer in results
        )
        assert_all_close(*outcomes, tolerance)


@on_ranks(2)
@pytest.mark.parametrize("tokens", [24, 64])
@pytest.mark.parametrize("is_sequence_parallel", [False, True])
def test_tensor_and_sequence_parallelism_match_one_process(tokens, is_sequence_parallel):
    import transformer_engine.pytorch as te

    rank, axes = dist.get_rank(), {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}
    rows = slice(rank * tokens, (rank + 1) * tokens) if is_sequence_parallel else slice(None)
    # Each rank has scales of its own under the others, unless a shard is made of whole blocks.
    for recipe, tolerance in zip(RECIPES, (1e-5, 1e-5, 0.1, 1e-5, 1e-5, 0.35), strict=False):
        if is_sequence_parallel and tokens % {"mxfp8": 32, "fp8_blocks": 128}.get(recipe, 1):
            tolerance = 0.06  # What is gathered is quantized again, in other blocks.
        torch.manual_seed(0)
        whole, x, upstream = te.LayerNormMLP(64, 256), *torch.randn(2, 2 * tokens, 64)
        options = {"set_parallel_mode": True, "sequence_parallel": is_sequence_parallel}
        part = te.LayerNormMLP(64, 256, tp_group=dist.group.WORLD, tp_size=2, **options)

        def share(name, tensor):
            return tensor.chunk(2, axes[name])[rank] if name in axes else tensor

        for name, param in part.named_parameters():
            param.data.copy_(share(name, whole.get_parameter(name)))
        results = []
        for module, own in ((part, rows), (whole, slice(None))):
            inp = x[own].clone().requires_grad_()
            with autocast(te, recipe):
                result = module(inp)
            result.backward(upstream[own])
            results.append([result, inp.grad])
        actual = [*results[0], *(part.get_parameter(name).grad for name in axes)]
        shares = (share(name, whole.get_parameter(name).grad) for name in axes)
        assert_all_close(actual, [*(each[rows] for each in results[1]), *shares], tolerance)


@needs_te(2)
@on_ranks(2)
@pytest.mark.parametrize("storage", ["plain", "converted", "current", "mxfp8"])
def test_fsdp2_matches_one_process(storage):
    import transformer_engine.pytorch as te
    from torch.distributed.fsdp import fully_shard

    if storage == "mxfp8" and TE_VERSION < (2, 16):
        return  # Its view(-1) is a plain tensor, and torch 2.11 then asks it for an address.
    recipe, models = "mxfp8" if storage in ("plain", "converted") else storage, []
    for _ in range(2):
        torch.manual_seed(0)
        with te.quantized_model_init(storage == recipe, make_recipe(recipe)):
            models.append(te.LayerNormMLP(256, 256))
    fully_shard(models[0], mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    for model in models if storage == "converted" else ():
        te_overlay.initialize(model, use_te=True)
    x, results = torch.randn(2, 32, 256), []
    for model, inp in zip(models, (x[dist.get_rank()], x), strict=True):
        with autocast(te, recipe):
            results.append(model(inp))
        (results[-1].square().sum() / len(inp.view(-1, 256))).backward()
    assert_all_close(
        [results[0]], [results[1][dist.get_rank()]], 0.07 if recipe == "current" else 1e-5
    )
    gradients = [p.grad.full_tensor() for p in models[0].parameters()]
    assert_all_close(
        gradients,
        [p.grad for p in models[1].parameters()],
        0.15 if storage in ("current", "converted") else 1e-5,
    )


@pytest.mark.slow
@needs_te(2)
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
@on_ranks(1)
def test_megatrons_gpt_trains_under_each_recipe():
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel()
    tokens = torch.randint(50, (2, 24))
    positions = torch.arange(24).expand(2, 24)
    recipes = [
        {"fp8": "hybrid", "fp8_recipe": name}
        for name in ("delayed", "tensorwise", "mxfp8", "blockwise")
    ]
    for options in ({}, *recipes, {"fp4": "e2m1"}):
        config = TransformerConfig(
            num_layers=2, hidden_size=64, num_attention_heads=4, use_cpu_initialization=True,
            hidden_dropout=0, attention_dropout=0, **options,
        )  # fmt: skip
        model = GPTModel(config, get_gpt_layer_with_transformer_engine_spec(), 50, 24)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
        for _ in range(12):
            optimizer.zero_grad()
            loss = model(tokens, positions, None, labels=tokens.roll(1, 1)).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < 0.7 * losses[0], (options, losses)
