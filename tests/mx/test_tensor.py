"""MXTensor's views, checks, layouts and conversions."""

import pytest
import torch

from te_overlay import mx
from tests import reference
from tests.helpers import assert_same, random_bytes, relative_error, varied
from tests.reference import ELEMENTS


def test_what_counts_as_mx():
    assert all(mx.is_mx(element, block) for element in ELEMENTS for block in (1, 32, 128))
    assert mx.is_mx(torch.float8_e5m2) and not mx.is_mx("e4m3", 0)
    assert not any(map(mx.is_mx, ["float32", "int8", "e8m0", torch.bfloat16, None]))
    x = torch.ones(2, 32)
    assert mx.is_mx_matmul(x, mx.quantize(x, "e2m1")) and not mx.is_mx_matmul(x, x)
    assert mx.is_mx_matmul(("e4m3", 32), ("bfloat16", 0)) and not mx.is_mx_matmul(("e4m3", 0), x)


def test_nbytes():
    assert [mx.nbytes((4, 64), element) for element in ("e4m3", "e2m3", "e2m1")] == [264, 200, 136]
    assert mx.nbytes((3, 33), "e2m1", layout="nvidia") == 3 * 32 + 512
    assert mx.nbytes((10**6, 10**6), "nvfp4") == 10**12 // 2 + 10**12 // 16 + 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"element": "int8"}, ValueError, "e4m3, e5m2, e2m3, e3m2, e2m1"),
        ({"scale": "e5m2"}, ValueError, "e8m0, e4m3, e5m3"),
        ({"rounding": "up"}, ValueError, "rceil, floor, nearest"),
        ({"block": 0}, ValueError, "must be positive"),
        ({"block": 2.5}, TypeError, "integer"),
        ({"two_level": True}, ValueError, "need e4m3 or e5m3"),
        ({"axis": 2}, IndexError, "no axis 2"),
        ({"layout": "amd"}, ValueError, "plain, nvidia, gfx950"),
        ({"x": torch.ones(4).long()}, TypeError, r"not torch\.int64"),
        ({"x": torch.ones(())}, IndexError, "0 axes"),
        ({"x": torch.ones(4), "square": True}, ValueError, "last two axes"),
        ({"generator": torch.Generator()}, ValueError, "stochastic=True"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        mx.quantize(**{"x": torch.ones(4, 4), "element": "e4m3", **options})


@pytest.mark.parametrize("layout", ["plain", "nvidia", "gfx950"])
def test_views_and_layouts_keep_the_values(layout):
    t = mx.quantize(varied((3, 40, 70)), "e3m2", axis=1, layout=layout)
    values = t.dequantize()
    assert_same(t.mT.dequantize(), values.mT)
    assert t.mT.codes.data_ptr() == t.codes.data_ptr() and t.with_layout(layout) is t
    assert t.value_at(2, 35, -1) == values[2, 35, -1].item()
    for other in ("plain", "nvidia", "gfx950"):
        direct = mx.quantize(varied((3, 40, 70)), "e3m2", axis=1, layout=other)
        assert_same(t.with_layout(other).scales, direct.scales)


def test_fused_scales_equal_a_separate_swizzle():
    x = varied((70, 200))
    for axis in (0, 1):
        apart = mx.swizzle(mx.quantize(x, "e4m3", axis=axis).scales, columnwise=axis == 0)
        assert_same(mx.quantize(x, "e4m3", axis=axis, layout="nvidia").scales, apart)


def test_gpt_oss_blocks_and_scales():
    blocks, scales = random_bytes((2, 5, 3, 16)), random_bytes((2, 5, 3)) // 16 + 120
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nibbles = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
    expected = torch.cat([table, -table])[nibbles] * 2.0 ** (scales[..., None] - 127.0)
    t = mx.MXTensor.from_packed(blocks, scales, "e2m1")
    assert_same(t.dequantize(), expected.flatten(-2))
    assert t.codes.data_ptr() == blocks.data_ptr()


def test_buffers_that_disagree_are_refused():
    codes, scales = random_bytes((4, 32)), random_bytes((4, 2))
    assert mx.MXTensor.from_packed(codes, scales, "e2m1", shape=(4, 50)).dequantize().shape == (
        4,
        50,
    )
    for arguments, options in [
        ((codes, scales, "e4m3"), {}),
        ((codes[:3], scales, "e2m1"), {}),
        ((codes, scales[0], "e2m1"), {}),
        ((codes, scales, "e2m1"), {"shape": (4, 65)}),
        ((codes, scales, "e2m1"), {"layout": "nvidia"}),
        ((codes.view(4, 4, 8), scales, "e2m1"), {}),
    ]:
        with pytest.raises(ValueError, match="takes codes"):
            mx.MXTensor.from_packed(*arguments, **options)
    with pytest.raises(ValueError, match="tensor_amax"):
        mx.MXTensor.from_packed(codes, random_bytes((4, 4)), "nvfp4")
    with pytest.raises(TypeError, match="does not hold this format"):
        mx.MXTensor.from_packed(codes.view(torch.float8_e5m2), scales[:, :1], "e4m3")


def test_a_registered_layout_works_wherever_a_layout_is_taken():
    mx.register_layout(
        "reversed", tile=(2, 4), swizzle=lambda s: s.flip(0, 1), unswizzle=lambda s: s.flip(0, 1)
    )
    x = varied((5, 70))
    plain, custom = (mx.quantize_both(x, "e2m1", layout=layout) for layout in ("plain", "reversed"))
    for expected, actual in zip(plain, custom, strict=True):
        assert_same(actual.dequantize(), expected.dequantize())
        columnwise = actual.axis == 0
        assert_same(actual.scales, mx.swizzle(expected.scales, "reversed", columnwise=columnwise))
        restored = mx.unswizzle(
            actual.scales, expected.scales.shape, "reversed", columnwise=columnwise
        )
        assert_same(restored, expected.scales)
    assert_same(custom[0].scales, torch.nn.functional.pad(plain[0].scales, (0, 1, 0, 1)).flip(0, 1))
    assert_same(
        custom[0].with_layout("gfx950").scales, reference.swizzle(plain[0].scales, "gfx950")
    )

    with pytest.raises(ValueError, match="already"):
        mx.register_layout("nvidia", tile=(1, 1), swizzle=abs, unswizzle=abs)
    mx.register_layout("lossy", tile=(1, 1), swizzle=lambda s: s[1:], unswizzle=abs)
    with pytest.raises(ValueError, match="must return 15 uint8 values"):
        mx.quantize(x, "e4m3", layout="lossy")


@pytest.mark.parametrize("layout", ["plain", "nvidia"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("element", ELEMENTS)
def test_to_and_from_torchao(element, axis, layout):
    pytest.importorskip("torchao")
    ours = mx.quantize(varied((64, 96), torch.bfloat16), element, axis=axis, layout=layout)
    theirs = mx.to_torchao(ours)
    assert_same(theirs.dequantize(torch.float32), ours.dequantize())
    back = mx.from_torchao(theirs)
    assert (back.axis, back.scale_layout, back.dtype) == (axis, layout, torch.bfloat16)
    assert_same(back.codes, ours.codes)
    assert back.scales.data_ptr() == ours.scales.data_ptr()
    assert (back.codes.data_ptr() == ours.codes.data_ptr()) == (ours.format.bits != 6)
    with pytest.raises(ValueError, match="whole blocks"):
        mx.to_torchao(mx.quantize(torch.ones(4, 33), element))


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("two_level", [False, True])
def test_nvfp4_to_and_from_torchao(two_level, swizzled):
    ao = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = varied((128, 64), torch.bfloat16)
    scale = ao.per_tensor_amax_to_scale(x.abs().max()) if two_level else None
    theirs = ao.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled)
    for each in (theirs, theirs.t()):
        ours = mx.from_torchao(each)
        assert_same(ours.dequantize(), each.dequantize(torch.float32))
        assert_same(mx.to_torchao(ours).dequantize(torch.float32), ours.dequantize())
        assert ours.codes.data_ptr() == theirs.qdata.data_ptr()
    ours = mx.quantize(
        x, "nvfp4", two_level=two_level, square=True, layout="nvidia" if swizzled else "plain"
    )
    torch.testing.assert_close(
        mx.to_torchao(ours).dequantize(torch.float32), ours.dequantize(), rtol=3e-7, atol=0
    )


@pytest.mark.parametrize("name", ["weight_scale_2", "weight_global_scale"])
def test_nvfp4_as_checkpoints_store_it(name):
    codes, scales = random_bytes((6, 16)), (random_bytes((6, 2)) % 120).view(torch.float8_e4m3fn)
    overall = torch.tensor([0.0137])
    elements = reference.decode(torch.stack([codes % 16, codes // 16], -1).flatten(1), "e2m1")
    factors = scales.float() * overall if name == "weight_scale_2" else scales.float() / overall
    t = mx.MXTensor.from_packed(codes, scales, "nvfp4", **{name: overall})
    assert_same(t.dequantize(), elements * factors.repeat_interleave(16, 1))
    assert relative_error(mx.matmul(t, t.t()), t.dequantize() @ t.dequantize().t()) < 1e-6
    x = varied((6, 32))
    torch.testing.assert_close(t.copy_(x).dequantize(), mx.quantize(x, "nvfp4").dequantize())
