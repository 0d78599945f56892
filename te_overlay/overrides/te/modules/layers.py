"""What TE's layers compute around their GEMMs, in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> Tensor:
    """LayerNorm, or RMSNorm if there is no bias, in the dtype of `x`."""
    # Adding one to a small gamma in 16 bits would round it away.
    dtype = torch.float32 if zero_centered else x.dtype
    gamma = weight.to(x.dtype).to(dtype) + 1 if zero_centered else weight.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        if bias is None:
            return functional.rms_norm(x.to(dtype), gamma.shape, gamma, eps).to(x.dtype)
        beta = bias.to(x.dtype).to(dtype)
        return functional.layer_norm(x.to(dtype), gamma.shape, gamma, beta, eps).to(x.dtype)


def _quick_gelu(x: Tensor, alpha: float = 1.702) -> Tensor:
    return x * torch.sigmoid(alpha * x)


def _squared_relu(x: Tensor) -> Tensor:
    return functional.relu(x).square()


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, linear = x.tensor_split(2, -1)
    return activation(gate) * linear


def _clamped_swiglu(
    x: Tensor, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0
) -> Tensor:
    gate, linear = x.tensor_split(2, -1)
    return _quick_gelu(gate.clamp(max=limit), alpha) * (
        linear.clamp(-limit, limit) + glu_linear_offset
    )


_gelu = partial(functional.gelu, approximate="tanh")

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "qgelu": _quick_gelu,
    "relu": functional.relu,
    "srelu": _squared_relu,
    "silu": functional.silu,
    "glu": partial(_gated, torch.sigmoid),
    "geglu": partial(_gated, _gelu),
    "qgeglu": partial(_gated, _quick_gelu),
    "reglu": partial(_gated, functional.relu),
    "sreglu": partial(_gated, _squared_relu),
    "swiglu": partial(_gated, functional.silu),
    "clamped_swiglu": _clamped_swiglu,
}
