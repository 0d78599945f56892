"""Changes to names, in groups that apply or roll back together."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple, Protocol

import wrapt

Function = Callable[..., object]
Release = tuple[int, int]
State = Literal["applied", "pending", "skipped", "failed"]


class Change(Protocol):
    def is_intact(self) -> bool: ...

    def undo(self) -> None: ...


@dataclass(frozen=True)
class Patch:
    module: str  # Where the name has moved, each place, newest first, joined by "|".
    name: str  # dotted, for a method
    wrap: Callable[..., Function] | None = None  # From the function to the one in its place.
    supply: object = None  # For where there is no such name.
    optional: bool = False  # Whether a release may lack the name.
    change: Callable[[ModuleType], Change] | None = None  # For a change of any other kind.

    @property
    def target(self) -> str:
        return f"{self.module.partition('|')[0]}.{self.name}"


@dataclass(frozen=True)
class Group:
    """Unless it `is_final`, it is tried on later releases of the last one's major version too."""

    purpose: str
    first: Release
    last: Release
    patches: Sequence[Patch]
    is_final: bool = False

    def is_for(self, release: Release) -> bool:
        is_past = release > self.last if self.is_final else release[0] > self.last[0]
        return self.first <= release and not is_past


class Outcome(NamedTuple):
    state: State
    reason: str
    change: Change | None = None


class NotApplicable(Exception):
    """This installation has no use for a patch."""


class Changes(list[Change]):
    def is_intact(self) -> bool:
        return all(change.is_intact() for change in self)

    def undo(self) -> None:
        while self:
            self.pop().undo()


class Supplied:
    """An attribute that was missing, or was something else."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner, self.name, self.value = owner, name, value
        self.before = [vars(owner)[name]] if name in vars(owner) else []
        setattr(owner, name, value)

    def is_intact(self) -> bool:
        return wrapt.is_wrapped_by(vars(self.owner).get(self.name), self.value)

    def undo(self) -> None:
        if vars(self.owner).get(self.name) is self.value:
            delattr(self.owner, self.name)
            for value in self.before:
                setattr(self.owner, self.name, value)


class Wrapped:
    """A function that was replaced, together with the copies that `from ... import` made of it."""

    def __init__(self, module: ModuleType, name: str, factory: Callable[..., Function]) -> None:
        self.module, self.name = module, name
        self.wrapper = wrapt.resolve_path(module, name)[2]
        if getattr(self.wrapper, "te_overlay_wrapper", None) is self.wrapper:
            return  # This is itself a copy, which an earlier patch has reached.
        self.wrapper = wrapt.wrap_object(module, name, factory)  # type: ignore[arg-type]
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


def _holders(name: str, function: object) -> Iterator[ModuleType]:
    for module in tuple(sys.modules.values()):
        # Reading the dictionary directly does not wake lazy modules.
        is_module = issubclass(type(module), ModuleType)
        if is_module and object.__getattribute__(module, "__dict__").get(name) is function:
            yield module


def apply(group: Group, release: Release) -> dict[str, Outcome]:
    """Never raises: a group that cannot be applied whole is taken back, and reports the cause."""
    known = "releases {}.{} to {}.{}".format(*group.first, *group.last)
    if not group.is_for(release):
        return {each.target: Outcome("skipped", f"it is for {known}") for each in group.patches}
    reason = group.purpose if release <= group.last else f"{group.purpose}; written for {known}"
    outcomes = {}
    for each in group.patches:
        try:
            outcomes[each.target] = Outcome("applied", reason, _change(each))
        except NotApplicable as why:
            outcomes[each.target] = Outcome("skipped", str(why))
        except Exception as error:
            undo(list(outcomes.values()))
            cause = f"{each.target}: {type(error).__name__}: {error}"
            return {patch.target: Outcome("failed", cause) for patch in group.patches}
    return outcomes


def undo(outcomes: Sequence[Outcome]) -> None:
    for outcome in reversed(outcomes):
        if outcome.change is not None:
            outcome.change.undo()


def _change(patch: Patch) -> Change:
    modules = [sys.modules[name] for name in patch.module.split("|") if name in sys.modules]
    if modules and patch.change is not None:
        return patch.change(modules[0])
    for module in modules:
        if _has(module, patch.name):
            if patch.wrap is None:
                raise NotApplicable("this release has its own")
            return Wrapped(module, patch.name, patch.wrap)
    if modules and patch.supply is not None:
        return Supplied(modules[0], patch.name, patch.supply)
    missing = f"this release has no such {'name' if modules else 'module'}"
    raise NotApplicable(missing) if patch.optional else LookupError(missing)


def _has(module: ModuleType, name: str) -> bool:
    try:
        wrapt.resolve_path(module, name)
    except wrapt.PathResolutionError:
        return False
    return True
