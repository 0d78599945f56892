"""TE 2's quantizers and quantized tensors, as far as we read them."""

import functools
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from te_overlay.overrides.te.types import AnyDType

# "other" is a custom quantizer or storage, which TE's compiled functions refuse too.
Kind = Literal["plain", "float8", "fp8_blocks", "mxfp8", "nvfp4", "other"]

_KINDS: dict[str, Kind] = {
    "NoneType": "plain",
    "Tensor": "plain",
    "Float8Quantizer": "float8",
    "Float8CurrentScalingQuantizer": "float8",
    "Float8TensorStorage": "float8",
    "Float8BlockQuantizer": "fp8_blocks",
    "Float8BlockwiseQTensorStorage": "fp8_blocks",
    "MXFP8Quantizer": "mxfp8",
    "MXFP8TensorStorage": "mxfp8",
    "NVFP4Quantizer": "nvfp4",
    "NVFP4TensorStorage": "nvfp4",
}


class Quantizer(Protocol):
    """Each kind has only some of these."""

    dtype: AnyDType
    rowwise_usage: bool
    columnwise_usage: bool
    internal: bool
    optimize_for_gemm: bool
    scale: Tensor
    amax: Tensor
    force_pow_2_scales: bool
    amax_epsilon: float
    block_scaling_dim: int
    with_amax_reduction: bool
    with_rht: bool
    with_post_rht_amax: bool
    rht_matrix_random_sign_mask_t: int
    with_2d_quantization: bool
    stochastic_rounding: bool
    nvfp4_4over6_err_mode: str

    def _canonicalized_amax_reduction_group(self) -> ProcessGroup: ...


class Stored(Protocol):
    """A quantized tensor, or the bare storage of one. Each kind has only some of these."""

    _fp8_dtype: AnyDType
    _data: Tensor | None
    _transpose: Tensor | None
    _transpose_invalid: bool
    _scale_inv: Tensor
    _rowwise_data: Tensor | None
    _columnwise_data: Tensor | None
    _rowwise_scale_inv: Tensor
    _columnwise_scale_inv: Tensor
    _with_gemm_swizzled_scales: bool
    _is_2D_scaled: bool
    _quantizer: Quantizer | None
    _shape: torch.Size  # Ours, on a bare NVFP4 storage.

    def size(self) -> torch.Size: ...

    def get_metadata(self) -> dict[str, object]: ...


Operand = Tensor | Stored


@functools.cache
def kind_of_class(cls: type) -> Kind:
    names = [base.__name__ for base in cls.__mro__]
    found: Kind = next((_KINDS[name] for name in names if name in _KINDS), "other")
    return "other" if found == "plain" and "QuantizedTensorStorage" in names else found


def kind_of(x: Operand | Quantizer | None) -> Kind:
    return kind_of_class(type(x))  # type: ignore[arg-type]


def is_delayed(quantizer: Quantizer | None) -> bool:
    return type(quantizer).__name__ == "Float8Quantizer"


def matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return shape[:-1].numel(), shape[-1] if shape else 1
