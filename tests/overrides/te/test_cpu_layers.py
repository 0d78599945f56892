"""TE's norms, attention and TransformerLayer on the CPU."""

import itertools

import pytest
import torch

from tests.helpers import needs_te
from tests.overrides.te.reference import (
    RECIPES,
    assert_all_close,
    autocast,
    with_gradients,
)

pytestmark = [pytest.mark.te, needs_te(), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.mark.parametrize("zero_centered", [False, True])
def test_norms_on_the_cpu(te, zero_centered):
    x = torch.randn(5, 33)
    options = {"device": "cpu", "zero_centered_gamma": zero_centered}
    layer, rms = te.LayerNorm(33, **options), te.RMSNorm(33, **options)
    torch.testing.assert_close(
        layer(x), (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt()
    )
    torch.testing.assert_close(rms(x), x / (x.square().mean(1, True) + 1e-5).sqrt())
    layer.load_state_dict(layer.state_dict())


@pytest.mark.parametrize(
    ("mask_type", "window"),
    [("causal", None), ("no_mask", None), ("padding_causal", None), ("causal", (2, 0))],
)
def test_attention_on_the_cpu(te, mask_type, window):
    query, key, value = torch.randn(7, 2, 4, 8), torch.randn(7, 2, 2, 8), torch.randn(7, 2, 2, 8)
    lengths = (7, 4) if "padding" in mask_type else (7, 7)
    padding = (torch.arange(7) >= torch.tensor(lengths)[:, None])[:, None, None]
    attention = te.DotProductAttention(
        4, 8, num_gqa_groups=2, attn_mask_type=mask_type, window_size=window
    )
    result = attention(query, key, value, padding if "padding" in mask_type else None).view(
        7, 2, 4, 8
    )
    for batch, head in itertools.product(range(2), range(4)):
        for at in range(lengths[batch]):
            keys = slice(max(at - 2, 0) if window else 0, at + 1 if "causal" in mask_type else 7)
            weights = (key[keys, batch, head // 2] @ query[at, batch, head] / 8**0.5).softmax(0)
            torch.testing.assert_close(
                result[at, batch, head], weights @ value[keys, batch, head // 2]
            )
    with pytest.raises(NotImplementedError, match="alibi"):
        attention(query, key, value, core_attention_bias_type="alibi")


@pytest.mark.parametrize("recipe", RECIPES[-2:])
def test_a_transformer_layer_on_the_cpu(te, recipe):
    layer = te.TransformerLayer(40, 72, 4, hidden_dropout=0, attention_dropout=0, device="cpu")
    x, angles = torch.randn(7, 2, 40, requires_grad=True), torch.randn(7, 1, 1, 10)
    with torch.compiler.set_stance("force_eager"):
        exact = layer(x, rotary_pos_emb=angles)
        with autocast(te, recipe):
            result = layer(x, rotary_pos_emb=angles)
    assert (recipe is None) == torch.equal(result, exact)
    assert_all_close([result - x], [exact - x], 0.3)
    assert all(gradient.isfinite().all() for gradient in with_gradients(result, x, layer))
    assert not torch.autograd.grad(exact[3].sum(), x)[0][4:].any(), "it must be causal"
