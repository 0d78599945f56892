"""TE 1.x's cast functions, through the names that programs call."""

import math
from types import SimpleNamespace

import pytest
import torch

from te_overlay import Dtypes, ScalingMeta, cast
from tests import reference
from tests.helpers import QTYPES, TE_VERSION, assert_same, varied
from tests.reference import FP8, WIDE

pytestmark = pytest.mark.te

SHAPE = (24, 40)
SCALES = [2.0, 3.7, 5.0]


@pytest.fixture
def x(device):
    return varied(SHAPE, torch.bfloat16).to(device)


@pytest.fixture
def meta(te1, device):
    meta = te1.tex.FP8TensorMeta()
    meta.scale = torch.tensor(SCALES, device=device)
    meta.scale_inv = torch.full((3,), -1.0, device=device)
    meta.amax_history = torch.zeros(2, 3, device=device)
    return meta


def otype(te1, name="e4m3"):
    return getattr(te1.tex.DType, QTYPES[name].name)


def buffers(x):
    return (
        torch.zeros(shape, dtype=torch.uint8, device=x.device) for shape in (SHAPE, SHAPE[::-1])
    )


def every_spelling(te1, x, meta, kind):
    """Each way to cast `x` in slot 1, as a function that returns the codes or their transpose."""
    tex, cpp, slot = te1.tex, te1.texcpp, te1.tex.FP8FwdTensors.GEMM1_WEIGHT
    whole = (meta.scale, meta.amax_history, meta.scale_inv)
    scalars = (meta.scale[1], meta.amax_history[0][1], meta.scale_inv[1])
    named = dict(zip(("scale", "amax", "scale_inv"), scalars, strict=True))
    offsets = {"scale_offset": 1, "amax_offset": 1, "scale_inv_offset": 1}
    c, t = buffers(x)
    run = torch.zeros(1, device=x.device)
    return {
        "tex.cast_to_fp8": lambda: tex.cast_to_fp8(x, *scalars, kind),
        "tex.cast_to_fp8, offsets": lambda: tex.cast_to_fp8(x, *whole, otype=kind, **offsets),
        "noalloc": lambda: tex.cast_to_fp8_noalloc(x, scalars[0], c, *scalars[1:], kind) or c,
        "fused": lambda: tex.fused_cast_transpose(x, *scalars, c, t, kind) or t.t(),
        "noop": lambda: tex.fused_cast_transpose_noop(x, run, *whole, c, t, kind, 1, 1, 1) or c,
        "bgrad": lambda: tex.fused_cast_transpose_bgrad(x, *whole, kind, **offsets)[2].t(),
        "multi": lambda: (
            tex.fused_multi_cast_transpose(
                [x], [scalars[0]], [c], [t], [scalars[1]], [scalars[2]], kind
            ) or t.t()
        ),
        "cpp.cast_to_fp8": lambda: cpp.cast_to_fp8(x, meta, slot, kind),
        "cpp.cast_to_fp8, out": lambda: (cpp.cast_to_fp8(x, meta, slot, kind, c), c)[1],
        "cpp.cast_to_fp8, scalars": lambda: cpp.cast_to_fp8(x, None, None, kind, **named),
        "cpp.fused": lambda: cpp.fp8_cast_transpose_fused(x, meta, slot, kind)[1].t(),
        "cpp.fused, one buffer": lambda: (
            cpp.fp8_cast_transpose_fused(x, meta, slot, kind, transpose_out=t), t.t()
        )[1],
        "cpp.fused, keywords": lambda: cpp.fp8_cast_transpose_fused(
            inp=x, fp8_meta_tensor=meta, fp8_tensor=slot, otype=kind, noop_flag=run
        )[0],
        "cpp.fused, positions": lambda: cpp.fp8_cast_transpose_fused(
            x, None, None, kind, c, t, *scalars, run
        )[0],
        "cpp.bgrad": lambda: cpp.fp8_cast_transpose_bgrad_fused(x, meta, slot, kind)[1],
        "cpp.multi": lambda: cpp.fp8_multi_cast_transpose_fused([x], meta, [1], [1], [1], kind)[0][0],
    }  # fmt: skip


def check_every_spelling(te1, inp, meta, name, expected, scale, amax):
    for spelling in every_spelling(te1, inp, meta, None):
        meta.amax_history.zero_(), meta.scale_inv.fill_(-1)
        codes = every_spelling(te1, inp, meta, otype(te1, name))[spelling]()
        assert torch.equal(codes.cpu(), expected), spelling
        assert meta.amax_history.tolist() == [[0, amax, 0], [0, 0, 0]], spelling
        assert meta.scale_inv.tolist() == [-1, (1 / torch.tensor(scale)).item(), -1], spelling
        assert_same(meta.scale, torch.tensor(SCALES))


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("name", FP8)
def test_plain_tensors(te1, x, meta, name, strided):
    x = x.t().contiguous().t() if strided else x
    expected = reference.encode(x, name, SCALES[1])
    check_every_spelling(te1, x, meta, name, expected, SCALES[1], x.abs().max().item())


@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("stored", QTYPES)
def test_scaling_tensors(te1, x, meta, stored, name):
    inp = cast(x, QTYPES[stored])
    amax = inp.float().abs().max().item()
    scale = reference.power_of_two_scale(amax, name)
    expected = reference.encode(inp.float(), name, scale)
    check_every_spelling(te1, inp, meta, name, expected, scale, amax)


def test_another_librarys_scaling_tensor_with_a_stale_amax(te1, x, meta):
    fields = {"scale": 0.25, "scale_inv": meta.scale[2], "amax": x.abs().max().float()[None]}
    qtype = SimpleNamespace(name="kBFloat16", value=4)
    inp = SimpleNamespace(value=x, meta=SimpleNamespace(qtype=qtype, **fields))
    real = x.float() * SCALES[2]
    codes, transposed = te1.texcpp.fp8_cast_transpose_fused(inp, meta, 0, dtype=otype(te1))
    scale = reference.power_of_two_scale(real.abs().max(), "e4m3")
    assert_same(codes, reference.encode(real, "e4m3", scale))
    assert_same(transposed, codes.t())


@pytest.mark.parametrize("scaled", [False, True])
def test_views_are_written_in_place(te1, x, meta, scaled):
    inp = cast(x, Dtypes.kfloat32) if scaled else x
    flat = torch.zeros(x.numel(), dtype=torch.uint8, device=x.device)
    wide = torch.zeros(SHAPE[1], 50, dtype=torch.uint8, device=x.device)
    te1.texcpp.fp8_cast_transpose_fused(inp, meta, 0, otype(te1), flat[:], wide[:, 3:27])
    expected = reference.encode(x, "e4m3", 1 / meta.scale_inv[0].item())
    assert_same(flat, expected.flatten())
    assert_same(wide, torch.nn.functional.pad(expected.t(), (3, 23)))


@pytest.mark.parametrize(("shape", "dtype"), [((0, 0), torch.uint8), (SHAPE, torch.float32)])
def test_misfits_are_rebound_for_scaling_tensors_only(te1, x, meta, shape, dtype):
    c, t = (torch.zeros(shape, dtype=dtype, device=x.device) for _ in range(2))
    scalars = (meta.scale, meta.amax_history, meta.scale_inv)
    with pytest.raises((TypeError, ValueError), match="the output has"):
        te1.tex.fused_cast_transpose(x, *scalars, c, t, otype(te1))

    inp = cast(x, Dtypes.kfloat8_e4m3)
    with pytest.raises(TypeError, match="scale_inv must be float32"):
        te1.tex.fused_cast_transpose(inp, None, None, meta.scale_inv.double(), c, t, otype(te1))
    assert (c.shape, c.dtype) == (shape, dtype)

    te1.tex.fused_cast_transpose(inp, None, None, meta.scale_inv, c, t, otype(te1))
    assert_same(c, inp.value)
    assert_same(t, inp.value.t())
    assert c.data_ptr() != inp.data_ptr()
    assert meta.scale_inv[0] == inp.meta.scale_inv


def test_a_scaling_tensor_and_its_source_give_the_same_bytes(te1, device):
    """What MS-AMP promises of its override. The meta is wherever MS-AMP would put it."""
    x = torch.randn(4, 4, device=device)
    meta = ScalingMeta(Dtypes.kfloat8_e4m3)
    meta.amax[0] = x.abs().max()
    meta.reset_scaling_factor()
    plain, scaled = torch.empty(2, 2, 4, 4, dtype=torch.uint8, device=device)
    te1.tex.fused_cast_transpose(x, meta.scale, meta.amax, meta.scale_inv, *plain, otype(te1))
    scale_inv = torch.ones((), device=device)
    te1.tex.fused_cast_transpose(
        cast(x, Dtypes.kfloat32), None, None, scale_inv, *scaled, otype(te1)
    )
    assert_same(plain, scaled)
    assert scale_inv.item() == meta.scale_inv.item() == 1 / meta.scale.item()


def test_infinity_shows_even_without_an_amax(te1, device):
    inp = cast(torch.tensor([[1.0, math.inf]], device=device), Dtypes.kfloat16)
    scale_inv, amax = torch.ones(1, device=device), torch.zeros(1, device=device)
    te1.tex.cast_to_fp8(inp, None, None, scale_inv, otype(te1))
    assert scale_inv.isnan()
    te1.tex.cast_to_fp8(inp, None, amax, scale_inv, otype(te1))
    assert (amax.item(), scale_inv.item()) == (math.inf, 1)


@pytest.mark.parametrize("stored", [None, "float16", "e4m3"])
def test_noop_and_empty_input_touch_nothing(te1, x, meta, stored):
    def prepared(x):
        return cast(x, QTYPES[stored]) if stored else x

    c, t = buffers(x)
    fused, skip = te1.texcpp.fp8_cast_transpose_fused, torch.ones(1, device=x.device)
    fused(prepared(x), meta, 0, otype(te1), c, t, noop_flag=skip)
    assert [each.shape for each in fused(prepared(x[:0]), meta, 0, otype(te1))] == [
        (0, 40),
        (40, 0),
    ]
    bias = te1.texcpp.fp8_cast_transpose_bgrad_fused(prepared(x[:0]), meta, 0, otype(te1))[0]
    assert bias.tolist() == [0] * 40
    assert not (c.any() or t.any() or meta.amax_history.any() or (meta.scale_inv != -1).any())


@pytest.mark.parametrize("dtype", WIDE)
def test_bias_gradient_sums_in_float32(te1, meta, device, dtype):
    grad = (torch.rand(4096, 16) + 1).to(device, dtype)
    bias = te1.texcpp.fp8_cast_transpose_bgrad_fused(grad, meta, 0, otype(te1, "e5m2"))[0]
    torch.testing.assert_close(bias, grad.double().sum(0).to(dtype))


@pytest.mark.parametrize("dtype", WIDE)
def test_cast_from_fp8_and_transposes(te1, x, meta, dtype):
    kind, wide = otype(te1, "e5m2"), otype(te1, reference.name_of(dtype))
    codes = reference.encode(x, "e5m2").to(x.device)
    meta.scale_inv[2] = 0.3
    expected = reference.decode(codes, "e5m2", 0.3, dtype)
    assert_same(te1.texcpp.cast_from_fp8(codes, meta, 2, kind, wide), expected)
    assert_same(
        te1.texcpp.cast_from_fp8(codes, None, None, kind, wide, meta.scale_inv[2]), expected
    )
    assert_same(te1.tex.cast_from_fp8(codes, meta.scale_inv, kind, wide, 2), expected)
    assert_same(te1.tex.fp8_transpose(codes, kind), codes.t())
    _, transposed = buffers(x)
    te1.tex.fp8_transpose_noalloc_noop(codes, transposed, torch.ones(1, device=x.device), kind)
    assert not transposed.any()
    te1.tex.fp8_transpose_noalloc(codes, transposed, kind)
    assert_same(transposed, codes.t())


@pytest.mark.skipif(bool(TE_VERSION) and TE_VERSION[0] == 1, reason="TE 1.x's own order holds")
def test_the_seventh_argument_is_a_flag_or_a_scale(te1, x, meta):
    def call(value, *outputs):
        seventh = torch.tensor(value, device=x.device)
        return te1.texcpp.fp8_cast_transpose_fused(x, meta, 0, otype(te1), *outputs, seventh)[0]

    assert_same(call([0.0], *buffers(x)), reference.encode(x, "e4m3", SCALES[0]))
    assert_same(call([9.0], *buffers(x)), reference.encode(x, "e4m3", 9))
    assert_same(call([1.0], None, None), reference.encode(x, "e4m3", 1))
    with pytest.raises(TypeError, match="noop_flag= or as scale="):
        call([1.0], *buffers(x))


def test_bad_arguments_change_nothing(te1):
    x, scale, amax, scale_inv = torch.ones(SHAPE), torch.ones(1), torch.zeros(1), torch.zeros(1)
    tex, kind = te1.tex, otype(te1)
    with pytest.raises(TypeError, match=r"kFloat8E5M2; got 7"):
        tex.cast_to_fp8(x, scale, amax, scale_inv, 7)
    with pytest.raises(TypeError, match="expected kFloat8E4M3 or kFloat8E5M2"):
        tex.cast_to_fp8(x, scale, amax, scale_inv, tex.DType.kFloat16)
    with pytest.raises(ValueError, match="only when the input is a ScalingTensor"):
        tex.cast_to_fp8(x, None, amax, scale_inv, kind)
    with pytest.raises(TypeError, match="not list"):
        tex.cast_to_fp8([1.0], scale, amax, scale_inv, kind)
    with pytest.raises(IndexError, match="amax has 1 elements"):
        tex.cast_to_fp8(x, scale, amax, scale_inv, kind, amax_offset=1)
    with pytest.raises(ValueError, match="2-D"):
        tex.fused_cast_transpose_bgrad(x[None], scale, amax, scale_inv, kind)
    with pytest.raises(ValueError, match="2-D"):
        tex.fused_multi_cast_transpose_alloc([x, x[0]], scale, amax, scale_inv, *[[0, 0]] * 3, kind)
    assert amax.item() == scale_inv.item() == 0


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("scaled", [False, True])
def test_patches_hold_when_compiled(te1, backend, scaled):
    tex, cpp, kind = te1.tex, te1.texcpp, otype(te1)

    def job(inp, scale, amax, scale_inv, c, t):
        tex.fused_cast_transpose(inp, scale, amax, scale_inv, c, t, kind)
        named = {"scale": scale, "amax": amax, "scale_inv": scale_inv}
        codes = cpp.cast_to_fp8(inp, None, None, kind, **named)
        return codes, cpp.fp8_cast_transpose_fused(inp, None, None, kind, **named)[1]

    x = varied(SHAPE)
    (c, t), amax, scale_inv = buffers(x), torch.zeros(1), torch.zeros(1)
    torch.compiler.reset()
    compiled = torch.compile(job, backend=backend, fullgraph=True)
    inp = cast(x, Dtypes.kfloat32) if scaled else x
    codes, transposed = compiled(inp, torch.ones(1), amax, scale_inv, c, t)
    scale = reference.power_of_two_scale(x.abs().max(), "e4m3") if scaled else 1
    for actual in (c, t.t(), codes, transposed.t()):
        assert_same(actual, reference.encode(x, "e4m3", scale))
    assert (amax.item(), scale_inv.item()) == (x.abs().max().item(), 1 / scale)


def test_many_casts_of_no_tensors(te1):
    scalars = torch.ones(3, 1).unbind()
    results = te1.tex.fused_multi_cast_transpose_alloc([], *scalars, [], [], [], otype(te1))
    assert tuple(results) == ([], [])


def test_many_casts_are_one_operator_and_compile(te1):
    def job(x, scale, amax, scale_inv):
        indices = [2, 0, 1]
        return te1.tex.fused_multi_cast_transpose_alloc(
            list(x.split([3, 20, 9])), scale, amax, scale_inv, *[indices] * 3, otype(te1)
        )

    x, scale = varied((32, 48)), torch.tensor([0.5, 3.0, 7.0])
    with torch.profiler.profile() as profile:
        job(x, scale, torch.zeros(3), torch.zeros(3))
    assert {each.name for each in profile.events() if "te_overlay" in each.name} == {
        "te_overlay::cast_many"
    }
    amax, scale_inv = torch.zeros(2, 3).unbind()
    results = torch.compile(job, backend="aot_eager", fullgraph=True)(x, scale, amax, scale_inv)
    for part, slot, codes, turned in zip(x.split([3, 20, 9]), [2, 0, 1], *results, strict=True):
        assert_same(codes, reference.encode(part, "e4m3", scale[slot].item()))
        assert_same(turned, codes.t())
        assert (amax[slot], scale_inv[slot]) == (part.abs().max(), 1 / scale[slot])


def test_metas_and_rebinding_when_compiled(te1):
    meta = te1.tex.FP8TensorMeta()
    meta.scale, meta.scale_inv, meta.amax_history = torch.ones(3), torch.ones(3), torch.zeros(1, 3)
    inp, kind = cast(varied(SHAPE), Dtypes.kfloat16), otype(te1)

    @torch.compile(backend="aot_eager")
    def job(c, t):
        te1.texcpp.fp8_cast_transpose_fused(
            inp, meta, te1.tex.FP8FwdTensors.GEMM1_WEIGHT, kind, c, t
        )

    job(c := torch.empty(0, 0), t := torch.empty(0, 0))
    assert_same(c, reference.encode(inp.float(), "e4m3", 1 / meta.scale_inv[1].item()))
    assert_same(t, c.t())
