"""The Python functions of TE 1.x's `pytorch.cpp_extensions`. They find scalars in a meta."""

from collections.abc import Sequence

from torch import Tensor

from te_overlay.overrides.te.te1 import compiled
from te_overlay.overrides.te.te1.casting import NEW, Codes, Slots, bias_gradient, cast
from te_overlay.overrides.te.te1.compiled import Scalar
from te_overlay.overrides.te.types import (
    AnyDType,
    FP8TensorMeta,
    Index,
    index_of,
)
from te_overlay.scaling.operands import (
    AnyTensor,
)


def slots_of(
    meta: FP8TensorMeta | None, index: Index, scale: Scalar, amax: Scalar, scale_inv: Scalar
) -> Slots:
    """A tensor that is given replaces its slot in the meta."""
    if meta is None or not (scale is None or amax is None or scale_inv is None):
        return Slots(scale, amax, scale_inv)
    index = index_of(index)
    return Slots(
        meta.scale if scale is None else scale,
        meta.amax_history if amax is None else amax,
        meta.scale_inv if scale_inv is None else scale_inv,
        index if scale is None else 0,
        index if amax is None else 0,
        index if scale_inv is None else 0,
    )


def cast_to_fp8(
    inp: AnyTensor,
    fp8_meta_tensor: FP8TensorMeta | None,
    fp8_tensor: Index,
    otype: AnyDType,
    out: Tensor | None = None,
    scale: Scalar = None,
    amax: Scalar = None,
    scale_inv: Scalar = None,
) -> Codes:
    slots = slots_of(fp8_meta_tensor, fp8_tensor, scale, amax, scale_inv)
    return cast(inp, otype, slots, NEW if out is None else out)[0]


def cast_from_fp8(
    inp: AnyTensor,
    fp8_meta_tensor: FP8TensorMeta | None,
    fp8_tensor: Index,
    itype: AnyDType,
    otype: AnyDType,
    scale_inv: Scalar = None,
) -> Tensor:
    if scale_inv is not None or fp8_meta_tensor is None:
        return compiled.cast_from_fp8(inp, scale_inv, itype, otype)
    return compiled.cast_from_fp8(
        inp, fp8_meta_tensor.scale_inv, itype, otype, index_of(fp8_tensor)
    )


def fp8_cast_transpose_fused(
    inp: AnyTensor,
    fp8_meta_tensor: FP8TensorMeta | None,
    fp8_tensor: Index,
    otype: AnyDType | None = None,
    cast_out: Tensor | None = None,
    transpose_out: Tensor | None = None,
    *rest: Scalar,
    dtype: AnyDType | None = None,
    **scalars: Scalar,
) -> tuple[Codes, Codes]:
    """`rest` and `scalars` are scale, amax, scale_inv and noop_flag. MS-AMP calls otype `dtype`."""
    if len(rest) == 1 and not scalars and fp8_meta_tensor is not None:
        has_buffers = cast_out is not None and transpose_out is not None
        scalars = {_name_of_seventh(rest[0], has_buffers): rest[0]}
        rest = ()
    scale, amax, scale_inv, noop_flag = _bind(*rest, **scalars)
    otype = dtype if otype is None else otype
    if otype is None:
        raise TypeError("fp8_cast_transpose_fused needs otype")
    return cast(
        inp,
        otype,
        slots_of(fp8_meta_tensor, fp8_tensor, scale, amax, scale_inv),
        NEW if cast_out is None else cast_out,
        NEW if transpose_out is None else transpose_out,
        noop_flag,
    )


def _bind(
    scale: Scalar = None, amax: Scalar = None, scale_inv: Scalar = None, noop_flag: Scalar = None
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    return scale, amax, scale_inv, noop_flag


def _name_of_seventh(argument: Scalar, has_buffers: bool) -> str:
    """It is noop_flag in TE 1.6 to 1.10 and scale afterwards, so only its value can tell."""
    value = 0.0 if argument is None or argument.numel() == 0 else argument.flatten()[0].item()
    if value == 1.0 and has_buffers:
        raise TypeError(
            "a seventh positional argument of 1.0 skips the cast in TE 1.6 to 1.10, and is the "
            "scale in later releases; pass it as noop_flag= or as scale="
        )
    return "noop_flag" if value == 0.0 else "scale"


def fp8_cast_transpose_bgrad_fused(
    inp: AnyTensor,
    fp8_meta_tensor: FP8TensorMeta | None,
    fp8_tensor: Index,
    otype: AnyDType,
    scale: Scalar = None,
    amax: Scalar = None,
    scale_inv: Scalar = None,
) -> list[Codes]:
    slots = slots_of(fp8_meta_tensor, fp8_tensor, scale, amax, scale_inv)
    codes, transposed = cast(inp, otype, slots, NEW, NEW)
    return [bias_gradient(inp), codes, transposed]


def fp8_multi_cast_transpose_fused(
    input_list: Sequence[AnyTensor],
    fp8_meta_tensor: FP8TensorMeta,
    scale_indices: Sequence[int],
    amax_indices: Sequence[int],
    scale_inv_indices: Sequence[int],
    otype: AnyDType,
    scale_inv: Scalar = None,
) -> tuple[list[Codes], list[Codes]]:
    meta = fp8_meta_tensor
    scalars = (meta.scale, meta.amax_history, meta.scale_inv if scale_inv is None else scale_inv)
    indices = (scale_indices, amax_indices, scale_inv_indices)
    return compiled.fused_multi_cast_transpose_alloc(input_list, *scalars, *indices, otype)
