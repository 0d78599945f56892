"""The matmul for experts, against one product at a time in float64."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from te_overlay import hardware, mx
from tests.gemm.test_matmul import KINDS, layouts, operand, values_as_cublas_reads
from tests.helpers import varied

group_sizes = st.lists(st.sampled_from([0, 0, 1, 7, 128, 150]), max_size=4)


def expected_product(a, b, offsets):
    a, b = a.float().double(), b.float().double()
    parts = [
        a[start:end] @ b[i] for i, (start, end) in enumerate(itertools.pairwise([0, *offsets]))
    ]
    return torch.cat([*parts, a.new_zeros(len(a) - max(offsets, default=0), b.shape[2])])


def check(device, kinds, sizes, unused, k, n, layout, dtype):
    offsets = list(itertools.accumulate(sizes))
    a = operand(varied((sum(sizes) + unused, k)).to(device), kinds[0], -1, layout)
    b = operand(varied((len(sizes), k, n), seed=1).to(device), kinds[1], -2, layout)
    result, expected = mx.grouped_matmul(a, b, offsets, dtype), expected_product(a, b, offsets)
    size = expected.abs().max().item() if expected.numel() else 0
    precision = 1e-3 if result.is_cuda else 1e-5
    assert result.dtype == dtype
    torch.testing.assert_close(
        result.double(), expected, rtol=torch.finfo(dtype).eps, atol=precision * size
    )


@given(
    st.tuples(*[st.sampled_from(KINDS)] * 2), group_sizes, st.sampled_from([0, 3]),
    st.sampled_from([0, 33, 128]), st.sampled_from([0, 5, 32]), layouts,
    st.sampled_from([torch.float32, torch.bfloat16]),
)  # fmt: skip
def test_ragged_and_empty_groups(device, kinds, sizes, unused, k, n, layout, dtype):
    check(device, kinds, sizes, unused, k, n, layout, dtype)


def grouped_gemm_on_the_cpu(a, b, a_scales, kind, b_scales, _, *swizzles, offs):
    assert a.is_contiguous() and b.mT.is_contiguous() and offs.dtype == torch.int32
    assert a.dtype == b.dtype == torch.float8_e4m3fn and b.shape[1] % 16 == b.shape[2] % 16 == 0
    result, tile = torch.full((len(a), b.shape[2]), torch.nan, dtype=torch.bfloat16), 0
    for i, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if kind.name == "RowWise":
            left, right = (
                a[start:end].double() * a_scales[start:end, None],
                b[i].double() * b_scales[i],
            )
        else:
            tiles = a_scales[tile : (tile := tile + -(-(end - start) // 128) * 128)]
            left = values_as_cublas_reads(a[start:end], tiles, kind)
            right = values_as_cublas_reads(b[i].t(), b_scales[i], kind).t()
        result[start:end] = left @ right
    return result


@pytest.mark.parametrize("kind", ["fp8 e4m3", "e4m3"])
@given(
    group_sizes.filter(any),
    st.sampled_from([0, 3]),
    st.sampled_from([33, 128]),
    st.sampled_from([16, 128]),
    layouts,
)
def test_what_torchs_grouped_gemm_is_handed(kind, sizes, unused, k, n, layout):
    with (
        mock.patch.object(hardware, "capability", lambda device: (10, 0)),
        mock.patch.object(hardware, "target_of", lambda device: "blackwell"),
        mock.patch.object(
            functional, "scaled_grouped_mm", side_effect=grouped_gemm_on_the_cpu
        ) as gemm,
    ):
        check("cpu", (kind, kind), sizes, unused, k, n, layout, torch.bfloat16)
    assert gemm.call_count == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(compiled):
    def job(x, weights):
        return mx.grouped_matmul(mx.quantize(x, "e4m3"), mx.quantize(weights, "e2m1").mT, offsets)

    leaves = [varied(shape).requires_grad_() for shape in [(10, 40), (3, 7, 40)]]
    twins = [
        mx.quantize(x.detach(), e).dequantize().requires_grad_()
        for x, e in zip(leaves, ("e4m3", "e2m1"), strict=True)
    ]
    offsets, upstream = torch.tensor([4, 4, 9]), varied((10, 7))
    result = (torch.compile(job, fullgraph=True) if compiled else job)(*leaves)
    expected = expected_product(twins[0], twins[1].mT, offsets.tolist()).float()
    torch.testing.assert_close(
        [result, *torch.autograd.grad(result, leaves, upstream)],
        [expected, *torch.autograd.grad(expected, twins, upstream)],
    )


@pytest.mark.parametrize("offsets", [[3, 2], [-1, 4], [2, 5], [4], [1.0, 4.0]])
def test_bad_offsets(offsets):
    with pytest.raises(ValueError, match="offsets"):
        mx.grouped_matmul(
            torch.ones(4, 8), mx.quantize(torch.ones(2, 8, 3), "e4m3", axis=1), offsets
        )
