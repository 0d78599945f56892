"""Two-dimensional blocks and float32 scales."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from te_overlay import mx
from tests import reference
from tests.helpers import arranged, arrangements, assert_same, varied
from tests.reference import FP8, WIDE

pytestmark = pytest.mark.kernels

BLOCKS = [(1, 128), (128, 128), (128, 128), (128, 1), (16, 16), (64, 64), (3, 5), (2, 32), (7, 7)]
side = st.sampled_from([1, 5, 128, 130, 300])


def assert_follows_te(t, x, block, power_of_two):
    codes, scales, values = reference.float32_blocks(x, t.element, block, power_of_two)
    assert_same(t.codes[: len(x), : x.shape[1]], codes)
    assert_same(t.scales, scales)
    assert_same(t.dequantize(), values)


@given(
    st.tuples(side, side), st.sampled_from(BLOCKS), st.sampled_from(FP8), st.sampled_from(WIDE),
    st.booleans(), arrangements,
)  # fmt: skip
def test_float32_scales_follow_te(device, shape, block, element, dtype, power_of_two, how):
    x, options = (
        varied(shape, dtype),
        {"block": block, "scale": "float32", "power_of_two": power_of_two},
    )
    inp = arranged(x, how, device)
    assert_follows_te(mx.quantize(inp, element, **options), x, block, power_of_two)
    rows, columns = mx.quantize_both(inp, element, **options)
    strip = max(block) if 1 in block else None
    assert_follows_te(rows, x, (1, strip) if strip else block, power_of_two)
    assert_follows_te(columns, x, (strip, 1) if strip else block, power_of_two)
    assert (rows.axis, columns.axis) == (1, 0)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [(1, 128), (128, 128), (5, 100)])
def test_the_ends_of_the_range(device, block, dtype, power_of_two):
    sizes = torch.tensor([0, 1e-38, 1.3e-36, 448, 448.5, 3e38]).repeat_interleave(640)
    x = (torch.rand(len(sizes), 200) * sizes[:, None]).to(dtype)
    t = mx.quantize(x.to(device), "e4m3", block=block, scale="float32", power_of_two=power_of_two)
    assert_follows_te(t, x, block, power_of_two)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize("scale", ["float32", "e8m0"])
@pytest.mark.parametrize("block", [16, 6])
def test_nan_and_inf_spoil_their_own_square(device, block, scale, bad):
    x, expected = varied((2, 40, 40)), torch.zeros(2, 40, 40, dtype=torch.bool)
    x[1, block + 1, 2], expected[1, block : 2 * block, :block] = bad, True
    for t in mx.quantize_both(x.to(device), "e4m3", block=(block, block), scale=scale):
        assert_same(t.dequantize().isnan(), expected)


@pytest.mark.parametrize("layout", ["plain", "nvidia"])
@pytest.mark.parametrize("block", [(32, 32), (4, 6)])
def test_each_matrix_of_a_stack_has_its_own_blocks(device, block, layout):
    x = varied((3, 45, 70)).to(device)
    stack = mx.quantize(x, "e2m1", block=block, layout=layout)
    each = [mx.quantize(matrix, "e2m1", block=block) for matrix in x]
    assert_same(stack.dequantize(), torch.stack([t.dequantize() for t in each]))
    assert_same(stack.with_layout("plain").scales, torch.stack([t.scales for t in each]))
    assert each[0].scales.shape == (-(-45 // block[0]), -(-70 // block[1]))


@given(st.sampled_from([16, 128]), arrangements)
def test_stochastic_squares_are_the_same_on_every_route(device, block, how):
    def both(x):
        generator = torch.Generator().manual_seed(1)
        return mx.quantize_both(
            x, "e2m1", block=block, square=True, stochastic=True, generator=generator
        )

    x = varied((150, 140))
    first, second = both(arranged(x, how, device))
    # Blocks of one row, through other kernels, have the same scales if their maxima are planted.
    planted = x.clone().clamp(-8, 8)
    planted[:, ::block], planted[::block] = 8, 8
    generator = torch.Generator().manual_seed(1)
    strips = mx.quantize_both(planted, "e2m1", block=block, stochastic=True, generator=generator)
    for actual, expected in zip(both(arranged(planted, how, device)), strips, strict=True):
        assert_same(actual.codes, expected.codes)
    assert not torch.equal(first.dequantize(), second.dequantize())


def test_a_deepseek_checkpoint(device):
    """Its weights are not padded to whole blocks."""
    x = varied((300, 200))
    codes, scales, values = reference.float32_blocks(x, "e4m3", (128, 128), False)
    weight = codes.view(torch.float8_e4m3fn).to(device)
    assert_same(
        mx.MXTensor.from_packed(weight, scales.to(device), "e4m3", block=(128, 128)), values
    )


def test_an_absurd_block_is_refused():
    for block in (2**40, (2**20, 2), 65537):
        with pytest.raises(ValueError, match="at most 65536, or the length of its axis"):
            mx.quantize(torch.ones(4, 4), "e4m3", block=block)
    assert mx.nbytes((2, 10**5), "e4m3", block=10**5) == 2 * 10**5 + 2


@pytest.mark.parametrize("block", [(1, 4), (4, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_pair_with_a_side_of_one_keeps_its_axes(device, block, axis):
    x = varied((8, 64))
    ours = mx.quantize(x.to(device), "e4m3", block=block, scale="float32", axis=axis)
    assert_same(ours.dequantize(), reference.float32_blocks(x, "e4m3", block, False)[2])
    for each in (ours, ours.t()):
        options = {"shape": each.shape, "axis": each.axis}
        assert_same(mx.MXTensor.from_packed(each.codes, each.scales, each.format, **options), each)
