"""TE's norms, attention and TransformerLayer on the CPU."""

import collections
import itertools

import pytest
import torch

from tests.helpers import needs_no_gpu, needs_te
from tests.overrides.te.reference import (
    RECIPES,
    assert_all_close,
    autocast,
    with_gradients,
)

pytestmark = [
    pytest.mark.te,
    needs_te(),
    needs_no_gpu,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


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


@needs_te(2)
def test_packed_sequences_equal_each_one_alone(te):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "self_attn_mask_type": "padding_causal"}
    packed = te.TransformerLayer(40, 72, 4, attn_input_format="thd", **options)
    alone = te.TransformerLayer(40, 72, 4, hidden_dropout=0, attention_dropout=0)
    alone.load_state_dict(packed.state_dict())
    x, angles, bounds = (
        torch.randn(12, 40),
        torch.randn(7, 1, 1, 10),
        torch.tensor([0, 7, 8, 12]).int(),
    )
    with torch.compiler.set_stance("force_eager"):
        result = packed(
            x,
            rotary_pos_emb=angles,
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            max_seqlen_q=7,
            max_seqlen_kv=7,
        )
        expected = [
            alone(part[:, None], rotary_pos_emb=angles)[:, 0] for part in x.split([7, 1, 4])
        ]
    torch.testing.assert_close(result, torch.cat(expected))


@needs_te(2)
@pytest.mark.parametrize("is_paged", [False, True])
def test_the_kv_cache_gives_the_same_attention(te, is_paged):
    pages = {"is_paged": True, "total_num_pages": 8, "page_size": 4} if is_paged else {}
    cache = te.InferenceParams(
        max_batch_size=2,
        max_sequence_length=16,
        num_heads_kv=4,
        head_dim_k=8,
        dtype=torch.float32,
        qkv_format="bshd",
        **pages,
    )
    cache.allocate_memory(1)
    attention = te.DotProductAttention(4, 8, qkv_format="bshd", layer_number=1)
    query, key, value = torch.randn(3, 2, 14, 4, 8)
    whole = attention(query, key, value)
    for rows, steps in (
        ([0, 1], slice(0, 3)),
        ([0, 1], slice(3, 5)),
        ([0, 1], slice(5, 6)),
        ([1], slice(6, 7)),
        ([1], slice(7, 13)),
        ([1], slice(13, 14)),
    ):
        cache.pre_step(collections.OrderedDict.fromkeys(rows, steps.stop - steps.start))
        parts = (x[rows, steps] for x in (query, key, value))
        result = attention(*parts, inference_params=cache, attn_mask_type="padding_causal")
        torch.testing.assert_close(result[: len(rows)], whole[rows, steps])
