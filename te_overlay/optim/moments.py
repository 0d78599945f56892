"""How Adam's moments are stored, for a ScalingParameter."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from te_overlay import mx
from te_overlay.kernels import ops
from te_overlay.nn import gradient
from te_overlay.padding.functional import padded
from te_overlay.tensor import Packed, QuantizedTensor, packed_of, quantizing

FIRST, SECOND, SECOND_ROOT = "exp_avg", "exp_avg_sq", "exp_avg_sq_root"

PAIR = (FIRST, SECOND)

_E4M3 = gradient.SPEC._replace(overall="")


def second_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """It decides both: E4M3 goes with E4M3 or float16, and float32 with float32.

    Any other pair gets the least of these that is as precise.
    """
    if any(
        dtype not in (torch.uint8, torch.int8, torch.float16, torch.float32)
        for dtype in (first, second)
    ):
        raise ValueError(
            "exp_avg_dtype and exp_avg_sq_dtype must be uint8, int8, float16 or float32"
        )
    return torch.float32 if first.itemsize > 1 else torch.uint8 if second.itemsize == 1 else second


def joined(state: StateDict, shape: torch.Size) -> StateDict:
    """`state`, with each moment that was saved as codes and scales in one tensor."""
    if SECOND in state and SECOND_ROOT in state:
        raise ValueError("a sharded state loads only into an Adam with the same exp_avg_sq_dtype")

    def join(parts: Mapping[str, Tensor]) -> Tensor:
        if parts.keys() != {"codes", "scales"}:
            raise ValueError("a flattened state must hold each moment in the optimizer's own form")
        element = "float16" if parts["codes"].dtype == torch.float16 else "e4m3"
        spec = _E4M3._replace(element=element)
        packed = Packed(parts["codes"], parts["scales"], None, spec, shape)
        packed.check()
        return QuantizedTensor.wrap(packed, torch.float32)

    return {name: join(x) if isinstance(x, Mapping) else x for name, x in state.items()}


def stored(first: Tensor, second: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """From float32, for a second moment of `dtype`. What `real` returned is stored exactly."""
    if dtype == torch.float32:
        return {FIRST: first.contiguous().clone(), SECOND: second.contiguous().clone()}
    first, second = torch.atleast_1d(first, second)
    momentum = mx.MXTensor.wrap(quantizing.quantize(packed_of(first), _E4M3), torch.float32)
    if dtype == torch.uint8:
        roots = quantizing.quantize(packed_of(second.sqrt()), _E4M3)
        roots.codes.clamp_(min=_padded_like(second > 0, roots))
        return {FIRST: momentum, SECOND_ROOT: mx.MXTensor.wrap(roots, torch.float32)}
    # The kernel gives float16 the scales that E5M2 would get.
    blocks = quantizing.quantize(packed_of(second), _E4M3._replace(element="e5m2"))
    scales = ops.mx_decode_scales(blocks.scales, "e8m0", False).repeat_interleave(_E4M3.block, -1)
    codes = (_padded_like(second, blocks) / scales).half().contiguous()
    codes.view(torch.int16).clamp_(min=_padded_like(second > 0, blocks))
    halves = blocks._replace(codes=codes, spec=_E4M3._replace(element="float16"))
    return {FIRST: momentum, SECOND: QuantizedTensor.wrap(halves, torch.float32)}


def _padded_like(values: Tensor, blocks: Packed) -> Tensor:
    values = values.byte() if values.dtype == torch.bool else values
    return padded(values, blocks.codes.shape[-1] - values.shape[-1])


def zeros(like: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    if dtype == torch.float32:
        return {name: like.new_zeros(like.shape, dtype=dtype) for name in (FIRST, SECOND)}
    second = (SECOND_ROOT, "e4m3") if dtype == torch.uint8 else (SECOND, "float16")
    moments: dict[str, Tensor] = {}
    for name, element in ((FIRST, "e4m3"), second):
        blocks = quantizing.empty(like.shape or (1,), _E4M3._replace(element=element), like.device)
        kind = mx.MXTensor if element == "e4m3" else QuantizedTensor
        moments[name] = kind.wrap(blocks.mapped(Tensor.zero_), torch.float32)
    return moments


def real(state: Mapping[str, Tensor], shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Both moments in float32, from our state or torch's."""
    first, second = (
        x.dequantize() if isinstance(x, QuantizedTensor) else x.float()
        for x in (state[FIRST], state[SECOND_ROOT if SECOND_ROOT in state else SECOND])
    )
    first, second = (x.reshape(()) if not shape and x.numel() == 1 else x for x in (first, second))
    return first, second.square() if SECOND_ROOT in state else second


def buffers(state: Mapping[str, Tensor]) -> list[Tensor | None]:
    """The values and scales of each moment, as the kernel takes them."""
    second = state[SECOND_ROOT if SECOND_ROOT in state else SECOND]
    return [*packed_of(state[FIRST])[:2], *packed_of(second)[:2]]
