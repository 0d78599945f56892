"""Places where TE's own Python would be silently wrong on the paths that the overlay opens."""

import functools
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from te_overlay.overrides.patching.patch import Function, Patch
from te_overlay.overrides.te import without_gpu
from te_overlay.overrides.te.types import TE_PYTORCH


class _Attention(Protocol):
    attn_mask_type: str
    window_size: tuple[int, int] | None
    pad_between_seqs: bool


def _forget_transpose(te_get_meta: Function) -> Function:
    """FusedAdam asks for this before it rewrites a weight's codes, but not their transpose."""

    @functools.wraps(te_get_meta)
    def get_fp8_meta(weight: Tensor) -> object:
        weight._reset_caches()  # type: ignore[attr-defined]
        return te_get_meta(weight)

    return get_fp8_meta


def _refuse_remainders(te_initialize: Function) -> Function:
    @functools.wraps(te_initialize)
    def initialize_state(self: object, param: Tensor, store_param_remainders: bool) -> object:
        local = getattr(param, "_local_tensor", param)
        if store_param_remainders and param.is_cpu and hasattr(local, "_quantizer"):
            raise ValueError("store_param_remainders needs bfloat16 weights, not quantized ones")
        return te_initialize(self, param, store_param_remainders)

    return initialize_state


def _refusing(is_wrong: Callable[[_Attention], bool], what: str) -> Callable[..., Function]:
    def wrap(te_choose: Function) -> Function:
        def get_attention_backend(attention_params: _Attention) -> object:
            if is_wrong(attention_params):
                raise NotImplementedError(f"with no GPU, this release of TE cannot attend {what}")
            return te_choose(attention_params)

        return without_gpu.instead(get_attention_backend)(te_choose)

    return wrap


def _has_padded_window(attention: _Attention) -> bool:
    is_whole = attention.window_size in (None, (-1, -1), (-1, 0))
    return "padding" in attention.attn_mask_type and not is_whole


_ADAM = f"{TE_PYTORCH}.optimizers.fused_adam"
_STALE_TRANSPOSE = Patch(_ADAM, "get_fp8_meta", _forget_transpose)

TE1 = [
    _STALE_TRANSPOSE,
    Patch(
        f"{TE_PYTORCH}.attention",
        "get_attention_backend",
        _refusing(_has_padded_window, "in a sliding window under a padding mask"),
    ),
]
TE2 = [
    _STALE_TRANSPOSE,
    Patch(_ADAM, "FusedAdam.initialize_state", _refuse_remainders),
    Patch(
        f"{TE_PYTORCH}.attention.dot_product_attention.utils",
        "get_attention_backend",
        _refusing(lambda call: call.pad_between_seqs, "with padding between packed sequences"),
    ),
]
