"""The low-bit Adam step, against torch's Adam in float64."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from te_overlay import Dtypes, LBAdam, LBAdamW, ScalingParameter, cast
from te_overlay.nn.gradient import LowBitGradient
from tests.helpers import (
    ARRANGEMENTS,
    arranged,
    assert_same,
    snapshot,
    through_a_file,
    varied,
    whole_storage,
)

STATES = {
    "float32": {"exp_avg_dtype": torch.float32, "exp_avg_sq_dtype": torch.float32},
    "float16": {},
    "fp8": {"exp_avg_sq_dtype": torch.uint8},
}


def scaled(values, device="cpu"):
    return ScalingParameter(cast(values.to(device), Dtypes.kfloat16))


def give(param, gradient, as_fp8=True):
    gradient = gradient.to(param.device)
    param.grad = LowBitGradient.of(gradient) if as_fp8 else gradient


def assert_is_neighbour(actual, expected, step, slack):
    """`slack` is a share of the largest value in the same row."""
    if expected.numel():
        largest = expected.abs().amax(-1, keepdim=True)
        assert ((actual.double() - expected).abs() <= step * expected.abs() + slack * largest).all()


@pytest.mark.kernels
@given(
    st.lists(st.sampled_from([(0,), (3, 0), (1,), (5, 31), (3, 64), (2, 3, 300), (17000,)]), min_size=1, max_size=3),
    st.sampled_from(list(STATES)), st.booleans(), st.booleans(), st.booleans(),
    st.sampled_from([1e-12, 1.0, 1e6]),
)  # fmt: skip
def test_each_stored_value_is_a_neighbour_of_the_exact_one(
    device, shapes, states, decoupled, maximize, as_fp8, size
):
    options = {
        "lr": 0.01,
        "betas": (0.8, 0.95),
        "eps": 1e-3 * size,
        "weight_decay": 0.3 * (1 if decoupled else size),
        "maximize": maximize,
    }
    params = [scaled(torch.randn(shape), device) for shape in shapes]
    ours = (LBAdamW if decoupled else LBAdam)(params, **options, **STATES[states])
    steps = {"float32": (0, 0), "float16": (2**-3, 2**-10), "fp8": (2**-3, 0.27)}[states]
    for _ in range(2):
        exact = [snapshot(param).double().requires_grad_() for param in params]
        theirs = torch.optim.Adam(exact, **options, decoupled_weight_decay=decoupled)
        theirs.load_state_dict(ours.state_dict())
        for param, twin in zip(params, exact, strict=True):
            rows = 10.0 ** -torch.randint(7, (*param.shape[:-1], 1)) if decoupled else 1
            give(param, torch.randn(param.shape) * size * rows, as_fp8)
            param.grad *= 0.7
            twin.grad = snapshot(param.grad).double()
        ours.step(), theirs.step()
        for index, (param, twin) in enumerate(zip(params, exact, strict=True)):
            state, wanted = ours.state_dict()["state"][index], theirs.state[twin]
            assert_is_neighbour(snapshot(param), twin.detach(), 2**-10, 1e-6)
            assert_is_neighbour(state["exp_avg"], wanted["exp_avg"], steps[0], 1e-5)
            assert_is_neighbour(state["exp_avg_sq"], wanted["exp_avg_sq"], steps[1], 1e-6)
            assert not param.numel() or param.meta.amax.item() == param.abs().max().item()


@pytest.mark.kernels
@pytest.mark.parametrize("states", STATES)
def test_every_back_end_rounds_alike(device, states):
    """The checksums are the CPU kernels'. Their values are checked by the test above."""
    values = torch.arange(7 * 300.0).view(7, 300)
    param = scaled((values * 37 % 101 - 50) / 64, device)
    optimizer = LBAdamW([param], **STATES[states])
    for step in range(4):
        give(param, (values * (step + 3) % 61 - 30) * 2.0 ** -(values // 300))
        optimizer.step()
    checksum = (param.value.view(torch.int16).cpu().long() * values.long()).sum().item()
    assert checksum == {"float32": 27617501692, "float16": 27618936763, "fp8": 27619520535}[states]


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


@pytest.mark.parametrize("states", ["float16", "fp8"])
def test_updates_far_below_a_float16_step_add_up(device, states):
    param = scaled(torch.full((4096,), 1.5), device)
    optimizer = LBAdamW(
        [param], lr=1e-5, weight_decay=0, **STATES[states]
    )  # A hundredth of a step.
    for _ in range(3000):
        give(param, torch.ones(4096))
        optimizer.step()
    assert param.mean().item() == pytest.approx(1.5 - 0.03, abs=5e-4)
    second = optimizer.state_dict()["state"][0]["exp_avg_sq"].mean().item()
    assert second == pytest.approx(1 - 0.999**3000, rel=0.005 if states == "float16" else 0.06)


@pytest.mark.parametrize("states", STATES)
def test_rows_with_tiny_gradients_move_like_the_others(device, states):
    param = scaled(torch.zeros(8, 20), device)
    optimizer = LBAdamW([param], lr=1e-3, eps=1e-20, weight_decay=0, **STATES[states])
    for _ in range(50):
        give(param, torch.ones(8, 20) * torch.tensor([1, 1e-6, 1, 1e-12] * 2)[:, None])
        optimizer.step()
    torch.testing.assert_close(snapshot(param).mean(1), torch.full((8,), -0.05), rtol=0.05, atol=0)


@pytest.mark.parametrize("states", STATES)
def test_a_saved_state_resumes_bit_for_bit(device, states):
    def run(param, optimizer, seeds):
        for seed in seeds:
            give(param, varied((5, 70), seed=seed))
            optimizer.step()

    param = scaled(torch.randn(5, 70), device)
    run(param, optimizer := LBAdamW([param], **STATES[states]), range(5))
    pickled, twin = through_a_file((param, optimizer), False), copy.deepcopy(param)
    (loaded := LBAdamW([twin], **STATES[states])).load_state_dict(
        through_a_file(optimizer.state_dict())
    )
    for pair in ((param, optimizer), pickled, (twin, loaded)):
        run(*pair, range(5, 10))
        assert_same(pair[0], param)


def test_the_step_count_ignores_the_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        params = [scaled(torch.ones(2)), torch.ones(2, requires_grad=True)]
        optimizer = LBAdam(params)
        for _ in range(259):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    finally:
        torch.set_default_dtype(torch.float32)
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [259, 259]


@pytest.mark.parametrize("how", ARRANGEMENTS)
def test_other_parameters_get_torchs_update_whatever_their_strides(device, how):
    results = []
    for kind in (LBAdamW, torch.optim.AdamW):
        params = [
            arranged(varied((6, 5)), each, device).requires_grad_() for each in (how, "contiguous")
        ]
        optimizer = kind(params, lr=0.1)
        for seed in range(3):
            params[0].grad, params[1].grad = (
                arranged(varied((6, 5), seed=seed), each, device) for each in ("contiguous", how)
            )
            optimizer.step()
        results.append([whole_storage(param.detach()) for param in params])
    torch.testing.assert_close(*results)


def test_no_step_blows_up_when_the_second_moment_underflows(device):
    sizes = torch.logspace(0, -12, 512)
    param = scaled(torch.zeros(512), device)
    optimizer = LBAdam([param], lr=1e-3, eps=1e-30)
    for step in range(3000):
        # Bursts, and long silences in which only the largest element has a gradient.
        gradient = torch.randn(512) * sizes * (step % 500 < 20)
        gradient[0] = 1
        give(param, gradient, as_fp8=False)
        before = snapshot(param).to(device)
        optimizer.step()
        # Adam's own bound for these betas, and one float16 step.
        assert ((param - before).abs() <= 7.3e-3 + before.abs() * 2**-10).all()
    assert (optimizer.state[param]["exp_avg_sq"].dequantize() > 0).all()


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
    param.grad = torch.full((40,), 0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)
    optimizer = LBAdam([param])
    optimizer.step()
    assert param.isnan().all() and optimizer.state[param]["exp_avg_sq"].dequantize().isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"exp_avg_dtype": torch.float64},
        {"tensor_scale": False},
        {"bias_correction": False},
        {"betas": (1, 0.9)},
        {"lr": -1},
    ],
)
def test_options_that_are_refused_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LBAdamW([scaled(torch.ones(2))], **options)


@pytest.mark.parametrize("states", STATES)
@pytest.mark.parametrize("in_place", [False, True])
def test_the_moments_may_be_reset(states, in_place):
    param = scaled(torch.ones(4, 40))
    optimizer = LBAdam([param], lr=0.25, **STATES[states])
    give(param, torch.full(param.shape, 100.0))
    optimizer.step()
    state = optimizer.state[param]
    for name in set(state) - {"step"}:
        state[name] = state[name].zero_() if in_place else torch.zeros_like(state[name])
    state["step"] = 0
    give(param, -torch.ones(param.shape))
    optimizer.step()
    assert param.mean().item() == pytest.approx(1, abs=0.01)
