"""The operators as torch sees them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from te_overlay import Dtypes, cast, mx
from tests import reference
from tests.helpers import assert_same, random_bytes, varied


def sample_arguments(device):
    x, codes = varied((6, 40)).to(device), random_bytes((6, 40)).to(device)

    fp4 = mx.quantize(x, "e2m1")

    def parts(qtype):
        scaled = cast(x.abs(), qtype)
        return [scaled.value, scaled.meta.scale_inv, scaled.meta.amax]

    def one():
        return torch.ones(1, device=device)

    def buffers():
        return codes.clone(), codes.t().contiguous()

    return {
        "cast": (x, "e4m3", *buffers(), one(), one(), one()),
        "cast_dynamic": (x, "float32", "e5m2", *buffers(), one(), one(), one(), one(), one()),
        "dequantize": (codes.t() // 4, "e4m3", one(), torch.bfloat16),
        "adam_step": (
            [*parts(Dtypes.kfloat16), *parts(Dtypes.kfloat8_e4m3), *parts(Dtypes.kfloat16)],
            parts(Dtypes.kfloat32),
            [1],
            1,
            0.1,
            0.9,
            0.99,
            1e-8,
            0.0,
            True,
            False,
        ),
        "measure": (x, "float32", one()),
        "mx_quantize": (
            x,
            "float32",
            "e2m1",
            "e8m0",
            32,
            "rceil",
            "plain",
            *fp4.clone()._buffers(),
            None,
            None,
        ),
        "mx_dequantize": (fp4.codes, fp4.scales, "e2m1", "e8m0", 32, "plain", 40, torch.float16),
        "mx_decode_scales": (codes // 2, "e8m0", False),
        "mx_repack": (codes, 8, 6),
        "copy_bytes": (codes, *buffers()),
        "update_scale": (one(), one(), 448.0, 1),
        "swizzle": (codes, "nvidia", True),
        "unswizzle": (mx.swizzle(codes), codes.shape, "nvidia", False),
    }


OPERATORS = sorted(
    name.removeprefix("te_overlay::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("te_overlay::")
)


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, name):
    operator = getattr(torch.ops.te_overlay, name).default
    assert set(torch.library.opcheck(operator, sample_arguments(device)[name]).values()) == {
        "SUCCESS"
    }


def test_inductor_compiles_a_whole_graph(device):
    def job(x):
        codes = cast(x * 2, Dtypes.kfloat16).cast(Dtypes.kfloat8_e4m3)
        rows, columns = mx.quantize_both(codes, "e2m1", layout="nvidia")
        blocks = rows.dequantize(), columns.scales, mx.quantize(x, "nvfp4", axis=0).dequantize()
        return codes.float(), mx.swizzle(codes.fp8_transpose().value), *blocks

    compiled = torch.compile(job, fullgraph=True)
    for shape in [(20, 33), (131, 8)]:
        x = varied(shape).to(device)
        for actual, expected in zip(compiled(x), job(x), strict=True):
            assert_same(actual, expected)


def test_python_threads_and_inference_mode(device):
    def job(seed):
        x = varied((300, 300), seed=seed)
        with torch.inference_mode():
            result = cast(x.to(device), Dtypes.kfloat8_e4m3)
        assert_same(result.value, reference.encode(x, "e4m3", result.meta.scale.item()))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(16)))
