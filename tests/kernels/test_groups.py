"""The operators that serve many matrices in one launch."""

import ctypes
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from te_overlay.kernels import build, casts, ops
from te_overlay.tensor import Packed, Spec, groups, quantizing, views
from tests import reference
from tests.helpers import arranged, arrangements, assert_same, sizes, varied
from tests.reference import FP8, WIDE

pytestmark = pytest.mark.kernels

SPECS = [
    Spec("e4m3", 32, 1, "e8m0", rounding="rceil"),
    Spec("e3m2", 64, 1, "e8m0", rounding="floor"),
    Spec("e4m3", 128),
    Spec("e2m1", 16, 1, "e4m3", overall="amax"),
]
MORE_THAN_A_LAUNCH_HOLDS = [index % 5 for index in range(90)]


def cast_many(inputs, target, scales, outputs=(), transposed=(), slots=None):
    amaxes, scale_invs = torch.zeros_like(scales), torch.zeros_like(scales)
    scalars = ([each] * len(inputs) for each in (scales, amaxes, scale_invs))
    indices = np.repeat(slots or range(len(inputs)), 3).tolist()
    ops.cast_many(inputs, target, outputs or [], transposed or [], *scalars, indices)
    return amaxes, scale_invs


def check_casts(device, shapes, dtype, target, wanted, layout="contiguous"):
    matrices = [varied(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    scales = torch.arange(len(shapes)) * 0.7 + 0.3
    expected = [
        reference.encode(x, target, s) for x, s in zip(matrices, scales.tolist(), strict=True)
    ]
    outputs = [(~each).to(device) for each in expected]
    transposed = [(~each).t().contiguous().to(device) for each in expected]
    inputs = [x.to(device) for x in matrices[:-1]] + [arranged(matrices[-1], layout, device)]
    amaxes, scale_invs = cast_many(
        inputs, target, scales.to(device), wanted[0] and outputs, wanted[1] and transposed
    )
    for index, (x, codes) in enumerate(zip(matrices, expected, strict=True)):
        assert_same(outputs[index], codes if wanted[0] else ~codes)
        assert_same(transposed[index].t(), codes if wanted[1] else ~codes)
        assert amaxes[index].item() == np.abs(reference.as_numpy(x)).max(initial=0)
        assert scale_invs[index].item() == (1 / scales[index] if x.numel() else 0)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(sizes, sizes), min_size=1, max_size=5), st.sampled_from(WIDE),
    st.sampled_from(FP8), st.tuples(st.booleans(), st.booleans()),
    st.just("contiguous") | arrangements,
)  # fmt: skip
def test_casts_of_any_matrices(device, shapes, dtype, target, wanted, layout):
    check_casts(device, shapes, dtype, target, wanted, layout)


@pytest.mark.parametrize("transposes", [False, True])
def test_many_casts_and_large_ones(device, transposes):
    shapes = [(rows, 19) for rows in MORE_THAN_A_LAUNCH_HOLDS]
    shapes[3:3] = [(500, 270), (1, 40000), (300, 1)]
    check_casts(device, shapes, torch.bfloat16, "e4m3", (True, transposes))


def test_casts_that_depend_on_each_other_keep_their_order(device):
    first, second = (varied((300, 400), seed=seed).to(device) for seed in range(2))
    shared, scales = casts.empty_codes(first), torch.tensor([1.0, 3.0], device=device)
    cast_many([first, second], "e4m3", scales, [shared, shared])
    assert_same(shared, reference.encode(second, "e4m3", 3.0))

    expected = reference.encode(first, "e4m3")
    over_first = first.view(torch.uint8).flatten()[-first.numel() :].view(first.shape)
    cast_many([first, second], "e4m3", scales, [shared, over_first])
    assert_same(shared, expected)


def test_casts_may_share_their_scalars(device):
    inputs = [torch.full((3, 4), value, device=device) for value in (1.0, -5.0, 2.0)]
    amax, scale_inv = cast_many(inputs, "e4m3", torch.tensor([4.0], device=device), slots=[0] * 3)
    assert (amax.item(), scale_inv.item()) == (5, 0.25)


def test_a_bad_last_entry_stops_all_casts(device):
    inputs, scales = [torch.ones(3, 4, device=device)] * 2, torch.ones(2, device=device)
    outputs = [torch.zeros(3, width, dtype=torch.uint8, device=device) for width in (4, 5)]
    with pytest.raises(ValueError, match=r"shape \[3, 5\], but needs \[3, 4\]"):
        cast_many(inputs, "e4m3", scales, outputs)
    assert not outputs[0].any()


@pytest.mark.parametrize("dtype", WIDE)
def test_a_special_value_stays_in_its_own_amax(device, dtype):
    x = torch.tensor([[1, -3], [torch.nan, 2], [-torch.inf, 5], [0, 0.5]], dtype=dtype)
    for finite_only, expected in (
        (True, [3, 2, 1, 5, 1]),
        (False, [3, torch.nan, 1, torch.inf, 1]),
    ):
        amaxes = torch.ones(5, device=device)
        ops.measure_many(x.to(device).split([1, 1, 0, 1, 1]), amaxes, finite_only)
        assert_same(amaxes, torch.tensor(expected).float())


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("target", FP8)
def test_current_scale(device, target, power_of_two):
    amax = torch.cat([varied((200,)).abs(), torch.tensor([1e-40, 3e38, 448, 57344])])
    with np.errstate(over="ignore"):
        ratio = np.float32(reference.largest(target)) / amax.numpy()
    expected = np.minimum(ratio, np.finfo(np.float32).max)
    if power_of_two:
        expected = np.ldexp(np.float32(0.5), np.frexp(expected)[1])
    assert_same(ops.current_scale(amax.to(device), target, power_of_two), torch.tensor(expected))
    special = torch.tensor([0, torch.inf, torch.nan], device=device)
    assert_same(
        ops.current_scale(special, target, power_of_two), torch.tensor([1, torch.nan, torch.nan])
    )


def check_blocks(device, counts, width, dtype, spec, wanted, stochastic):
    """Against each group alone, which the tests of `mx` compare with the references."""
    x = varied((sum(counts), width), dtype).to(device)
    x[-1:, :1] = torch.inf
    seeds = torch.arange(2 * len(counts), device=device) if stochastic else None
    amaxes = groups.finite_amaxes(x, counts) if spec.overall else None
    rows, columns = groups.quantize(x, counts, spec, quantizing.Options(seeds, amaxes), *wanted)
    assert (rows is not None, columns is not None) == wanted

    steps = (1, groups.CODES_STEP, groups.SCALES_STEP)
    starts = [itertools.accumulate(groups.rounded_up(counts, step), initial=0) for step in steps]
    scales = [each and torch.zeros_like(each.scales) for each in (rows, columns)]
    for index, (part, row, position, tile) in enumerate(
        zip(x.split(counts), *starts, strict=False)
    ):
        options = quantizing.Options(seeds[2 * index :][:2] if stochastic else None)
        across, down = quantizing.quantize_both(Packed.unquantized(part), spec, options)
        if rows:
            assert_same(rows.codes[row:][: len(part)], across.codes)
            scales[0][tile:][: len(across.scales)] = across.scales
        if columns:
            down, count = views.transposed(down), (len(part) + -len(part) % 16) * spec.bits // 8
            codes = columns.codes[:, position * spec.bits // 8 :]
            assert_same(codes[:, :count], down.codes[:, :count])
            scales[1][:, tile // spec.block :][:, : down.scales.shape[1]] = down.scales
    for result, expected in zip((rows, columns), scales, strict=True):
        if result:
            assert_same(result.scales, expected)


@pytest.mark.parametrize("spec", SPECS, ids=Spec.as_text)
@settings(max_examples=20)
@given(
    st.lists(sizes, min_size=1, max_size=4), sizes, st.sampled_from(WIDE),
    st.sampled_from([(True, True), (True, False), (False, True)]), st.booleans(),
)  # fmt: skip
def test_blocks_of_any_groups(device, spec, counts, width, dtype, wanted, stochastic):
    check_blocks(device, counts, width, dtype, spec, wanted, stochastic)


@pytest.mark.parametrize("spec", SPECS, ids=Spec.as_text)
def test_many_groups_and_large_ones(device, spec):
    counts = [1, 400, *MORE_THAN_A_LAUNCH_HOLDS]
    check_blocks(device, counts, 140, torch.bfloat16, spec, (True, True), True)


@pytest.mark.parametrize("counts", [[2, 2], [6, -1], [2**63 - 1, 2**63 - 1, 7]])
def test_groups_must_make_up_the_rows(device, counts):
    x, nothing = torch.ones(5, 32, device=device), [None] * 6
    with pytest.raises(ValueError, match=r"do not make up 5 rows|cannot have -?\d+ rows"):
        ops.mx_quantize_groups(x, counts, "float32", "e4m3", "e8m0", 32, "rceil", *nothing, 0)


def launches_of(job, device):
    if device == "cuda":
        with torch.profiler.profile() as profile:
            job()
            torch.cuda.synchronize()
        kernels = (each for each in profile.events() if each.device_type.name == "CUDA")
        return sum("te_overlay" in each.name and "<" in each.name for each in kernels)
    build.load("cpu")
    library = ctypes.CDLL(build._loaded["cpu"])
    if not hasattr(library, "host_grid_launches"):
        pytest.skip("only the CUDA kernels have launches to count")
    counter = ctypes.c_int64.in_dll(library, "host_grid_launches")
    before = counter.value
    job()
    return counter.value - before


@pytest.mark.parametrize(("count", "launches"), [(2, 1), (64, 1), (65, 2)])
def test_a_launch_serves_64_groups(device, count, launches):
    counts = [0, *(1 + index % 3 for index in range(count))]
    x, scales = torch.ones(sum(counts), 40, device=device), torch.ones(count + 1, device=device)
    parts = x.split(counts)
    outputs, transposed = (
        [*map(empty, parts)] for empty in (casts.empty_codes, casts.empty_transposed_codes)
    )
    for job in (
        lambda: cast_many(parts, "e4m3", scales, outputs),
        lambda: cast_many(parts, "e4m3", scales, outputs, transposed),
        lambda: cast_many(parts, "e4m3", scales, [], transposed),
        lambda: groups.finite_amaxes(x, counts),
        lambda: groups.quantize(x, counts, SPECS[0], quantizing.USUAL, True, True),
    ):
        assert launches_of(job, device) == launches
