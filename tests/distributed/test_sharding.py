"""FSDP2 and tensor parallelism, against one process that sees every rank's data."""

import copy
import gc
import importlib.util
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import te_overlay
from te_overlay import ScalingParameter
from tests.helpers import relative_error, snapshot
from tests.ranks import on_ranks


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, hidden),
            nn.Linear(hidden, width),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """The embedding is uneven on any ranks, and the gate leaves some of them nothing."""

    def __init__(self, width=48, hidden=192, depth=2):
        super().__init__()
        self.embedding, self.gate = nn.Embedding(53, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.head = nn.Linear(width, 53, bias=False)
        self.head.weight = self.embedding.weight
        self.call = lambda block, x: block(x)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        logits = self.head(x * self.gate(x).sigmoid()).float() / 8
        return nn.functional.cross_entropy(logits, tokens * 7 % 53)


def new_model(**options):
    torch.manual_seed(0)
    return Model(**options)


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.blocks[0].up, *model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def initialize(model, level="O2", **options):
    return te_overlay.initialize(
        model, torch.optim.AdamW(model.parameters(), 3e-3), level, **options
    )


def batch(step, rank):
    return torch.randint(53, (32,), generator=torch.Generator().manual_seed(100 * step + rank))


def whole(x):
    return snapshot(x.full_tensor() if hasattr(x, "full_tensor") else x)


def train(model, optimizer, steps, ranks):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(sum(model(batch(step, rank)) for rank in ranks))
        losses[-1].backward()
        for param in model.parameters():
            param.grad /= len(ranks)  # Afterwards, so that the GEMMs round as each rank's do.
        optimizer.step()
    return torch.stack(losses).detach()


def assert_trains_like_one_process(model, optimizer, ranks=None, rank=None, error=0.05, **options):
    ranks, rank = range(ranks or dist.get_world_size()), dist.get_rank() if rank is None else rank
    twin, twin_optimizer = initialize(new_model(), **options)
    before = [whole(p) for p in twin.parameters()]
    assert model(batch(0, rank)).item() == pytest.approx(
        twin(batch(0, rank)).item(), rel=error / 200
    )
    train(model, optimizer, range(1), [rank]), train(twin, twin_optimizer, range(1), ranks)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        # Both are stored in E4M3, and a few elements carry the gate's.
        assert relative_error(whole(ours.grad), theirs.grad) < max(error, 2**-4)
    train(model, optimizer, range(1, 6), [rank]), train(twin, twin_optimizer, range(1, 6), ranks)
    for ours, theirs, old in zip(model.parameters(), twin.parameters(), before, strict=True):
        assert isinstance(getattr(ours, "_local_tensor", ours), ScalingParameter) == (
            ours.ndim == 2
        )
        assert relative_error(whole(ours) - old, theirs - old) < 4 * error


def prepared(order):
    if order == "shard first":
        return initialize(shard(new_model()))
    if order == "initialize first":
        model, optimizer = initialize(new_model())
        return shard(model), optimizer
    with torch.device("meta"):
        model = Model()
    model, optimizer = initialize(shard(model) if order == "meta, shard first" else model)
    (model if order == "meta, shard first" else shard(model)).to_empty(device="cpu")
    source, _ = initialize(shard(new_model()))
    model.load_state_dict(source.state_dict())
    return model, optimizer


ORDERS = ["shard first", "initialize first", "meta, shard first", "meta, initialize first"]


@on_ranks(2)
@pytest.mark.parametrize("order", ORDERS)
def test_any_order(order):
    assert_trains_like_one_process(*prepared(order))


@on_ranks(3)
@pytest.mark.parametrize("order", ORDERS[:2])
def test_three_ranks(order):
    assert_trains_like_one_process(*prepared(order))


@on_ranks(2)
@pytest.mark.parametrize("variant", ["bfloat16", "recomputed", "compiled", "mxfp8", "O1"])
def test_variants(variant):
    model, options = (
        new_model(),
        {"mxfp8": {"recipe": "mxfp8"}, "O1": {"level": "O1"}}.get(variant, {}),
    )
    policy = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        if variant == "bfloat16"
        else MixedPrecisionPolicy()
    )
    model, optimizer = initialize(shard(model, mp_policy=policy), **options)
    if variant == "recomputed":
        model.call = lambda block, x: checkpoint(block, x, use_reentrant=False)
    if variant == "compiled":
        model.blocks[1].forward = torch.compile(
            model.blocks[1].forward, fullgraph=True, backend="aot_eager"
        )
    assert_trains_like_one_process(
        model, optimizer, error=0.2 if variant == "bfloat16" else 0.05, **options
    )


def parallelize(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


@on_ranks(2)
@pytest.mark.parametrize("is_converted_first", [False, True])
def test_tensor_parallelism(is_converted_first):
    mesh = init_device_mesh("cpu", (2,))
    model, optimizer = initialize(
        new_model() if is_converted_first else parallelize(new_model(), mesh)
    )
    if is_converted_first:
        parallelize(model, mesh)
    assert_trains_like_one_process(model, optimizer, ranks=1, rank=0)


@on_ranks(4)
def test_tensor_parallelism_with_fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, optimizer = initialize(shard(parallelize(new_model(), mesh["tensor"]), mesh["data"]))
    assert_trains_like_one_process(model, optimizer, ranks=2, rank=mesh["data"].get_local_rank())
    resumed, its_optimizer = initialize(shard(new_model(), mesh["data"]))
    with shared_folder() as folder:
        save(model, optimizer, folder), load(resumed, its_optimizer, folder)
    assert all(
        torch.equal(whole(a), whole(b))
        for a, b in zip(model.parameters(), resumed.parameters(), strict=True)
    )


@on_ranks(2)
@pytest.mark.parametrize("syncs", [False, True])
def test_accumulation_and_clipping(syncs):
    (model, _), (twin, _) = initialize(shard(new_model())), initialize(new_model())
    for step in range(3):
        model.set_requires_gradient_sync(syncs or step == 2)
        model(batch(step, dist.get_rank())).backward()
        sum(twin(batch(step, rank)) / 2 for rank in range(2)).backward()
    norms = [whole(nn.utils.clip_grad_norm_(each.parameters(), 0.01)) for each in (model, twin)]
    assert norms[0].item() == pytest.approx(norms[1].item(), rel=0.01)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert relative_error(whole(ours.grad), theirs.grad) < 0.05


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    model, optimizer = initialize(shard(new_model()))
    scaler, before = torch.amp.GradScaler("cpu", 4.0), [whole(p) for p in model.parameters()]
    scaler.scale(model(batch(0, 0))).backward()
    if dist.get_rank():
        model.blocks[1].up.weight.grad.to_local()[0, 0] = torch.inf
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2
    assert all(
        torch.equal(whole(p), old) for p, old in zip(model.parameters(), before, strict=True)
    )


def live_bytes():
    gc.collect()
    plain = (
        x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter) and not x.is_meta
    )
    return sum({x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in plain}.values())


@on_ranks(4)
@pytest.mark.parametrize("order", ORDERS[:2])
def test_each_rank_keeps_its_share_and_gathers_about_a_byte(order):
    before, model = live_bytes(), new_model(width=256, hidden=1024, depth=4)
    model, optimizer = initialize(shard(model) if order == "shard first" else model)
    model = model if order == "shard first" else shard(model)
    count = sum(p.numel() for p in model.parameters())
    train(model, optimizer, range(2), [0])
    assert (live_bytes() - before) * 4 / count < 6.13 * 1.1

    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    sizes, gather, at_rest = [], getattr(dist, name), live_bytes()
    with mock.patch.object(
        dist,
        name,
        lambda out, *args, **kwargs: sizes.append(out.nbytes) or gather(out, *args, **kwargs),
    ):
        loss = model(batch(0, 0)[:1])
    assert 1 < sum(sizes) / count < 1.1
    assert (
        live_bytes() - at_rest
    ) / count < 0.4 and loss.requires_grad  # One layer, and no copies.


class shared_folder:
    def __enter__(self):
        self.own = tempfile.TemporaryDirectory()
        dist.broadcast_object_list(names := [self.own.name])
        return Path(names[0])

    def __exit__(self, *error):
        dist.barrier()
        self.own.cleanup()


def save(model, optimizer, folder):
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)


def load(model, optimizer, folder, group=None):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({0: weights, 1: moments}, checkpoint_id=folder, process_group=group)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


@on_ranks(3)
@pytest.mark.parametrize("order", ORDERS[:2])
def test_a_checkpoint_resumes_bit_for_bit_and_on_other_ranks(order):
    (model, optimizer), (resumed, its_optimizer) = prepared(order), prepared(order)
    train(model, optimizer, range(3), [0])
    two = dist.device_mesh.DeviceMesh("cpu", [0, 1])
    saved = [whole(p) for p in model.parameters()]
    with shared_folder() as folder:
        save(model, optimizer, folder), load(resumed, its_optimizer, folder)
        expected = train(model, optimizer, range(3, 6), [0])
        assert torch.equal(train(resumed, its_optimizer, range(3, 6), [0]), expected)
        assert all(
            torch.equal(whole(a), whole(b))
            for a, b in zip(model.parameters(), resumed.parameters(), strict=True)
        )
        if dist.get_rank() < 2:
            fewer = initialize(shard(new_model(), two))
            load(*fewer, folder, two.get_group())
            assert all(
                torch.equal(whole(p), old)
                for p, old in zip(fewer[0].parameters(), saved, strict=True)
            )
            torch.testing.assert_close(train(*fewer, range(3, 6), [0]), expected, rtol=2e-3, atol=0)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@on_ranks(2)
def test_a_checkpoint_is_small_and_exports_a_plain_model():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=256, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=4
    )  # fmt: skip
    torch.manual_seed(0)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(16)[None]
    plain, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model, optimizer = initialize(model)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    with shared_folder() as folder:
        save(model, optimizer, folder)
        if dist.get_rank() == 0:
            size = sum(file.stat().st_size for file in folder.iterdir())
            assert size / plain.num_parameters() < 5.4
            dcp_to_torch_save(folder, folder / "whole.pt")
            assert all(
                torch.equal(x, full[name])
                for name, x in torch.load(folder / "whole.pt")["0"].items()
            )
            plain.save_pretrained(folder / "plain", state_dict=dict(full))
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")
            assert all(torch.equal(p, full[name]) for name, p in loaded.named_parameters())


@on_ranks(2)
@pytest.mark.parametrize("option", ["flatten_optimizer_state_dict", "full_state_dict"])
def test_other_forms_of_the_state_resume_bit_for_bit(option):
    trained, resumed = prepared(ORDERS[0]), prepared(ORDERS[0])
    train(*trained, range(3), [0])
    options = StateDictOptions(**{option: True})
    state = get_optimizer_state_dict(*trained, options=options)
    set_optimizer_state_dict(*resumed, state, options=options)
    resumed[0].load_state_dict(trained[0].state_dict())
    assert torch.equal(train(*trained, range(3, 6), [0]), train(*resumed, range(3, 6), [0]))


@on_ranks(2)
def test_moments_are_never_dropped_between_torchs_adam_and_ours():
    model, options = shard(new_model()), StateDictOptions(full_state_dict=True)
    plain, ours = (model, torch.optim.AdamW(model.parameters())), prepared(ORDERS[0])
    train(*plain, range(3), [0]), train(*ours, range(3), [0])
    states = [get_optimizer_state_dict(*each, options=options) for each in (plain, ours)]
    with pytest.raises(ValueError, match="call initialize afterwards"):
        set_optimizer_state_dict(*ours, states[0], options=options)
    with pytest.raises((IndexError, TypeError)):
        set_optimizer_state_dict(*plain, states[1], options=options)

    expected = whole(plain[1].state[model.blocks[1].up.weight]["exp_avg"]).chunk(2)[dist.get_rank()]
    model = shard(new_model())
    optimizer = torch.optim.AdamW(model.parameters())
    set_optimizer_state_dict(model, optimizer, states[0], options=options)
    model, optimizer = te_overlay.initialize(model, optimizer, "O2")
    assert relative_error(optimizer.state[model.blocks[1].up.weight]["exp_avg"], expected) < 0.04


@on_ranks(2)
def test_an_asynchronous_checkpoint_holds_the_state_when_it_was_asked_for():
    trained, resumed = prepared(ORDERS[0]), prepared(ORDERS[0])
    train(*trained, range(3), [0])
    with shared_folder() as folder:
        saving = dcp.async_save(
            dict(enumerate(get_state_dict(*trained))),
            checkpoint_id=folder,
            process_group=dist.new_group(),
        )
        expected = train(*trained, range(3, 6), [0])
        saving.result()
        load(*resumed, folder)
    assert torch.equal(train(*resumed, range(3, 6), [0]), expected)


@on_ranks(2)
def test_replicas_of_a_single_shard():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    assert_trains_like_one_process(*initialize(shard(new_model(), mesh)))


@on_ranks(2)
def test_a_gathered_weight_refuses_writes():
    model, _ = prepared(ORDERS[0])
    with torch.no_grad():
        model(batch(0, 0))
        with pytest.raises(RuntimeError, match="reshard"):
            model.gate.weight.zero_()
        model.reshard()
        assert not whole(model.gate.weight.zero_()).any()


@on_ranks(2)
def test_converting_after_the_first_forward_pass_is_refused():
    model = shard(new_model())
    model(batch(0, 0))
    with pytest.raises(ValueError, match="before its first forward pass"):
        initialize(model)
