"""One change to one name, and how to take it back."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import wrapt


@dataclass(frozen=True)
class Patch:
    module: str  # Where TE moved the name, each place, newest first, joined by "|".
    name: str  # dotted, for a method
    reason: str
    # By TE's major version: from TE's function to the one that takes its place.
    wrap: dict[int, Callable[[Any], Any]]
    # What to supply where TE has no such name.
    supply: Any = None
    # A name that TE's compiled module has only in the releases that the patch suits.
    requires: str = ""

    @property
    def target(self) -> str:
        return f"{self.module.partition('|')[0]}.{self.name}"


class NotApplicable(Exception):
    """The installed TE has no use for a patch."""


class Supplied:
    """An attribute that was missing."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self.owner, self.name, self.value = owner, name, value
        setattr(owner, name, value)

    def is_intact(self) -> bool:
        return wrapt.is_wrapped_by(vars(self.owner).get(self.name), self.value)

    def undo(self) -> None:
        if vars(self.owner).get(self.name) is self.value:
            delattr(self.owner, self.name)


class Wrapped:
    """A function that was replaced, together with the copies that `from ... import` made of it."""

    def __init__(self, module: ModuleType, name: str, factory: Any) -> None:
        self.module, self.name = module, name
        self.wrapper = wrapt.resolve_path(module, name)[2]
        if getattr(self.wrapper, "te_overlay_wrapper", None) is self.wrapper:
            return  # This is itself a copy, which an earlier patch has reached.
        self.wrapper = wrapt.wrap_object(module, name, factory)
        self.wrapper.te_overlay_wrapper = self.wrapper
        for holder in _holders(name, self.wrapper.__wrapped__):
            setattr(holder, name, self.wrapper)

    def is_intact(self) -> bool:
        return wrapt.is_wrapped_by(wrapt.resolve_path(self.module, self.name)[2], self.wrapper)

    def undo(self) -> None:
        for holder in {self.module, *_holders(self.name, self.wrapper)}:
            try:
                wrapt.unwrap_object(holder, self.name, self.wrapper, missing_ok=True)
            except wrapt.WrapperNotOutermostError:
                continue  # Someone else's closure holds ours. Removing theirs is not our right.


def _holders(name: str, function: Any) -> Iterator[ModuleType]:
    for module in tuple(sys.modules.values()):
        # Reading the dictionary directly does not wake lazy modules.
        is_module = issubclass(type(module), ModuleType)
        if is_module and object.__getattribute__(module, "__dict__").get(name) is function:
            yield module


def apply(patch: Patch, module: ModuleType, te_major: int) -> Supplied | Wrapped:
    try:
        wrapt.resolve_path(module, patch.name)
    except wrapt.PathResolutionError:
        if patch.supply is None:
            raise NotApplicable("this TE release has no such name") from None
        return Supplied(module, patch.name, patch.supply)
    if te_major not in patch.wrap:
        raise NotApplicable(f"TE {te_major}'s own stays")
    if patch.requires and not hasattr(sys.modules.get("transformer_engine_torch"), patch.requires):
        raise NotApplicable(f"this TE release has no {patch.requires}")
    return Wrapped(module, patch.name, patch.wrap[te_major])
