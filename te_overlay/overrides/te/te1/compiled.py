"""The functions of TE 1.x's compiled module, `tex`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_overlay.kernels import casts, ops
from te_overlay.overrides.te.te1.casting import NEW, Codes, Slots, bias_gradient, cast, cast_many
from te_overlay.overrides.te.types import (
    AnyDType,
    format_of_te,
    fp8_format_of_te,
)
from te_overlay.scaling.dtypes import format_of
from te_overlay.scaling.operands import (
    AnyTensor,
    is_scaling_tensor,
    real_values,
)
from te_overlay.tensor import is_plain

Scalar = Tensor | None


def fused_cast_transpose(
    input: AnyTensor,
    scale: Scalar,
    amax: Scalar,
    scale_inv: Tensor,
    input_cast: Tensor | None,
    input_transpose: Tensor | None,
    otype: AnyDType,
) -> None:
    cast(input, otype, Slots(scale, amax, scale_inv), input_cast, input_transpose)


def fused_cast_transpose_noop(
    input: AnyTensor,
    noop: Scalar,
    scale: Scalar,
    amax: Scalar,
    scale_inv: Tensor,
    input_cast: Tensor | None,
    input_transpose: Tensor | None,
    otype: AnyDType,
    scale_offset: int = 0,
    amax_offset: int = 0,
    scale_inv_offset: int = 0,
) -> None:
    slots = Slots(
        scale, amax, scale_inv, int(scale_offset), int(amax_offset), int(scale_inv_offset)
    )
    cast(input, otype, slots, input_cast, input_transpose, noop)


def fused_cast_transpose_bgrad(
    grad_output: AnyTensor,
    scale: Scalar,
    amax: Scalar,
    scale_inv: Tensor,
    otype: AnyDType,
    scale_offset: int = 0,
    amax_offset: int = 0,
    scale_inv_offset: int = 0,
) -> list[Codes]:
    slots = Slots(
        scale, amax, scale_inv, int(scale_offset), int(amax_offset), int(scale_inv_offset)
    )
    codes, transposed = cast(grad_output, otype, slots, NEW, NEW)
    return [bias_gradient(grad_output), codes, transposed]


def fused_multi_cast_transpose(
    input_list: Sequence[AnyTensor],
    scale_list: Sequence[Scalar],
    cast_output_list: Sequence[Tensor],
    transposed_output_list: Sequence[Tensor],
    amax_list: Sequence[Scalar],
    scale_inv_list: Sequence[Tensor],
    otype: AnyDType,
) -> None:
    lists = (scale_list, amax_list, scale_inv_list, cast_output_list, transposed_output_list)
    jobs = [(Slots(*scalars), a, b) for *scalars, a, b in _rows(input_list, lists)]
    cast_many(input_list, otype, jobs)


def fused_multi_cast_transpose_alloc(
    input_list: Sequence[AnyTensor],
    scale: Scalar,
    amax: Scalar,
    scale_inv: Scalar,
    scale_indices: Sequence[int],
    amax_indices: Sequence[int],
    scale_inv_indices: Sequence[int],
    otype: AnyDType,
) -> tuple[list[Codes], list[Codes]]:
    rows = _rows(input_list, (scale_indices, amax_indices, scale_inv_indices))
    jobs = [(Slots(scale, amax, scale_inv, *map(int, row)), NEW, NEW) for row in rows]
    pairs = cast_many(input_list, otype, jobs)
    return [codes for codes, _ in pairs], [transposed for _, transposed in pairs]


def _rows(inputs: Sequence[AnyTensor], lists: Sequence[Sequence]) -> list[tuple]:
    lengths = [len(each) for each in (inputs, *lists)]
    if len(set(lengths)) > 1:
        raise ValueError(f"the lists must have one entry for each input; they have {lengths}")
    return list(zip(*lists, strict=True))


def cast_to_fp8(
    input: AnyTensor,
    scale: Scalar,
    amax: Scalar,
    scale_inv: Tensor,
    otype: AnyDType,
    scale_offset: int = 0,
    amax_offset: int = 0,
    scale_inv_offset: int = 0,
) -> Codes:
    slots = Slots(
        scale, amax, scale_inv, int(scale_offset), int(amax_offset), int(scale_inv_offset)
    )
    return cast(input, otype, slots, NEW)[0]


def cast_to_fp8_noalloc(
    input: AnyTensor,
    scale: Scalar,
    output: Tensor,
    amax: Scalar,
    scale_inv: Tensor,
    otype: AnyDType,
    scale_offset: int = 0,
    amax_offset: int = 0,
    scale_inv_offset: int = 0,
) -> None:
    slots = Slots(
        scale, amax, scale_inv, int(scale_offset), int(amax_offset), int(scale_inv_offset)
    )
    cast(input, otype, slots, output)


def cast_from_fp8(
    input: AnyTensor, scale_inv: Scalar, itype: AnyDType, otype: AnyDType, scale_inv_offset: int = 0
) -> Tensor:
    """A ScalingTensor or an MXTensor is decoded with its own scales."""
    codes = input
    if not is_plain(codes):
        if not is_scaling_tensor(input):
            return real_values(input, format_of_te(otype).dtype).detach()
        codes, scale_inv, scale_inv_offset = _codes(input, itype), input.meta.scale_inv, 0
    if scale_inv is None:
        raise ValueError("cast_from_fp8 needs scale_inv, or a meta that holds it")
    source, dtype = fp8_format_of_te(itype).name, format_of_te(otype).dtype
    return ops.dequantize(codes, source, scale_inv, dtype, int(scale_inv_offset))


def fp8_transpose(input: AnyTensor, otype: AnyDType) -> Tensor:
    return casts.transpose(_codes(input, otype)).view(torch.uint8)


def fp8_transpose_noalloc(input: AnyTensor, output: Tensor, otype: AnyDType) -> None:
    ops.copy_bytes(_codes(input, otype), None, output)


def fp8_transpose_noalloc_noop(
    input: AnyTensor, output: Tensor, noop: Scalar, otype: AnyDType
) -> None:
    ops.copy_bytes(_codes(input, otype), None, output, noop)


def _codes(input: AnyTensor, dtype: AnyDType) -> Tensor:
    if is_plain(input):
        return input
    if not is_scaling_tensor(input):
        raise TypeError(f"expected FP8 codes or a ScalingTensor, not {type(input).__name__}")
    if format_of(input.meta.qtype) is not fp8_format_of_te(dtype):
        raise TypeError(f"the ScalingTensor holds {input.meta.qtype.name}, not {dtype!r}")
    return input.value
