import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from te_overlay import mx
from tests import reference
from tests.helpers import arranged, arrangements, assert_same, random_bytes, sizes

pytestmark = pytest.mark.kernels

LAYOUTS = ("nvidia", "gfx950")


def check_both_ways(scales, layout, columnwise):
    expected = reference.swizzle(scales.t() if columnwise else scales, layout)
    swizzled = mx.swizzle(scales, layout, columnwise=columnwise)
    assert swizzled.shape == (expected.shape[::-1] if columnwise else expected.shape)
    assert swizzled.is_contiguous()
    assert torch.equal(swizzled.cpu().flatten(), expected.flatten())
    assert torch.equal(mx.unswizzle(swizzled, scales.shape, layout, columnwise=columnwise), scales)


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("tiles", [(1, 1), (1, 132), (132, 1), *((65, n) for n in range(256, 260))])
def test_whole_tiles(device, tiles, columnwise):
    shape = (tiles[0] * 128, tiles[1] * 4)
    check_both_ways(
        random_bytes(shape[::-1] if columnwise else shape).to(device), "nvidia", columnwise
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@given(sizes, sizes, st.booleans(), arrangements)
def test_any_shape_and_stride(device, layout, rows, columns, columnwise, how):
    check_both_ways(arranged(random_bytes((rows, columns)), how, device), layout, columnwise)


@given(sizes, sizes, st.sampled_from(LAYOUTS), arrangements)
def test_unswizzle_of_a_view(device, rows, columns, layout, how):
    scales = random_bytes((rows, columns))
    swizzled = arranged(reference.swizzle(scales, layout), how, device)
    assert_same(mx.unswizzle(swizzled, scales.shape, layout), scales)


def test_scales_in_torchs_own_type(device):
    scales = random_bytes((5, 7)).to(device)
    assert_same(mx.swizzle(scales.view(torch.float8_e8m0fnu)), reference.swizzle(scales, "nvidia"))


def test_bad_arguments():
    scales = random_bytes((5, 7))
    with pytest.raises(ValueError, match=r"unknown scale layout 'amd'.*gfx950"):
        mx.swizzle(scales, "amd")
    with pytest.raises(ValueError, match="2-D"):
        mx.swizzle(scales[0])
    with pytest.raises(TypeError, match="dtype Float"):
        mx.swizzle(scales.float())
    with pytest.raises(ValueError, match="take 128 x 8 bytes in the nvidia layout, not 35"):
        mx.unswizzle(scales, (5, 7))
