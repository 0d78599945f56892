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
