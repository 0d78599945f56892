"""MX quantization against ml_dtypes, gfloat and torchao."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from te_overlay import cast, mx
from te_overlay.kernels import ops
from tests import reference
from tests.helpers import QTYPES, arranged, arrangements, assert_same, every_value, sizes, varied
from tests.reference import BITS, ELEMENTS, WIDE

pytestmark = pytest.mark.kernels

elements = st.sampled_from(ELEMENTS)
layouts = st.sampled_from(["plain", "nvidia", "gfx950"])
blocks = st.sampled_from([16, 32, 32, 64, 128, 1, 3, 7, 48, 1000])
rules = st.sampled_from(
    [("e8m0", "rceil"), ("e8m0", "floor")]
    + [
        (scale, rounding)
        for scale in ("e4m3", "e5m3")
        for rounding in ("rceil", "floor", "nearest")
    ]
)


def assert_is_quantized(t, x, dtype=torch.float32):
    f = t.format
    codes, scales, values = reference.mx_quantize(
        x, f.element, t.spec.block, f.scale, f.rounding, t.axis, f.square
    )
    if t.scale_layout != "plain":
        rows = scales.movedim(t.axis, -1)
        matrix = rows.reshape(rows.shape[:-1].numel(), rows.shape[-1])
        assert_same(t.scales.flatten(), reference.swizzle(matrix, t.scale_layout).flatten())
    else:
        once = (
            scales.movedim(-3 - t.spec.axis, 0)[:: t.spec.height].movedim(0, -3 - t.spec.axis)
            if f.square
            else scales
        )
        assert_same(t.scales, once)
    assert_same(t.codes, codes)
    assert t.shape == x.shape
    assert_same(t.dequantize(dtype), reference.rounded(values.numpy(), dtype))


@pytest.mark.parametrize("block", [32, 8])
@pytest.mark.parametrize("scale", ["e8m0", "e4m3", "e5m3"])
@pytest.mark.parametrize("element", ELEMENTS)
def test_every_code_under_every_scale(device, element, scale, block):
    codes = np.arange(256, dtype=np.uint8) % (1 << BITS[element] - 1) + (
        np.arange(256) // 128 << BITS[element] - 1
    ).astype(np.uint8)
    by_ml_dtypes = codes.view(reference.TYPES[element]).astype(np.float64)

    packed = torch.from_numpy(reference.pack(codes, BITS[element])).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 256 // block)
    t = mx.MXTensor.from_packed(
        packed.to(device), scales.to(device), element, block=block, scale=scale
    )
    with np.errstate(invalid="ignore"):
        expected = reference.scale_values(scale)[:, None] * by_ml_dtypes
    for dtype in WIDE:
        assert_same(t.dequantize(dtype), reference.rounded(expected, dtype))
    assert_same(
        mx.decode_scales(t.scales[:, 0], scale), torch.tensor(reference.scale_values(scale)).float()
    )


@pytest.mark.parametrize("block", [3, 24, 700, 2500])
@pytest.mark.parametrize("element", ["e4m3", "e3m2", "e2m1"])
def test_long_rows_and_columns_in_unusual_blocks(device, element, block):
    x = varied((37, 5211))
    assert_is_quantized(mx.quantize(x.to(device), element, block=block, layout="nvidia"), x)
    x = x.t().contiguous()
    assert_is_quantized(mx.quantize(x.to(device), element, block=block, axis=0), x)


def test_published_bytes(device):
    def packed(element, values):
        return mx.quantize(torch.tensor(values, device=device), element, block=4).codes.tolist()

    assert packed("e2m1", [0.5, -6.0, 1.0, 4.0]) == [0xF1, 0x62]
    # Codes 1, 2, 3 and 31: AMD's 81 30 10, with a last code that fixes the scale at 1.
    assert packed("e2m3", [0.125, 0.25, 0.375, 7.5]) == [0x81, 0x30, 0x7C]
    scales = torch.tensor([0x78, 0xFE, 1], dtype=torch.uint8, device=device)
    assert mx.decode_scales(scales, "e5m3").tolist() == [1, 114688, 2.0**-17]


def test_both_readings_of_scale_byte_zero(device):
    t = mx.quantize(torch.full((32,), 2.0**-127, device=device), "e4m3")
    assert t.scales.tolist() == [0]
    assert mx.decode_scales(t.scales).item() == t.value_at(5) == 2.0**-127
    assert mx.decode_scales(t.scales, zero_is_zero=True).item() == 0
    assert not t.dequantize(zero_is_zero=True).any()


@pytest.mark.parametrize("rounding", ["rceil", "floor"])
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_both_ways(device, dtype, element, rounding):
    x = every_value(dtype).view(256, 256)
    for t in mx.quantize_both(x.to(device), element, rounding=rounding):
        assert_is_quantized(t, x)


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize(
    ("scale", "rounding"),
    [
        ("e8m0", "rceil"),
        ("e8m0", "floor"),
        ("e4m3", "rceil"),
        ("e5m3", "floor"),
        ("e5m3", "nearest"),
    ],
)
def test_float32_on_either_side_of_each_scale_boundary(device, element, scale, rounding):
    grid = reference.scale_values(scale)
    grid = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2])
    top = reference.largest(element)
    edges = torch.tensor(
        np.concatenate([grid * top, grid * 2 ** math.floor(math.log2(top))])
    ).float()
    edges = edges[edges.isfinite() & (edges > 0)]
    amax = (edges.view(torch.int32)[:, None] + torch.arange(-3, 4)).int().view(torch.float32)
    x = amax.view(-1, 1) * torch.linspace(1, -1, 16)
    assert_is_quantized(
        mx.quantize(x.to(device), element, block=16, scale=scale, rounding=rounding), x
    )


@pytest.mark.parametrize("element", ELEMENTS)
def test_floor_is_ocps_rule(device, element):
    x = varied((20, 32))
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    info = getattr(formats, f"format_info_mxfp{BITS[element]}_{element}")
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()
    ]
    actual = mx.quantize(x.to(device), element, rounding="floor").dequantize()
    assert torch.equal(actual.cpu(), torch.tensor(np.array(expected)).float())


@pytest.mark.parametrize("rounding", ["rceil", "floor"])
@pytest.mark.parametrize("element", ELEMENTS)
def test_finite_bfloat16_equals_torchao(element, rounding):
    ao = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    amax = every_value(torch.bfloat16)
    # torchao mishandles blocks whose scale byte is 0.
    amax = amax[amax.isfinite() & (amax > 2.0**-100)]
    x = (amax[:, None].float() * torch.cat([torch.ones(1), torch.rand(31) * 2 - 1])).bfloat16()
    ours = mx.to_torchao(mx.quantize(x, element, rounding=rounding))
    scales, codes = ao.to_mx(x, ours.elem_dtype, 32, ao.ScaleCalculationMode[rounding.upper()])
    assert_same(ours.scale.view(torch.uint8), scales.view(torch.uint8))
    assert_same(ours.qdata.view(torch.uint8), codes.view(torch.uint8))


@given(sizes, sizes, elements, blocks, rules, layouts, st.sampled_from(WIDE), arrangements)
@example(3, 4200, "e2m3", 32, ("e8m0", "rceil"), "nvidia", torch.bfloat16, "contiguous")
@example(515, 390, "e2m1", 128, ("e8m0", "rceil"), "gfx950", torch.float16, "contiguous")
@example(700, 16, "e4m3", 16, ("e4m3", "rceil"), "plain", torch.float32, "contiguous")
def test_any_matrix_both_ways(device, rows, columns, element, block, rule, layout, dtype, how):
    x = varied((rows, columns), dtype)
    options = {"block": block, "scale": rule[0], "rounding": rule[1], "layout": layout}
    both = mx.quantize_both(arranged(x, how, device), element, **options)
    apart = [
        mx.quantize(arranged(x, how, device), element, axis=axis, **options) for axis in (1, 0)
    ]
    assert [t.axis for t in both] == [1, 0]
    for t in (*both, *apart):
        assert_is_quantized(t, x, dtype)


@given(
    st.lists(st.sampled_from([0, 1, 2, 5, 5, 33, 40]), min_size=1, max_size=4).filter(lambda s: math.prod(s) < 9000),
    st.integers(0, 3), elements, blocks, layouts, arrangements,
)  # fmt: skip
def test_any_axis_of_any_rank(device, shape, axis, element, block, layout, how):
    x, options = varied(shape), {"block": block, "layout": layout}
    t = mx.quantize(arranged(x, how, device), element, axis=axis % len(shape), **options)
    assert_is_quantized(t, x)
    assert t.nbytes == mx.nbytes(shape, element, axis=t.axis, **options)
    if x.ndim > 1:
        for t in mx.quantize_both(arranged(x, how, device), element, **options):
            assert_is_quantized(t, x)


@given(sizes, sizes, st.sampled_from([16, 32, 5]), layouts)
def test_square_blocks(device, rows, columns, block, layout):
    x = varied((2, rows, columns))
    rowwise, columnwise = mx.quantize_both(
        x.to(device), "e2m1", block=block, square=True, layout=layout
    )
    assert_is_quantized(rowwise, x)
    assert_same(columnwise.dequantize(), rowwise.dequantize())


@pytest.mark.parametrize("block", [32, 7])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("element", [*ELEMENTS, "nvfp4"])
def test_nan_and_inf_spoil_their_own_block_only(device, element, bad, block):
    clean = varied((3 * block, 3 * block))
    clean[block, block] = 0
    x = clean.clone()
    x[block, block] = bad
    pairs = zip(
        *(mx.quantize_both(v.to(device), element, block=block) for v in (x, clean)), strict=True
    )
    for spoilt, good in pairs:
        expected = good.dequantize()
        expected.movedim(good.axis, -1)[block, block : 2 * block] = math.nan
        assert_same(spoilt.dequantize(), expected)


@pytest.mark.parametrize("element", [*ELEMENTS, "nvfp4"])
def test_zeros_and_subnormals_are_exact(device, element):
    zeros = torch.zeros(2, 40, device=device)
    for scale in (None, "e5m3"):
        t = mx.quantize(zeros, element, scale=scale)
        assert_same(t.dequantize(), zeros)
        assert not t.scales.any()
    if element != "nvfp4":
        x = torch.tensor([0.5, -1.0, 1.5], device=device) * 2.0**-127
        assert_same(mx.quantize(x, element).dequantize(), x)


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("dtype", WIDE)
def test_nvfp4_follows_te(device, dtype, square):
    x = (varied((96, 160)) * 2.0 ** torch.linspace(-22, 0, 96)[:, None]).to(dtype)
    rowwise, columnwise = mx.quantize_both(x.to(device), "nvfp4", square=square)
    for t, source in ((rowwise, x), (columnwise.t(), x.t().contiguous())):
        for pair in zip(
            (t.codes, t.scales.repeat_interleave(16 if square else 1, 0), t.dequantize()),
            reference.nvfp4_quantize(source, square),
            strict=True,
        ):
            assert_same(*pair)
        assert t.tensor_amax.item() == x.abs().max().item()


@pytest.mark.parametrize("size", [1e-33, 1e37])
def test_nvfp4_at_the_ends_of_float32(device, size):
    x = torch.randn(8, 64, device=device) * size
    assert ((mx.quantize(x, "nvfp4").dequantize() - x) / size).abs().max() < 0.6


@pytest.mark.parametrize("element", ["e4m3", "e2m1", "nvfp4"])
@pytest.mark.parametrize("stored", QTYPES)
def test_scaling_tensors_equal_their_real_values(device, stored, element):
    scaled = cast(varied((45, 70)).to(device), QTYPES[stored]).mul_(-0.3)
    pairs = zip(*(mx.quantize_both(x, element) for x in (scaled, scaled.float())), strict=True)
    for actual, expected in pairs:
        assert_same(actual.codes, expected.codes)
        assert_same(actual.dequantize(), expected.dequantize())
    overflowed = cast(torch.tensor([1.0, math.inf], device=device), QTYPES[stored])
    assert mx.quantize(overflowed, element).dequantize().isnan().all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("element", ELEMENTS)
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(device, element, axis):
    top, count = reference.largest(element), 4000
    grid = np.arange(1 << BITS[element] - 1, dtype=np.uint8).view(reference.TYPES[element])
    grid = torch.tensor(grid.astype(np.float32))
    grid = grid[grid.isfinite()]
    row = torch.cat([torch.tensor([top, 0, grid[1] * 0.3, grid[3]]), top * torch.rand(28) ** 4])
    x = (row * torch.tensor([1, -1]).repeat(16)).expand(count, 32).movedim(1, axis).contiguous()
    values = mx.quantize(x.to(device), element, axis=axis, stochastic=True).dequantize().cpu()
    values = values.movedim(axis, 1) * x.movedim(axis, 1).sign()
    below, above = (
        grid[torch.searchsorted(grid, row, right=True) - 1],
        grid[torch.searchsorted(grid, row)],
    )
    assert ((values == below) | (values == above)).all()
    assert ((values.double().mean(0) - row).abs() <= 2.25 * (above - below) / count**0.5).all()


def test_stochastic_rounding_follows_the_generator_not_the_strides(device):
    def codes(x, seed):
        generator = torch.Generator().manual_seed(seed)
        return mx.quantize(x, "e2m1", stochastic=True, generator=generator).codes

    x = varied((70, 90))
    assert_same(codes(arranged(x, "reversed axes", device), 1), codes(x, 1))
    assert not torch.equal(codes(x, 1), codes(x, 2))
    torch.manual_seed(1)
    assert_same(mx.quantize(x, "e2m1", stochastic=True).codes, codes(x, 1))


@given(st.sampled_from(["e2m3", "nvfp4"]), layouts, arrangements, st.integers(0, 1), st.booleans())
def test_quantize_into_any_buffers(device, element, layout, how, axis, skip):
    old, new = (
        mx.quantize(varied((40, 50), seed=s).to(device) * s, element, axis=axis, layout=layout)
        for s in (1, 2)
    )
    packed = old.clone().packed._replace(codes=arranged(old.codes, how, device))
    target = mx.MXTensor.wrap(packed, old.dtype)
    flag = torch.tensor([float(skip)], device=device)
    mx.quantize_into(varied((40, 50), seed=2).to(device) * 2, target, skip=flag)
    assert_same(target.dequantize(), (old if skip else new).dequantize())
    assert_same(target.scales, (old if skip else new).scales)


def test_the_kernels_check_sizes_themselves(device):
    t = mx.quantize(x := torch.ones(4, 64, device=device), "e4m3")
    with pytest.raises(ValueError, match="take 512 scales, not 8"):
        ops.mx_dequantize(t.codes, t.scales, "e4m3", "e8m0", 32, "nvidia", 64, torch.float32)
    with pytest.raises(ValueError, match="take 128 bytes of codes, not 256"):
        ops.mx_quantize_into(
            x, "float32", "e2m1", "e8m0", 32, "rceil", "plain", t.codes, t.scales, None, None
        )


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_code_equals_gfloats(element):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    codes, info = np.arange(1 << BITS[element]), getattr(formats, f"format_info_ocp_{element}")
    packed = torch.from_numpy(reference.pack(codes.astype(np.uint8), BITS[element]))
    t = mx.MXTensor.from_packed(packed, torch.tensor([127]).byte(), element, block=len(codes))
    expected = [gfloat.decode_float(info, int(code)).fval for code in codes]
    assert_same(t.dequantize(), torch.tensor(expected))
