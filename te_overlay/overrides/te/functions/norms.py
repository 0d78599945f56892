"""LayerNorm and RMSNorm over the last axis, computed in float32."""

import torch
from torch import Tensor

from te_overlay.overrides.te.functions import quantization
from te_overlay.overrides.te.functions.objects import Operand, Quantizer, matrix_shape
from te_overlay.overrides.te.types import AnyDType, torch_dtype_of

aten = torch.ops.aten


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    gain = weight.float().flatten()
    return gain + 1 if zero_centered else gain


def _rows(x: Tensor) -> Tensor:
    return x.float().reshape(matrix_shape(x.shape))


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's mean and reciprocal deviation."""
    shift = None if bias is None else bias.float().flatten()
    gain = _gain(weight, zero_centered)
    result, mean, rsigma = torch.native_layer_norm(_rows(x), gain.shape, gain, shift, eps)
    return result.view(x.shape), mean.flatten(), rsigma.flatten()


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    rows = _rows(x)
    rsigma = (rows.square().mean(1) + eps).rsqrt()
    return (rows * rsigma[:, None]).mul_(_gain(weight, zero_centered)).view(x.shape), rsigma


def layernorm_fwd(
    input: Tensor, weight: Tensor, bias: Tensor | None, eps: float, ln_out: Operand | None,
    quantizer: Quantizer | None, otype: AnyDType, sm_margin: int, zero_centered_gamma: bool,
) -> list[Operand | None]:  # fmt: skip
    result, mean, rsigma = layer_norm(input, weight, bias, eps, zero_centered_gamma)
    return [
        quantization.finished(result, torch_dtype_of(otype), quantizer, ln_out),
        mean,
        rsigma,
    ]


def rmsnorm_fwd(
    input: Tensor, weight: Tensor, eps: float, ln_out: Operand | None, quantizer: Quantizer | None,
    otype: AnyDType, sm_margin: int, zero_centered_gamma: bool,
) -> list[Operand | None]:  # fmt: skip
    result, rsigma = rms_norm(input, weight, eps, zero_centered_gamma)
    return [
        quantization.finished(result, torch_dtype_of(otype), quantizer, ln_out),
        None,
        rsigma,
    ]


def layernorm_bwd(
    dz: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Tensor]:  # fmt: skip
    gain = _gain(gamma, zero_centered_gamma)
    gradients = aten.native_layer_norm_backward(
        _rows(dz), _rows(x), gain.shape, mu.view(-1, 1), rsigma.view(-1, 1), gain, gain, [True] * 3
    )
    return [_like(*pair) for pair in zip(gradients, (x, gamma, gamma), strict=True)]


def rmsnorm_bwd(
    dz: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    return rmsnorm_bwd_add(dz, x, None, rsigma, gamma, sm_margin, zero_centered_gamma)


def rmsnorm_bwd_add(
    dz: Tensor, x: Tensor, add: Tensor | None, rsigma: Tensor, gamma: Tensor, sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Tensor]:  # fmt: skip
    upstream, rsigma = _rows(dz), rsigma.view(-1, 1)
    normalized, scaled = _rows(x) * rsigma, upstream * _gain(gamma, zero_centered_gamma)
    dx = (scaled - normalized * (scaled * normalized).mean(1, keepdim=True)) * rsigma
    dx = dx if add is None else dx + _rows(add)
    return [_like(dx, x), _like((upstream * normalized).sum(0), gamma)]


def _like(gradient: Tensor, source: Tensor) -> Tensor:
    return gradient.to(source.dtype).view(source.shape)
