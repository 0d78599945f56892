"""How TE's tensor classes hold codes and scales.

TE flattens a tensor to a matrix, and quantizes its rows and its columns apart. Here either
direction is a Packed matrix whose blocks run along its last axis, so the column-wise one is the
transpose. A ragged last block is stored as far as it goes.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.overrides.te.functions.objects import Kind, Quantizer, Stored, kind_of, matrix_shape
from te_overlay.overrides.te.types import fp8_format_of_te
from te_overlay.padding.functional import padded
from te_overlay.tensor import Packed, Spec, layouts, views
from te_overlay.tensor.packed import dense
from te_overlay.tensor.spec import ceil_div

# Buffers and options, by the names that TE's constructors give them.
Fields = dict[str, object]

DIRECTIONS = ("rowwise", "columnwise")

_CLASSES: dict[Kind, tuple[str, str]] = {
    "float8": ("float8_tensor", "Float8Tensor"),
    "fp8_blocks": ("float8_blockwise_tensor", "Float8BlockwiseQTensor"),
    "mxfp8": ("mxfp8_tensor", "MXFP8Tensor"),
    "nvfp4": ("nvfp4_tensor", "NVFP4Tensor"),
}


def scale_name(owner: Stored | Quantizer) -> str:
    """Of NVFP4's block scales."""
    dtype = getattr(owner, "_scale_dtype", None) or getattr(owner, "scale_dtype", None)
    return "e5m3" if dtype is not None and dtype.name == "kFloat8UE5M3" else "e4m3"


def nvfp4_span(owner: Stored | Quantizer) -> float:
    """What a tensor's amax is scaled to."""
    top = getattr(owner, "_nvfp4_e4m3_max", 0) or getattr(owner, "nvfp4_e4m3_max", 0)
    return formats.E2M1.max * (top or formats.SCALES[scale_name(owner)].max)


# Reading


def data_of(tensor: Stored, columnwise: bool) -> Tensor | None:
    if kind_of(tensor) != "float8":
        return tensor._columnwise_data if columnwise else tensor._rowwise_data
    if not columnwise:
        return tensor._data
    return None if tensor._transpose_invalid else tensor._transpose


def any_data_of(tensor: Stored) -> Tensor:
    data = data_of(tensor, False)
    data = data_of(tensor, True) if data is None else data
    if data is None:
        raise ValueError(f"this {type(tensor).__name__} has no data")
    return data


def ragged_shape(tensor: Stored) -> torch.Size | None:
    """Of an NVFP4 tensor whose bytes cannot show it. TE's own kernels make no such tensor."""
    shape = Tensor.size(tensor) if isinstance(tensor, Tensor) else getattr(tensor, "_shape", None)
    return shape if shape and (shape[-1] % 2 or shape[:-1].numel() % 16) else None


def with_shape(tensor: Stored, shape: torch.Size) -> Stored:
    if kind_of(tensor) == "nvfp4" and not isinstance(tensor, Tensor):
        tensor._shape = shape
    return tensor


def shape_of(tensor: Stored) -> torch.Size:
    kind, rows = kind_of(tensor), data_of(tensor, False)
    if kind == "nvfp4" and (isinstance(tensor, Tensor) or ragged_shape(tensor)):
        return ragged_shape(tensor) or Tensor.size(cast(Tensor, tensor))
    shape = any_data_of(tensor).shape
    if kind == "nvfp4":
        shape = torch.Size([*shape[:-1], shape[-1] * 2])
    return shape if rows is not None or kind == "mxfp8" else shape[1:] + shape[:1]


def matrix_of(tensor: Stored, columnwise: bool) -> Packed:
    """It shares the tensor's memory, unless its last block is ragged."""
    kind, data, direction = kind_of(tensor), data_of(tensor, columnwise), DIRECTIONS[columnwise]
    if data is None and kind == "float8" and data_of(tensor, not columnwise) is not None:
        return views.transposed(matrix_of(tensor, not columnwise))
    if data is None:
        raise ValueError(f"this {type(tensor).__name__} has no {direction} data")
    if columnwise and kind == "float8" and data.ndim and data.movedim(0, -1).is_contiguous():
        # TE's kernels ignore strides, and its as_strided gives a transpose those of the data.
        codes = data.movedim(0, -1).view(len(data), data.shape[1:].numel())
    elif columnwise and kind != "mxfp8" and data.ndim:
        codes = data.reshape(len(data), data.shape[1:].numel())
    else:
        codes = data.reshape(matrix_shape(data.shape))
        codes = codes.t() if columnwise else codes
    if kind == "float8":
        return Packed.per_tensor(codes, fp8_format_of_te(tensor._fp8_dtype).name, tensor._scale_inv)

    spec, scales = _spec_of(tensor), getattr(tensor, f"_{direction}_scale_inv")
    rows, length = len(codes), codes.shape[1] * 8 // spec.bits
    if kind == "mxfp8" and columnwise:
        scales = scales.t() if spec.layout == "plain" else scales.view(scales.shape[::-1])
    elif kind == "fp8_blocks" and spec.height == 1:
        scales = scales.t()
    if spec.layout == "plain":
        scales = scales[: ceil_div(rows, spec.height), : ceil_div(length, spec.block)]
    if extra := spec.codes_in(length) - codes.shape[1]:
        codes = dense(codes, extra)
    blocks = Packed(codes, scales, None, spec, (rows, length))
    amax = getattr(tensor, f"_amax_{direction}", None)
    return blocks if amax is None else _with_amax(blocks, amax, nvfp4_span(tensor))


def _spec_of(tensor: Stored) -> Spec:
    kind = kind_of(tensor)
    if kind == "fp8_blocks":
        is_power = getattr(getattr(tensor, "_quantizer", None), "force_pow_2_scales", False)
        return Spec(
            fp8_format_of_te(tensor._fp8_dtype).name, 128, 128 if tensor._is_2D_scaled else 1,
            rounding="rceil" if is_power else "nearest",
        )  # fmt: skip
    layout = "nvidia" if tensor._with_gemm_swizzled_scales else "plain"
    if kind == "nvfp4":
        return Spec("e2m1", 16, 1, scale_name(tensor), layout)
    return Spec(fp8_format_of_te(tensor._fp8_dtype).name, 32, 1, "e8m0", layout, rounding="rceil")


def _with_amax(blocks: Packed, amax: Tensor, span: float) -> Packed:
    spec = blocks.spec
    if amax.numel() != 1:  # One for each row.
        return Packed.unquantized(blocks.dequantize() * (amax[:, None] / span))
    if span == formats.E2M1.max * formats.SCALES[spec.scale].max:
        return blocks._replace(overall=amax, spec=spec._replace(overall="amax"))
    return blocks._replace(overall=amax / span, spec=spec._replace(overall="multiplier"))


# Writing


def block_fields(kind: Kind, shape: torch.Size, pair: Sequence[Packed | None]) -> Fields:
    """For the row-wise and the column-wise matrix of a tensor of `shape`."""
    fields: Fields = {}
    for direction, matrix in zip(DIRECTIONS, pair, strict=True):
        is_columnwise = direction == "columnwise"
        fields[f"{direction}_data"] = matrix and _data(kind, shape, matrix, is_columnwise)
        fields[f"{direction}_scale_inv"] = matrix and te_scales(kind, matrix, is_columnwise)
        if kind == "nvfp4":
            fields[f"amax_{direction}"] = matrix and matrix.overall
        if matrix and kind == "fp8_blocks":
            fields["is_2D_scaled"] = matrix.spec.height > 1
        elif matrix:
            fields["with_gemm_swizzled_scales"] = matrix.spec.layout != "plain"
    return fields


def _data(kind: Kind, shape: torch.Size, matrix: Packed, columnwise: bool) -> Tensor:
    codes = matrix.codes[:, : ceil_div(matrix.shape[1] * matrix.spec.bits, 8)]
    if kind == "nvfp4":
        return dense(codes) if columnwise else dense(codes).view(*shape[:-1], codes.shape[1])
    if kind == "mxfp8":
        return dense(codes.t() if columnwise else codes).view(shape)
    return dense(codes).view(shape[-1:] + shape[:-1] if columnwise else shape)


def te_scales(kind: Kind, matrix: Packed, columnwise: bool) -> Tensor:
    """TE pads even plain scales to whole tiles."""
    if kind == "fp8_blocks":
        scales = matrix.block_scales if matrix.spec.height > 1 else matrix.block_scales.t()
        return padded(scales, -scales.shape[1] % 4).contiguous()
    is_turned = kind == "mxfp8" and columnwise
    scales = matrix.with_scale_for_each_row().block_scales
    if matrix.spec.layout != "plain":
        return scales.view(scales.shape[::-1]) if is_turned else scales
    rows, blocks = layouts.padded_shape(scales.shape, "nvidia")
    scales = padded(padded(scales, blocks - scales.shape[1]), rows - len(scales), 0)
    return dense(scales.t() if is_turned else scales)


@functools.cache
def _constructor(kind: Kind, is_internal: bool) -> tuple[Callable[..., Stored], set[str]]:
    """The class, and the fields that this release of it has."""
    module_name, name = _CLASSES[kind]
    module = importlib.import_module(f"transformer_engine.pytorch.tensor.{module_name}")
    storage = getattr(module, f"{name}Storage")
    known = set(inspect.signature(storage.__new__).parameters)
    return storage if is_internal else getattr(module, name), known


def new_tensor(
    quantizer: Quantizer, shape: torch.Size, dtype: torch.dtype, fields: Fields
) -> Stored:
    cls, known = _constructor(kind_of(quantizer), quantizer.internal)
    fields = {name: value for name, value in _described(quantizer, fields).items() if name in known}
    if quantizer.internal:
        fake = {"fake_dtype": dtype} if "fake_dtype" in known else {}
        return with_shape(cls(**fields, **fake, quantizer=quantizer), shape)
    device = next(value.device for value in fields.values() if isinstance(value, Tensor))
    return cls(shape=shape, dtype=dtype, device=device, **fields, quantizer=quantizer)


def _described(quantizer: Quantizer, fields: Fields) -> Fields:
    if kind_of(quantizer) != "nvfp4":
        return {**fields, "fp8_dtype": quantizer.dtype}
    options = ("scale_dtype", "row_scaled_nvfp4", "nvfp4_use_4over6", "nvfp4_e4m3_max")
    present = {name: getattr(quantizer, name) for name in options if hasattr(quantizer, name)}
    return {**fields, **present, "fp4_dtype": quantizer.dtype}


def update_tensor(
    tensor: Stored, quantizer: Quantizer, fields: Fields, write: Callable[[Tensor, Tensor], None]
) -> None:
    """Buffers that fit are written in place, because a CUDA graph may hold their addresses."""
    for name, new in _described(quantizer, fields).items():
        old = getattr(tensor, f"_{name}", None)
        if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
            write(new, old)
        else:
            setattr(tensor, f"_{name}", new)


def as_stored(x: object) -> Stored:
    return cast(Stored, x)
