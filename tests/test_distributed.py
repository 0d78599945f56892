import sys

from tests.helpers import run

AGREE_ON_A_SCALE = """
import torch, torch.distributed as dist
from te_overlay import Dtypes, cast

dist.init_process_group("gloo")
rank = dist.get_rank()
result = cast(torch.full((3,), [1.0, 100.0][rank]), Dtypes.kfloat8_e4m3, sync=True)
assert (result.meta.amax.item(), result.meta.scale_inv.item()) == (100, 0.25)
assert result.float().tolist() == [[1, 96][rank]] * 3
result = cast(torch.ones(rank * 3), Dtypes.kfloat8_e4m3, sync=True)
assert result.meta.scale_inv.item() == 1 / 256
assert cast(torch.full((3,), [torch.nan, 1.0][rank]), Dtypes.kfloat16, sync=True).has_inf_or_nan()
dist.destroy_process_group()
"""


def torchrun(program, folder):
    (folder / "program.py").write_text(program)
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return run(*launcher, *loopback, folder / "program.py", cwd=folder, GLOO_SOCKET_IFNAME="lo")


def test_ranks_agree_on_a_scale(tmp_path):
    assert torchrun(AGREE_ON_A_SCALE, tmp_path).returncode == 0


DATA_PARALLEL = """
import copy, pytest, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
import te_overlay

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)  # The replicas start different, and see different data.

def assert_replicas_agree(tensors):
    mine = torch.cat([x.detach().float().flatten() for x in tensors])
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine)
    assert torch.equal(*both)

def make(bias=True):
    return te_overlay.initialize(nn.Sequential(nn.Linear(9, 33, bias), nn.Tanh(), nn.Linear(33, 5, bias)), None, "O2")

model, optimizer = make()
ddp = DistributedDataParallel(model)
with torch.no_grad():
    ddp(torch.ones(1, 9))
assert_replicas_agree(model.parameters())

# The average, with accumulation, and only bytes on the wire.
local, batches, sent = copy.deepcopy(model), torch.randn(2, 16, 9) * (1 + 9 * rank), []
exchange = dist.all_to_all_single
dist.all_to_all_single = lambda out, x, **options: (sent.append(x), exchange(out, x, **options))
with ddp.no_sync():
    ddp(batches[0]).square().sum().backward()
assert not sent
ddp(batches[1]).square().sum().backward()
assert [(x.dtype, x.numel()) for x in sent] == [(torch.uint8, 298 + 166)]
for x in batches:
    local(x).square().sum().backward()
for ours, theirs in zip(model.parameters(), local.parameters()):
    dist.all_reduce(mean := theirs.grad.float() / 2)
    assert (ours.grad.float() - mean).norm() < 0.05 * mean.norm()

# Accumulation without no_sync.
optimizer.zero_grad(), local.zero_grad()
for _ in range(64):
    ddp(batches[0]).sum().backward()
local(batches[0]).sum().backward()
dist.all_reduce(expected := local[0].weight.grad.float() * 32)
assert (model[0].weight.grad.float() - expected).norm() < 0.04 * expected.norm()
assert_replicas_agree(p.grad for p in model.parameters())

# Training, and an overflow that only one rank's FP8 gradient holds.
scaler = torch.amp.GradScaler("cpu")
for step in range(6):
    optimizer.zero_grad()
    before = model[0].weight.detach().float()
    if step == 3 and rank == 1:
        model[0].weight.grad = model[0].weight.keep_gradient(torch.full((33, 9), torch.inf))
    scaler.scale(ddp(torch.randn(16, 9)).square().mean()).backward()
    optimizer.all_reduce_grads(ddp)
    scaler.step(optimizer), scaler.update()
    assert torch.equal(model[0].weight, before) == (step == 3)
    assert_replicas_agree(model.parameters())

# Collectives that a program calls itself write to the scaled tensors, not to copies.
model, _ = make()
model(torch.ones(1, 9)).sum().backward()
dist.broadcast(model[0].weight.data, 0), dist.all_reduce(model[0].weight.grad)
assert_replicas_agree([model[0].weight, model[0].weight.grad])

# Nothing but converted weights; and a converted model inside a larger one.
for wrap, bias in ((lambda m: m, False), (nn.Sequential, True)):
    model, optimizer = make(bias)
    ddp = DistributedDataParallel(wrap(model))
    for _ in range(2):
        optimizer.zero_grad()
        ddp(torch.randn(16, 9)).square().mean().backward()
        optimizer.step()
    assert_replicas_agree([*model.parameters(), *(p.grad for p in model.parameters())])
with pytest.raises(ValueError, match="afterwards"):
    te_overlay.initialize(ddp)
model, _ = make()
model[2] = nn.Linear(33, 3)
with pytest.raises(RuntimeError, match="2.weight was replaced"):
    DistributedDataParallel(model)(torch.ones(1, 9))
ddp = DistributedDataParallel(make()[0])
with pytest.raises(NotImplementedError, match="join"), ddp.join():
    ddp(torch.ones(1, 9))

from torch.distributed.fsdp import fully_shard
mesh = dist.init_device_mesh("cpu", (2,))
with pytest.raises(ValueError, match="FSDP"):
    te_overlay.initialize(nn.Sequential(fully_shard(nn.Sequential(nn.Linear(4, 4)), mesh=mesh)))
with pytest.raises(RuntimeError, match="FSDP"):
    fully_shard(make()[0], mesh=mesh)(torch.ones(1, 9))
dist.destroy_process_group()
"""


def test_data_parallel_training(tmp_path):
    assert torchrun(DATA_PARALLEL, tmp_path).returncode == 0
