"""Copies of TE 2's modules under delayed scaling.

TE updates only the scales that are in its global lists. A copy inherits the note that its own are
there, so they would never change again.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from torch import nn

from te_overlay.overrides.patching.patch import Patch, Supplied
from te_overlay.overrides.te.types import TE_PYTORCH

State = dict[str, object]


def _restore_module(self: nn.Module, state: State) -> None:
    nn.Module.__setstate__(self, state)
    manager = sys.modules[f"{TE_PYTORCH}.quantization"].FP8GlobalStateManager
    lists = getattr(manager, "quantization_state", manager).global_scale_buffer.values()
    own = vars(self)
    for meta in filter(None, (own.get("fp8_meta"), *(own.get("_fp8_metas") or {}).values())):
        recipe_state = meta.get("scaling_fwd") or meta.get("scaling_bwd")
        scale = getattr(recipe_state, "scale", None)
        if not any(scale is each for listed in lists for each in listed):  # A shallow copy's is.
            meta.pop(manager.get_buffer_info(), None)


def _restore_fuser(self: object, state: State) -> None:
    """It has its operations listed only when the recipe is new to it."""
    vars(self).update(state, recipe_type=None)


def _restoring(file: str, name: str, restore: Callable[..., None]) -> Patch:
    def change(module: ModuleType) -> Supplied:
        return Supplied(getattr(module, name), "__setstate__", restore)

    return Patch(f"{TE_PYTORCH}.{file}", f"{name}.__setstate__", change=change)


PATCHES = [
    _restoring("module.base", "TransformerEngineBaseModule", _restore_module),
    _restoring("ops.op", "BasicOperation", _restore_module),
    _restoring("ops.fuser", "OperationFuser", _restore_fuser),
]
