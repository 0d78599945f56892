"""The layers of a TransformerLayer that have no weights to quantize, on the CPU."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_overlay import emulation
from te_overlay.overrides.te.modules import layers
from te_overlay.overrides.te.modules.host import host
from te_overlay.padding.functional import compute_dtype

Function = Callable[..., Any]

_NO_CPU = "TE has no CPU kernels"


def wrap_norm(te_forward: Function) -> Function:
    @functools.wraps(te_forward)
    def forward(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if input.is_cuda:
            return te_forward(self, input, *args, **kwargs)
        emulation.announce(f"te.{type(self).__name__}", _NO_CPU)
        x, bias = input.to(compute_dtype(self.weight)), getattr(self, "bias", None)
        return layers.normalize(x, self.weight, bias, self.eps, self.zero_centered_gamma)

    return forward


def wrap_rotary_embedding(te_apply: Function) -> Function:
    signature = inspect.signature(te_apply)

    @functools.wraps(te_apply)
    def apply_rotary_pos_emb(t: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if t.is_cuda:
            return te_apply(t, *args, **kwargs)
        return te_apply(**{**signature.bind(t, *args, **kwargs).arguments, "fused": False})

    return apply_rotary_pos_emb


def wrap_attention(te_forward: Function) -> Function:
    signature = inspect.signature(te_forward)

    @functools.wraps(te_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = (args[0] if args else kwargs.get("query_layer"), kwargs.get("qkv_layer"))
        if not any(x is not None and x.is_cpu for x in given):
            return te_forward(self, *args, **kwargs)
        emulation.announce("te.DotProductAttention", _NO_CPU)
        arguments = signature.bind(self, *args, **kwargs).arguments
        changed = {
            name: value
            for name, value in arguments.items()
            if value is not None and value is not signature.parameters[name].default
        }
        return _attention(**changed)

    return forward


# These choose between kernels, or trade memory for time, and change no result.
_HINTS = {
    "checkpoint_core_attention",
    "fast_zero_fill",
    "is_first_microbatch",
    "max_seqlen_q",
    "max_seqlen_kv",
}
_NEUTRAL = {
    "softcap": 0.0,
    "thd_attention_policy_dispatch": "auto",
    "pad_between_seqs": False,
    "fp8_output": False,
}


def _attention(
    self: Any,
    query_layer: Any = None,
    key_layer: Any = None,
    value_layer: Any = None,
    attention_mask: Any = None,
    qkv_format: str | None = None,
    attn_mask_type: str | None = None,
    window_size: tuple[int, int] | None = None,
    bottom_right_diagonal: bool | None = None,
    core_attention_bias_type: str = "no_bias",
    core_attention_bias: Tensor | None = None,
    qkv_layer: Any = None,
    kv_layer: Any = None,
    qkv_interleave_dim: int = -3,
    **others: Any,
) -> Tensor:
    layout, recipe = qkv_format or self.qkv_format, host().recipe()
    unsupported = {
        **{
            name: name not in _HINTS and (name not in _NEUTRAL or value != _NEUTRAL[name])
            for name, value in others.items()
        },
        **{name: getattr(self, name, None) for name in ("softcap", "return_max_logit", "cp_group")},
        f"qkv_format={layout!r}": layout not in ("sbhd", "bshd"),
        core_attention_bias_type: core_attention_bias_type not in ("no_bias", "post_scale_bias"),
        "softmax_type": getattr(self, "softmax_type", "vanilla") != "vanilla",
        "fp8_dpa or fp8_mha": recipe is not None and (recipe.fp8_dpa or recipe.fp8_mha),
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise NotImplementedError(f"attention on the CPU does not support {name}")
    if qkv_layer is not None:
        query_layer, key_layer, value_layer = qkv_layer.unbind(qkv_interleave_dim)
    elif kv_layer is not None:
        key_layer, value_layer = kv_layer.unbind(qkv_interleave_dim)

    order = (1, 2, 0, 3) if layout == "sbhd" else (0, 2, 1, 3)
    query, key, value = (x.permute(order) for x in (query_layer, key_layer, value_layer))
    kind = (attn_mask_type or self.attn_mask_type).replace(",", "_")
    if bottom_right_diagonal is None:
        bottom_right_diagonal = getattr(self, "bottom_right_diagonal", None)
    window = window_size or self.window_size
    if "causal" not in kind and tuple(window) == (-1, 0):  # It came with the module's causal mask.
        window = (-1, -1)
    mask = _visible(
        kind, attention_mask, window, bottom_right_diagonal, query.shape[2], key.shape[2]
    )
    if core_attention_bias is not None and core_attention_bias_type != "no_bias":
        mask = torch.where(mask, core_attention_bias.to(query.dtype), -torch.inf)
    context = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, self.attention_dropout * self.training,
        scale=self.unfused_attention.softmax_scale, enable_gqa=True,
    )  # fmt: skip
    return context.permute((2, 0, 1, 3) if layout == "sbhd" else order).flatten(2).contiguous()


def _visible(
    kind: str, masked: Any, window: Any, bottom_right: bool | None, queries: int, keys: int
) -> Tensor:
    """Which keys each query sees. In TE's masks, True hides."""
    visible, shift = torch.ones(1, 1, queries, keys, dtype=torch.bool), torch.tensor(keys - queries)
    if "padding" in kind or kind == "arbitrary":
        if masked is None:
            raise ValueError(f"attn_mask_type={kind!r} needs attention_mask")
        if kind == "arbitrary":
            visible = ~masked
        else:
            real_queries, real_keys = (
                ~m for m in (masked if isinstance(masked, tuple | list) else (masked, masked))
            )
            visible = real_queries.mT & real_keys
            shift = real_keys.sum(-1, keepdim=True) - real_queries.sum(-1, keepdim=True)
    if "causal" in kind or bottom_right is None:
        bottom_right = "bottom_right" in kind or "causal" not in kind
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (shift if bottom_right else 0)
    left, right = window[0], 0 if "causal" in kind else window[1]
    return visible & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
