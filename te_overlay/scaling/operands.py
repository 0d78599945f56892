"""ScalingTensors, ours and other libraries', as torch.Tensors over the same memory."""

from typing import Protocol, TypeGuard, cast

import torch
from torch import Tensor

from te_overlay.scaling.dtypes import QType, format_of
from te_overlay.tensor import Packed, QuantizedTensor
from te_overlay.tensor.tracing import traced_whole


class MetaLike(Protocol):
    @property
    def qtype(self) -> QType: ...
    @property
    def scale_inv(self) -> Tensor: ...
    @property
    def amax(self) -> Tensor: ...


class ScalingTensorLike(Protocol):
    @property
    def value(self) -> Tensor: ...
    @property
    def meta(self) -> MetaLike: ...
    @property
    def shape(self) -> torch.Size: ...
    @property
    def device(self) -> torch.device: ...


class _Trainable(Protocol):
    grad: Tensor | None

    def backward_grad_update(self, grad: Tensor) -> None: ...


AnyTensor = Tensor | ScalingTensorLike


def is_scaling_tensor(x: object) -> TypeGuard[ScalingTensorLike]:
    """Ours, or another library's with the same fields."""
    return hasattr(x, "value") and hasattr(getattr(x, "meta", None), "scale_inv")


def as_tensor(x: AnyTensor) -> Tensor:
    """A torch.Tensor stays as it is. The gradient of any other reaches its `grad`."""
    if isinstance(x, Tensor):
        return x
    if not is_scaling_tensor(x):
        raise TypeError(f"expected a tensor, ScalingTensor or MXTensor, not {type(x).__name__}")
    stored, scale_inv = format_of(x.meta.qtype), x.meta.scale_inv
    if stored.bits == 8:  # FP8 saturates, so only the amax remembers an infinity.
        scale_inv = torch.where(x.meta.amax[0].isinf(), torch.nan, scale_inv)
    tensor = with_one_scale(x.value, stored.name, scale_inv)
    if getattr(x, "requires_grad", False) and torch.is_grad_enabled():
        _send_gradient(tensor, cast(_Trainable, x))
    return tensor


@traced_whole("with_one_scale(Tensor codes, str element, Tensor scale) -> Tensor")
def with_one_scale(codes: Tensor, element: str, scale: Tensor) -> Tensor:
    return QuantizedTensor.wrap(Packed.per_tensor(codes, element, scale), torch.float32)


@torch._disable_dynamo
def _send_gradient(leaf: Tensor, owner: _Trainable) -> None:
    def hand_over(leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        assert gradient is not None
        owner.backward_grad_update(
            gradient if owner.grad is None else owner.grad.float() + gradient
        )

    leaf.requires_grad_().register_post_accumulate_grad_hook(hand_over)


def real_values(x: AnyTensor, dtype: torch.dtype | None = None) -> Tensor:
    """A plain tensor stays as it is. Others are decoded: to `dtype`, or to one that holds them."""
    x = as_tensor(x)
    if not isinstance(x, QuantizedTensor):
        return x
    is_exact = x.dtype == torch.bfloat16 and x.spec.scale == "e8m0" and not x.spec.overall
    return x.dequantize(dtype or (torch.bfloat16 if is_exact else torch.float32))
