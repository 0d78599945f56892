"""MS-AMP's programs, and torch's habits, on converted models."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import te_overlay
from te_overlay import Dtypes, ScalingParameter, ScalingTensor
from te_overlay.nn.gradient import LowBitGradient
from tests import reference
from tests.helpers import (
    assert_same,
    needs_te,
    relative_error,
    run_python,
    snapshot,
    through_a_file,
)


def make_model(device="cpu", dtype=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 67), nn.LayerNorm(67), nn.GELU(), nn.Linear(67, 5)).to(
        device, dtype
    )


def batch(step, device="cpu", dtype=None):
    x = torch.randn(30, 20, generator=torch.Generator().manual_seed(step)).to(device, dtype)
    return x, (x[:, :5] * x[:, 5:10]).sin()


def loss_of(model, step):
    first = next(model.parameters())
    x, y = batch(step, first.device, first.dtype)
    return functional.mse_loss(model(x).float(), y.float())


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def fp8(x, name):
    scale = reference.power_of_two_scale(x.abs().max(), name)
    return reference.decode(reference.encode(x, name, scale), name, 1 / scale)


def test_a_converted_layer_has_three_fp8_gemms_and_an_fp8_gradient():
    layer, _ = te_overlay.initialize(nn.Linear(33, 7))
    assert isinstance(layer.weight, ScalingTensor) and layer.weight.value.dtype == torch.float16
    x, upstream = torch.randn(9, 33, requires_grad=True), torch.randn(9, 7)
    result = layer(x)
    result.backward(upstream)
    qx, qw, qg = (
        fp8(x.detach(), "e4m3"),
        fp8(snapshot(layer.weight), "e4m3"),
        fp8(upstream, "e5m2"),
    )
    torch.testing.assert_close((result, x.grad), (qx @ qw.t() + layer.bias, qg @ qw))
    torch.testing.assert_close(
        snapshot(layer.weight.grad), reference.mx_quantize(qg.t() @ qx, "e4m3")[2].float()
    )
    assert layer.weight.grad.qtype == Dtypes.kfloat8_e4m3


@pytest.mark.parametrize(("level", "least", "most"), [("O1", 11, 11.1), ("O2", 6, 6.15)])
def test_bytes_per_parameter(device, level, least, most):
    layer, optimizer = te_overlay.initialize(nn.Linear(256, 256, device=device), None, level)
    for set_to_none in (True, False, False):
        optimizer.zero_grad(set_to_none)
        layer(torch.randn(4, 256, device=device)).sum().backward()
        optimizer.step()
    total = sum(
        getattr(x, "nbytes", 0)
        for p in layer.parameters()
        for x in (p, p.grad, *optimizer.state[p].values())
    )
    assert least < total / (256 * 257) <= most


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_trains_like_adamw(device, level):
    plain = make_model(device)
    theirs = torch.optim.AdamW(plain.parameters(), 3e-3)
    model = make_model(device)
    model, ours = te_overlay.initialize(model, torch.optim.AdamW(model.parameters(), 3e-3), level)
    losses, start = [], loss_of(plain, 0).item()
    for each, optimizer in ((model, ours), (plain, theirs)):
        train(each, optimizer, range(400))
        losses.append(sum(loss_of(each, step).item() for step in range(1000, 1030)) / 30)
    assert losses[0] == pytest.approx(losses[1], rel=0.05) and losses[0] < start / 2


def test_groups_schedulers_frozen_and_tied_weights():
    model = nn.Sequential(nn.Embedding(8, 8), *(nn.Linear(8, 8) for _ in range(5)))
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    model[4].requires_grad_(False)
    groups = [{"params": model[:5].parameters()}, {"params": model[5].parameters(), "lr": 0.0}]
    old = torch.optim.Adam(groups, lr=0.1, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(old, 1)
    model, optimizer = te_overlay.initialize(model, old, "O2")
    assert type(optimizer) is te_overlay.LBAdam
    assert model[1].weight is model[0].weight and model[3].weight is model[2].weight
    assert [isinstance(layer.weight, ScalingParameter) for layer in model] == [True] * 6

    before = copy.deepcopy(model.state_dict())
    model(torch.arange(8)).square().sum().backward()
    optimizer.step()
    assert [torch.equal(model[i].weight, before[f"{i}.weight"]) for i in range(6)] == [
        False
    ] * 4 + [True] * 2
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.warns(UserWarning, match="lr_scheduler.step"):
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_keeps_small_contributions(set_to_none):
    layer, optimizer = te_overlay.initialize(nn.Linear(1, 1, bias=False))
    for _ in range(2):
        optimizer.zero_grad(set_to_none)
        for size in [1.0] + [2.0**-12] * 100:
            layer(torch.tensor([[size]])).backward()
        assert layer.weight.grad.item() == 1 + 100 * 2.0**-12


def test_grad_scaler_skips_an_overflow(device):
    model, optimizer = te_overlay.initialize(make_model(device), None, "O2")
    for layer in model[:2]:
        layer.requires_grad_(False)
    model[3].bias.requires_grad_(False)  # So that only an FP8 gradient can tell.
    scaler, moved = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30), []
    for _ in range(2):
        before = snapshot(model[3].weight)
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of(model, 0)
        (exact,) = torch.autograd.grad(loss * 2**10, model[3].weight, retain_graph=True)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        moved.append(not torch.equal(model[3].weight, before))
    assert moved == [False, True] and scaler.get_scale() == 2.0**10
    assert relative_error(model[3].weight.grad, exact / 2**10) < 2**-4  # E4M3 has three bits.


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, te_overlay.clip_grad_norm_])
def test_clipping(device, clip):
    model, _ = te_overlay.initialize(make_model(device))
    loss_of(model, 0).backward()
    before = torch.cat([p.grad.float().flatten() for p in model.parameters()])
    assert clip(model.parameters(), 0.01).item() == pytest.approx(before.norm().item())
    after = torch.cat([p.grad.float().flatten() for p in model.parameters()])
    torch.testing.assert_close(after, before * 0.01 / before.norm())
    assert model[0].weight.grad.qtype == Dtypes.kfloat8_e4m3
    model[0].weight.grad = LowBitGradient.of(torch.full((67, 20), math.inf, device=device))
    assert not clip(model.parameters(), 1).isfinite()


def test_an_infinity_that_fp8_saturated_shows_in_the_norm():
    model, _ = te_overlay.initialize(nn.Linear(2, 2, bias=False))
    model.weight.grad = LowBitGradient.of(torch.full((2, 2), math.inf))
    assert not model.weight.grad.norm().isfinite()


@pytest.mark.parametrize("variant", ["reentrant", "checkpoint", "selective", "compiled"])
def test_recomputing_and_compiling_change_no_gradient(variant):
    model, _ = te_overlay.initialize(make_model())
    x = batch(0)[0].requires_grad_()
    model(x).sum().backward()
    expected = [snapshot(param.grad) for param in model.parameters()]
    model.zero_grad()
    if variant == "compiled":
        torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum().backward()
    elif variant == "selective":
        contexts = functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
        )
        checkpoint(model, x, use_reentrant=False, context_fn=contexts).sum().backward()
    else:
        checkpoint(model, x, use_reentrant=variant == "reentrant").sum().backward()
    for param, gradient in zip(model.parameters(), expected, strict=True):
        assert_same(param.grad.float(), gradient.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("saved_at", [0, 7])
def test_a_resumed_run_continues_bit_for_bit(device, level, dtype, saved_at):
    model, optimizer = te_overlay.initialize(make_model(device, dtype), None, level)
    train(model, optimizer, range(saved_at))
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    resumed = make_model(device, dtype)
    nn.init.normal_(resumed[0].weight)
    resumed, other = te_overlay.initialize(resumed, None, level)
    resumed.load_state_dict(saved[0]), other.load_state_dict(saved[1])
    for pair in ((model, optimizer), (resumed, other)):
        train(*pair, range(7, 20))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        other.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


def test_plain_checkpoints_load_both_ways():
    plain = make_model()
    theirs = torch.optim.AdamW(plain.parameters())
    train(plain, theirs, range(3))
    model, ours = te_overlay.initialize(make_model(), None, "O2")
    (
        model.load_state_dict(through_a_file(plain.state_dict())),
        ours.load_state_dict(through_a_file(theirs.state_dict())),
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=2**-11, atol=1e-9)
    train(model, ours, range(3))
    assert all(type(value) is torch.Tensor for value in model.state_dict().values())
    (
        plain.load_state_dict(through_a_file(model.state_dict())),
        theirs.load_state_dict(through_a_file(ours.state_dict())),
    )
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)
    train(plain, theirs, range(1))
    assert theirs.state[plain[0].weight]["step"] == 7
    assert te_overlay.initialize(plain, theirs, "O2")[1].state[plain[0].weight]["step"] == 7


def test_a_layers_output_may_be_changed_in_place():
    gradients = []
    for in_place in (False, True):
        model = make_model()
        model[1] = nn.ReLU(in_place)
        loss_of(te_overlay.initialize(model)[0], 0).backward()
        gradients.append(model[0].weight.grad.float())
    assert_same(*gradients)


def test_saving_and_validating_in_inference_mode_change_nothing():
    (model, optimizer), (other, other_optimizer) = (
        te_overlay.initialize(make_model(), None, "O2") for _ in range(2)
    )
    for step in range(5):
        with torch.inference_mode():
            assert torch.equal(model.state_dict()["0.weight"].t(), model[0].weight.data.t())
            loss_of(model, 0)
        train(model, optimizer, [step]), train(other, other_optimizer, [step])
    assert model[0].weight.value.dtype == torch.float16
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda m: (torch.optim.SGD(m.parameters()),), "Adam or AdamW, not SGD"),
        (lambda m: (torch.optim.AdamW(m.parameters(), amsgrad=True),), "amsgrad"),
        (lambda m: (None, "O3"), "O1 or O2"),
        (lambda m: [m[3].double()][:0], "float64"),
    ],
)
def test_refusals_leave_the_model_alone(arguments, message):
    model = make_model()
    with pytest.raises((ValueError, TypeError), match=message):
        te_overlay.initialize(model, *arguments(model))
    assert type(model[0]) is nn.Linear and type(model[0].weight) is nn.Parameter


def test_an_msamp_program_runs_with_one_import_added():
    program = """
        import te_overlay
        import pytest, torch, msamp
        from msamp.common.dtype import Dtypes
        from msamp.nn import LinearReplacer, ScalingParameter
        from msamp.optim import LBAdamW
        model, optimizer = msamp.initialize(torch.nn.Linear(4, 4), opt_level="O2")
        model(torch.ones(2, 4)).sum().backward()
        msamp.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.all_reduce_grads(model)
        optimizer.step()
        assert isinstance(optimizer, LBAdamW) and model.weight.qtype == Dtypes.kfloat16
        assert model.weight.cast(Dtypes.kfloat8_e4m3).dtype == torch.uint8
        assert isinstance(LinearReplacer.replace(torch.nn.Linear(2, 2)).weight, ScalingParameter)
        assert msamp.te.TeReplacer
        for statement in ("from msamp import deepspeed", "import msamp.megatron", "from msamp.fsdp import FP8FullyShardedDataParallel"):
            with pytest.raises(ImportError, match="fully_shard"):
                exec(statement)
    """
    run_python(program)


@pytest.mark.te
@needs_te()
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_te_modules(device):
    import transformer_engine.pytorch as te

    model = nn.Sequential(
        te.Linear(20, 64, device=device),
        te.LayerNormMLP(64, 96, device=device),
        te.LayerNormLinear(64, 5, device=device),
    )
    model, optimizer = te_overlay.initialize(
        model, torch.optim.AdamW(model.parameters(), 3e-3), "O2", use_te=True
    )
    assert all(isinstance(p, ScalingParameter) == (p.ndim == 2) for p in model.parameters())
    losses = []
    for _ in range(60):
        optimizer.zero_grad()
        with te.fp8_autocast():
            losses.append(loss_of(model, 0))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5 and model[1].fc2_weight.grad.qtype == Dtypes.kfloat8_e4m3
    assert type(model.state_dict()["1.fc1_weight"]) is torch.Tensor


def test_a_hugging_face_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    )
    model, optimizer = te_overlay.initialize(
        model, torch.optim.AdamW(model.parameters(), 1e-2), "O2"
    )
    model.gradient_checkpointing_enable()
    tokens = torch.arange(20)[None]
    for _ in range(40):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    assert model.eval().generate(tokens[:, 3:6], max_new_tokens=4).tolist() == [list(range(3, 10))]
    model.save_pretrained(tmp_path)
    reloaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_optimizers_hooks_survive():
    model, calls = make_model(), []
    old = torch.optim.Adam(model.parameters())
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(old, f"register_{name}_{when}_hook")
            handle = register(lambda *_, label=f"{when} {name}": calls.append(label))
    model, optimizer = te_overlay.initialize(model, old, "O2")
    handle.remove()
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [
        "pre step",
        "post step",
        "pre state_dict",
        "post state_dict",
        "pre load_state_dict",
    ]


@pytest.mark.te
@needs_te()
def test_a_replaced_weight_of_te_is_noticed():
    import transformer_engine.pytorch as te

    layer, _ = te_overlay.initialize(te.Linear(16, 16, device="cpu"), use_te=True)
    layer.weight = nn.Parameter(torch.ones(16, 16))
    with pytest.raises(RuntimeError, match=r"Linear\.weight was replaced"):
        layer(torch.ones(16, 16))
