"""A converted weight, against the plain Parameter that it was."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import te_overlay
from te_overlay import Dtypes, ScalingParameter
from te_overlay.kernels import ops
from te_overlay.nn.gradient import LowBitGradient
from tests.helpers import assert_same, relative_error, snapshot, through_a_file


def twins(device="cpu", rows=32, columns=48, recipe=None):
    plain = nn.Linear(columns, rows, device=device)
    converted = te_overlay.convert(copy.deepcopy(plain), recipe)
    plain.load_state_dict(converted.state_dict())
    return converted, plain


WRITES = [
    "w.data.float().add_(1)",
    "w[:3] = 1e4; w.data.t()[1].zero_(); w.mul_(2)",
    "w.zero_(); w[5] = 1e-9",
    "w[4] = torch.nan; w[4] = 0.5",
    "w.view(-1)[7:90:3] += 1",
    "w[w > 0] = 0",
    "w[[3, 1]] = ones[:2]; w.index_fill_(0, torch.tensor([2], device=w.device), 7)",
    "w.diagonal().fill_(3); w.fill_diagonal_(2)",
    "a, b = w.data.chunk(2); torch.add(a, b, out=a)",
    "w[1:].copy_(w[:-1].clone())",
    "torch._foreach_add_([w, layer.bias], 1.0)",
    "torch.manual_seed(0); nn.init.orthogonal_(w)",
    "w.data = ones * 2",
    "w.data = ones.t().contiguous().t(); w[0, :4] = 5",
    "flat = torch.ones(w.numel(), device=w.device); w.data = flat.view_as(w); layer(ones); flat.mul_(3)",
    "flat = ones.clone(); w.data = flat; w.add_(1); w[0] = 9; layer.bias.copy_(flat.mean(1))",
    "nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(layer.parameters()) * 2, layer.parameters())",
    "layer.state_dict()['weight'].mul_(2)",
    "state = layer.state_dict(); layer(ones); state['weight'].data[0] = 1; w[1] = 2; del state",
    "layer.state_dict()['weight'].cpu().numpy()[:] = 4",
    "w.data = ones[:5]; layer.bias.data = layer.bias[:5]",
    "layer.bfloat16(); w.lerp_(ones.bfloat16(), 1.0); layer.float()",
]


@pytest.mark.parametrize("code", WRITES)
def test_writes_land(device, code):
    layers = twins(device)
    for layer in layers:
        with torch.no_grad():
            exec(
                code,
                {
                    "torch": torch,
                    "nn": nn,
                    "layer": layer,
                    "w": layer.weight,
                    "ones": torch.ones(32, 48, device=device),
                },
            )
    for actual, expected in zip(*(layer.parameters() for layer in layers), strict=True):
        slack = 1e-9 * expected.abs().max().item()
        torch.testing.assert_close(snapshot(actual), snapshot(expected), rtol=2**-9, atol=slack)
    assert (
        type(layers[0].weight) is ScalingParameter and layers[0].weight.value.dtype == torch.float16
    )


@pytest.mark.parametrize(
    "code",
    [
        "w.detach().cpu().numpy()[:] = 1", "w.set_(torch.ones(32, 48))", "w.t_()", "w.resize_(3)",
        "w.data.view(torch.int32).zero_()", "w.data = w.data[:3]", "torch.ones(3, out=w.data)",
        "w[0].expand(2, 48).add_(1)", "w.copy_(torch.ones(3))", "w.data = torch.ones(32, 48).long()",
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:An output with one or more")
def test_the_others_raise_and_change_nothing(code):
    layer, plain = twins()
    with torch.no_grad(), pytest.raises((RuntimeError, TypeError, ValueError)):
        exec(code, {"torch": torch, "w": layer.weight})
    assert_same(layer.weight, plain.weight)


AVERAGES = {
    "in place": lambda layer, target: layer.weight.mul_(0.9995).add_(target, alpha=5e-4),
    "rows": lambda layer, target: [w.lerp_(t, 5e-4) for w, t in zip(layer.weight.data.chunk(2), target.chunk(2), strict=True)],
    "copy": lambda layer, target: layer.weight.copy_(layer.weight.lerp(target, 5e-4)),
    "data": lambda layer, target: setattr(layer.weight, "data", layer.weight.lerp(target, 5e-4)),
    "state_dict": lambda layer, target: layer.state_dict()["weight"].lerp_(target, 5e-4),
    "load": lambda layer, target: layer.load_state_dict({"weight": layer.state_dict()["weight"].lerp(target, 5e-4)}, strict=False),
}  # fmt: skip


@pytest.mark.parametrize("how", AVERAGES)
def test_a_moving_average_keeps_its_small_steps(device, how):
    layer, plain = twins(device)
    start, target = snapshot(plain.weight), plain.weight.detach() * 1.1
    with torch.no_grad():
        for _ in range(400):
            AVERAGES[how](layer, target)
            layer(target)
    closed = ((snapshot(layer.weight) - start) * start).sum() / (0.1 * start.square().sum())
    assert closed.item() == pytest.approx(1 - 0.9995**400, abs=0.012)


def test_a_row_costs_a_row():
    weight = te_overlay.convert(nn.Linear(512, 512)).weight
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        weight[3], weight.data[4, :9], weight[torch.tensor([7])] = 0.01, 0, 0.02
        weight[5] += weight[6] * 0.01
        nn.functional.embedding(torch.tensor([1, 2]), weight)
    assert max(event.cpu_memory_usage for event in profile.events()) < 512 * 16
    assert weight[[3, 7], 0].tolist() == pytest.approx([0.01, 0.02], rel=1e-3)


def test_state_dict_moves_nothing_and_keeps_nothing(device):
    layer, _ = twins(device)
    before = [(part.data_ptr(), part.clone()) for part in layer.weight.packed.buffers()]
    memory = weakref.ref(layer.state_dict()["weight"].untyped_storage())
    layer(torch.ones(48, device=device))
    assert memory() is None
    for part, (address, values) in zip(layer.weight.packed.buffers(), before, strict=True):
        assert part.data_ptr() == address and torch.equal(part, values)


def test_a_held_state_dict_follows_the_steps():
    layer, optimizer = te_overlay.initialize(nn.Linear(8, 8), None, "O2")
    state, start = layer.state_dict(), snapshot(layer.weight)
    layer(torch.ones(8)).sum().backward()
    optimizer.step()
    assert_same(state["weight"], layer.weight)
    assert (state["weight"] < start).all()


@pytest.mark.parametrize("move", ["to", "cpu", "float", "share_memory", "bfloat16"])
def test_identity_attributes_and_hooks_survive(move):
    layer, calls = nn.Linear(8, 8).requires_grad_(), []
    weight, second = layer.weight, torch.optim.SGD(layer.parameters(), lr=0.1)
    weight.label = "mine"
    weight.register_hook(lambda gradient: gradient * torch.eye(8, dtype=gradient.dtype))
    handle = weight.register_post_accumulate_grad_hook(lambda p: calls.append("early"))
    te_overlay.convert(layer)
    reference = weakref.ref(weight)  # As torch.compile holds.
    getattr(layer, move)()
    weight.register_post_accumulate_grad_hook(lambda p: calls.append("late"))
    start = snapshot(weight)
    for _ in range(2):
        second.zero_grad()
        layer(torch.ones(8, dtype=weight.dtype)).sum().backward()
        second.step(), handle.remove()
    assert layer.weight is weight is reference() and weight.label == "mine"
    assert calls == ["early", "late", "late"] and weight.grad.qtype == Dtypes.kfloat8_e4m3
    torch.testing.assert_close(snapshot(weight), start - 0.2 * torch.eye(8), atol=1e-3, rtol=0)


def test_copies_are_parameters_of_their_own():
    layer = te_overlay.convert(nn.Linear(8, 8).requires_grad_(False))
    layer.weight.label = "mine"
    for twin in (copy.deepcopy(layer.weight), through_a_file(layer.weight)):
        assert (
            type(twin) is ScalingParameter
            and isinstance(twin, nn.Parameter)
            and twin.label == "mine"
        )
        assert_same(twin, layer.weight)
        twin.requires_grad_().sum().backward()
        assert (
            twin.grad.qtype == Dtypes.kfloat8_e4m3
            and twin.detach().zero_().abs().max() < layer.weight.max()
        )
    assert all(
        type(x) is torch.Tensor
        for x in (layer.weight.clone(), through_a_file(layer.weight.data), layer.weight.half())
    )


def test_a_deleted_model_is_freed_at_once():
    gc.disable()
    try:
        layer = te_overlay.convert(nn.Linear(8, 8))
        layer(torch.ones(8)).sum().backward()
        memory = weakref.ref(layer.weight.value)
        del layer
        assert memory() is None
    finally:
        gc.enable()


GRADIENT_WRITES = [
    "g.mul_(0.3); g /= torch.tensor(7.0)",
    "g[:, 3] = 0; g.view(-1)[:5] += 1",
    "g.data.clamp_(-1, 1)",
    "g.data = g.data.clamp(-1, 1); g.add_(1)",
    "g.float().neg_()",
    "view = g.t(); g.add_(1); view.mul_(2)",
    "g.zero_(); g.add_(torch.full((), 2.0)); g.add_(2.0**-10)",
    "flat = torch.zeros(32, 48); g.data = flat; g.zero_(); flat += 1",
    "nn.utils.clip_grad_value_([w], 0.5)",
    "nn.utils.clip_grad_norm_([w], 0.5, foreach=True)",
]


@pytest.mark.parametrize("code", GRADIENT_WRITES)
def test_writes_to_a_gradient_land(code):
    layer, plain = twins()
    layer(torch.randn(4, 48)).square().sum().backward()
    plain.weight.grad = snapshot(layer.weight.grad)
    for w in (layer.weight, plain.weight):
        exec(code, {"torch": torch, "nn": nn, "w": w, "g": w.grad})
    torch.testing.assert_close(snapshot(layer.weight.grad), plain.weight.grad)


def test_a_cast_in_place_reaches_views():
    layer, _ = twins()
    layer(torch.randn(4, 48)).sum().backward()
    for tensor in (layer.weight, layer.weight.grad):
        view, before = tensor.detach().t(), snapshot(tensor)
        assert tensor.cast_(Dtypes.kfloat8_e5m2).qtype == Dtypes.kfloat8_e5m2
        assert_same(view.t(), tensor)
        assert 0.01 < relative_error(tensor, before) < 0.08


def test_a_gradient_that_the_program_provides_stays_its_own():
    layer, plain = twins()
    flat = torch.zeros(32 * 48)
    layer.weight.grad = flat.view(32, 48)
    for each in (layer, plain):
        each(torch.ones(48)).square().sum().backward()
    torch.testing.assert_close(flat.view(32, 48), plain.weight.grad)


def test_writes_in_compiled_code_land():
    def update(layer):
        with torch.no_grad():
            layer.weight.mul_(2)
            layer.weight.grad.add_(1)
        return layer.weight.sum()

    layers = twins()
    for layer in layers:
        torch.compiler.reset()
        layer(torch.ones(48)).sum().backward()
        torch.compile(update, backend="aot_eager")(layer)
    assert_same(layers[0].weight, layers[1].weight)
    assert_same(layers[0].weight.grad, layers[1].weight.grad)


def test_swapping_data_out_and_back_restores_the_weight():
    weight = twins()[0].weight
    before, kept = snapshot(weight), weight.data
    weight.data = torch.zeros(weight.shape)
    assert not weight.any() and torch.equal(kept, before)
    weight.data = kept
    assert_same(weight, before)


def test_a_state_dict_from_before_the_conversion_follows_the_weight():
    layer = nn.Linear(48, 32)
    state = layer.state_dict()
    te_overlay.convert(layer).weight.data.mul_(3)
    assert_same(state["weight"], layer.weight)
    state["weight"].zero_()
    assert not layer.weight.any()


@pytest.mark.parametrize("history", ["holds a state_dict", "saved", "swapped", "wrote a row"])
def test_equal_weights_stay_equal_whatever_each_did_before(history):
    layers = [te_overlay.convert(nn.Linear(48, 32))]
    layers.append(copy.deepcopy(layers[0]))
    for step in range(4):
        if step == 1:
            held = layers[0].state_dict()
            saved = copy.deepcopy(held)
            if history == "swapped":
                layers[0].reset_parameters()
            elif history == "wrote a row":
                layers[0].weight.data[3] *= 3.3
            if history in ("swapped", "wrote a row"):
                layers[0].load_state_dict(saved)
            if history != "holds a state_dict":
                del held
        for layer in layers:
            layer.weight.data.mul_(0.999)
    assert_same(layers[0].weight, layers[1].weight)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1,), (37, 70), (3, 5, 129)])
def test_a_gradients_norm_needs_no_decoding(device, shape):
    gradient = LowBitGradient.of(torch.randn(shape, device=device) * 1e-4).mul_(-3)
    expected = gradient.dequantize().double().norm().item()
    with mock.patch.object(ops, "mx_dequantize", None):
        for foreach in (None, True):
            assert nn.utils.get_total_norm([gradient], foreach=foreach).item() == pytest.approx(
                expected, rel=1e-6
            )


def test_a_checkpoint_has_the_stored_values_while_assigned_data_is_held():
    layer, twin = (te_overlay.convert(nn.Linear(64, 64)) for _ in range(2))
    layer.weight.data = held = torch.randn(64, 64)
    held.mul_(1.001)
    twin.load_state_dict(layer.state_dict())
    assert_same(twin.weight, layer.weight)


def test_autograd_does_not_see_a_write_to_data():
    layer, x = te_overlay.convert(nn.Linear(4, 4), None), torch.ones(1, 4, requires_grad=True)
    result = layer(x).sum()
    layer.weight.data.fill_(2)
    assert torch.autograd.grad(result, x)[0].tolist() == [[8] * 4]
