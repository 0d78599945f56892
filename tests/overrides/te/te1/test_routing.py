"""Which of TE 1.x's calls reach TE. The expectations are the checks in TE 1.13's sources."""

from unittest import mock

import pytest
import torch

from te_overlay.overrides.te.te1 import compiled, gemm_routing, gemms, routing
from te_overlay.overrides.te.types import DType

E4M3, E5M2, BF16, FP32 = DType.kFloat8E4M3, DType.kFloat8E5M2, DType.kBFloat16, DType.kFloat32
NOTHING = torch.Tensor()


def reaches_te(router, ours, *args, **kwargs):
    """On CPU tensors that claim to be on a Hopper GPU. Our own function never runs."""
    calls = []

    def te(*args, **kwargs):
        calls.append("te")

    def stop(*args, **kwargs):
        calls.append("ours")

    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("te_overlay.hardware.target_of", lambda device: "hopper"),
        mock.patch.object(gemms, "fp8_gemm", stop if ours is gemms.fp8_gemm else None),
    ):
        stop.__wrapped__, stop.__name__ = ours, ours.__name__
        router.route(te, stop)(*args, **kwargs)
    return calls == ["te"]


def codes(rows, columns, offset=0):
    return torch.zeros(rows * columns + offset, dtype=torch.uint8)[offset:].view(rows, columns)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((8, 4), torch.bfloat16, True),
        ((8, 2), torch.float32, True),
        ((64, 96), torch.float16, True),
        ((8, 2), torch.bfloat16, False),
        ((12, 32), torch.float32, False),
        ((57, 71), torch.float32, False),
        ((0, 32), torch.float32, False),
    ],
)
def test_bias_gradients_need_whole_vectors(shape, dtype, expected):
    x = torch.zeros(shape, dtype=dtype)
    arguments = (x, None, None, None, E4M3)
    assert reaches_te(routing, compiled.fused_cast_transpose_bgrad, *arguments) == expected


def test_casts_need_elements_aligned_buffers_and_one_dtype():
    def transposes(x, out):
        arguments = (x, None, None, None, out, codes(*x.shape[::-1]), E4M3)
        return reaches_te(routing, compiled.fused_cast_transpose, *arguments)

    assert transposes(torch.zeros(57, 71), codes(57, 71))
    assert not transposes(torch.zeros(32, 32), codes(32, 32, offset=1))
    assert not reaches_te(routing, compiled.cast_from_fp8, codes(0, 4), None, E4M3, FP32)

    def many(*inputs):
        rest = (None, None, None, *[[0, 1]] * 3, E4M3)
        return reaches_te(routing, compiled.fused_multi_cast_transpose_alloc, inputs, *rest)

    x = torch.zeros(8, 8)
    assert many(x, x) and not many(x, x.half()) and not many(x, torch.zeros(65)[1:].view(8, 8))


def te_gemm(n=16, k=16, kind=E4M3, **changes):
    like = {"dtype": torch.uint8 if kind in (E4M3, E5M2) else torch.bfloat16}
    arguments = {
        "A": torch.zeros(n, k, **like), "a": NOTHING, "A_type": kind, "transa": True,
        "B": torch.zeros(5, k, **like), "b": NOTHING, "B_type": kind, "transb": False,
        "D": torch.zeros(5, n).bfloat16(), "d": NOTHING, "D_type": BF16, "amax": NOTHING,
        "bias": NOTHING, "bias_type": BF16, "gelu": NOTHING, "grad": False,
    }  # fmt: skip
    return reaches_te(gemm_routing, gemms.te_gemm, *(arguments | changes).values(), None, 0)


def test_gemms_that_cublas_takes():
    bias = torch.zeros(32).bfloat16()
    assert te_gemm() and te_gemm(n=8) and te_gemm(bias=bias[8:24]) and te_gemm(B_type=E5M2)
    assert te_gemm(n=7, k=3, kind=BF16) and te_gemm(8, 3, BF16, gelu=torch.zeros(5, 8))
    assert te_gemm(n=4, D=torch.zeros(5, 4), D_type=FP32)


@pytest.mark.parametrize(
    "changes",
    [
        {"n": 12, "kind": BF16, "gelu": torch.zeros(5, 12)},
        {"kind": BF16, "D": torch.zeros(16, 5).bfloat16().t()},
        {"kind": BF16, "B": torch.zeros(5, 16)},
        {"kind": BF16, "bias": torch.zeros(17).bfloat16()[1:]},
        {"kind": E5M2},
        {"k": 24},
        {"n": 12},
        {"n": 8, "D": codes(5, 8), "D_type": E4M3},
        {"transa": False},
        {"A": codes(16, 16, offset=8)},
        {"bias": torch.zeros(16)},
        {"bias": torch.zeros(32).bfloat16()[::2]},
        {"bias": torch.zeros(16).bfloat16(), "grad": True},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_gemms_that_it_refuses_or_misreads(changes):
    assert not te_gemm(**changes)


def test_the_fp8_gemm_wrapper():
    def call(rows=8, **options):
        operands = (codes(16, 16), None, 0, E4M3, codes(rows, 16), None, 0, E4M3)
        return reaches_te(gemm_routing, gemms.fp8_gemm, *operands, torch.bfloat16, None, **options)

    sliced = torch.zeros(17).bfloat16()[1:]
    assert call() and call(bias=sliced) and call(bias=sliced.clone(), use_bias=True)
    assert not call(rows=5) and not call(bias=sliced, use_bias=True)
    assert not call(out=torch.zeros(16, 8).bfloat16().t())
