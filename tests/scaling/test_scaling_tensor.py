import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from te_overlay import Dtypes, ScalingMeta, ScalingTensor, TypeCast, cast
from te_overlay.scaling import Floating, fused_cast_transpose
from tests import reference
from tests.helpers import QTYPES, arranged, arrangements, assert_same, varied
from tests.reference import FP8, WIDE

pytestmark = pytest.mark.kernels

E4M3, FLOAT16 = Dtypes.kfloat8_e4m3, Dtypes.kfloat16


def assert_is_cast_of(result, x, name):
    scale = reference.power_of_two_scale(x.abs().max(), name)
    assert_same(result.value, reference.encode(x, name, scale))
    assert (result.meta.scale.item(), result.meta.scale_inv.item()) == (scale, 1 / scale)


def test_limits_match_ml_dtypes():
    assert Floating.qfp_max == {qtype: reference.largest(name) for name, qtype in QTYPES.items()}


@given(st.sampled_from(FP8), st.sampled_from(WIDE), st.integers(-8, 6), arrangements)
def test_cast_chooses_the_largest_power_of_two(device, name, dtype, exponent, layout):
    x = (varied((19, 45), seed=exponent + 8) * 2.0**exponent).to(dtype)
    result = cast(arranged(x, layout, device), QTYPES[name])
    assert_is_cast_of(result, x, name)
    assert result.meta.amax.tolist() == [x.abs().max().item()]
    assert result.is_contiguous()
    for dtype in WIDE:
        expected = reference.decode(result.value, name, result.meta.scale_inv.item(), dtype)
        assert_same(result.to(dtype), expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_cast_to_wide_types(device, name):
    x = varied((7, 9)) * 1e-9
    result = cast(x.to(device), QTYPES[name])
    scale = reference.power_of_two_scale(x.abs().max(), name) if name == "float16" else 1.0
    assert_same(result.value, reference.rounded((x * scale).numpy(), getattr(torch, name)))
    assert result.meta.scale_inv.item() == 1 / scale


@pytest.mark.parametrize("target", FP8)
@pytest.mark.parametrize("source", QTYPES)
@given(arrangements)
def test_recast_equals_a_cast_of_the_real_values(device, source, target, layout):
    stored = cast(varied((21, 35)).to(device), QTYPES[source])
    stored = ScalingTensor(arranged(stored.value, layout, device), stored.meta)
    result = stored.cast(QTYPES[target])
    if source == target:
        assert result is stored
    else:
        assert_is_cast_of(result, stored.float(), target)


@pytest.mark.parametrize("recorded", [0.0, 1e-6, 1e9])
def test_a_wrong_recorded_amax_does_not_matter(device, recorded):
    stored = cast(varied((40, 50)).to(device), FLOAT16)
    stored.meta.amax[0] = recorded
    result = stored.cast(E4M3)
    assert_is_cast_of(result, stored.float(), "e4m3")
    assert result.meta.amax.item() == stored.float().abs().max().item()


def test_a_recorded_amax_from_before_rounding_decides_the_scale(device):
    result = cast(torch.tensor([448.01], device=device), FLOAT16).cast(E4M3)
    assert (result.meta.scale.item(), result.meta.amax.item()) == (0.5, pytest.approx(448.01))


@pytest.mark.parametrize("factor", [1000.0, -0.003, torch.tensor([5.0])])
def test_amax_follows_mul_and_div(device, factor):
    stored = cast(varied((8, 8)).to(device), FLOAT16)
    before = stored.float().cpu()
    torch.testing.assert_close(stored.mul_(factor).float().cpu(), before * factor)
    assert stored.meta.amax.item() == pytest.approx(stored.abs().max().item(), rel=1e-3)
    assert_is_cast_of(stored.cast(E4M3), stored.float(), "e4m3")
    torch.testing.assert_close(stored.div_(factor).float().cpu(), before)
    with pytest.raises(ValueError, match="single number"):
        stored.mul_(torch.ones(2))


@pytest.mark.parametrize("amax", [1e-38, 1e-44, 3.4e38])
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "float16"])
def test_extreme_amax_gives_a_finite_scale(device, name, amax):
    x = torch.tensor([amax / 2, 0.0], device=device)
    result = cast(x, QTYPES[name])
    assert result.meta.scale.item() == reference.power_of_two_scale(x.max(), name)
    assert result.meta.scale_inv.item() == 1 / result.meta.scale.item()
    assert result.float().isfinite().all()


def test_tiny_values_under_a_large_scale_inv(device):
    stored = cast(torch.tensor([2.0**-128, 0.0], device=device), Dtypes.kfloat32).mul_(2.0**40)
    assert stored.cast(E4M3).float().tolist() == [2.0**-88, 0.0]


@given(st.floats(2.0**-100, 2.0**100, width=32), st.integers(0, 3))
def test_compute_scaling_factor(device, amax, margin):
    amaxes = torch.tensor([amax, 448.0, 0.0, math.inf, math.nan], device=device)
    actual = ScalingMeta.compute_scaling_factor(amaxes, torch.tensor(3.0), 448.0, margin)
    expected = [reference.power_of_two_scale(amax, "e4m3") / 2**margin, 0.5**margin, 3, 3, 3]
    assert actual.tolist() == expected


@pytest.mark.parametrize("in_time", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", QTYPES)
def test_nan_and_inf_show_and_survive_a_recast(device, name, bad, in_time):
    x = torch.tensor([1.0, bad, 2.0], device=device)
    with ScalingMeta.in_time_scaling_context(in_time):
        result = cast(x, QTYPES[name])
    assert result.has_inf_or_nan()
    assert result.cast(Dtypes.kfloat8_e5m2).has_inf_or_nan()
    assert result.isnan().tolist() == [False, math.isnan(bad), False]
    assert not result.zero_().has_inf_or_nan()


def test_delayed_scaling_uses_the_stored_scale_after_warm_up(device):
    meta = ScalingMeta(E4M3, window_size=2)
    x = varied((9, 9)).to(device)
    assert_is_cast_of(cast(x, E4M3, meta), x, "e4m3")
    scale = meta.scale.item()
    meta.amax_counter += 2
    assert_same(cast(x * 8, E4M3, meta).value, reference.encode(x * 8, "e4m3", scale))
    assert meta.amax.tolist() == [x.abs().max().item() * 8, 0]
    meta.reset_scaling_factor()
    assert meta.scale.item() == scale / 8


def test_zeros_and_empty_tensors(device):
    for x in (torch.zeros(3, 5, device=device), torch.zeros(0, 5, device=device)):
        for sync in (False, True):
            result = cast(x, FLOAT16, sync=sync).cast(E4M3)
            assert_same(result.float(), x)
            assert (result.meta.scale_inv.item(), result.meta.amax.item()) == (1, 0)


def test_transposes(device):
    x = varied((33, 70)).to(device)
    codes, transposed = fused_cast_transpose(x, E4M3)
    assert_is_cast_of(transposed, x.t(), "e4m3")
    for other in (codes.fp8_transpose(), codes.t(), codes.t().contiguous()):
        assert_same(other.float(), transposed.float())
    with pytest.raises(TypeError, match="FP8"):
        cast(x, FLOAT16).fp8_transpose()


def test_type_cast(device):
    x, meta = varied((5, 6)).to(device), ScalingMeta(E4M3)
    codes, transposed = TypeCast.cast_to_fp8(x, meta, fuse_transpose=True)
    assert_is_cast_of(ScalingTensor(codes, meta), x, "e4m3")
    expected = reference.decode(transposed, "e4m3", meta.scale_inv.item(), torch.float16)
    assert_same(TypeCast.cast_from_fp8(transposed, meta, FLOAT16), expected)
    meta = ScalingMeta(FLOAT16)
    restored = TypeCast.cast_from_fp16(TypeCast.cast_to_fp16(x, meta), meta, Dtypes.kfloat32)
    torch.testing.assert_close(restored, x, rtol=2**-11, atol=0)


def test_copies_are_independent_and_views_are_not():
    stored = cast(varied((4, 6)), E4M3)
    copies = [stored.clone(), stored.t().flatten(), stored.pad((0, 2)), copy.deepcopy(stored)]
    before, view = [each.float() for each in copies], stored.t()
    stored.mul_(3)
    assert_same(view.float(), stored.float().t())
    for each, expected in zip(copies, before, strict=True):
        assert_same(each.float(), expected)


def test_assignment_in_place():
    target, source = cast(torch.ones(3), FLOAT16), cast(torch.tensor([1.0, 2, 4e6]), FLOAT16)
    assert_same(target.copy_(source).float(), source.float())
    assert_same(target.cast_(E4M3).float(), source.cast(E4M3).float())
    with pytest.raises(TypeError, match="cannot copy"):
        target.copy_(source)
    target.meta.locked = True
    with pytest.raises(ValueError, match="locked"):
        target.data = source
    target.meta.locked = False
    target.data = source
    assert (target.qtype, target.data_ptr()) == (FLOAT16, source.data_ptr())


def test_a_cast_in_place_leaves_views_whole():
    stored = cast(varied((4, 64)), E4M3)
    view = stored.t()
    before = view.float()
    assert_is_cast_of(stored.cast_(Dtypes.kfloat8_e5m2), before.t(), "e5m2")
    assert_same(view.float(), before)


def test_torch_functions_and_gradient_hooks():
    stored = cast(torch.full((2, 3), 8.0), E4M3)
    assert_same(torch.zeros_like(stored, dtype=torch.float32), torch.zeros(2, 3))
    assert not torch.is_floating_point(stored)
    found = torch.zeros(1)
    torch._amp_foreach_non_finite_check_and_unscale_([stored], found, torch.tensor([0.25]))
    assert (stored.max().item(), stored.meta.amax.item(), found.item()) == (2, 2, 0)
    overflowed = cast(torch.tensor([math.inf]), E4M3)
    torch._amp_foreach_non_finite_check_and_unscale_([overflowed], found, torch.tensor([0.25]))
    assert found.item() == 1

    seen = []
    handle = stored.register_backward_post_hook(lambda module, inputs, grad: seen.append(grad))
    stored.backward_grad_update(overflowed)
    handle.remove()
    stored.backward_grad_update(None)
    assert (seen, stored.grad) == ([overflowed], None)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        cast(torch.ones(2).double(), E4M3)
    with pytest.raises(TypeError, match="expected one of the types"):
        cast(torch.ones(2), Dtypes.kint32)
    with pytest.raises(TypeError, match="with a meta for"):
        cast(torch.ones(2), E4M3, ScalingMeta(Dtypes.kfloat8_e5m2))
    with pytest.raises(TypeError, match=r"stored as torch\.uint8"):
        ScalingTensor(torch.ones(2), ScalingMeta(E4M3))
    with pytest.raises(TypeError, match="not Byte"):
        cast(torch.ones(2), E4M3).to(torch.uint8)


def test_save_load_and_move(device):
    stored = cast(varied((5, 7)), E4M3, ScalingMeta(E4M3, window_size=4))
    torch.save(stored.to(device), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=True, map_location="cpu")
    assert_same(loaded.float(), stored.float())
    assert repr(loaded.meta) == repr(stored.meta)
    with pytest.raises(ValueError, match="format version 99"):
        loaded.__setstate__({**loaded.__getstate__(), "version": 99})
