"""TE works out an NVFP4 tensor's shape from its bytes, which is right only for whole blocks."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from te_overlay import mx
from te_overlay.overrides.patching.patch import Change, Function, NotApplicable, Patch, Supplied
from te_overlay.overrides.te.functions import layouts
from te_overlay.overrides.te.functions.objects import Stored
from te_overlay.overrides.te.types import TE_PYTORCH


class _ViewContext(Protocol):
    shape: torch.Size


def _wrap_size(te_size: Function) -> Function:
    @functools.wraps(te_size)
    def size(self: Stored, *args: int | None, **kwargs: int | None) -> object:
        shape = layouts.ragged_shape(self)
        if shape is None:
            return te_size(self, *args, **kwargs)
        dim = args[0] if args else kwargs.get("dim")
        return shape if dim is None else shape[dim]

    return size


def _replace_shape(module: ModuleType) -> Change:
    own = vars(module.NVFP4Tensor).get("shape")
    if own is None:
        raise NotApplicable("this release has torch's own")
    return Supplied(
        module.NVFP4Tensor, "shape", property(lambda x: layouts.ragged_shape(x) or own.fget(x))
    )


def _viewed(tensor: Stored, wanted: Sequence | int | None) -> Stored | None:
    """None leaves it to TE. The column-wise data is a matrix, whatever the leading axes are."""
    old = layouts.ragged_shape(tensor)
    if old is None or wanted is None:
        return None
    sizes = wanted if isinstance(wanted, Sequence) else [wanted]
    shape = torch.empty(old, device="meta").view(*sizes).shape
    if shape[-1:] != old[-1:]:
        return None
    fields, rows = tensor.get_metadata(), tensor._rowwise_data
    fields["rowwise_data"] = rows if rows is None else rows.view(*shape[:-1], rows.shape[-1])
    if isinstance(tensor, Tensor):
        fields |= {"shape": shape, "dtype": tensor.dtype, "device": tensor.device}
    cls: Callable[..., Stored] = type(tensor)
    return layouts.with_shape(cls(**fields), shape)


def _wrap_storage_view(te_view: Function) -> Function:
    @functools.wraps(te_view)
    def view(self: Stored, shape: Sequence | None) -> object:
        viewed = _viewed(self, shape)
        return te_view(self, shape) if viewed is None else viewed

    return view


def _wrap_tensor_view(te_forward: staticmethod) -> Function:
    @functools.wraps(te_forward)
    def forward(ctx: _ViewContext | None, tensor: Stored, shape: Sequence | None = None) -> object:
        viewed = _viewed(tensor, shape)
        if viewed is None:
            return te_forward(ctx, tensor, shape)
        if ctx is not None:
            ctx.shape = tensor.size()
        return viewed

    return forward


def _wrap_create_columnwise(te_create: Function) -> Function:
    """It would take swizzled scales for plain ones, and a row's last half byte for a column."""

    @functools.wraps(te_create)
    def create_columnwise(self: Stored) -> None:
        scales, is_swizzled = self._rowwise_scale_inv, self._with_gemm_swizzled_scales
        self._rowwise_scale_inv = mx.unswizzle(scales, scales.shape) if is_swizzled else scales
        if is_odd := self.size()[-1] % 2:
            self._columnwise_data = None
        try:
            te_create(self)
        finally:
            self._rowwise_scale_inv = scales
        if is_swizzled:
            self._columnwise_scale_inv.copy_(mx.swizzle(self._columnwise_scale_inv))
        if is_odd and self._columnwise_data is not None:
            self._columnwise_data = self._columnwise_data[:-1]

    return create_columnwise


_STORAGE = f"{TE_PYTORCH}.tensor.storage.nvfp4_tensor_storage"
_TENSOR = f"{TE_PYTORCH}.tensor.nvfp4_tensor"

PATCHES = [
    Patch(_STORAGE, "NVFP4TensorStorage.size", _wrap_size),
    Patch(_STORAGE, "NVFP4TensorStorage.view", _wrap_storage_view),
    Patch(
        _STORAGE, "NVFP4TensorStorage._create_columnwise", _wrap_create_columnwise, optional=True
    ),
    Patch(_TENSOR, "NVFP4Tensor.shape", change=_replace_shape),
    Patch(_TENSOR, "_ViewFunc.forward", _wrap_tensor_view),
    Patch(_TENSOR, "_ReshapeFunc.forward", _wrap_tensor_view),
]
