"""Moving tokens to their experts and back. TE writes some of these in Triton."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from te_overlay.overrides.te.types import AnyDType
from te_overlay.padding.functional import padded


def _pieces(source: Tensor, routes: Tensor) -> Iterator[slice]:
    """A few routes at a time, so that the rows on their way stay in the cache."""
    step = 1 + 2**19 // max(source.shape[1:].numel(), 1)
    return (slice(start, start + step) for start in range(0, len(routes), step))


def _moved(source: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    """Rows of any type. Those that receive nothing are zero."""
    result = source.new_zeros(count, *source.shape[1:])
    for piece in _pieces(source, sources):
        result[targets[piece]] = source[sources[piece]]
    return result


def _merged(
    source: Tensor, rows: Tensor, tokens: Tensor, weights: Tensor | None, count: int
) -> Tensor:
    sums = source.new_zeros(count, source.shape[1], dtype=torch.float32)
    for piece in _pieces(source, rows):
        values = source[rows[piece]].float()
        sums.index_add_(
            0, tokens[piece], values if weights is None else values * weights[piece, None]
        )
    return sums.to(source.dtype)


def _merge_gradients(
    upstream: Tensor, inputs: Tensor, rows: Tensor, tokens: Tensor, weights: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Of the rows, and of each weight."""
    of_rows = upstream.new_zeros(count, upstream.shape[1])
    of_weights = weights.new_empty(len(rows), dtype=torch.float32)
    for piece in _pieces(upstream, rows):
        gradients = upstream[tokens[piece]].float()
        of_rows[rows[piece]] = (gradients * weights[piece, None]).to(upstream.dtype)
        of_weights[piece] = (gradients * inputs[rows[piece]].float()).sum(1)
    return of_rows, of_weights


# With the indices of each token's experts. The map holds [topK, tokens] rows, and -1 if dropped.


def _choices(row_id_map: Tensor, count: int, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    table = row_id_map.view(top_k, count).t()
    tokens, ranks = (table >= 0).nonzero(as_tuple=True)
    return tokens, ranks, table[tokens, ranks].long()


def moe_permute_fwd(
    input: Tensor, dtype: AnyDType, indices: Tensor, num_out_tokens: int, workspace: list[Tensor],
    max_expanded_token_num: int,
) -> tuple[Tensor, Tensor, list[Tensor]]:  # fmt: skip
    count = num_out_tokens if num_out_tokens > 0 else indices.numel()
    order = indices.flatten().argsort(stable=True)[:count]
    rows = torch.full_like(indices.flatten(), -1, dtype=torch.int32)
    rows[order] = torch.arange(len(order), dtype=torch.int32, device=input.device)
    permuted = padded(input[order // indices.shape[1]], count - len(order), 0)
    return permuted, rows.view(indices.shape).t().flatten().clone(), workspace


def moe_unpermute_fwd(
    input: Tensor, dtype: AnyDType, row_id_map: Tensor, prob: Tensor, num_tokens: int, topK: int
) -> Tensor:
    tokens, ranks, rows = _choices(row_id_map, num_tokens, topK)
    return _merged(input, rows, tokens, prob[tokens, ranks] if prob.numel() else None, num_tokens)


def moe_unpermute_bwd(
    upstream: Tensor, input: Tensor, dtype: AnyDType, row_id_map: Tensor, prob: Tensor
) -> tuple[Tensor, Tensor]:
    prob = prob if prob.numel() else upstream.new_ones(len(row_id_map), 1, dtype=torch.float32)
    tokens, ranks, rows = _choices(row_id_map, *prob.shape)
    of_rows, of_weights = _merge_gradients(
        upstream, input, rows, tokens, prob[tokens, ranks], len(input)
    )
    return of_rows, torch.zeros_like(prob, dtype=torch.float32).index_put_(
        (tokens, ranks), of_weights
    )


# With a mask of each token's experts. Its row of the map holds rows, their experts, and how many.


def make_row_id_map(routing_map: Tensor, num_tokens: int, num_experts: int) -> Tensor:
    by_expert = routing_map.t() != 0
    rows = torch.where(by_expert, by_expert.flatten().cumsum(0).view(by_expert.shape) - 1, -1).t()
    return torch.cat([*rows.sort(1, descending=True), by_expert.sum(0)[:, None]], 1).int()


def _routes(row_id_map: Tensor, pad_offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The token, the expert and the row of each route."""
    width = row_id_map.shape[1] // 2
    is_used = torch.arange(width, device=row_id_map.device) < row_id_map[:, -1:]
    tokens, ranks = is_used.nonzero(as_tuple=True)
    rows, experts = row_id_map[tokens, ranks].long(), row_id_map[tokens, width + ranks].long()
    return tokens, experts, rows if pad_offsets is None else rows + pad_offsets[experts]


def permute_with_mask_map(
    inp: Tensor, row_id_map: Tensor, probs: Tensor | None, scale: Tensor | None,
    pad_offsets: Tensor | None, num_tokens: int, num_experts: int, num_out_tokens: int,
    hidden_size: int, scale_hidden_dim: int | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    tokens, experts, rows = _routes(row_id_map, pad_offsets)
    output = _moved(inp, tokens, rows, num_out_tokens)
    scales = (
        scale
        if scale is None
        else _moved(scale[:, :scale_hidden_dim], tokens, rows, num_out_tokens)
    )
    if probs is None:
        return output, scales, None
    permuted = _moved(probs.flatten(), tokens * num_experts + experts, rows, num_out_tokens)
    return output.masked_fill_(permuted[:, None] == 0, 0), scales, permuted


def unpermute_with_mask_map(
    inp: Tensor, row_id_map: Tensor, merging_probs: Tensor | None, permuted_probs: Tensor | None,
    pad_offsets: Tensor | None, num_tokens: int, num_experts: int, hidden_size: int,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    tokens, experts, rows = _routes(row_id_map, pad_offsets)
    weights = None if merging_probs is None else merging_probs[tokens, experts]
    output = _merged(inp, rows, tokens, weights, num_tokens)
    if permuted_probs is None:
        return output, None
    probs = permuted_probs.new_zeros(num_tokens, num_experts)
    return output, probs.index_put_((tokens, experts), permuted_probs[rows])


def unpermute_with_mask_map_bwd_with_merging_probs(
    fwd_output_grad: Tensor, row_id_map: Tensor, fwd_input: Tensor, merging_probs: Tensor,
    pad_offsets: Tensor | None, num_tokens: int, num_experts: int, num_out_tokens: int,
    hidden_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tokens, experts, rows = _routes(row_id_map, pad_offsets)
    of_rows, of_weights = _merge_gradients(
        fwd_output_grad, fwd_input, rows, tokens, merging_probs[tokens, experts], num_out_tokens
    )
    of_probs = merging_probs.new_zeros(num_tokens, num_experts)
    return of_rows, of_probs.index_put_((tokens, experts), of_weights.to(of_probs.dtype))


# Whole chunks of rows


def make_chunk_sort_map(
    split_sizes: Tensor, sorted_indices: Tensor, num_tokens: int, num_splits: int
) -> Tensor:
    """Where each row goes. Those after the last chunk stay."""
    ranks = sorted_indices.argsort().repeat_interleave(split_sizes.long())
    places = torch.arange(num_tokens, dtype=torch.int32, device=ranks.device)
    places[: len(ranks)] = ranks.argsort(stable=True).argsort()
    return places


def sort_chunks_by_map(
    inp: Tensor, row_id_map: Tensor, probs: Tensor | None, num_tokens: int, hidden_size: int,
    is_forward: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    order = row_id_map.argsort() if is_forward else row_id_map.long()
    return inp[order], probs if probs is None else probs[order]


def copy_rows_of_groups(
    input: Tensor, output: Tensor, input_rows: Sequence[int], output_rows: Sequence[int]
) -> None:
    """Pads each group with zeros, or cuts its padding off."""
    sources = input[: sum(input_rows)].split(list(input_rows))
    targets = output.detach()[: sum(output_rows)].split(list(output_rows))
    for source, target in zip(sources, targets, strict=True):
        target[: len(source)] = source[: len(target)]
        target[len(source) :] = 0


def splits_to_offsets(first_dims: Tensor, logical_last_dim: int) -> Tensor:
    return torch.nn.functional.pad(first_dims.long().cumsum(0) * logical_last_dim, (1, 0))


def splits_to_offsets_multi(
    split_sizes: Tensor, device: torch.device, *, strides: Sequence[int],
    include_leading_zero: Sequence[bool], dtypes: Sequence[torch.dtype],
    bulk_allocate: bool = False,
) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
    sizes, forms = split_sizes.to(device, torch.int64), (strides, include_leading_zero, dtypes)
    return sizes, [
        splits_to_offsets(sizes, stride)[not has_zero :].to(dtype)
        for stride, has_zero, dtype in zip(*forms, strict=True)
    ]


def add_bias_gradients(
    dy: Tensor, offsets: Tensor, dbias: Tensor, scales: Tensor | None, bias: Tensor | None,
    dscales: Tensor | None,
) -> None:  # fmt: skip
    """Of each group's bias, and of the scale that each row gave that bias."""
    for group, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        upstream = dy[start:end].float()
        dbias[group] += upstream.sum(0) if scales is None else scales[start:end].float() @ upstream
        if dscales is not None and bias is not None:
            dscales[start:end] += upstream @ bias[group].float()


def pad_columnwise_scale_inv(inp: Tensor) -> Tensor:
    return padded(padded(inp, -inp.shape[1] % 4), -len(inp) % 128, 0).contiguous()
