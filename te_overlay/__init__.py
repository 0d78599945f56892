"""Importing this patches Transformer Engine. `status()` says how; `uninstall()` undoes it."""

from te_overlay import mx, padding
from te_overlay.emulation import EmulationError, allow_emulation
from te_overlay.files import load_file, save_file
from te_overlay.overrides import from_te, initialize, install, status, to_te, uninstall
from te_overlay.scaling import Dtypes, ScalingMeta, ScalingTensor, TypeCast, cast
from te_overlay.training.adam import LBAdam, LBAdamW
from te_overlay.training.conversion import clip_grad_norm_
from te_overlay.training.scaled import ScalingParameter

__all__ = [
    "Dtypes",
    "EmulationError",
    "LBAdam",
    "LBAdamW",
    "ScalingMeta",
    "ScalingParameter",
    "ScalingTensor",
    "TypeCast",
    "allow_emulation",
    "cast",
    "clip_grad_norm_",
    "from_te",
    "initialize",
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
