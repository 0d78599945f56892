"""Applies the table of patches when TE is imported, supplies missing modules, and undoes both."""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch

from te_overlay.overrides import importing, msamp, patch, stand_ins
from te_overlay.overrides.patch import Patch, Supplied, Wrapped
from te_overlay.overrides.table import CPP_EXTENSIONS, OLD_TEX, PATCHES, TE, TE_PYTORCH, TEX

_log = logging.getLogger("te_overlay")


class PatchStatus(NamedTuple):
    target: str
    state: Literal["applied", "pending", "skipped"]
    reason: str


class Status(tuple[PatchStatus, ...]):
    def __repr__(self) -> str:
        width = max(len(row.target) for row in self)
        return "\n".join(f"{row.state}  {row.target:{width}}  {row.reason}" for row in self)


class _Overlay:
    """The overlay's state. While it is installed, it is the first finder in sys.meta_path."""

    def __init__(self) -> None:
        self.outcomes: dict[str, Supplied | Wrapped | str] = {}  # a string says why it is skipped
        self.tensor_methods: list[Supplied] = []
        self.supplied: list[str] = []  # Kept after uninstall, for install to bring them back.
        self.te_major: int | None = None
        self.te_failure: str | None = None
        self.te_is_loading = False
        self.standalone = False

    # Finding modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top == "msamp":
            return self._find_msamp(name)
        if top in (TE, TEX) and self.standalone:
            if name not in stand_ins.STANDALONE:
                raise ModuleNotFoundError(stand_ins.needs_real_te(name), name=top)
            return self._supply(name, stand_ins.fill_standalone)
        if name in (TE, TE_PYTORCH):
            spec: Any = importing.real_spec(name, path, self)
            if spec is not None:
                spec.loader = importing.WatchingLoader(spec.loader, partial(self._watch_te, name))
            return spec
        if name == OLD_TEX and not self.te_is_loading and not self._is_installed(OLD_TEX):
            return self._supply(name, self._fill_old_tex)
        return None

    def _find_msamp(self, name: str) -> ModuleSpec | None:
        is_real = not importing.is_supplied("msamp") and self._is_installed("msamp")
        touches_te = f"{name}.".startswith(f"{msamp.ALWAYS_OURS}.")
        if is_real and not (touches_te and not self._is_installed(OLD_TEX)):
            return None
        if name not in msamp.MODULES:
            raise ModuleNotFoundError(msamp.not_supplied(name), name="msamp")
        return self._supply(name, self._fill_msamp)

    def _is_installed(self, name: str) -> bool:
        return importing.real_spec(name, None, self) is not None

    def _supply(self, name: str, fill: Callable[[ModuleType], None]) -> ModuleSpec:
        def record_and_fill(module: ModuleType) -> None:
            if name not in self.supplied:
                self.supplied.append(name)
            fill(module)

        return importing.supplied_spec(name, record_and_fill)

    def _fill_msamp(self, module: ModuleType) -> None:
        vars(module).update(msamp.MODULES[module.__name__])
        if module.__name__ == "msamp":
            methods = msamp.TENSOR_METHODS.items()
            self.tensor_methods = [Supplied(torch.Tensor, *method) for method in methods]
            for child in ("common.dtype", "common.tensor", "nn", "optim", "te"):
                importlib.import_module(f"msamp.{child}")  # As MS-AMP's own __init__ does.

    def _fill_old_tex(self, module: ModuleType) -> None:
        self.try_importing_te()
        stand_ins.fill_old_tex(module, self.te_major)

    # Patching TE

    def try_importing_te(self) -> None:
        if not self.standalone and self.te_failure is None and self._is_installed(TE):
            try:
                importlib.import_module(TE_PYTORCH)
            except Exception as error:  # A broken TE raises OSError and AssertionError too.
                self._note_failure(error)

    def _note_failure(self, error: Exception) -> None:
        self.te_failure = self.te_failure or f"{type(error).__name__}: {error}"

    def _watch_te(self, name: str, run: Callable[[], None]) -> None:
        was_loading, self.te_is_loading = self.te_is_loading, True
        try:
            run()
        except Exception as error:
            self._note_failure(error)  # TE's own __init__ may swallow it.
            raise
        finally:
            self.te_is_loading = was_loading
        if name == TE_PYTORCH and self in sys.meta_path:
            self.patch_te()

    def patch_te(self) -> None:
        self.te_failure = None
        self.te_major = 1 if hasattr(sys.modules.get(CPP_EXTENSIONS), "cast_to_fp8") else 2
        for each in PATCHES:
            names = (
                (OLD_TEX,)
                if each.module == TEX and TEX not in sys.modules
                else each.module.split("|")
            )
            modules = [sys.modules[name] for name in names if name in sys.modules]
            try:
                if not modules:
                    raise patch.NotApplicable("this TE release has no such module")
                self.outcomes[each.target] = patch.apply(each, modules[0], self.te_major)
            except patch.NotApplicable as reason:
                self.outcomes[each.target] = str(reason)

    # Reporting

    def report(self) -> Iterator[PatchStatus]:
        if TE in sys.modules and TE_PYTORCH not in sys.modules:
            self.try_importing_te()  # It failed before we were watching; this finds out why.
        for each in PATCHES:
            yield PatchStatus(each.target, *self._state_of(each))
        for name in (OLD_TEX, "msamp"):
            if name in self.supplied:
                yield PatchStatus(name, "applied", "supplied by te_overlay")
            elif self._is_installed(name):
                yield PatchStatus(name, "skipped", "the real one is installed")
            else:
                yield PatchStatus(name, "pending", "supplied when it is imported")

    def _state_of(self, each: Patch) -> tuple[Any, str]:
        broken = self.te_failure and f"Transformer Engine failed to import: {self.te_failure}"
        missing = broken or "Transformer Engine is not installed"
        outcome = self.outcomes.get(each.target)
        if self.standalone and each.supply is not None:
            return "applied", f"supplied by te_overlay.standalone, because {missing}"
        if isinstance(outcome, str):
            return "skipped", outcome
        if outcome is not None:
            if not outcome.is_intact():
                return "skipped", "another library has since replaced it"
            return "applied", f"{type(outcome).__name__.lower()}; {each.reason}"
        if broken or not self._is_installed(TE):
            return "skipped", missing
        return "pending", f"{TE_PYTORCH} has not been imported yet"


_overlay = _Overlay()


def install() -> None:
    """Patches TE, now or whenever it is imported. Importing te_overlay has already called this."""
    if _overlay in sys.meta_path:
        return
    sys.meta_path.insert(0, _overlay)
    if sys.modules.get(TE_PYTORCH) is not None:
        _overlay.patch_te()
    for name in tuple(_overlay.supplied):
        importlib.import_module(name)


def uninstall() -> None:
    """Restores every name that `install` changed, and withdraws the modules that it supplied."""
    if _overlay not in sys.meta_path:
        return
    sys.meta_path.remove(_overlay)
    for change in reversed((*_overlay.outcomes.values(), *_overlay.tensor_methods)):
        if not isinstance(change, str):
            change.undo()
    _overlay.outcomes, _overlay.tensor_methods = {}, []
    for name in _overlay.supplied:
        sys.modules.pop(name, None)
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)


def status() -> Status:
    """Each patch, whether it is applied, pending or skipped, and why."""
    if _overlay in sys.meta_path:
        return Status(_overlay.report())
    return Status(PatchStatus(each.target, "skipped", "uninstalled") for each in PATCHES)


def stand_in_for_te() -> None:
    """Supplies TE's name, unless a TE that works is installed."""
    install()
    _overlay.try_importing_te()
    if _overlay.te_major is not None:
        return
    if _overlay.te_failure:
        _log.warning("te_overlay stands in for a TE that fails to import: %s", _overlay.te_failure)
    for name in [name for name in sys.modules if name.partition(".")[0] in (TE, TEX)]:
        del sys.modules[name]  # What the failed import left behind.
    _overlay.standalone = True
    for name in stand_ins.STANDALONE:
        importlib.import_module(name)
