"""Moving tokens to their experts and back, against plain torch."""

import pytest
import torch

from tests.helpers import needs_no_gpu, needs_te

pytestmark = [pytest.mark.te, needs_te(2), needs_no_gpu]


@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize(("tokens", "width"), [(5, 8), (301, 2048)])
def test_there_and_back(te, map_type, tokens, width):
    x = torch.randn(tokens, width, requires_grad=True)
    scores = torch.rand(tokens, 6, requires_grad=True)
    weights, experts = scores.topk(3)
    mask = torch.zeros(tokens, 6, dtype=torch.int32).scatter_(1, experts, 1)
    routing, probs = (mask, scores * mask) if map_type == "mask" else (experts.int(), weights)

    rows, row_map = te.moe_permute(x, routing, 3 * tokens, map_type=map_type)
    owners, order = mask.t().nonzero(as_tuple=True)
    assert torch.equal(rows, x[order])
    result = te.moe_unpermute(rows * (owners[:, None] + 1), row_map, probs, x.shape, map_type)

    expected = x * (weights * (experts + 1)).sum(1, keepdim=True)
    upstream = torch.randn_like(x)
    actuals, wanted = (
        [y, *torch.autograd.grad(y, [x, scores], upstream, retain_graph=True)]
        for y in (result, expected)
    )
    torch.testing.assert_close(actuals, wanted, rtol=1e-4, atol=1e-3)
