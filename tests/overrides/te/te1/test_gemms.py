"""TE 1.x's GEMMs, through the names that programs call."""

import pytest
import torch
from torch.nn import functional

from te_overlay import Dtypes, cast, mx
from tests import reference
from tests.helpers import assert_same

pytestmark = pytest.mark.te

NOTHING = torch.Tensor()


def assert_close(actual, expected):
    tolerance = 2e-3 if actual.is_cuda else max(torch.finfo(actual.dtype).eps, 1e-5)
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual.double().cpu(), expected, rtol=tolerance * 4, atol=tolerance * scale
    )


@pytest.fixture(params=[(32, 64, 48), (5, 33, 7), (0, 16, 16), (3, 0, 5)])
def problem(request, te1, device):
    """fp8_gemm's first eight arguments, and their product in float64."""
    m, k, n = request.param
    a, b = (
        reference.encode(torch.randn(n, k), "e4m3", 4),
        reference.encode(torch.randn(m, k), "e5m2", 3),
    )
    scale_inv, slots, types = (
        torch.tensor([1 / 3, 0.25], device=device),
        te1.tex.FP8FwdTensors,
        te1.tex.DType,
    )
    arguments = (
        *(a.to(device), scale_inv, slots.GEMM1_WEIGHT, types.kFloat8E4M3),
        *(b.to(device), scale_inv, slots.GEMM1_INPUT, types.kFloat8E5M2),
    )
    return arguments, reference.decode(b, "e5m2", 1 / 3).double() @ reference.decode(
        a, "e4m3", 0.25
    ).double().t()


@pytest.fixture
def workspace(device):
    return torch.empty(1 << 25, dtype=torch.uint8, device=device)


def test_bias_and_accumulation(te1, device, problem, workspace):
    arguments, expected = problem
    bias = torch.randn(expected.shape[1]).bfloat16()
    out, gelu_input = te1.texcpp.fp8_gemm(
        *arguments, torch.bfloat16, workspace, bias=bias.to(device), use_bias=True
    )
    assert (out.dtype, gelu_input.numel()) == (torch.bfloat16, 0)
    assert_close(out, expected + bias)
    total = torch.ones(expected.shape, device=device)
    assert (
        te1.texcpp.fp8_gemm(
            *arguments, torch.bfloat16, workspace, accumulate=True, out=total, bias=bias
        )[0]
        is total
    )
    assert_close(total, expected + 1)


def test_gelu_with_fp8_output(te1, device, problem, workspace):
    arguments, expected = problem
    meta = te1.tex.FP8TensorMeta()
    meta.scale, meta.amax_history = (
        torch.tensor([0.0, 0, 8], device=device),
        torch.zeros(2, 3, device=device),
    )
    options = {
        "out_index": te1.tex.FP8FwdTensors.GEMM1_OUTPUT,
        "D_dtype": te1.tex.DType.kFloat8E4M3,
    }
    out, gelu_input = te1.texcpp.fp8_gemm(
        *arguments, torch.uint8, workspace, gelu=True, fp8_meta_tensor=meta, **options
    )
    activated = functional.gelu(expected, approximate="tanh")
    assert_close(gelu_input, expected)
    torch.testing.assert_close(
        reference.decode(out, "e4m3", 1 / 8).double(), activated, rtol=2**-4, atol=2e-2
    )
    largest = activated.abs().max().item() if out.numel() else 0
    assert meta.amax_history.flatten().tolist() == [0, 0, pytest.approx(largest, rel=1e-2), 0, 0, 0]


def te_gemm(
    te1, a, transa, b, transb, out, bias=NOTHING, pre_gelu=NOTHING, grad=False, accumulate=False
):
    kind, space = te1.tex.DType.kFloat32, torch.empty(1 << 22, dtype=torch.uint8, device=out.device)
    te1.tex.te_gemm(
        a, NOTHING, kind, transa, b, NOTHING, kind, transb, out, NOTHING, kind, NOTHING,
        bias, kind, pre_gelu, grad, space, len(space), accumulate, False, 0,
    )  # fmt: skip
    return out


def test_the_three_unquantized_gemms_of_a_layer(te1, device):
    x, weight, bias, upstream = (
        torch.randn(s, device=device) for s in [(9, 20), (12, 20), (12,), (9, 12)]
    )
    leaves = [each.double().cpu().requires_grad_() for each in (x, weight, bias)]
    hidden = functional.gelu(leaves[0], approximate="tanh")
    expected = functional.linear(hidden, *leaves[1:])
    gradients = torch.autograd.grad(expected, leaves, upstream.double().cpu())

    hidden, new = hidden.detach().float().to(device), x.new_zeros
    assert_close(te_gemm(te1, weight, True, hidden, False, new(9, 12), bias), expected.detach())
    assert_close(
        te_gemm(te1, weight, False, upstream, False, new(9, 20), pre_gelu=x, grad=True),
        gradients[0],
    )
    assert_close(
        te_gemm(te1, hidden, False, upstream, True, new(12, 20), bias, grad=True), gradients[1]
    )
    assert_close(bias, gradients[2])


def test_an_fp8_layer_of_any_shape(te1, device, workspace):
    """The calls of TE 1.x's Linear, forward and backward."""
    cpp, types, fwd = te1.texcpp, te1.tex.DType, te1.tex.FP8FwdTensors
    e4m3, e5m2 = types.kFloat8E4M3, types.kFloat8E5M2
    meta = te1.tex.FP8TensorMeta()
    meta.scale, meta.scale_inv = (
        torch.tensor([50.0, 70, 900], device=device),
        torch.ones(3, device=device),
    )
    meta.amax_history = torch.zeros(1, 3, device=device)
    x, weight, upstream = (
        torch.randn(shape, device=device) for shape in [(57, 33), (71, 33), (57, 71)]
    )

    x8, x8_t = cpp.fp8_cast_transpose_fused(x, meta, fwd.GEMM1_INPUT, e4m3)
    w8, w8_t = cpp.fp8_cast_transpose_fused(weight, meta, fwd.GEMM1_WEIGHT, e4m3)
    _, g8, g8_t = cpp.fp8_cast_transpose_bgrad_fused(upstream, meta, 2, e5m2)
    qx, qw, qg = (
        reference.decode(reference.encode(value, name, scale), name, 1 / scale).double()
        for value, name, scale in [(x, "e4m3", 50), (weight, "e4m3", 70), (upstream, "e5m2", 900)]
    )
    for a, a_slot, b, b_slot, expected in [
        (w8, 1, x8, 0, qx @ qw.t()),
        (w8_t, 1, g8, 2, qg @ qw),
        (x8_t, 0, g8_t, 2, qg.t() @ qx),
    ]:
        b_type = e5m2 if b_slot else e4m3
        out, _ = cpp.fp8_gemm(
            a,
            meta.scale_inv,
            a_slot,
            e4m3,
            b,
            meta.scale_inv,
            b_slot,
            b_type,
            torch.float32,
            workspace,
        )
        assert_close(out, expected)


def test_operands_with_scales_of_their_own(te1, device):
    a, b = (
        mx.quantize(torch.randn(7, 40, device=device), "e2m1"),
        cast(torch.randn(3, 40, device=device), Dtypes.kfloat8_e4m3),
    )
    out, _ = te1.texcpp.fp8_gemm(a, None, None, None, b, None, None, None, torch.float32, None)
    assert_close(out, b.float().double().cpu() @ a.float().double().cpu().t())


def test_refusals_change_nothing(te1):
    codes, one, kind = torch.ones(4, 8).byte(), torch.ones(1), te1.tex.DType.kFloat8E4M3
    out = torch.zeros(4, 4)
    for options, error, message in [
        ({"ub_algo": 1}, NotImplementedError, "ub_algo.*communication overlap"),
        ({"ub": object()}, NotImplementedError, "ub: "),
        ({"D_dtype": kind}, ValueError, "needs fp8_meta_tensor and out_index"),
        ({"D_dtype": te1.tex.DType.kFloat16}, TypeError, "given as float16"),
        ({"use_bias": True, "bias": one}, ValueError, r"bias must have shape \(4,\)"),
        ({"out": out[1:]}, ValueError, r"output must have shape \(4, 4\)"),
    ]:
        with pytest.raises(error, match=message):
            te1.texcpp.fp8_gemm(
                codes,
                one,
                0,
                kind,
                codes,
                one,
                0,
                kind,
                torch.float32,
                None,
                **{"out": out, **options},
            )
    assert_same(out, torch.zeros(4, 4))
