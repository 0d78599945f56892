import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from te_overlay import padding
from tests.helpers import ROOT, assert_same

CASES = ROOT.parent / "shared/facts/padding_cases.json"


@pytest.mark.skipif(not CASES.exists(), reason=f"needs TVM's cases, in {CASES}")
def test_the_cases_of_tvms_tests():
    cases = json.loads(CASES.read_text())
    assert len(cases) == 95
    for case in cases:
        arguments = (case[key] for key in ("op", "data_shape", "weight_shape", "dtype", "layout"))
        assert padding.plan(*arguments).pad == tuple(case["pad"].values()), case


@pytest.mark.parametrize(
    ("sizes", "dtype", "pad"),
    [
        ((24, 16, 24), "float16", (8, 0, 0)),  # The second tile ties with the third.
        ((24, 16, 9), "bfloat16", (8, 0, 7)),  # The first ties with the second.
        ((8, 16, 32), torch.float16, (0, 0, 0)),
        ((8, 16, 3), "float16", (0, 0, 0)),
        ((8, 16, 10), "int4", (0, 0, 0)),  # 3.2 times the work.
        ((4, 64, 4 * 4), "int4", (4, 0, 0)),
        ((4, 64, 12), "int4", (4, 0, 4)),
        ((3, 64, 8), "int4", (5, 0, 0)),
        ((4, 24, 8), "int4", (4, 8, 0)),
        ((4, 64, 3), "int4", (0, 0, 0)),
        ((8, 16, 6), "int4", (0, 16, 2)),
        ((4, 32, 16), "uint8", (0, 0, 0)),
        ((7, 15, 33), "float32", (0, 0, 0)),
        ((0, 15, 33), "float16", (0, 0, 0)),
        ((1, 1, 1), "e4m3", (0, 15, 15)),
        ((1, 1, 1), "mxfp8", (0, 31, 15)),
    ],
)
def test_plans(sizes, dtype, pad):
    m, k, n = sizes
    assert padding.plan("dense", (m, k), (n, k), dtype).pad == pad


def test_the_threshold_itself_is_accepted(monkeypatch):
    # No small shape pads to exactly three times its work, but one pads to exactly twice.
    monkeypatch.setattr(padding.plans, "MAX_EXTRA_WORK", 1)
    assert padding.plan("dense", (4, 32), (8, 32), "int4").pad == (4, 0, 0)
    assert padding.plan("dense", (4, 31), (8, 31), "int4").pad == (0, 0, 0)


def test_int_mm_is_always_padded_and_nchw_equals_nhwc():
    assert padding.plan("dense", (1, 1), (1, 1), "int8", int_mm=True).padded_sizes == (24, 8, 8)
    nchw = padding.plan("conv2d", (7, 33, 9, 9), (60, 33, 3, 3), "bfloat16")
    assert nchw == padding.plan("conv2d", (7, 9, 9, 33), (3, 3, 33, 60), "float16", "NHWC")
    assert nchw.pad == (1, 15, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("conv3d", (1, 1), (1, 1), "int8"), "dense, batch_matmul, conv2d"),
        (("dense", (1, 1), (1, 1), "int8", "NHWC"), "no layout 'NHWC'"),
        (("dense", (1, 1, 1), (1, 1), "int8"), "two 2-D shapes"),
        (("dense", (4, 5), (4, 6), "int8"), "disagree on K"),
        (("dense", (4, 5), (4, 5), "fp16"), "unknown dtype"),
    ],
)
def test_bad_plans(arguments, message):
    with pytest.raises(ValueError, match=message):
        padding.plan(*arguments)


class Shapes(TorchFunctionMode):
    """The operands' shapes in the last product that torch was asked for."""

    last = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (functional.linear, torch.bmm, torch.conv2d, torch._int_mm):
            self.last = (args[0].shape, args[1].shape)
        return function(*args, **(kwargs or {}))


def small_integers(shape, dtype, device):
    """Sums of their products are exact in every type, in any order."""
    values = torch.randint(-1, 2, shape).to(device, dtype)
    return values.requires_grad_(dtype.is_floating_point)


def assert_equal_with_gradients(ours, plain, *operands):
    result, doubles = (
        ours(*operands),
        [x.detach().cpu().double().requires_grad_() for x in operands],
    )
    expected = plain(*doubles)
    assert result.is_contiguous() or result.is_contiguous(memory_format=torch.channels_last)
    assert result.dtype == (torch.int32 if operands[0].dtype == torch.int8 else operands[0].dtype)
    assert torch.equal(result.cpu().double(), expected)
    if result.requires_grad:
        upstream = torch.randint_like(expected, -1, 2)
        gradients = torch.autograd.grad(result, operands, upstream.to(result))
        for actual, wanted in zip(
            gradients, torch.autograd.grad(expected, doubles, upstream), strict=True
        ):
            assert torch.equal(actual.cpu().double(), wanted)


size = st.integers(0, 40)
kinds = st.sampled_from(
    [(torch.float16, None), (torch.bfloat16, None), (torch.int8, None), (torch.int8, "int4")]
)


@given(size, size, size, kinds)
def test_linear_and_bmm(device, m, k, n, kind):
    dtype, name = kind
    x, weight, bias, stack = (
        small_integers(s, dtype, device) for s in [(2, m, k), (n, k), (n,), (2, k, n)]
    )
    assert_equal_with_gradients(
        lambda *a: padding.linear(*a, dtype=name), functional.linear, x, weight, bias
    )
    assert_equal_with_gradients(lambda *a: padding.bmm(*a, dtype=name), torch.bmm, x, stack)


def test_integer_products_use_their_whole_range(device):
    x, weight = (torch.randint(-128, 128, (n, 301), dtype=torch.int8) for n in (5, 33))
    assert_same(padding.linear(x.to(device), weight.to(device)), x.int() @ weight.int().t())
    with pytest.raises(TypeError, match="must both be int8"):
        padding.linear(x, weight.float())


@given(
    st.integers(5, 9),
    st.integers(10, 17),
    st.integers(20, 33),
    kinds,
    st.sampled_from(["NCHW", "NHWC", "HWNC"]),
)
def test_conv2d(device, batch, inputs, outputs, kind, layout):
    dtype, name = kind
    order = {"NCHW": ("nchw", "oihw"), "NHWC": ("nhwc", "hwio"), "HWNC": ("hwnc", "hwoi")}[layout]

    def ours(x, weight, bias):
        x, weight = torch.einsum(f"nchw->{order[0]}", x), torch.einsum(f"oihw->{order[1]}", weight)
        result = padding.conv2d(x, weight, bias, 2, 1, layout=layout, dtype=name)
        return torch.einsum(f"{order[0]}->nchw", result).contiguous()

    shapes = [(batch, inputs, 4, 5), (outputs, inputs, 2, 3), (outputs,)]
    operands = (small_integers(shape, dtype, device) for shape in shapes)
    assert_equal_with_gradients(ours, lambda *a: functional.conv2d(*a, 2, 1), *operands)


def test_torch_really_gets_padded_operands():
    with Shapes() as seen:
        padding.linear(torch.ones(7, 15).half(), torch.ones(30, 15).half())
        assert seen.last == ((8, 16), (32, 16))
        padding.linear(torch.ones(1, 3).char(), torch.ones(2, 3).char())
        assert seen.last == ((24, 8), (8, 8))
        padding.bmm(torch.ones(2, 7, 15).half(), torch.ones(2, 15, 30).half())
        assert seen.last == ((2, 8, 16), (2, 16, 32))
        with torch.autocast("cpu"):
            padding.conv2d(torch.ones(7, 15, 2, 2), torch.ones(30, 15, 1, 1))
        assert seen.last == ((8, 16, 2, 2), (32, 16, 1, 1))


def make_model():
    convolutions = [
        nn.Conv2d(3, 15, 3),
        nn.Conv2d(15, 30, 3, padding="same"),
        nn.Conv2d(30, 30, 1, groups=2),
    ]
    return nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(120, 64), nn.Linear(64, 64), nn.Linear(64, 257)
    )


def test_legalize_keeps_parameters_results_and_gradients():
    plain = make_model().double()
    model = copy.deepcopy(plain)
    parameters = list(model.parameters())
    report = padding.legalize(model, force=True)
    assert list(report) == [
        ("1", (15, 30), (16, 32)),
        ("4", (120, 64), (128, 64)),
        ("6", (64, 257), (64, 264)),
    ]
    assert list(report.left_alone) == ["0", "2"] and padding.legalize(model, force=True) == report
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)

    with Shapes() as seen:
        copy.deepcopy(model)(torch.ones(5, 3, 4, 4).double())
    assert seen.last == ((5, 64), (264, 64))
    for variant in (model, torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)):
        for batch in (5, 9):
            x = torch.randn(batch, 3, 4, 4).double()
            results = [
                (y := each(x), torch.autograd.grad(y.square().sum(), list(each.parameters())))
                for each in (variant, plain)
            ]
            torch.testing.assert_close(*results)


def test_legalize_leaves_the_cpu_alone():
    model = make_model().half()
    report = padding.legalize(model)
    assert not report and "gains nothing" in str(report) and type(model[-1]) is nn.Linear
