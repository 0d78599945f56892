"""Tensors with one scale each, with MS-AMP's names and meanings."""

from te_overlay.scaling.dtypes import Dtypes, Floating, QType
from te_overlay.scaling.meta import ScalingMeta
from te_overlay.scaling.tensor import ScalingTensor, cast, fused_cast_transpose
from te_overlay.scaling.type_cast import TypeCast

__all__ = [
    "Dtypes",
    "Floating",
    "QType",
    "ScalingMeta",
    "ScalingTensor",
    "TypeCast",
    "cast",
    "fused_cast_transpose",
]
