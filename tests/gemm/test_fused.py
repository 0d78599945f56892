"""The kernel that decodes a quantized matrix while it multiplies, against float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from te_overlay import Dtypes, cast, mx
from te_overlay.kernels import ops

pytestmark = pytest.mark.kernels

FORMATS = [
    *({"element": name} for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "nvfp4")),
    {"element": "e2m1", "block": 128, "layout": "gfx950"},
    {"element": "nvfp4", "square": True, "layout": "nvidia"},
    {"element": "e4m3", "block": 16, "scale": "e5m3"},
    {"element": "e4m3", "block": (128, 128), "scale": "float32"},
    {"element": "e3m2", "block": 16},
    {"element": "e2m1", "block": 48, "layout": "nvidia"},
    {"element": "e5m2", "block": (3, 256), "scale": "float32", "power_of_two": True},
]


def assert_is_product(result, x, weight):
    """Within the error of float32 sums."""
    x, weight = x.double().cpu(), weight.double().cpu()
    assert ((result.cpu() - x @ weight.t()).abs() <= 2e-6 * (x.abs() @ weight.abs().t())).all()


@given(
    st.sampled_from(FORMATS),
    st.integers(1, 8),
    st.sampled_from([1, 3, 5, 37]),
    st.integers(0, 15),
    st.integers(1, 140),
)
def test_any_format_and_size(device, options, rows, steps, missing, columns):
    x, weight = (
        torch.randn(count, 32 * steps - missing, device=device) for count in (rows, columns)
    )
    weight = mx.quantize(weight * torch.rand_like(weight[:1]).pow(4), **options)
    with mock.patch.object(ops, "decoding_matmul", wraps=ops.decoding_matmul) as kernel:
        assert_is_product(mx.matmul(x, weight.t()), x, weight.dequantize())
    assert kernel.called


@given(
    st.sampled_from(FORMATS),
    st.sampled_from([9, 16, 17, 40, 64, 65, 81, 128, 530]),
    st.sampled_from([7, 48, 130, 300]),
    st.sampled_from([1, 7, 13, 48, 55, 100]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_more_rows(device, options, rows, length, columns, dtype):
    x, bias = (
        torch.randn(rows, length, device=device).to(dtype),
        torch.randn(columns, device=device),
    )
    weight = mx.quantize(torch.randn(columns, length, device=device), **options)
    with_bias = (
        torch.cat([x, torch.ones_like(x[:, :1])], 1),
        torch.cat([weight.dequantize(), bias[:, None]], 1),
    )
    assert_is_product(mx.matmul(x, weight.t(), bias=bias), *with_bias)


@pytest.mark.parametrize("options", FORMATS)
def test_a_wide_matrix_is_not_decoded_for_hundreds_of_rows(options):
    x, weight = torch.randn(300, 70), mx.quantize(torch.randn(601, 70), **options)
    with mock.patch.object(ops, "decoding_matmul", wraps=ops.decoding_matmul) as kernel:
        assert_is_product(mx.matmul(x, weight.t()), x, weight.dequantize())
    assert kernel.called


@pytest.mark.parametrize("rows", [3, 70, 200])
def test_transposed_operands_with_scales_whose_product_is_below_float32(device, rows):
    x, weight = (
        cast(torch.randn(301, count, device=device) * size, Dtypes.kfloat8_e4m3)
        for count, size in ((rows, 1e-14), (1200, 1e-19))
    )
    assert_is_product(mx.matmul(x.t(), weight), x.float().t(), weight.float().t())


@pytest.mark.parametrize("rows", [2, 37])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_result_is_rounded_once(device, rows, dtype):
    x, weight = (torch.randint(-8, 9, (n, 300), device=device).float() for n in (rows, 53))
    weight, bias = mx.quantize(weight, "e4m3"), torch.rand(53, device=device).bfloat16().float()
    expected = (x.double() @ weight.dequantize().double().t() + bias).float().to(dtype)
    assert torch.equal(mx.matmul(x, weight.t(), dtype, bias=bias), expected)


def test_rows_with_many_blocks(device):
    x, weight = torch.randn(2, 9000, device=device), torch.randn(5, 9000, device=device)
    weight = mx.quantize(weight * torch.logspace(-2, 2, 9000, device=device), "nvfp4")
    assert_is_product(mx.matmul(x, weight.t()), x, weight.dequantize())


@pytest.mark.parametrize("qtype", [Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2])
def test_one_scale_for_the_matrix(device, qtype):
    x, weight = torch.randn(3, 96, device=device), cast(torch.randn(50, 96, device=device), qtype)
    assert_is_product(mx.matmul(x, weight.t()), x, weight.float())


@given(st.sampled_from(FORMATS), st.lists(st.integers(0, 20), min_size=1, max_size=4))
def test_experts(device, options, sizes):
    x, stack = (
        torch.randn(sum(sizes) + 1, 96, device=device),
        torch.randn(len(sizes), 9, 96, device=device),
    )
    stack, offsets = mx.quantize(stack, **options), torch.tensor(sizes, device=device).cumsum(0)
    *parts, rest = mx.grouped_matmul(x, stack.mT, offsets).split([*sizes, 1])
    for part, rows, expert in zip(parts, x.split([*sizes, 1]), stack.dequantize(), strict=False):
        assert_is_product(part, rows, expert)
    assert not rest.any()


@pytest.mark.parametrize("element", ["e4m3", "e2m1", "e3m2"])
@pytest.mark.parametrize("rows", [1, 2, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_shows_in_its_own_row_and_column(device, element, rows, dtype):
    x, weight = torch.ones(rows, 96, device=device, dtype=dtype), torch.ones(3, 96, device=device)
    x[0, 95] = weight[2, 70] = torch.nan
    result = mx.matmul(x, mx.quantize(weight, element).t())
    assert result.isnan().tolist() == [[row == 0, row == 0, True] for row in range(rows)]
