"""The types that a ScalingTensor can store."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from te_overlay import formats
from te_overlay.formats import Format

# Libraries number their types differently, but agree on these names.
FORMAT_BY_NAME = {
    "kFloat32": formats.FLOAT32,
    "kFloat16": formats.FLOAT16,
    "kBFloat16": formats.BFLOAT16,
    "kFloat8E4M3": formats.E4M3,
    "kFloat8E5M2": formats.E5M2,
}


@dataclass(frozen=True)
class QType:
    name: str
    value: int

    def __int__(self) -> int:
        return self.value


def format_of(qtype: QType) -> Format:
    """The format behind a QType, or behind another library's type of the same name."""
    found = FORMAT_BY_NAME.get(getattr(qtype, "name", ""))
    if found is None:
        raise TypeError(f"expected one of the types {', '.join(FORMAT_BY_NAME)}; got {qtype!r}")
    return found


class Dtypes:
    """MS-AMP's names for the types that a ScalingTensor can store.

    Attributes:
        kfloat8_e4m3: FP8 with more precision, stored as uint8.
        kfloat8_e5m2: FP8 with more range, stored as uint8.
        kfloat16: float16, under a scale.
        kbfloat16: bfloat16, whose scale is 1.
        kfloat32: float32, whose scale is 1.
    """

    kbyte = QType("kByte", 0)
    kint32 = QType("kInt32", 1)
    kfloat32 = QType("kFloat32", 2)
    kfloat16 = QType("kFloat16", 3)
    kbfloat16 = QType("kBFloat16", 4)
    kfloat8_e4m3 = QType("kFloat8E4M3", 5)
    kfloat8_e5m2 = QType("kFloat8E5M2", 6)

    # int8 only stands for E5M2 in these tables. Both FP8 types are stored as uint8.
    qtype_to_dtype: ClassVar = {
        kfloat32: torch.float32,
        kfloat16: torch.float16,
        kbfloat16: torch.bfloat16,
        kfloat8_e4m3: torch.uint8,
        kfloat8_e5m2: torch.int8,
    }
    dtype_to_qtype: ClassVar = {dtype: qtype for qtype, dtype in qtype_to_dtype.items()}
    dtype_to_size: ClassVar = {
        dtype: dtype.itemsize for dtype in (*dtype_to_qtype, torch.int32, torch.int64)
    }

    @staticmethod
    def is_fp8_qtype(qtype: QType) -> bool:
        return getattr(qtype, "name", None) in ("kFloat8E4M3", "kFloat8E5M2")

    @staticmethod
    def get_dtype_from_qtype(qtype: QType) -> torch.dtype:
        return format_of(qtype).storage


class Floating:
    """The largest finite value of each type."""

    qfp_max: ClassVar = {qtype: format_of(qtype).max for qtype in Dtypes.qtype_to_dtype}
    fp_maxs: ClassVar = {
        dtype: format_of(qtype).max for qtype, dtype in Dtypes.qtype_to_dtype.items()
    }


QTYPE_BY_NAME = {qtype.name: qtype for qtype in Dtypes.qtype_to_dtype}
QTYPE_BY_FORMAT = {format_of(qtype).name: qtype for qtype in Dtypes.qtype_to_dtype}
