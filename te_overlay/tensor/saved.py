"""The saved form: a schema for each class, and an upgrader from each earlier format version."""

import dataclasses
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, TypeVar

import torch

FORMAT_VERSION = 2

State = dict[str, Any]  # Its types are checked against the schema, at run time.

_Class = TypeVar("_Class", bound=type)


def saved_as(module: str) -> Callable[[_Class], _Class]:
    """Pickles a class under its public `module`, and lets `weights_only=True` load it."""

    def register(cls: _Class) -> _Class:
        cls.__module__ = module
        torch.serialization.add_safe_globals([cls])
        return cls

    return register


@dataclasses.dataclass(frozen=True)
class Schema:
    name: str
    fields: Mapping[str, type | UnionType]
    # From each version whose form differs from the next one's, to that.
    upgraders: Mapping[int, Callable[[State], State]] = dataclasses.field(default_factory=dict)

    def write(self, **state: object) -> State:
        return {"version": FORMAT_VERSION, **self._checked(state)}

    def read(self, saved: State) -> State:
        state = dict(saved)
        version = state.pop("version", None)
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"this {self.name} was saved in te_overlay's format version {version}, and this "
                f"release reads versions 1 to {FORMAT_VERSION}; upgrade te_overlay"
            )
        for each in range(version, FORMAT_VERSION):
            state = self.upgraders.get(each, dict)(state)
        return self._checked(state)

    def _checked(self, state: State) -> State:
        wrong = [
            name
            for name in sorted({*self.fields, *state})
            if name not in state or not isinstance(state[name], self.fields.get(name, ()))
        ]
        if wrong:
            raise ValueError(f"this saved {self.name} is damaged: see its {', '.join(wrong)}")
        return state
