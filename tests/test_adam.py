"""The low-bit Adam step, against torch's Adam in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from te_overlay import Dtypes, LBAdam, LBAdamW, ScalingParameter, cast
from te_overlay.training.scaled import ScaledGradient
from tests.helpers import assert_same

FLOAT32_STATES = {"exp_avg_dtype": torch.float32, "exp_avg_sq_dtype": torch.float32}


def scaled(values, device="cpu"):
    return ScalingParameter(cast(values.to(device), Dtypes.kfloat16))


def give(param, gradient, as_fp8=True):
    param.grad = None
    param.grad = (
        param.keep_gradient(gradient.to(param.device)) if as_fp8 else gradient.to(param.device)
    )


@pytest.mark.kernels
@given(
    st.lists(st.sampled_from([0, 1, 31, 32, 100, 17000]), min_size=1, max_size=3),
    st.booleans(), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([1e-12, 1.0, 1e6]),
)  # fmt: skip
def test_each_stored_value_is_a_neighbour_of_the_exact_one(
    device, counts, low_bit, decoupled, maximize, as_fp8, size
):
    options = {
        "lr": 0.01,
        "betas": (0.8, 0.95),
        "eps": 1e-3 * size,
        "weight_decay": 0.3 * (1 if decoupled else size),
        "maximize": maximize,
    }
    params = [scaled(torch.randn(count), device) for count in counts]
    ours = (LBAdamW if decoupled else LBAdam)(
        params, **options, **({} if low_bit else FLOAT32_STATES)
    )
    for _ in range(2):
        exact = [param.detach().float().double().cpu().requires_grad_() for param in params]
        theirs = torch.optim.Adam(exact, **options, decoupled_weight_decay=decoupled)
        theirs.load_state_dict(ours.state_dict())
        for param, twin in zip(params, exact, strict=True):
            give(param, torch.randn(param.shape) * size, as_fp8)
            twin.grad = param.grad.float().double().cpu()
        ours.step(), theirs.step()
        for param, twin in zip(params, exact, strict=True):
            state, wanted = ours.state[param], theirs.state[twin]
            for actual, expected, step in [
                (param.stored, twin.detach(), 2**-10),
                (state["exp_avg"], wanted["exp_avg"], 2**-3 * low_bit),
                (state["exp_avg_sq"], wanted["exp_avg_sq"], 2**-10 * low_bit),
            ]:
                if actual.numel():
                    slack = expected.abs().max().item() * (1e-4 if step == 2**-3 else 1e-6)
                    torch.testing.assert_close(
                        actual.float().double().cpu(), expected, rtol=step, atol=slack
                    )
                    assert actual.meta.amax.item() == actual.float().abs().max().item()


@pytest.mark.kernels
def test_more_tensors_than_one_launch_takes(device):
    params = [scaled(torch.full((index + 1,), 1.0), device) for index in range(60)]
    for index, param in enumerate(params):
        give(param, torch.full(param.shape, (-1.0) ** index))
    LBAdam(params, lr=0.25, eps=0).step()
    assert [param.mean().item() for param in params] == pytest.approx([0.75, 1.25] * 30, abs=1e-3)
    assert not any(param.has_inf_or_nan() for param in params)


@pytest.mark.gpu
def test_cuda_equals_cpu():
    weight, gradients = torch.randn(300, 701), torch.randn(5, 300, 701)
    params = [scaled(weight, device) for device in ("cpu", "cuda")]
    for param in params:
        optimizer = LBAdamW([param])
        for gradient in gradients:
            give(param, gradient)
            optimizer.step()
    assert_same(params[0].value, params[1].value)


def test_updates_far_below_a_float16_step_add_up(device):
    param = scaled(torch.full((4096,), 1.5), device)
    optimizer = LBAdamW([param], lr=1e-5, weight_decay=0)  # A hundredth of a step.
    for _ in range(3000):
        give(param, torch.ones(4096))
        optimizer.step()
    assert param.mean().item() == pytest.approx(1.5 - 0.03, abs=5e-4)
    assert optimizer.state[param]["exp_avg_sq"].float().mean().item() == pytest.approx(
        1 - 0.999**3000, rel=0.005
    )


def test_no_step_blows_up_when_the_second_moment_underflows(device):
    sizes = torch.logspace(0, -12, 512)
    param = scaled(torch.zeros(512), device)
    optimizer = LBAdam([param], lr=1e-3, eps=1e-30)
    for step in range(3000):
        # Bursts, and long silences in which only the largest element has a gradient.
        gradient = torch.randn(512) * sizes * (step % 500 < 20)
        gradient[0] = 1
        give(param, gradient, as_fp8=False)
        before = param.detach().float()
        optimizer.step()
        # Adam's own bound for these betas, and one float16 step.
        assert ((param - before).abs() <= 7.3e-3 + before.abs() * 2**-10).all()
    assert (optimizer.state[param]["exp_avg_sq"].float() > 0).all()


@pytest.mark.kernels
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_bad_gradient_shows_in_the_weights(device, bad):
    param = scaled(torch.ones(40), device)
    give(param, torch.tensor([bad] + [1.0] * 39))
    LBAdam([param]).step()
    assert param.has_inf_or_nan() and param.isnan()[0]


@pytest.mark.kernels
def test_the_nan_that_a_gpu_makes_survives_rounding(device):
    param = scaled(torch.ones(40), device)
    param.grad = ScaledGradient(cast(torch.ones(40, device=device), Dtypes.kfloat32), torch.float32)
    param.grad.value.view(torch.int32).fill_(0x7FFFFFFF)
    optimizer = LBAdam([param])
    optimizer.step()
    assert param.isnan().all() and optimizer.state[param]["exp_avg_sq"].float().isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"exp_avg_dtype": torch.float16},
        {"tensor_scale": False},
        {"bias_correction": False},
        {"betas": (1, 0.9)},
        {"lr": -1},
    ],
)
def test_options_that_are_refused_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LBAdamW([scaled(torch.ones(2))], **options)
