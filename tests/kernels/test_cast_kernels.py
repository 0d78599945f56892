"""The per-tensor operators against ml_dtypes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from te_overlay.kernels import casts, ops
from tests import reference
from tests.helpers import (
    arranged,
    arrangements,
    assert_same,
    every_value,
    random_bytes,
    sizes,
    varied,
    whole_storage,
)
from tests.reference import FP8, WIDE, name_of

pytestmark = pytest.mark.kernels


def cast(x, target="e4m3", scale=1.0, *, output=..., transposed=None, amax=None, skip=None):
    output = casts.empty_codes(x) if output is ... else output
    scale = torch.tensor(scale, device=x.device) if isinstance(scale, float) else scale
    ops.cast(x, target, output, transposed, scale, amax, None, skip=skip)
    return output


@pytest.mark.parametrize("scale", [1.0, 0.37, 2.0**-20, 3e30])
@pytest.mark.parametrize("target", FP8)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value(device, dtype, target, scale):
    x = every_value(dtype).view(256, 256)
    expected = reference.encode(x, target, scale)
    transposed = casts.empty_transposed_codes(x.to(device))
    assert_same(cast(x.to(device), target, scale), expected)
    assert_same(cast(x.to(device), target, scale, transposed=transposed), expected)
    assert_same(transposed, expected.t())


@pytest.mark.parametrize("target", FP8)
def test_float32_on_both_sides_of_every_tie(device, target):
    values = reference.decode(torch.arange(127, dtype=torch.uint8), target)
    ties = ((values[1:] + values[:-1]) / 2).nan_to_num(0, 61440)
    x = (ties.view(torch.int32)[:, None] + torch.tensor([-1, 0, 1])).int().view(torch.float32)
    x = torch.cat([x, -x])
    assert_same(cast(x.to(device), target), reference.encode(x, target))


@pytest.mark.parametrize("scale_inv", [1.0, 0.37, 2.0**-130, 1e3])
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("source", FP8)
def test_every_code_dequantizes(device, source, dtype, scale_inv):
    codes = torch.arange(256, dtype=torch.uint8)
    factor = torch.tensor(scale_inv, device=device)
    actual = ops.dequantize(codes.to(device), source, factor, dtype)
    assert_same(actual, reference.decode(codes, source, scale_inv, dtype))


@pytest.mark.parametrize("target", WIDE)
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_wide_formats_round_once_and_have_one_nan(device, source, target):
    x, factor = every_value(source), torch.tensor(1.7, device=device)
    actual = ops.dequantize(x.to(device), name_of(source), factor, target).cpu()
    with np.errstate(all="ignore"):
        assert_same(actual, reference.rounded(reference.as_numpy(x) * np.float32(1.7), target))
    bits = actual[actual.isnan()].view(torch.int32 if target == torch.float32 else torch.int16)
    assert bits.unique().tolist() == [torch.iinfo(bits.dtype).max]


@given(sizes, sizes, st.sampled_from(WIDE), st.tuples(arrangements, arrangements, arrangements))
def test_cast_and_transpose_of_any_matrix(device, rows, columns, dtype, layouts):
    x = varied((rows, columns), dtype)
    expected = reference.encode(x, "e4m3", 3.0)
    output = arranged(~expected, layouts[1], device)
    transposed = arranged(~expected.t(), layouts[2], device)
    amax = torch.zeros(1, device=device)
    cast(
        arranged(x, layouts[0], device),
        "e4m3",
        3.0,
        output=output,
        transposed=transposed,
        amax=amax,
    )
    # The whole storage, so that a write beside the view shows too.
    assert_same(whole_storage(output), whole_storage(arranged(expected, layouts[1])))
    assert_same(whole_storage(transposed), whole_storage(arranged(expected.t(), layouts[2])))
    assert amax.item() == np.abs(reference.as_numpy(x)).max(initial=0)


@given(st.lists(st.integers(0, 9), max_size=4), st.sampled_from(WIDE), arrangements, arrangements)
def test_cast_and_back_at_any_rank(device, shape, dtype, input_layout, output_layout):
    x = varied(shape, dtype)
    expected = reference.encode(x, "e5m2", 0.5)
    output = arranged(~expected, output_layout, device)
    cast(arranged(x, input_layout, device), "e5m2", 0.5, output=output)
    assert_same(whole_storage(output), whole_storage(arranged(expected, output_layout)))
    restored = ops.dequantize(output, "e5m2", torch.tensor(2.0, device=device), dtype)
    assert_same(restored, reference.decode(expected, "e5m2", 2.0, dtype))


@given(sizes, sizes, arrangements)
def test_byte_transpose(device, rows, columns, layout):
    codes = random_bytes((rows, columns))
    transposed = casts.transpose(arranged(codes, layout, device))
    assert transposed.is_contiguous()
    assert_same(transposed, codes.t())


def test_a_large_matrix_is_shared_among_threads(device):
    x = varied((1031, 777), torch.bfloat16)
    transposed, amax = casts.empty_transposed_codes(x.to(device)), torch.zeros(1, device=device)
    assert_same(cast(x.to(device), transposed=transposed, amax=amax), reference.encode(x, "e4m3"))
    assert_same(transposed, reference.encode(x.t(), "e4m3"))
    assert amax.item() == x.abs().max().item()


def test_broadcast_input(device):
    x = varied((1, 70)).to(device).expand(33, 70)
    assert_same(cast(x), reference.encode(x, "e4m3"))
    assert_same(cast(x.t()), reference.encode(x.t(), "e4m3"))


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("values", "stored", "expected"),
    [
        ([1, -3], 0, 3),
        ([1, -3], 5, 5),
        ([0, 0], -2, 0),
        ([NAN, -3, NAN], 0, 3),
        ([1, -INF], 0, INF),
        ([1, 2], NAN, NAN),
    ],
)
def test_amax_follows_te(device, values, stored, expected):
    amax = torch.tensor([stored, -7.0], device=device)
    cast(torch.tensor(values, dtype=torch.float32, device=device), scale=100.0, amax=amax)
    assert_same(amax, torch.tensor([expected, -7.0]))


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("hider", [NAN, -INF])
def test_no_special_value_hides_the_largest_number(device, dtype, hider):
    for distance in (1, 8, 32, 64):
        x = torch.ones(300, dtype=dtype, device=device)
        x[101], x[101 + distance] = -3, hider
        amaxes = torch.zeros(3, 1, device=device)
        cast(x, amax=amaxes[0])
        ops.measure(x, name_of(dtype), amaxes[1], True)
        ops.measure(x, name_of(dtype), amaxes[2], False)
        assert_same(amaxes[:, 0], torch.tensor([INF if hider == -INF else 3, 3, abs(hider)]))


@pytest.mark.parametrize(
    ("flag", "runs"), [([], True), ([0.0], True), ([2.0], True), ([1.0], False)]
)
def test_skip_flag(device, flag, runs):
    x, amax = torch.ones(20, 30, device=device), torch.zeros(1, device=device)
    output, transposed = torch.zeros_like(x).byte(), x.new_zeros(30, 20).byte()
    cast(x, output=output, transposed=transposed, amax=amax, skip=torch.tensor(flag, device=device))
    assert (output.unique().item(), transposed.unique().item(), amax.item()) == (
        (0x38, 0x38, 1) if runs else (0, 0, 0)
    )


def test_an_output_may_overlap_the_input(device):
    x = varied((200, 300)).to(device)
    expected = reference.encode(x, "e4m3")
    transposed = x.view(torch.uint8).flatten()[-x.numel() :].view(300, 200)
    cast(x, output=None, transposed=transposed)
    assert_same(transposed, expected.t())


def test_flush_to_zero_mode_changes_nothing():
    x = every_value(torch.bfloat16)
    expected = reference.encode(x, "e4m3", 2.0**126)
    assert torch.set_flush_denormal(True)
    try:
        actual = cast(x, scale=2.0**126)
        assert (torch.tensor(2.0**-126) / 2).item() == 0, "the caller's mode must come back"
    finally:
        torch.set_flush_denormal(False)
    assert_same(actual, expected)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda z: {"output": z(4, 5).byte()}, ValueError, r"shape \[4, 5\], but needs \[4, 6\]"),
        (lambda z: {"transposed": z(4, 6).byte()}, ValueError, "transposed output has shape"),
        (lambda z: {"output": z(4, 6)}, TypeError, "output has dtype Float"),
        (lambda z: {"output": z(4, 6).to(torch.float8_e5m2)}, TypeError, "does not hold"),
        (lambda z: {"output": z(6).byte().expand(4, 6)}, ValueError, "share memory"),
        (lambda z: {"output": z(9).byte().unfold(0, 6, 1)}, ValueError, "share memory"),
        (lambda z: {"output": freed(z(4, 6).byte())}, ValueError, "freed or resized"),
        (lambda z: {"scale": z(1).double()}, TypeError, "scale must be float32"),
        (lambda z: {"scale": z(0)}, IndexError, "no element 0"),
        (lambda z: {"skip": z(2)}, ValueError, "one element"),
        (lambda z: dict.fromkeys(["scale", "amax"], z(1)), ValueError, "share memory"),
        (lambda z: {"target": "e3m4"}, ValueError, "supported ones are: e4m3 e5m2"),
    ],
)
def test_bad_arguments_change_nothing(device, change, error, message):
    def zeros(*shape):
        return torch.zeros(shape, device=device)

    good = {"output": zeros(4, 6).byte(), "transposed": zeros(6, 4).byte(), "amax": zeros(1)}
    with pytest.raises(error, match=message):
        cast(zeros(4, 6) + 1, **{**good, **change(zeros)})
    assert not any(tensor.any() for tensor in good.values())


def test_two_outputs_must_not_share_memory(device):
    buffer = torch.zeros(8, 8, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="shares memory with another output"):
        cast(torch.ones(8, 8, device=device), output=buffer, transposed=buffer)
