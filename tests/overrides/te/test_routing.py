"""Which calls reach TE, which it does in part, and which are refused."""

import copy
import itertools
import json
from unittest import mock

import pytest
import torch

import te_overlay
from te_overlay.overrides.te.functions import activations, gemms, norms, quantization, routing
from te_overlay.overrides.te.functions.abilities import Cast, Product, refusal
from tests.helpers import needs_no_gpu, needs_te, run_python
from tests.overrides.te.reference import (
    KINDS,
    RECIPES,
    assert_all_close,
    autocast,
    make,
    reference_forward,
    with_gradients,
)

pytestmark = [pytest.mark.te, needs_te(), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

GENERATIONS = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)]
HOPPER, BLACKWELL = (9, 0), (10, 0)


@needs_te(2)
def test_the_decision_agrees_with_tes_own_gates():
    program = f"""
        import json
        from transformer_engine.pytorch import quantization as q
        names = dict(float8="fp8", mxfp8="mxfp8", nvfp4="nvfp4", fp8_blocks="fp8_block_scaling")
        for capability in {GENERATIONS}:
            q.get_device_compute_capability = lambda: capability
            checks = {{
                kind: getattr(q, f"_compute_{{name}}_support", None) or getattr(q, f"check_{{name}}_support").__wrapped__
                for kind, name in names.items()
            }}
            print(json.dumps({{kind: check()[0] for kind, check in checks.items()}}))
    """
    for capability, line in zip(GENERATIONS, run_python(program).stdout.splitlines(), strict=True):
        for kind, is_available in json.loads(line).items():
            products = [Product((kind, kind), 128, 128, 128, each) for each in ("TN", "NN", "NT")]
            reasons = [refusal(capability, call) for call in (Cast(kind, 128, 128), *products)]
            assert (not any(reasons)) == is_available, (capability, kind, reasons)


def quantizer_of(te, kind, **options):
    import transformer_engine_torch as tex

    e4m3 = tex.DType.kFloat8E4M3
    return {
        "float8": lambda: te.Float8Quantizer(torch.ones(1), torch.zeros(1), e4m3),
        "mxfp8": lambda: te.MXFP8Quantizer(e4m3),
        "nvfp4": lambda: te.NVFP4Quantizer(**options),
    }[kind]()


@needs_te(2)
def test_the_decision_agrees_with_tes_own_shape_checks(te):
    for rows, columns in itertools.product((8, 16, 24, 32, 33, 96), repeat=2):
        x = torch.empty(rows, columns)
        for kind in ("mxfp8", "nvfp4"):
            is_taken = refusal(BLACKWELL, Cast(kind, rows, columns)) is None
            assert is_taken == quantizer_of(te, kind).is_quantizable(x)
        is_taken = refusal(HOPPER, Product(("float8",) * 2, 8, columns, rows)) is None
        assert is_taken == te.utils.check_dim_for_fp8_exec(x)


@pytest.fixture
def pretend(monkeypatch):
    """CPU tensors are routed as those of a GPU would be."""

    def be(capability):
        monkeypatch.setattr(routing, "capability_of", lambda index: capability)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        routing._cast_refusal.cache_clear(), routing._gemm_refusal.cache_clear()

    yield be
    routing._cast_refusal.cache_clear(), routing._gemm_refusal.cache_clear()


def spy(function):
    return mock.Mock(wraps=function, __name__=function.__name__)


@needs_te(2)
@needs_no_gpu
@pytest.mark.parametrize(
    ("capability", "kind", "shape", "options", "is_tes"),
    [
        (HOPPER, "float8", (5743, 33), {}, True),
        (HOPPER, "mxfp8", (64, 64), {}, False),
        (BLACKWELL, "mxfp8", (2, 16, 64), {}, True),
        (BLACKWELL, "mxfp8", (24, 64), {}, False),
        (BLACKWELL, "mxfp8", (0, 64), {}, True),
        (BLACKWELL, "nvfp4", (16, 48), {}, True),
        (BLACKWELL, "nvfp4", (64, 64), {"with_rht": True, "with_post_rht_amax": True}, False),
    ],
)
def test_quantize_goes_to_te_where_it_can(te, pretend, capability, kind, shape, options, is_tes):
    te_quantize, quantizer = mock.Mock(__name__="quantize"), quantizer_of(te, kind, **options)
    pretend(capability)
    result = routing.wrap_quantize(te_quantize)(torch.ones(shape), quantizer)
    assert te_quantize.called == is_tes and (is_tes or result.shape == shape)


@needs_te(2)
@needs_no_gpu
@pytest.mark.parametrize(
    ("capability", "kind", "tokens", "outputs", "taken"),
    [
        (HOPPER, "float8", 5743, 64, ["TN", "NN"]),
        (HOPPER, "float8", 64, 24, ["TN", "NT"]),
        ((8, 0), "float8", 64, 64, []),
        (HOPPER, "mxfp8", 64, 64, []),
        (BLACKWELL, "mxfp8", 64, 64, ["TN", "NN", "NT"]),
        (BLACKWELL, "nvfp4", 48, 64, ["TN", "NN"]),
        ((12, 0), "mxfp8", 64, 64, ["TN"]),
    ],
)
def test_each_gemm_of_a_layer_is_routed_by_itself(
    te, pretend, capability, kind, tokens, outputs, taken
):
    x, w, dy = (
        quantizer_of(te, kind)(torch.ones(shape))
        for shape in ((tokens, 96), (outputs, 96), (tokens, outputs))
    )
    pretend(capability)
    seen, routed = [], routing.wrap_gemm(te_gemm := mock.Mock(__name__="generic_gemm"))
    for layout, a, b in (("TN", w, x), ("NN", w, dy), ("NT", x, dy)):
        te_gemm.reset_mock()
        with mock.patch.object(
            gemms.gemm,
            "matmul",
            return_value=torch.ones(gemms.result_shape(a, layout[0] == "T", b, layout[1] == "T")),
        ):
            routed(
                a,
                layout[0] == "T",
                b,
                layout[1] == "T",
                None,
                None,
                torch.float32,
                None,
                None,
                False,
                None,
                False,
                None,
                0,
                False,
                False,
            )
        seen += [layout] * te_gemm.called
    assert seen == taken


@needs_te(2)
@needs_no_gpu
@pytest.mark.parametrize("name", ["layernorm_fwd", "swiglu", "dbias_dgelu"])
def test_on_hopper_te_does_all_but_the_mxfp8_cast(te, pretend, name):
    x, quantizer = torch.randn(32, 64), quantizer_of(te, "mxfp8")
    entries = {entry.name: entry for entry in activations.entries()}
    entry = entries.get(name, ("layernorm_fwd", norms.layernorm_fwd, 0, 5, False, 0, 4))
    arguments = {
        "layernorm_fwd": (x, x[0], x[1], 1e-5, None, quantizer, torch.float32, 0, False),
        "swiglu": (x, quantizer),
        "dbias_dgelu": (x * 2, x, quantizer),
    }[name]
    expected, te_function = entry[1](*arguments), spy(entry[1])
    pretend(HOPPER)
    actual = routing.then_cast(*entry)(te_function)(*arguments)
    assert te_function.call_count == 1 and te_function.call_args.args[entry[3]] is None
    for pair in zip(*(r if isinstance(r, list) else [r] for r in (actual, expected)), strict=True):
        assert type(pair[0]) is type(pair[1]) and torch.equal(*map(quantization.values_of, pair))


@needs_no_gpu
def test_tes_defaults_and_answers_stay(te):
    manager = te.fp8.FP8GlobalStateManager
    with te.fp8_autocast():
        assert type(manager.get_fp8_recipe()).__name__ == "DelayedScaling"
        assert not manager.is_fp8_available()[0] and not te.fp8.check_fp8_support()[0]
    assert not torch.cuda.is_available() and not torch.ones(1).is_cuda

    te_overlay.allow_emulation(False)
    try:
        with pytest.raises(te_overlay.EmulationError, match="no CPU kernels"):
            te.Linear(4, 4)(torch.ones(4))
    finally:
        te_overlay.allow_emulation(True)


@needs_te(2)
@needs_no_gpu
def test_the_answers_can_count_the_overlay_in(te):
    te_overlay.count_emulation_as_support(True)
    try:
        assert (
            te.is_mxfp8_available() and te.is_nvfp4_available() and te.fp8.check_mxfp8_support()[0]
        )
        assert type(te.get_default_recipe()).__name__ == "DelayedScaling"
    finally:
        te_overlay.count_emulation_as_support(False)
    assert not te.is_mxfp8_available()


@needs_no_gpu
def test_a_function_that_we_lack_is_named(te):
    import transformer_engine_torch as tex

    with pytest.raises(NotImplementedError, match=r"does not supply .*thd_read_half_tensor"):
        tex.thd_read_half_tensor(torch.ones(4, 2, 8), torch.tensor([0, 4]), 0)


@pytest.mark.gpu
def test_with_a_gpu_the_cpu_needs_it_hidden(te):
    with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES"):
        te.Linear(4, 4, device="cpu")(torch.ones(4))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 5743, 1, 0])
@pytest.mark.parametrize("features", [64, 33])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_agrees_with_the_reference(te, kind, recipe, features, tokens):
    """This is TE's own code wherever TE has some."""
    module = make(te, kind, features, 96, "cuda", params_dtype=torch.bfloat16)
    x = torch.randn(tokens, features).bfloat16()
    with autocast(te, recipe):
        result = module(inp := x.cuda().requires_grad_())
    actual, twin, x = (
        with_gradients(result, inp, module),
        module.cpu().float(),
        x.float().requires_grad_(),
    )
    expected = with_gradients(reference_forward(twin, x, recipe), x, twin)
    assert_all_close(actual, expected, 0.15 if recipe == "nvfp4" else 0.05)


@pytest.mark.gpu
@needs_te(2)
@pytest.mark.parametrize("recipe", RECIPES[2:])
def test_a_cuda_graph_refreshes_its_cached_weight(te, recipe):
    from tests.overrides.te.reference import make_recipe

    module, x = make(te, "Linear", 64, 96, "cuda"), torch.randn(40, 64, device="cuda")
    eager = copy.deepcopy(module)
    graphed = te.make_graphed_callables(
        module, (x.clone(),), enabled=True, recipe=make_recipe(recipe), cache_quantized_params=True
    )
    for is_first in (True, False, True):
        for layer in (module, eager):
            layer.weight.data.mul_(1.5)
        with autocast(te, recipe):
            assert_all_close(
                [graphed(x, is_first_microbatch=is_first)], [eager(x, is_first_microbatch=is_first)]
            )


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES[:3])
@pytest.mark.parametrize("kind", KINDS)
def test_aligned_calls_give_tes_own_bytes(te, kind, recipe):
    if recipe and not te.fp8.FP8GlobalStateManager.is_fp8_available()[0]:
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
