"""What TE's own Python would get silently wrong."""

import pytest
import torch

from tests.helpers import needs_no_gpu, needs_te, relative_error
from tests.overrides.te.reference import IS_TE2, RECIPES, autocast, make_recipe

pytestmark = [
    pytest.mark.te,
    needs_te(),
    needs_no_gpu,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def quantized_linear(te, recipe):
    with te.quantized_model_init(recipe=make_recipe(recipe)) if IS_TE2 else te.fp8_model_init():
        return te.Linear(32, 32, params_dtype=torch.bfloat16)


@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_input_gradients_follow_the_weights_that_fused_adam_wrote(te, recipe):
    layer = quantized_linear(te, recipe)
    optimizer = te.optimizers.FusedAdam(layer.parameters(), lr=0.01, master_weights=True)
    for _ in range(4):
        x, gradient = torch.randn(2, 16, 32).bfloat16()
        with autocast(te, recipe):
            y = layer(x.requires_grad_())
        y.backward(gradient)
        assert relative_error(x.grad, gradient.float() @ layer.weight.float()) < 0.1
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.skipif(not IS_TE2, reason="TE 1 has no remainders")
@pytest.mark.parametrize("recipe", RECIPES)
def test_quantized_weights_have_no_remainders(te, recipe):
    layer = quantized_linear(te, recipe)
    optimizer = te.optimizers.FusedAdam(
        layer.parameters(), master_weights=True, store_param_remainders=True
    )
    with pytest.raises(ValueError, match="store_param_remainders"):
        optimizer.step()


@pytest.mark.skipif(not IS_TE2, reason="TE 1 packs no sequences without a GPU")
def test_padding_between_packed_sequences_is_refused(te):
    attention = te.DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding")
    real, padded = torch.tensor([[0, 2, 5], [0, 4, 8]]).int()
    with pytest.raises(NotImplementedError, match="padding between"):
        attention(
            *torch.randn(3, 8, 2, 8), cu_seqlens_q=real, cu_seqlens_kv=real, max_seqlen_q=4,
            max_seqlen_kv=4, cu_seqlens_q_padded=padded, cu_seqlens_kv_padded=padded,
        )  # fmt: skip


@pytest.mark.skipif(IS_TE2, reason="TE 2 gets it right")
def test_a_window_under_a_padding_mask_is_refused(te):
    attention = te.DotProductAttention(2, 8, attn_mask_type="padding_causal", window_size=(1, 0))
    with pytest.raises(NotImplementedError, match="sliding window"):
        attention(*torch.randn(3, 5, 1, 2, 8), attention_mask=torch.zeros(1, 1, 1, 5).bool())
