"""Importing this patches Transformer Engine. `status()` says how; `uninstall()` undoes it."""

from te_overlay import mx
from te_overlay.overrides import install, status, uninstall
from te_overlay.scaling import Dtypes, ScalingMeta, ScalingTensor, TypeCast, cast

__all__ = [
    "Dtypes",
    "ScalingMeta",
    "ScalingTensor",
    "TypeCast",
    "cast",
    "install",
    "mx",
    "status",
    "uninstall",
]

install()
