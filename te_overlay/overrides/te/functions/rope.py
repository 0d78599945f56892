"""Rotary embeddings. Each backward pass rotates by the transposed matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_overlay.overrides.te.functions.attention import token_places
from te_overlay.overrides.te.types import Named


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair, a quarter turn on."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def _positions(
    x: Tensor, layout: str, starts: Tensor | None, cu_seqlens: Tensor | None, cp_size: int,
    cp_rank: int,
) -> Tensor:  # fmt: skip
    """Of each token. Under context parallelism, a rank holds two chunks of each sequence."""
    if layout == "NVTE_THD" and cu_seqlens is not None:
        bounds = cu_seqlens // cp_size
        sequences, positions = token_places(bounds)
        lengths = bounds.diff()[sequences]
    else:
        first, second = (torch.arange(size, device=x.device) for size in x.shape[:2])
        pair = torch.broadcast_tensors(first[:, None], second)
        sequences, positions = pair if layout == "NVTE_BSHD" else pair[::-1]
        lengths = positions.new_tensor(x.shape[layout == "NVTE_BSHD"])
    if cp_size > 1:
        half = lengths // 2
        chunk = torch.where(positions < half, cp_rank, 2 * cp_size - cp_rank - 2)
        positions = positions + chunk * half
    return positions if starts is None else positions + starts[sequences]


def _rotated(
    x: Tensor, freqs: Tensor, positions: Tensor, interleaved: bool, is_backward: bool
) -> Tensor:
    angles, result = (
        freqs.float().flatten(1)[positions].unsqueeze(-2),
        x.clone(memory_format=torch.contiguous_format),
    )
    turning = result[: len(positions), ..., : angles.shape[-1]]
    values = turning.float()
    if is_backward:
        sideways = -_turned(values * angles.sin(), interleaved)
    else:
        sideways = _turned(values, interleaved) * angles.sin()
    turning.copy_(values * angles.cos() + sideways)
    return result


def fused_rope(
    input: Tensor, freqs: Tensor, start_positions: Tensor | None, qkv_format: Named | str,
    interleaved: bool, cu_seqlens: Tensor | None, cp_size: int, cp_rank: int,
    is_backward: bool = False,
) -> Tensor:  # fmt: skip
    layout = qkv_format if isinstance(qkv_format, str) else qkv_format.name
    positions = _positions(input, layout, start_positions, cu_seqlens, cp_size, cp_rank)
    return _rotated(input, freqs, positions, interleaved, is_backward)


def fused_qkv_rope_forward(
    qkv: Tensor, q_freqs: Tensor, k_freqs: Tensor, start_positions: Tensor | None,
    splits: Sequence[int], qkv_format: Named, interleaved: bool, cp_size: int, cp_rank: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    positions = _positions(qkv, qkv_format.name, start_positions, None, cp_size, cp_rank)
    q, k, v = qkv.split(list(splits), -1)
    q = q.reshape(*q.shape[:2], -1, splits[1])
    q, k = (_rotated(x, f, positions, interleaved, False) for x, f in ((q, q_freqs), (k, k_freqs)))
    return q, k, v.contiguous()


def fused_qkv_rope_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, q_freqs: Tensor, k_freqs: Tensor, splits: Sequence[int],
    qkv_format: Named, interleaved: bool, cp_size: int, cp_rank: int,
) -> Tensor:  # fmt: skip
    positions = _positions(dk, qkv_format.name, None, None, cp_size, cp_rank)
    dq, dk = (
        _rotated(x, f, positions, interleaved, True) for x, f in ((dq, q_freqs), (dk, k_freqs))
    )
    return torch.cat([dq.reshape(*dk.shape[:3], splits[0]), dk, dv], -1)
