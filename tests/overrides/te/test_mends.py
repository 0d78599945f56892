"""What TE's own Python would get wrong."""

import copy
import pickle

import pytest
import torch

from te_overlay import mx
from tests.helpers import needs_no_gpu, needs_te, relative_error
from tests.overrides.te.reference import (
    IS_TE2,
    RECIPES,
    ReferenceLinear,
    assert_all_close,
    autocast,
    make,
    make_recipe,
    with_gradients,
)

pytestmark = [
    pytest.mark.te,
    needs_te(),
    needs_no_gpu,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def quantized_linear(te, recipe):
    with te.quantized_model_init(recipe=make_recipe(recipe)) if IS_TE2 else te.fp8_model_init():
        return te.Linear(32, 32, params_dtype=torch.bfloat16)


@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_input_gradients_follow_the_weights_that_fused_adam_wrote(te, recipe):
    layer = quantized_linear(te, recipe)
    optimizer = te.optimizers.FusedAdam(layer.parameters(), lr=0.01, master_weights=True)
    for _ in range(4):
        x, gradient = torch.randn(2, 16, 32).bfloat16()
        with autocast(te, recipe):
            y = layer(x.requires_grad_())
        y.backward(gradient)
        assert relative_error(x.grad, gradient.float() @ layer.weight.float()) < 0.1
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.skipif(not IS_TE2, reason="TE 1 has no remainders")
@pytest.mark.parametrize("recipe", RECIPES)
def test_quantized_weights_have_no_remainders(te, recipe):
    layer = quantized_linear(te, recipe)
    optimizer = te.optimizers.FusedAdam(
        layer.parameters(), master_weights=True, store_param_remainders=True
    )
    with pytest.raises(ValueError, match="store_param_remainders"):
        optimizer.step()


def test_fused_adam_refuses_the_fp8_weights_that_it_would_skip(te):
    layer = quantized_linear(te, "delayed")
    with pytest.raises(ValueError, match="master_weights=True"):
        te.optimizers.FusedAdam(layer.parameters()).step()
    layer.weight.requires_grad_(False)
    layer.bias.grad = torch.ones_like(layer.bias)
    te.optimizers.FusedAdam(layer.parameters(), lr=0.5).step()
    assert layer.bias.unique().tolist() == [-0.5]


@pytest.mark.skipif(IS_TE2, reason="TE 2 has no such override")
@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "LayerNormMLP"])
def test_an_unquantized_weight_gradient(te, kind):
    def gradients(recipe, **options):
        torch.manual_seed(0)
        module, x = make(te, kind, **options), torch.randn(19, 33, requires_grad=True)
        with autocast(te, recipe):
            return with_gradients(module(x), x, module)

    recipe = make_recipe("delayed", override_linear_precision=(False, False, True))
    options = {"activation": "swiglu"} if kind == "LayerNormMLP" else {}
    assert_all_close(gradients(recipe, **options), gradients(None, **options), 0.12)
    if options:
        with pytest.raises(NotImplementedError, match="GELU"):
            gradients(recipe)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_without_gradients_leaves_nothing_behind(te, is_reentrant):
    def gradients(run):
        torch.manual_seed(0)
        layer, recipe, results = te.Linear(8, 6), make_recipe("delayed", amax_history_len=1), []
        for step, size in enumerate((1, 1, 1, 8, 8, 8)):
            with torch.set_grad_enabled(step != 1), autocast(te, recipe):
                y = run(layer, torch.randn(5, 8, requires_grad=True) * size)
            if y.requires_grad:
                y.sum().backward()
            results += [y, layer.weight.grad.clone()]
        return results

    found = gradients(lambda layer, x: te.checkpoint(layer, x, use_reentrant=is_reentrant))
    assert_all_close(found, gradients(lambda layer, x: layer(x)), 0)


@needs_te(2)
@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize("shape", [(160, 96), (17, 48), (30, 34), (19, 33)])
def test_nvfp4_columns_made_from_square_rows(te, shape, is_swizzled):
    if not hasattr(te.NVFP4TensorStorage, "_create_columnwise"):
        pytest.skip("this release makes none")
    quantizer = te.NVFP4Quantizer(with_2d_quantization=True)
    quantizer.optimize_for_gemm = is_swizzled
    x = torch.randn(shape) * torch.logspace(-2, 2, shape[1])
    made, expected = quantizer(x), quantizer(x)
    made.update_usage(rowwise_usage=True, columnwise_usage=False)
    made.update_usage(rowwise_usage=True, columnwise_usage=True)
    assert torch.equal(made._columnwise_data, expected._columnwise_data)
    assert torch.equal(made.dequantize(), expected.dequantize())
    scales = [each._columnwise_scale_inv for each in (made, expected)]
    scales = [mx.unswizzle(each, each.shape) if is_swizzled else each for each in scales]
    assert torch.equal(*(each[: shape[1]] for each in scales))


@needs_te(2)
@pytest.mark.parametrize("kind", ["module", "operation", "chain"])
@pytest.mark.parametrize("way", ["deep", "shallow", "pickled"])
def test_a_copys_delayed_scales_keep_adapting(te, kind, way):
    if (kind, way) == ("module", "pickled"):
        pytest.skip("TE's modules cannot be pickled")

    def outputs(duplicate):
        torch.manual_seed(0)
        te.fp8.FP8GlobalStateManager.reset()
        layer = (te if kind == "module" else te.ops).Linear(8, 6)
        layer = te.ops.Sequential(layer) if kind == "chain" else layer
        recipe, results = make_recipe("delayed", amax_history_len=3), []
        for size in (1, 100, 100, 0.01, 0.01, 0.01, 0.01, 0.01):
            x = torch.randn(5, 8, requires_grad=True)
            with autocast(te, recipe):
                y = layer(x * size)
            results += [y, *torch.autograd.grad(y.square().sum(), x)]
            layer = duplicate(layer) if size == 1 else layer
        return results

    ways = {"deep": copy.deepcopy, "shallow": copy.copy}
    duplicate = ways.get(way, lambda layer: pickle.loads(pickle.dumps(layer)))
    assert_all_close(outputs(duplicate), outputs(lambda layer: layer), 0)


@pytest.mark.skipif(not IS_TE2, reason="TE 1 packs no sequences without a GPU")
def test_padding_between_packed_sequences_is_refused(te):
    attention = te.DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding")
    real, padded = torch.tensor([[0, 2, 5], [0, 4, 8]]).int()
    with pytest.raises(NotImplementedError, match="padding between"):
        attention(
            *torch.randn(3, 8, 2, 8), cu_seqlens_q=real, cu_seqlens_kv=real, max_seqlen_q=4,
            max_seqlen_kv=4, cu_seqlens_q_padded=padded, cu_seqlens_kv_padded=padded,
        )  # fmt: skip


@pytest.mark.skipif(IS_TE2, reason="TE 2 gets it right")
def test_a_window_under_a_padding_mask_is_refused(te):
    attention = te.DotProductAttention(2, 8, attn_mask_type="padding_causal", window_size=(1, 0))
    with pytest.raises(NotImplementedError, match="sliding window"):
        attention(*torch.randn(3, 5, 1, 2, 8), attention_mask=torch.zeros(1, 1, 1, 5).bool())


def test_fused_sgd_refuses_the_weights_that_it_would_skip(te):
    layer = te.Linear(8, 8, params_dtype=torch.bfloat16)
    layer(torch.ones(2, 8).bfloat16()).sum().backward()
    with pytest.raises(TypeError, match="bfloat16"):
        te.optimizers.FusedSGD(layer.parameters(), lr=0.1).step()


@needs_te(2)
@pytest.mark.parametrize("recipe", ["current", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_operations_are_recomputed_under_the_recipe(te, recipe, is_reentrant):
    chain = te.ops.Sequential(te.ops.Linear(33, 40), te.ops.GELU(), te.ops.Linear(40, 8))
    first, second = (each.requires_grad_() for each in torch.randn(19, 33).repeat(2, 1, 1))
    for run in (
        lambda: chain(first),
        lambda: te.checkpoint(chain, second, use_reentrant=is_reentrant),
    ):
        with autocast(te, recipe):
            result = run()
        result.square().sum().backward()
    assert torch.equal(first.grad, second.grad)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("is_first", [None, True])
@pytest.mark.parametrize("unneeded", ["input", "weights", "high_precision", "dequantized"])
def test_a_checkpoint_saves_the_same_in_both_passes(te, recipe, is_first, unneeded):
    options = {} if unneeded in ("input", "weights") else {"backward_override": unneeded}
    if options and (recipe == "delayed" or not hasattr(make_recipe(recipe), "backward_override")):
        pytest.skip("this recipe cannot override the backward pass")

    def gradients(run):
        torch.manual_seed(0)
        layers = torch.nn.ModuleList([te.Linear(33, 40), te.GroupedLinear(2, 33, 40)])
        layers.requires_grad_(unneeded != "weights")
        x = torch.randn(19, 33, requires_grad=unneeded != "input")
        with autocast(te, make_recipe(recipe, **options)):
            y = run(
                lambda x: (
                    layers[0](x, is_first_microbatch=is_first)
                    * layers[1](x, [7, 12], is_first_microbatch=is_first)
                ),
                x,
            )
        return torch.autograd.grad(
            y.sum(), [t for t in (x, *layers.parameters()) if t.requires_grad]
        )

    found = gradients(lambda body, x: te.checkpoint(body, x, use_reentrant=False))
    torch.testing.assert_close(found, gradients(lambda body, x: body(x)), rtol=0, atol=0)


@needs_te(2)
@pytest.mark.parametrize("sizes", [[32, 32, 32, 32], [5, 0, 37, 9]])
def test_the_grouped_operation_gives_each_expert_the_right_quantizers(te, sizes):
    if not hasattr(te.ops, "GroupedLinear"):
        pytest.skip("this release lacks it")
    module = te.ops.GroupedLinear(4, 64, 48, bias=False)
    x = torch.randn(sum(sizes), 64, requires_grad=True)
    with autocast(te, "nvfp4"):
        result = module(x, torch.tensor(sizes))
    pairs = zip(x.split(sizes), module.parameters(), strict=True)
    expected = torch.cat([ReferenceLinear.apply(part, weight, "nvfp4") for part, weight in pairs])
    assert_all_close(with_gradients(result, x, module), with_gradients(expected, x, module))


@needs_te(2)
def test_a_gemm_refuses_a_hadamard_transform_on_one_side(te):
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    x = torch.randn(32, 32)
    a, b = (te.NVFP4Quantizer(with_rht=on, with_post_rht_amax=on)(x) for on in (False, True))
    with pytest.raises(ValueError, match="Hadamard"):
        general_gemm(a, b, out_dtype=torch.float32, layout="NT")


@needs_te(2)
def test_splits_must_cover_every_token(te):
    with autocast(te, "mxfp8"), pytest.raises(ValueError, match=r"first axis of shape \(10, "):
        te.GroupedLinear(3, 32, 32)(torch.randn(10, 32), [3, 3, 3])
