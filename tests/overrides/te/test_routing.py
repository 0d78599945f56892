"""Which calls reach TE, which are mended first, and which are refused."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import te_overlay
from te_overlay.overrides.te.modules import host, routing
from tests.helpers import needs_te
from tests.overrides.te.reference import (
    KINDS,
    RECIPES,
    assert_all_close,
    autocast,
    make,
    make_recipe,
    reference_forward,
    with_gradients,
)

pytestmark = [pytest.mark.te, needs_te(), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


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
