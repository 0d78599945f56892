"""The operators as torch sees them."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import _pytree as pytree

from te_overlay import Dtypes, cast, mx
from te_overlay.scaling import fused_cast_transpose
from tests import reference
from tests.helpers import ARRANGEMENTS, arranged, assert_same, random_bytes, varied, whole_storage


def sample_arguments(device):
    x, codes = varied((6, 40)).to(device), random_bytes((6, 40)).to(device)

    fp4 = mx.quantize(x, "e2m1")

    weight, momentum, other = (
        cast(x, Dtypes.kfloat16),
        mx.quantize(x, "e4m3"),
        mx.quantize(x, "e4m3"),
    )
    variance = [torch.ones(6, 64, device=device).half(), other.scales.clone()]

    def one():
        return torch.ones(1, device=device)

    def buffers():
        return codes.clone(), codes.t().contiguous()

    return {
        "cast": (x, "e4m3", *buffers(), one(), one(), one()),
        "cast_dynamic": (x, "float32", "e5m2", *buffers(), one(), one(), one(), one(), one()),
        "dequantize": (codes.t() // 4, "e4m3", one(), torch.bfloat16),
        "adam_step": (
            [
                weight.value,
                weight.meta.scale_inv,
                weight.meta.amax,
                *momentum.packed[:2],
                *variance,
            ],
            [other.codes, other.scales, one()],
            [1],
            1,
            0.1,
            0.9,
            0.99,
            1e-8,
            0.0,
            True,
            False,
        ),
        "round_at_random": (x.clone(), "e4m3", one(), one().long(), one() * 0),
        "measure": (x, "float32", one()),
        "to_fp8": (x, "float32", "e5m2", one(), one(), True),
        "cast_many": (
            [x.clone(), x[:0], x[:2] * 2],
            "e4m3",
            [codes[:rows].clone() for rows in (6, 0, 2)],
            [codes[:rows].t().contiguous() for rows in (6, 0, 2)],
            [one().repeat(2), one(), one()],
            *([one(), one(), one()] for _ in range(2)),
            [1, *[0] * 8],
        ),
        "measure_many": ([x, x[:0], x[:2]], one().repeat(3), True),
        "current_scale": (x.abs().t(), "e5m2", True),
        "mx_quantize_groups": (
            x,
            [1, 0, 5],
            "float32",
            "e2m1",
            "e4m3",
            16,
            "nearest",
            *(codes.new_zeros(shape) for shape in [(6, 24), (256, 3), (40, 16), (40, 16)]),
            one().repeat(3),
            one().repeat(6).long(),
            0.0,
        ),
        "mx_quantize": (
            x.view(2, 3, 40),
            "float32",
            "e2m1",
            "e4m3",
            16,
            "nearest",
            "nvidia",
            -1,
            True,
            1,
            one(),
            one(),
        ),
        "mx_quantize_into": (
            x,
            "float32",
            "e2m1",
            "e8m0",
            32,
            "rceil",
            "plain",
            *fp4.clone().packed.buffers(),
            None,
            None,
        ),
        "mx_dequantize": (fp4.codes, fp4.scales, "e2m1", "e8m0", 32, "plain", 40, torch.float16),
        "mx_decode_scales": (codes // 2, "e8m0", False),
        "mx_repack": (codes, 8, 6),
        "decoding_matmul": (
            codes[:3] // 4,
            "e4m3",
            codes.new_ones(2, 5, 32),
            "e2m1",
            one(),
            one(),
            one().repeat(5),
            torch.bfloat16,
            True,
            codes.new_full((2, 5, 2), 127),
            "e8m0",
            32,
            "plain",
            1,
            torch.tensor([1, 3], dtype=torch.int32, device=device),
        ),
        "copy_bytes": (codes, *buffers()),
        "update_scale": (one(), one(), 448.0, 1),
        "swizzle": (codes, "nvidia", True),
        "unswizzle": (mx.swizzle(codes), codes.shape, "nvidia", False),
    }


OPERATORS = sorted(
    name.removeprefix("te_overlay::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("te_overlay::")
)


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, name):
    operator = getattr(torch.ops.te_overlay, name).default
    results = torch.library.opcheck(operator, sample_arguments(device)[name])
    assert set(results.values()) == {"SUCCESS"}


WORDS = "e4m3 e5m2 e2m3 e3m2 e2m1 e8m0 e5m3 float32 float16 bfloat16 plain nvidia gfx950 floor amax divisor nearest ?"
NUMBERS = (-(2**63), -1, 0, 1, 2, 3, 4, 6, 8, 16, 31, 32, 40, 64, 128, 2**31, 2**40, 2**63 - 1)
DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


def mutated(value, tensors, rng):
    if isinstance(value, torch.Tensor):
        shape = [max(size + rng.choice([-1, 0, 1, 26]), 0) for size in value.shape]
        choices = (
            lambda: None,
            lambda: rng.choice(tensors),
            lambda: value.new_ones(shape),
            lambda: value.new_ones(value.shape[1:]),
            lambda: value.new_ones(0, *value.shape[1:]),
            lambda: value.new_ones(()).expand(value.shape),
            lambda: value[None],
            lambda: value.to(rng.choice(DTYPES)),
            lambda: arranged(value, rng.choice(ARRANGEMENTS), value.device),
            lambda: random_bytes((value.nbytes,)).view(value.dtype).view(value.shape).to(value),
        )
        return rng.choice(choices)()
    by_type = {
        str: WORDS.split(),
        int: NUMBERS,
        bool: (False, True),
        float: (-1.0, 0.0, 1.0, 1e38, torch.inf, torch.nan),
        torch.dtype: DTYPES,
    }
    return rng.choice(by_type.get(type(value), tensors))


@pytest.mark.kernels
@pytest.mark.parametrize("name", OPERATORS)
def test_fuzzed_arguments_run_or_are_refused_untouched(device, name):
    """A stray access shows when this runs under a sanitizer."""
    operator, rng = getattr(torch.ops.te_overlay, name).default, random.Random(name)
    sample, outcomes = list(sample_arguments(device)[name]), set()
    sample += [each.default_value for each in operator._schema.arguments[len(sample) :]]
    sample, tree = pytree.tree_flatten([list(x) if isinstance(x, tuple) else x for x in sample])
    for _ in range(400):
        leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in sample]
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        for at in rng.choices(range(len(leaves)), k=rng.choice([1, 1, 2, 3])):
            leaves[at] = mutated(sample[at] if leaves[at] is None else leaves[at], tensors, rng)
        memory = [whole_storage(x).view(torch.uint8) for x in leaves if isinstance(x, torch.Tensor)]
        before = [x.clone() for x in memory]
        try:
            operator(*pytree.tree_unflatten(leaves, tree))
            outcomes.add("ran")
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            outcomes.add("refused")
            assert "INTERNAL ASSERT" not in str(error) and "allocate" not in str(error)
            assert all(map(torch.equal, memory, before)), error
    assert outcomes == {"ran", "refused"}


def test_outputs_may_interleave_but_not_overlap(device):
    x = varied((8, 8)).to(device)
    wide = torch.zeros(8, 16, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="shares memory with another output"):
        torch.ops.te_overlay.cast(x, "e4m3", wide[:, 7:15], wide[:, :8], None, None, None)
    assert not wide.any()
    torch.ops.te_overlay.cast(x, "e4m3", wide[:, 8:], wide[:, :8], None, None, None)
    expected = reference.encode(x.cpu(), "e4m3", 1.0)
    assert_same(wide, torch.cat([expected.t(), expected], 1))


def test_tensors_without_plain_memory_are_refused(device):
    x, codes = torch.ones(2, 3, device=device), torch.zeros(2, 3, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="was given a meta tensor"):
        torch.ops.te_overlay.cast(x, "e4m3", codes, codes.t().to("meta"), None, None, None)
    with pytest.raises(TypeError, match="takes no sparse tensor"):
        torch.ops.te_overlay.cast(x.to_sparse(), "e4m3", codes, None, None, None, None)


def test_forked_data_loader_workers():
    matrices = [varied((512, 512), seed=seed) for seed in range(4)]
    expected = [mx.quantize(x, "e4m3") for x in matrices]  # Starts the threads before the fork.
    loader = torch.utils.data.DataLoader(
        matrices, batch_size=None, collate_fn=lambda x: mx.quantize(x, "e4m3"),
        num_workers=2, multiprocessing_context="fork", timeout=60,
    )  # fmt: skip
    for from_worker, from_here in zip(loader, expected, strict=True):
        assert_same(from_worker.dequantize(), from_here.dequantize())


@pytest.mark.huge
def test_more_than_two_to_the_31_elements(device):
    band = varied((160, 1 << 15), torch.bfloat16)
    x = torch.zeros((1 << 16) + 160, 1 << 15, dtype=torch.bfloat16, device=device)
    x[-160:] = band
    expected = cast(band, Dtypes.kfloat8_e4m3).value
    assert_same(cast(x, Dtypes.kfloat8_e4m3).value[-160:], expected)
    assert_same(fused_cast_transpose(x, Dtypes.kfloat8_e4m3)[1].value[:, -160:], expected.t())
    results = mx.quantize_both(x, "e4m3", layout="nvidia")
    del x
    for result, of_band in zip(results, mx.quantize_both(band, "e4m3"), strict=True):
        last_rows = result.dequantize(torch.bfloat16)[-160:].clone()
        assert_same(last_rows, of_band.dequantize(torch.bfloat16))


def test_inductor_compiles_a_whole_graph(device):
    def job(x):
        codes = cast(x * 2, Dtypes.kfloat16).cast(Dtypes.kfloat8_e4m3)
        rows, columns = mx.quantize_both(codes, "e2m1", layout="nvidia")
        blocks = rows.dequantize(), columns.scales, mx.quantize(x, "nvfp4", axis=0).dequantize()
        return codes.float(), mx.swizzle(codes.fp8_transpose().value), *blocks

    compiled = torch.compile(job, fullgraph=True)
    for shape in [(20, 33), (131, 8)]:
        x = varied(shape).to(device)
        for actual, expected in zip(compiled(x), job(x), strict=True):
            assert_same(actual, expected)


def test_python_threads_and_inference_mode(device):
    def job(seed):
        x = varied((300, 300), seed=seed)
        with torch.inference_mode():
            result = cast(x.to(device), Dtypes.kfloat8_e4m3)
        assert_same(result.value, reference.encode(x, "e4m3", result.meta.scale.item()))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(16)))
