"""Importing this patches Transformer Engine. `status()` says how; `uninstall()` undoes it."""

import gc as _gc

# An import makes no garbage, and torch's leaves the collector about to walk all of its objects.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from te_overlay import mx, padding
    from te_overlay.emulation import EmulationError, allow_emulation, count_emulation_as_support
    from te_overlay.files import load_file, save_file
    from te_overlay.nn.conversion import clip_grad_norm_, convert
    from te_overlay.nn.layers import GemmWeight
    from te_overlay.nn.parameter import ScalingParameter
    from te_overlay.optim.adam import LBAdam, LBAdamW
    from te_overlay.overrides import from_te, initialize, install, status, to_te, uninstall
    from te_overlay.scaling import Dtypes, ScalingMeta, ScalingTensor, TypeCast, cast
    from te_overlay.tensor import QuantizedTensor
finally:
    if _was_collecting:
        _gc.enable()

__all__ = [
    "Dtypes",
    "EmulationError",
    "GemmWeight",
    "LBAdam",
    "LBAdamW",
    "QuantizedTensor",
    "ScalingMeta",
    "ScalingParameter",
    "ScalingTensor",
    "TypeCast",
    "allow_emulation",
    "cast",
    "clip_grad_norm_",
    "convert",
    "count_emulation_as_support",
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
