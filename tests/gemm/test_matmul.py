"""mx.matmul against float64, on both of its routes."""

import itertools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import te_overlay
from te_overlay import Dtypes, cast, hardware, mx
from te_overlay.scaling.operands import as_tensor
from tests import reference
from tests.helpers import QTYPES, assert_same, varied
from tests.reference import ELEMENTS, WIDE

KINDS = [
    *ELEMENTS,
    "nvfp4",
    "strips",
    "squares",
    "turned_squares",
    "fp8 e4m3",
    "fp8 e5m2",
    "scaled float16",
    "float32",
    "float16",
    "bfloat16",
]
size = st.sampled_from([0, 1, 5, 16, 33, 48, 130])
layouts = st.sampled_from(["plain", "nvidia", "gfx950"])
batches = st.sampled_from(
    [((), ()), ((), ()), ((2, 3), ()), ((), (2,)), ((3,), (1,)), ((2, 1), (3,))]
)


def operand(x, kind, axis, layout="plain"):
    if " " in kind:
        return cast(x, QTYPES[kind.split()[1]]).mul_(0.7)
    if kind.endswith(("16", "32")):
        return x.to(getattr(torch, kind))
    if kind == "strips":
        return mx.quantize(x, "e5m2", block=128, scale="float32", axis=axis)
    if kind.endswith("squares"):
        axis = axis if kind == "squares" else -3 - axis
        return mx.quantize(x, "e4m3", block=(128, 128), scale="float32", axis=axis)
    return mx.quantize(x, kind, axis=axis, layout=layout)


def assert_is_product(result, a, b, bias=None, dtype=torch.float32, accumulation=2e-6):
    left, right = a.float().double().cpu(), b.float().double().cpu()
    offset = 0 if bias is None else bias.double().cpu()
    expected, magnitude = left @ right + offset, left.abs() @ right.abs() + abs(offset)
    assert (result.shape, result.dtype) == (expected.shape, dtype) and result.is_contiguous()
    rounding = torch.finfo(dtype).eps * (expected.abs() + torch.finfo(dtype).tiny) / 2
    # Tensor cores add FP8 products with fewer bits than float32 has.
    accumulation = 1e-3 if result.is_cuda else accumulation
    assert ((result.double().cpu() - expected).abs() <= accumulation * magnitude + rounding).all()


def check_random_product(device, kinds, sizes, batch, layout, dtype, has_bias):
    m, k, n = sizes
    a = operand(varied((*batch[0], m, k)).to(device), kinds[0], -1, layout)
    b = operand(varied((*batch[1], k, n), seed=1).to(device), kinds[1], -2, layout)
    bias = varied((n + 1,), dtype, seed=2).to(device)[1:] if has_bias else None  # Misaligned.
    assert_is_product(mx.matmul(a, b, dtype, bias=bias), a, b, bias, dtype)
    return mx.matmul_route(a, b)


@pytest.mark.parametrize("left", KINDS)
def test_every_pair(device, left):
    for right in KINDS:
        check_random_product(
            device, (left, right), (7, 70, 9), ((), ()), "plain", torch.float32, False
        )


@given(
    st.tuples(*[st.sampled_from(KINDS)] * 2),
    st.tuples(size, size, size),
    batches,
    layouts,
    st.sampled_from(WIDE),
    st.booleans(),
)
def test_any_shape(device, kinds, sizes, batch, layout, dtype, has_bias):
    check_random_product(device, kinds, sizes, batch, layout, dtype, has_bias)


@pytest.mark.parametrize("kind", ["e2m1", "fp8 e4m3", "squares"])
def test_few_rows_against_a_large_weight(device, kind):
    check_random_product(
        device, ("e4m3", kind), (3, 1030, 2100), ((), ()), "nvidia", torch.bfloat16, True
    )


def test_transposed_operands_and_autocast(device):
    a, b = (
        mx.quantize(varied((70, 9)).to(device), "e4m3", axis=0),
        mx.quantize(varied((5, 70)).to(device), "e5m2"),
    )
    with torch.autocast(device):
        assert_is_product(mx.matmul(a.t(), b.t()), a.t(), b.t())


def test_nan_shows_in_its_own_row(device):
    x = varied((3, 64))
    x[1, 40] = math.inf
    result = mx.matmul(
        mx.quantize(x.to(device), "e2m1"), mx.quantize(varied((64, 8)).to(device), "e2m1", axis=0)
    )
    assert result.isnan().all(1).tolist() == result.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("batch", [((), ()), ((2, 3), ()), ((2, 1), (3,))])
@pytest.mark.parametrize("kinds", [("e4m3", "nvfp4"), ("float32", "e2m1"), ("squares", "float32")])
def test_gradients_pass_straight_through(device, kinds, batch):
    shapes = [(*batch[0], 4, 32), (*batch[1], 32, 6), (6,)]
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    a, b = operand(leaves[0], kinds[0], -1), operand(leaves[1], kinds[1], -2)
    twins = [x.float().detach().requires_grad_() for x in (a, b, leaves[2])]

    def derivatives(result, leaves):
        first = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), leaves[1])

    torch.testing.assert_close(
        derivatives(mx.matmul(a, b, bias=leaves[2]), leaves),
        derivatives(twins[0] @ twins[1] + twins[2], twins),
        rtol=1e-3, atol=1e-3,
    )  # fmt: skip


def test_a_scaling_tensor_gets_its_gradient():
    x, weight = varied((4, 32)), cast(varied((32, 6)), Dtypes.kfloat8_e4m3).requires_grad_()
    for _ in range(2):
        mx.matmul(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, 2 * x.sum(0)[:, None].expand(32, 6))


def test_it_compiles():
    def job(x, w):
        return mx.matmul(mx.quantize(x, "e4m3"), mx.quantize(w, "nvfp4").t(), torch.bfloat16)

    x, w = varied((2, 9, 40)), varied((7, 40))
    assert_same(torch.compile(job, backend="aot_eager", fullgraph=True)(x, w), job(x, w))


def test_refusals():
    x = torch.ones(32, 32)
    rows, columns = mx.quantize_both(x, "e4m3")
    for arguments, options, message in [
        ((rows, rows), {}, "right operand is blocked along axis 1.*axis=-2"),
        ((columns, x), {}, "left operand is blocked along axis 0.*axis=-1"),
        ((rows, x[1:]), {}, "disagree on K: 32 and 31"),
        ((rows, x[0]), {}, "two axes or more"),
        ((x.expand(2, 32, 32), x.expand(3, 32, 32)), {}, "do not broadcast"),
        ((rows, columns), {"bias": x[0, 1:]}, r"bias must have shape \(32,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            mx.matmul(*arguments, **options)
    with pytest.raises(te_overlay.EmulationError, match="cpu has no GEMM for e4m3"):
        mx.matmul(rows, columns, strict=True)
    assert mx.matmul_route(rows, columns)[:3] == (None, (0, 0, 0), torch.float32)


def test_emulation_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(te_overlay.emulation, "_has_announced", False)
    for _ in range(2):
        mx.matmul(*mx.quantize_both(torch.ones(32, 32), "e4m3"))
    assert [record.message.count("cpu has no GEMM") for record in caplog.records] == [1]


@pytest.mark.parametrize(
    ("a", "b", "element", "target", "reasons", "pad"),
    [
        ((32, 128), (128, 32), "e4m3", "gfx950", [], (0, 0, 0)),
        ((1, 32, 128), (1, 128, 32), ("e2m1", "e3m2"), "gfx950", [], (0, 0, 0)),
        ((2, 32, 128), (2, 128, 32), "e4m3", "gfx950", ["batch"], (0, 0, 0)),
        ((8, 128), (128, 32), "e4m3", "gfx950", ["M is 8"], (8, 0, 0)),
        ((32, 64), (64, 32), "e4m3", "gfx950", ["K is 64"], (0, 64, 0)),
        ((2, 8, 64), (64, 9), "nvfp4", "gfx950", ["no GEMM", "batch", "M is", "K is", "N is"], (8, 64, 7)),
        ((32, 128), (128, 32), "e4m3", "hopper", ["no GEMM"], (0, 0, 0)),
        ((3, 48), (48, 16), "nvfp4", "Blackwell", ["K is 48"], (0, 16, 0)),
        ((3, 64), (64, 16), "e5m2", "blackwell", ["no GEMM"], (0, 0, 0)),
        ((3, 64), (32, 16), ("e4m3", "bfloat16"), "cpu", ["disagree on K", "no GEMM"], (0, 0, 0)),
    ],
)  # fmt: skip
def test_check_matmul(a, b, element, target, reasons, pad):
    found = mx.check_matmul(a, b, element, target=target)
    assert (found.supported, found.pad) == (not reasons, pad)
    assert all(words in reason for words, reason in zip(reasons, found.reasons, strict=True))


def test_check_matmul_targets():
    assert mx.check_matmul((1, 16), (16, 16), "e4m3", "ada", block=0).supported
    assert (
        torch.cuda.is_available()
        or "cpu has no" in mx.check_matmul((1, 32), (32, 16), "e4m3").reasons[0]
    )
    with pytest.raises(ValueError, match="hopper, blackwell"):
        mx.check_matmul((1, 32), (32, 16), "e4m3", "h100")


def check_as_cublas_would(a, b):
    assert a.stride() == (a.shape[1], 1) and b.stride() == (1, b.shape[0])
    assert (
        a.shape[1] % 16
        == b.shape[1] % 16
        == a.storage_offset() % 16
        == b.storage_offset() % 16
        == 0
    )
    assert (a.dtype, b.dtype) != (torch.float8_e5m2, torch.float8_e5m2)


def values_as_cublas_reads(codes, scales, kind):
    """What cuBLAS documents, from the test references alone."""
    if codes.dtype == torch.float4_e2m1fn_x2:
        packed = codes.view(torch.uint8)
        codes = reference.decode(torch.stack([packed % 16, packed // 16], -1).flatten(1), "e2m1")
    assert scales.storage_offset() * scales.itemsize % 16 == 0
    if kind.name == "TensorWise":
        return codes.double() * scales.item()
    height, block = map(int, kind.name.removeprefix("BlockWise").split("x"))
    rows, blocks = len(codes) // height, codes.shape[1] // block
    if block == 128:  # It reads memory, whatever the strides say.
        memory = scales.as_strided((scales.numel(),), (1,)).double()
        plain = memory.view(blocks, rows).t() if height == 1 else memory.view(rows, -1)[:, :blocks]
        assert rows % 4 == 0 if height == 1 else scales.numel() == rows * (blocks + -blocks % 4)
    else:
        order = reference.swizzle(torch.arange(1, rows * blocks + 1).view(rows, blocks), "nvidia")
        assert scales.numel() == order.numel()
        plain = (
            torch.zeros(rows * blocks + 1)
            .double()
            .scatter(0, order.flatten(), scales.double().flatten())
        )
        plain = plain[1:].view(rows, blocks)
    return codes.double() * plain.repeat_interleave(height, 0).repeat_interleave(block, 1)


def gemm_on_the_cpu(a, b, a_scales, a_kind, b_scales, b_kind, _, __, bias, dtype, use_fast_accum):
    check_as_cublas_would(a, b)
    if bias is not None:
        assert bias.dtype == dtype != torch.float32 and bias.is_contiguous()
        assert bias.storage_offset() * bias.itemsize % 16 == 0
    product = (
        values_as_cublas_reads(a, a_scales, a_kind)
        @ values_as_cublas_reads(b.t(), b_scales, b_kind).t()
    )
    return (product + (0 if bias is None else bias)).to(dtype)


NATIVE_PAIRS = [
    ("fp8 e4m3", "fp8 e5m2"), ("e5m2", "e4m3"), ("nvfp4", "nvfp4"),
    ("strips", "squares"), ("strips", "turned_squares"), ("squares", "strips"),
]  # fmt: skip


@pytest.mark.parametrize("kinds", NATIVE_PAIRS)
@given(st.tuples(size, size, size), batches, layouts, st.sampled_from(WIDE), st.booleans())
def test_the_native_route_pads_and_orders_correctly(kinds, sizes, batch, layout, dtype, has_bias):
    with (
        mock.patch.object(
            hardware, "target_of", lambda _: "hopper" if "strips" in kinds else "blackwell"
        ),
        mock.patch.object(functional, "scaled_mm", side_effect=gemm_on_the_cpu) as gemm,
    ):
        assert check_random_product("cpu", kinds, sizes, batch, layout, dtype, has_bias).native
    assert gemm.called == (0 not in sizes)


def test_padding_changes_neither_amax_nor_scales(monkeypatch):
    monkeypatch.setattr(hardware, "target_of", lambda device: "hopper")
    monkeypatch.setattr(functional, "scaled_mm", gemm_on_the_cpu)
    inputs = [varied(shape) for shape in [(3, 17), (17, 5)]]
    a, b = (cast(x, Dtypes.kfloat8_e4m3) for x in inputs)
    assert mx.matmul_route(a, b).pad == (0, 15, 11)
    assert_is_product(mx.matmul(a, b, strict=True), a, b)
    for t, x in zip((a, b), inputs, strict=True):
        assert t.meta.amax.item() == x.abs().max().item()
        assert t.meta.scale_inv.item() == 1 / reference.power_of_two_scale(x.abs().max(), "e4m3")


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.split(".")[0] in ("_scaled_mm_v2", "scaled_mm", "mm", "addmm"):
            self.calls.append((function.__name__, args))
        return function(*args, **(kwargs or {}))


def on_fake_gpu(mode, x):
    def moved(part):
        return torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device="cuda")

    x = as_tensor(x)
    packed = x.packed
    with mode:
        return x.wrap(packed.mapped(moved), x.dtype)


@pytest.mark.parametrize(
    ("capability", "native"),
    [
        ((8, 0), []),
        ((8, 6), []),
        ((8, 9), [0]),
        ((9, 0), [0, 3, 4, 5]),
        ((10, 0), [0, 1, 2]),
        ((12, 0), [0, 1, 2]),
    ],
)
def test_what_each_gpu_generation_is_handed(monkeypatch, capability, native):
    """With fake CUDA tensors, torch applies its own CUDA checks of shapes, strides and scales."""
    monkeypatch.setattr(hardware, "_capability", lambda device: capability)

    shapes = [(9, 1, 1), (5743, 712, 33), (64, 128, 32)]
    for (index, kinds), (m, k, n) in itertools.product(enumerate(NATIVE_PAIRS), shapes):
        mode = FakeTensorMode()
        a = on_fake_gpu(mode, operand(torch.ones(m, k), kinds[0], -1))
        b = on_fake_gpu(mode, operand(torch.ones(k, n), kinds[1], -2))
        with mode, Products() as products:
            result = mx.matmul(a, b, torch.bfloat16)
        assert (result.shape, result.dtype, result.is_cuda) == ((m, n), torch.bfloat16, True)
        ((name, (left, right, *_)),) = products.calls
        assert ("scaled_mm" in name) == (index in native)
        if index in native:
            check_as_cublas_would(left, right)
        else:
            assert (
                left.dtype
                == right.dtype
                == (torch.float32 if "strips" in kinds else torch.bfloat16)
            )
