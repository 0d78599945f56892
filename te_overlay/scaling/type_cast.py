"""Casts between plain tensors and the values that a ScalingMeta describes."""

import torch
import torch.distributed as dist

from te_overlay import formats
from te_overlay.kernels import casts, ops
from te_overlay.scaling.dtypes import Dtypes, QType, format_of
from te_overlay.scaling.meta import ScalingMeta


def empty_value(like: torch.Tensor, qtype: QType) -> torch.Tensor:
    dtype = Dtypes.get_dtype_from_qtype(qtype)
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def quantize(
    input: torch.Tensor, meta: ScalingMeta, sync: bool, transposed: torch.Tensor | None = None
) -> torch.Tensor:
    """The values that stand for `input`. Updates `meta`, which follows `input` to its device."""
    source, target = formats.of_dtype(input.dtype), format_of(meta.qtype)
    value = empty_value(input, meta.qtype)
    if meta.scale.device != input.device:
        meta.to(input.device)
    in_time = meta.is_in_time_scaling()
    if in_time and not sync and input.numel() > 0:
        ops.cast_dynamic(
            input, source.name, target.name, value, transposed,
            None, None, meta.scale, meta.amax, meta.scale_inv,
        )  # fmt: skip
        return value

    if in_time:
        meta.amax[0] = 0
    if sync:
        ops.measure(input, source.name, meta.amax)
        _agree_on_scale(meta)
    scalars = (meta.scale, None if sync else meta.amax, meta.scale_inv)
    ops.cast(input, target.name, value, transposed, *scalars, amax_keeps_nan=True)
    return value


def _agree_on_scale(meta: ScalingMeta) -> None:
    current = meta.amax[:1]
    current.nan_to_num_(nan=torch.inf, posinf=torch.inf)  # A collective's maximum drops NaN.
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(current, dist.ReduceOp.MAX, group=meta.group)
    meta.reset_scaling_factor()
    torch.reciprocal(meta.scale, out=meta.scale_inv)  # Also on a rank whose input is empty.


def dequantize(value: torch.Tensor, meta: ScalingMeta, dtype: torch.dtype) -> torch.Tensor:
    return ops.dequantize(value, format_of(meta.qtype).name, meta.scale_inv.to(value.device), dtype)


def require_fp8(qtype: QType) -> None:
    if not Dtypes.is_fp8_qtype(qtype):
        raise TypeError(f"expected an FP8 type, not {qtype}")


class TypeCast:
    """MS-AMP's casts between plain tensors and the values that a ScalingMeta describes."""

    @staticmethod
    def cast_to_fp8(
        input: torch.Tensor, meta: ScalingMeta, sync: bool = False, fuse_transpose: bool = False
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Casts to FP8.

        Args:
            input: float32, float16 or bfloat16.
            meta: Names the type, and is updated.
            sync: Makes the ranks of `meta.group` agree on one scale.
            fuse_transpose: Also returns the contiguous transpose of a matrix.

        Returns:
            The uint8 codes, or a pair of them.

        Raises:
            TypeError: `meta` is not for FP8.
        """
        require_fp8(meta.qtype)
        if not fuse_transpose:
            return quantize(input, meta, sync)
        transposed = casts.empty_transposed_codes(input)
        return quantize(input, meta, sync, transposed), transposed

    @staticmethod
    def cast_to_fp16(input: torch.Tensor, meta: ScalingMeta, sync: bool = False) -> torch.Tensor:
        """Casts to float16, bfloat16 or float32.

        Args:
            input: float32, float16 or bfloat16.
            meta: Names the type, and is updated.
            sync: Makes the ranks of `meta.group` agree on one scale.

        Returns:
            The scaled values.
        """
        return quantize(input, meta, sync)

    @staticmethod
    def cast_from_fp8(input: torch.Tensor, meta: ScalingMeta, otype: QType) -> torch.Tensor:
        """Decodes what `cast_to_fp8` returned.

        Args:
            input: The uint8 codes.
            meta: Their type and scale.
            otype: The type of the result, one of `Dtypes`.

        Returns:
            A plain tensor.

        Raises:
            ValueError: `input` is not uint8.
        """
        if input.dtype != torch.uint8:
            raise ValueError(f"FP8 values are stored as uint8, not {input.dtype}")
        return dequantize(input, meta, Dtypes.get_dtype_from_qtype(otype))

    @staticmethod
    def cast_from_fp16(input: torch.Tensor, meta: ScalingMeta, otype: QType) -> torch.Tensor:
        """Decodes what `cast_to_fp16` returned.

        Args:
            input: The scaled values.
            meta: Their type and scale.
            otype: The type of the result, one of `Dtypes`.

        Returns:
            A plain tensor.
        """
        source, dtype = formats.of_dtype(input.dtype), Dtypes.get_dtype_from_qtype(otype)
        return ops.dequantize(input, source.name, meta.scale_inv.to(input.device), dtype)

    cast_from_fp32 = cast_from_fp16
