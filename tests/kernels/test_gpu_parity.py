"""Our CUDA bytes against our CPU bytes and TE's kernels, and what only a GPU can show.

Every test that takes `device` also runs on the GPU under `pytest -m gpu`.
"""

import pytest
import torch

from te_overlay import Dtypes, cast, from_te, mx, to_te
from te_overlay.overrides.te.te1 import wrappers
from tests.helpers import (
    QTYPES,
    TE_VERSION,
    assert_same,
    every_value,
    needs_te,
    random_bytes,
    varied,
)
from tests.reference import ELEMENTS, FP8, WIDE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", QTYPES)
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("shape", [(4096, 4096), (5743, 712), (1, 70001)])
def test_cuda_equals_cpu(shape, dtype, name):
    x = varied(shape, dtype)
    on_cpu, on_gpu = cast(x, QTYPES[name]), cast(x.cuda(), QTYPES[name])
    assert_same(on_gpu.value, on_cpu.value)
    assert_same(on_gpu.meta.scale_inv, on_cpu.meta.scale_inv)
    for dtype in WIDE:
        assert_same(on_gpu.to(dtype), on_cpu.to(dtype))
    assert_same(*(each.t().cast(Dtypes.kfloat8_e5m2).value for each in (on_gpu, on_cpu)))


def te_cast_transpose(te1, x, kind, scale, amax):
    if TE_VERSION[0] == 1:
        own, scale_inv = te1.texcpp.fp8_cast_transpose_fused.__wrapped__, torch.ones_like(scale)
        return *own(x, None, None, kind, scale=scale, amax=amax, scale_inv=scale_inv), scale_inv
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer

    result = Float8Quantizer(scale, amax, kind)(x)
    transposed = result._data.t() if result._transpose is None else result._transpose
    return result._data, transposed, result._scale_inv


@needs_te()
@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("dtype", WIDE)
def test_casts_equal_te(te1, dtype, name):
    kind, scale = getattr(te1.tex.DType, QTYPES[name].name), torch.tensor([0.37], device="cuda")
    all_values = every_value(torch.bfloat16).nan_to_num().to(dtype).view(256, 256)
    for x in (all_values.cuda(), varied((1000, 720), dtype).cuda()):
        our_amax, te_amax, scale_inv = (torch.zeros_like(scale) for _ in range(3))
        scalars = {"scale": scale, "amax": our_amax, "scale_inv": scale_inv}
        ours = *wrappers.fp8_cast_transpose_fused(x, None, None, kind, **scalars), scale_inv
        for actual, expected in zip(
            ours, te_cast_transpose(te1, x, kind, scale, te_amax), strict=True
        ):
            assert_same(actual, expected)
        assert_same(our_amax, te_amax)


def test_streams_and_graphs_without_synchronising():
    def job():
        recast = cast(x, Dtypes.kfloat16).cast(Dtypes.kfloat8_e4m3)
        rows, columns = mx.quantize_both(recast, "nvfp4", layout="nvidia")
        product = mx.matmul(rows, rows.t())
        return recast.float(), mx.swizzle(recast.fp8_transpose().value), columns.codes, product

    x = varied((300, 500)).cuda()
    job()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = job()
    x.copy_(varied((300, 500), seed=1) * 100)
    graph.replay()
    for actual, expected in zip(captured, job(), strict=True):
        assert_same(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_other_than_the_current_one():
    scales = random_bytes((200, 12))
    assert_same(mx.swizzle(scales.cuda(1)), mx.swizzle(scales))


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("element", [*ELEMENTS, "nvfp4"])
@pytest.mark.parametrize("shape", [(4096, 4096), (5743, 712)])
def test_mx_on_cuda_equals_cpu(shape, element, stochastic):
    def both(x):
        generator = torch.Generator().manual_seed(3) if stochastic else None
        return mx.quantize_both(
            x, element, layout="nvidia", stochastic=stochastic, generator=generator
        )

    x = varied(shape, torch.bfloat16)
    for on_gpu, on_cpu in zip(both(x.cuda()), both(x), strict=True):
        assert_same(on_gpu.codes, on_cpu.codes)
        assert_same(on_gpu.scales, on_cpu.scales)
        assert_same(on_gpu.dequantize(torch.bfloat16), on_cpu.dequantize(torch.bfloat16))


@needs_te(2)
def test_swizzle_and_mxfp8_equal_tes_kernels(te1):
    import transformer_engine_torch as tex

    x = varied((256, 384), torch.bfloat16).cuda()
    theirs = to_te(*mx.quantize_both(x, "e4m3"))
    if torch.cuda.get_device_capability() >= (10, 0):
        theirs = tex.quantize.__wrapped__(x, theirs._quantizer)
    tex.swizzle_scales_for_gemm_.__wrapped__(theirs)
    for ours in mx.quantize_both(x, "e4m3", layout="nvidia"):
        back = from_te(theirs, columnwise=ours.axis == 0)
        assert_same(back.codes, ours.codes)
        assert_same(back.scales, ours.scales)
