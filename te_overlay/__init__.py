"""Importing this patches Transformer Engine. `status()` says how; `uninstall()` undoes it."""

from te_overlay import mx, padding
from te_overlay.emulation import EmulationError, allow_emulation
from te_overlay.files import load_file, save_file
from te_overlay.overrides import from_te, install, status, to_te, uninstall
from te_overlay.scaling import Dtypes, ScalingMeta, ScalingTensor, TypeCast, cast

__all__ = [
    "Dtypes",
    "EmulationError",
    "ScalingMeta",
    "ScalingTensor",
    "TypeCast",
    "allow_emulation",
    "cast",
    "from_te",
    "install",
    "load_file",
    "mx",
    "padding",
    "save_file",
    "status",
    "to_te",
    "uninstall",
]

install()
