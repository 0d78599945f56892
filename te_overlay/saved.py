"""What every saved object has in common: a format version, and a name that never moves."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

FORMAT_VERSION = 1

_Class = TypeVar("_Class", bound=type)


def saved_as(module: str) -> Callable[[_Class], _Class]:
    """Pickles a class under its public `module`, and lets `weights_only=True` load it."""

    def register(cls: _Class) -> _Class:
        cls.__module__ = module
        torch.serialization.add_safe_globals([cls])
        return cls

    return register


def stamped(**state: Any) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **state}


def check_version(state: dict[str, Any]) -> None:
    if state.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"this was saved in te_overlay's format version {state.get('version')}, and this "
            f"release reads version {FORMAT_VERSION}; upgrade te_overlay"
        )
