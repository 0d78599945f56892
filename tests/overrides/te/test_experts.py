"""Quantizing the tokens of all experts at once."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import assert_same, needs_no_gpu, needs_te
from tests.overrides.te.reference import RECIPES, autocast

pytestmark = [
    pytest.mark.te, needs_te(2), needs_no_gpu,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.parametrize("recipe", [*filter(None, RECIPES)]),
]  # fmt: skip

USAGES = [(True, True), (True, False), (False, True)]


@pytest.fixture
def tex(te):
    import transformer_engine_torch

    return transformer_engine_torch


def quantizers_for(te, tex, recipe, x, sizes):
    module = te.GroupedLinear(len(sizes), x.shape[1], 16, params_dtype=x.dtype)
    with (
        autocast(te, recipe),
        mock.patch.object(tex, "split_quantize", wraps=tex.split_quantize) as split,
    ):
        module(x, sizes)
    return split.call_args.args[2]


class Kernels(TorchDispatchMode):
    """The operators that touch memory: torch's too."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or "empty" in operator.name()):
            self.names.append(operator.name())
        return operator(*args, **kwargs or {})


def test_more_experts_take_no_more_kernels(te, tex, recipe):
    def kernels(sizes):
        x = torch.randn(sum(sizes), 64)
        quantizers = quantizers_for(te, tex, recipe, x, sizes)
        with Kernels() as seen:
            tex.split_quantize(x, sizes, quantizers)
        return seen.names

    few = kernels([5, 200])
    assert few == kernels(list(range(9)))
    assert any(name.startswith("te_overlay::") for name in few)


@pytest.mark.parametrize("usages", USAGES)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 34), (torch.bfloat16, 256)])
def test_each_gets_the_bytes_that_it_gets_alone(te, tex, recipe, dtype, width, usages):
    sizes = [21, 0, 150, 1, 128]
    x = (torch.randn(300, width) * torch.logspace(-3, 3, 300)[:, None]).to(dtype)
    x[30, 3] = torch.inf
    quantizers = quantizers_for(te, tex, recipe, x, sizes)
    for index, each in enumerate(quantizers):
        each.optimize_for_gemm = False  # Together, scales are never swizzled.
        each.set_usage(rowwise=usages[0], columnwise=usages[1])
        if recipe == "delayed":
            each.scale.fill_(index + 0.5), each.amax.zero_()
    alone = [each(part) for each, part in zip(quantizers, x.split(sizes), strict=True)]
    amaxes = [each.amax.clone() for each in quantizers if hasattr(each, "amax")]
    for each in quantizers if amaxes else ():
        each.amax.zero_()

    for ours, theirs in zip(tex.split_quantize(x, sizes, quantizers), alone, strict=True):
        for name, expected in vars(theirs).items():
            actual = vars(ours)[name]
            assert (actual is None) == (expected is None)
            if torch.is_tensor(expected) and expected.numel():
                assert_same(actual, expected)
    for each, expected in zip(quantizers, amaxes, strict=False):
        assert_same(each.amax, expected)


def test_results_serve_as_tes_own_tensors(te, tex, recipe):
    sizes, x = [16, 48], torch.randn(64, 128)
    quantizers = quantizers_for(te, tex, recipe, x, sizes)
    for each in quantizers:
        each.internal = each.optimize_for_gemm = False
    first, second = tex.split_quantize(x, sizes, quantizers)
    before, other = second.dequantize(), quantizers[0](-x[:16])
    first.contiguous().copy_(other)
    assert_same(first.dequantize(), other.dequantize())
    assert_same(second.dequantize(), before)


def test_small_experts_take_little_more_than_their_codes(te, tex, recipe):
    sizes, x = [15] * 20, torch.randn(300, 256)
    results = tex.split_quantize(x, sizes, quantizers_for(te, tex, recipe, x, sizes))
    buffers = (
        each for result in results for each in vars(result).values() if torch.is_tensor(each)
    )
    memory = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in buffers
    }
    assert sum(memory.values()) < 2.7 * x.numel()


def test_buffers_that_may_be_offloaded_are_not_shared(te, tex, recipe):
    sizes, x = [32, 64], torch.randn(96, 64)
    results = tex.split_quantize(x, sizes, quantizers_for(te, tex, recipe, x, sizes), True)
    codes = [vars(each).get("_data", vars(each).get("_rowwise_data")) for each in results]
    assert codes[0].untyped_storage() is not codes[1].untyped_storage()


def test_a_bad_last_quantizer_stops_all(te, tex, recipe):
    x = torch.randn(10, 32)
    first, _ = quantizers_for(te, tex, recipe, x, [5, 5])
    state = [each for each in vars(first).values() if torch.is_tensor(each)]
    before = [each.clone() for each in state]
    with pytest.raises(TypeError, match="not NoneType"):
        tex.split_quantize(x * 100, [5, 5], [first, None])
    for actual, expected in zip(state, before, strict=True):
        assert_same(actual, expected)
