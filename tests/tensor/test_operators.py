"""A quantized tensor under torch's operators, against the same operators on its values."""

import copy
import inspect
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from te_overlay import QuantizedTensor, mx
from tests.helpers import assert_same, relative_error, run_python, snapshot, through_a_file, varied

FORMATS = [
    {"element": "e4m3"},
    {"element": "e2m3", "block": 16, "layout": "nvidia"},
    {"element": "e2m1", "block": 3},
    {"element": "nvfp4", "axis": 1},
    {"element": "e5m2", "axis": 0, "block": 2, "layout": "gfx950"},
    {"element": "e4m3", "block": (16, 16), "scale": "float32"},
    {"element": "e2m1", "block": (8, 32), "layout": "nvidia"},
]
formats = st.sampled_from(FORMATS)
bound = st.sampled_from([None, 0, 1, 2, 16, 32, 33, 64, -1, -6, 999])

VIEWS = [
    lambda x, dim, a, b: x[(slice(None),) * dim + (slice(a, b),)],
    lambda x, dim, a, b: x[(slice(None),) * dim + (slice(a, b, 2),)],
    lambda x, dim, a, b: x.select(dim, -1),
    lambda x, dim, a, b: x.transpose(dim, -1),
    lambda x, dim, a, b: x.movedim(dim, 0),
    lambda x, dim, a, b: x.unsqueeze(dim),
    lambda x, dim, a, b: x.squeeze(),
    lambda x, dim, a, b: x.flatten(0, dim),
    lambda x, dim, a, b: x.flatten(dim),
    lambda x, dim, a, b: x.expand(2, *x.shape),
    lambda x, dim, a, b: x.split(16, dim)[-1],
    lambda x, dim, a, b: x.unbind(dim)[0],
    lambda x, dim, a, b: x.diagonal(),
    lambda x, dim, a, b: x.unfold(dim, 1, 2),
    lambda x, dim, a, b: x.index_select(dim, torch.tensor([0, 0], device=x.device)),
    lambda x, dim, a, b: x[[0, -1]],
    lambda x, dim, a, b: x.contiguous(),
    lambda x, dim, a, b: x.clone().detach(),
]


@given(
    formats,
    st.lists(st.tuples(st.sampled_from(VIEWS), st.integers(0, 3), bound, bound), max_size=4),
    st.booleans(),
)
@pytest.mark.parametrize("repeat", range(6))
def test_any_chain_of_views_has_the_right_values(device, repeat, options, chain, is_inference):
    with torch.inference_mode(is_inference):
        t = mx.quantize(varied((4, 32 + repeat, 64 + 3 * repeat)).to(device), **options)
        values = t.dequantize().contiguous()
        for view, dim, start, end in chain:
            if values.ndim < 2 or values.numel() == 0:
                break
            t, values = (view(x, dim % values.ndim, start, end) for x in (t, values))
            assert_same(t + 0, values + 0)
            if isinstance(t, mx.MXTensor):
                t.packed.check()
                assert_same(through_a_file(t), values)


@pytest.mark.parametrize("layout", ["plain", "nvidia"])
@pytest.mark.parametrize("element", ["e4m3", "e2m3", "nvfp4"])
def test_what_stays_quantized(element, layout):
    t = mx.quantize(varied((4, 10, 70)), element, layout=layout)
    kept = [
        t[1],
        t[1:3, ::2],
        t[..., 32:],
        t[..., :64],
        t.mT,
        t[2].t(),
        t.view(40, 70),
        t[[3, 0]],
        t.to(torch.bfloat16),
    ]
    assert all(type(x) is mx.MXTensor for x in (*kept, *t.unbind(), t.clone(), copy.deepcopy(t)))
    assert t[1].codes.data_ptr() == t.codes[1].data_ptr() and t[1].nbytes < t.nbytes / 3
    assert not any(isinstance(x, mx.MXTensor) for x in (t[..., 3:], t.view(-1), t[0, 0, 0], t * 2))


def test_products_use_the_gemm_dispatch(monkeypatch):
    x, bias, weight = varied((2, 5, 64)), varied((7,)), mx.quantize(varied((3, 7, 64)), "e2m1")
    values = weight.dequantize()
    jobs = [
        lambda w: functional.linear(x, w[0], bias),
        lambda w: x[0] @ w[1].t(),
        lambda w: torch.matmul(x, w[:2].mT),
        lambda w: torch.matmul(w, x[0].t()),
    ]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for job in jobs:
                torch.testing.assert_close(job(weight), job(values))
    monkeypatch.setattr("te_overlay.emulation._is_allowed", False)
    for job in jobs:
        with pytest.raises(RuntimeError, match="cpu has no GEMM for"):
            job(weight)


class Layer(nn.Module):
    def __init__(self, seed, **options):
        super().__init__()
        self.weight = nn.Parameter(mx.quantize(varied((2, 48, 64), seed=seed), **options))
        self.register_buffer("table", mx.quantize(varied((9, 64), seed=seed), "e4m3"))

    def forward(self, tokens):
        return functional.linear(functional.embedding(tokens, self.table), self.weight[1, 16:])


@pytest.mark.parametrize("options", FORMATS)
def test_parameters_and_buffers(options):
    layer, tokens = Layer(0, **options), torch.tensor([[1, 4, 8]])
    weight = layer.weight.dequantize().detach().requires_grad_()
    expected = layer.table.dequantize()[tokens] @ weight[1, 16:].t()
    result = layer(tokens)
    assert relative_error(result, expected) < 1e-6
    result.square().sum().backward(), expected.square().sum().backward()
    assert relative_error(layer.weight.grad, weight.grad) < 1e-6

    state = through_a_file(layer.state_dict())
    assert {type(x) for x in state.values()} == {mx.MXTensor}
    with torch.device("meta"):
        blank = nn.Module()
        blank.weight = nn.Parameter(torch.empty(2, 48, 64))
        blank.register_buffer("table", torch.empty(9, 64))
    blank.load_state_dict(state, assign=True)
    (copied := Layer(1, **options)).load_state_dict(state)
    del result
    for other in (
        blank,
        copied,
        copy.deepcopy(layer).bfloat16(),
        through_a_file(layer, False).to("cpu"),
    ):
        assert isinstance(other.weight, nn.Parameter) and other.weight.requires_grad
        assert_same(other.weight.codes, layer.weight.codes)
        assert_same(other.table.dequantize(), layer.table.dequantize())


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_module_compiles_whole(backend):
    torch.compiler.reset()
    layer = Layer(0, element="nvfp4")
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for count in (3, 5, 8):
        tokens = torch.arange(count)
        results = [job(tokens) for job in (compiled, layer)]
        gradients = [torch.autograd.grad(result.square().sum(), layer.weight) for result in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]))


def test_quantized_tensors_enter_and_leave_compiled_graphs():
    def job(x, t):
        new = mx.quantize(x, "e2m1", layout="nvidia")
        wrapped = mx.MXTensor.from_packed(t.codes, t.scales, "e4m3")
        return new, t[1:], mx.matmul(new, wrapped.t()), t.dequantize(torch.bfloat16), t[:, 3:9] * 2

    torch.compiler.reset()
    compiled = torch.compile(job, fullgraph=True, backend="aot_eager")
    for rows in (4, 7, 9):
        x, t = varied((rows, 64)).requires_grad_(), mx.quantize(varied((rows + 1, 64)), "e4m3")
        results = compiled(x, t)
        assert type(results[0]) is type(results[1]) is mx.MXTensor
        for actual, expected in zip(results, job(x, t), strict=True):
            assert_same(actual, expected)
        (results[0] * 3).sum().backward()
        assert x.grad.unique().tolist() == [3]


def test_writes_land_or_raise():
    t, x = mx.quantize(varied((4, 8, 64)), "e4m3"), varied((8, 32), seed=1)
    expected, view = t.dequantize(), t[2].t()
    t[2, :, 32:], expected[2, :, 32:] = x, mx.quantize(x, "e4m3").dequantize()
    t[0].zero_(), expected[0].zero_()
    t[1:].copy_(t[:-1]), expected[1:].copy_(expected[:-1].clone())
    assert_same(t, expected)
    assert_same(view, expected[2].t())

    others = [mx.quantize(varied((4, 8, 64)), **o) for o in ({"element": "nvfp4"}, FORMATS[1])]
    refused = [
        lambda: t.add_(1), lambda: t.mul_(2), lambda: t[..., 3].zero_(), lambda: t.transpose_(0, 1),
        lambda: torch.neg(x, out=t[0, :, :32]), lambda: t.set_(x), lambda: x.set_(t),
        lambda: t.view(torch.int32), lambda: t.numpy().fill(0), lambda: setattr(t, "data", x),
        lambda: t.copy_(x), lambda: others[0][1].zero_(), lambda: others[1][1].zero_(),
    ]  # fmt: skip
    before = [snapshot(each) for each in (t, *others)]
    for write in refused:
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            write()
    for each, values in zip((t, *others), before, strict=True):
        assert_same(each, values)


def call_everything():
    """Each method that needs no argument, and the ways out of torch. None may kill the process."""
    import contextlib

    import numpy
    import torch
    from torch.utils import dlpack

    import te_overlay

    def gradient():
        layer = te_overlay.convert(torch.nn.Linear(8, 8))
        layer(torch.ones(8)).sum().backward()
        return layer.weight.grad

    makers = [
        lambda: te_overlay.mx.quantize(torch.ones(8, 8), "e4m3"),
        lambda: te_overlay.convert(torch.nn.Linear(8, 8)).weight.detach(),
        gradient,
    ]
    calls = [
        torch.from_dlpack, numpy.from_dlpack, numpy.asarray, torch.tensor, torch.asarray,
        lambda t: dlpack.from_dlpack(dlpack.to_dlpack(t)), lambda t: t.as_subclass(torch.Tensor),
        lambda t: t.untyped_storage().share_memory_(), lambda t: t.untyped_storage().clone(),
        lambda t: t.untyped_storage()[0], lambda t: t.untyped_storage().fill_(0),
        lambda t: torch.empty(0).set_(t.untyped_storage()), lambda t: t.apply_(abs),
        lambda t: torch.ones(8, 8).map_(t, max), lambda t: torch.Tensor.share_memory_(t),
        lambda t: torch.Tensor.tolist(t), lambda t: torch.nn.Parameter(t), lambda t: torch.Tensor(t),
        lambda t: setattr(plain := torch.ones(8, 8), "data", t) or plain,
        *(lambda t, name=name: getattr(t, name)() for name in dir(torch.Tensor)
          if not name.startswith("_") and name != "backward"),
    ]  # fmt: skip
    for make in makers:
        for index, call in enumerate(calls):
            print(index, flush=True)
            with contextlib.suppress(Exception):
                result = call(make())
                if isinstance(result, torch.Tensor):
                    result.sum()


def test_nothing_follows_a_null_pointer():
    run_python(inspect.getsource(call_everything), "call_everything()")


def test_shared_memory():
    t = mx.quantize(varied((4, 64)), "nvfp4")
    assert not t.is_shared() and t.share_memory_() is t and t.codes.is_shared() and t.is_shared()
    assert isinstance(t, QuantizedTensor)
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(t)


@pytest.mark.parametrize(
    "prepare", [lambda t: t[1], lambda t: nn.Parameter(t[1]), lambda t: t[2].T]
)
def test_a_view_enters_a_compiled_graph(prepare):
    torch.compiler.reset()
    x, weight = varied((5, 64)), prepare(mx.quantize(varied((3, 64, 64)), "e4m3"))
    compiled = torch.compile(
        lambda x, w: functional.linear(x, w), fullgraph=True, backend="aot_eager"
    )
    assert relative_error(compiled(x, weight), x @ weight.dequantize().T) < 1e-6


def test_a_part_that_cuts_blocks_is_saved_as_what_it_shows():
    part = nn.Parameter(mx.quantize(varied((4, 64)).bfloat16(), "e4m3")[:, :48])
    loaded = through_a_file(part)
    assert type(loaded) is nn.Parameter and loaded.requires_grad
    assert torch.equal(loaded, part.dequantize(torch.bfloat16))


def test_loading_onto_another_kind_of_device():
    torch.save(mx.quantize(varied((4, 64)), "nvfp4"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="meta")
    assert (loaded.is_meta, loaded.codes.is_meta, loaded.shape) == (True, True, (4, 64))
