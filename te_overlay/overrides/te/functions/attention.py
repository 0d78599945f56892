"""What TE's unfused attention is made of: softmax, dropout, packed sequences and the KV cache."""

import sys

import torch
from torch import Tensor

from te_overlay.overrides.te.functions.objects import Operand
from te_overlay.overrides.te.functions.quantization import values_of
from te_overlay.overrides.te.types import Named


def get_fused_attn_backend(*parameters: object) -> object:
    backend = sys.modules["transformer_engine_torch"].NVTE_Fused_Attn_Backend.NVTE_No_Backend
    return (backend, "there is no GPU") if len(parameters) == 1 else backend


def scaled_masked_softmax_forward(input: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """As in TE, a row that is masked whole gives zeros."""
    scores = input.float() * scale
    if mask is None:
        return scores.softmax(-1).to(input.dtype)
    mask = mask.bool()
    result = scores.masked_fill_(mask, -torch.inf).softmax(-1)
    return result.masked_fill_(mask, 0).to(input.dtype)


def scaled_softmax_forward(input: Tensor, scale: float) -> Tensor:
    return scaled_masked_softmax_forward(input, None, scale)


def causal_softmax_forward(input: Tensor, scale: float) -> Tensor:
    """The last query sees every key."""
    queries, keys = input.shape[-2:]
    future = input.new_ones(queries, keys, dtype=torch.bool).triu_(keys - queries + 1)
    return scaled_masked_softmax_forward(input, future, scale)


def softmax_backward(upstream: Tensor, result: Tensor, scale: float) -> Tensor:
    gradient = torch._softmax_backward_data(upstream.float(), result.float(), -1, torch.float32)
    return gradient.mul_(scale).to(upstream.dtype)


def dropout_fwd(
    input: Operand, dropout_probability: float, out: Tensor | None = None
) -> list[Tensor]:
    """Only `dropout_bwd` reads the mask."""
    x = values_of(input)
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(1 - dropout_probability)
    return [dropout_bwd(x, mask, dropout_probability, out), mask]


def dropout_bwd(
    grad_output: Tensor, mask: Tensor, dropout_probability: float, grad_input: Tensor | None = None
) -> Tensor:
    result = torch.where(mask.view_as(grad_output) != 0, grad_output / (1 - dropout_probability), 0)
    return result if grad_input is None else grad_input.copy_(result)


def token_places(cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """For each packed token, its sequence and its position in that."""
    starts = cu_seqlens.long()
    sequences = torch.repeat_interleave(starts.diff())
    return sequences, torch.arange(len(sequences), device=starts.device) - (starts - starts[0])[
        sequences
    ]


def convert_thd_to_bshd(tensor: Tensor, cu_seqlens: Tensor, b: int, max_seq_len: int) -> Tensor:
    sequences, positions = token_places(cu_seqlens[: b + 1])
    result = tensor.new_zeros(b, max_seq_len, *tensor.shape[1:])
    return result.index_put_((sequences, positions), tensor[cu_seqlens[sequences] + positions])


def convert_bshd_to_thd(tensor: Tensor, cu_seqlens: Tensor, t: int) -> Tensor:
    sequences, positions = token_places(cu_seqlens[: len(tensor) + 1])
    result = tensor.new_zeros(t, *tensor.shape[2:])
    return result.index_put_((cu_seqlens[sequences] + positions,), tensor[sequences, positions])


def copy_to_kv_cache(
    new_k: Tensor, new_v: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor,
    cu_new_lens: Tensor, cu_cached_lens: Tensor, qkv_format: Named, b: int, max_ctx_len: int,
    max_seq_len: int, max_pages_per_seq: int, is_non_paged: bool,
) -> None:  # fmt: skip
    """Without pages, `page_table` says which row of the cache each sequence had before."""
    kept = (cu_cached_lens.diff() - cu_new_lens.diff())[:b].long()
    sequences, positions = token_places(cu_new_lens[: b + 1])
    slots, page_size = kept[sequences] + positions, max_seq_len // max_pages_per_seq
    pages = (
        sequences
        if is_non_paged
        else page_table.view(-1, max_pages_per_seq)[sequences, slots // page_size]
    )
    source = {
        "NVTE_BSHD": (sequences, positions),
        "NVTE_SBHD": (positions, sequences),
        "NVTE_THD": (cu_new_lens[sequences] + positions,),
    }[qkv_format.name]
    for new, cache in ((new_k, k_cache), (new_v, v_cache)):
        cache = cache.detach().view(-1, page_size, *cache.shape[-2:])
        for row, old in enumerate(page_table.flatten()[:b].tolist() if is_non_paged else ()):
            if old > row:  # Sequences before it have ended.
                cache[row, : kept[row]] = cache[old, : kept[row]]
        cache[pages, slots % page_size] = new[source]


def fa_prepare_fwd(qkvi: Tensor) -> Tensor:
    """From the first third of [s, b, h, 3 * d], to [3, b, s, h, d]."""
    s, b, h, d = qkvi.shape
    whole = qkvi.as_strided((s, b, h, 3, d), (*qkvi.stride()[:3], d, 1))
    return whole.permute(3, 1, 0, 2, 4).contiguous()


def fa_prepare_bwd(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.cat([q, k, v], -1).transpose(0, 1).contiguous()
