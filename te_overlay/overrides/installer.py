"""Applies the table of patches when TE is imported, supplies missing modules, and undoes both."""

import importlib
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from torch.utils.hooks import RemovableHandle

from te_overlay.distributed import ddp
from te_overlay.nn import conversion
from te_overlay.overrides.msamp import names as msamp
from te_overlay.overrides.patching import importing, patch
from te_overlay.overrides.patching.patch import Group, Outcome, State, Supplied
from te_overlay.overrides.te import stand_ins
from te_overlay.overrides.te.types import OLD_TEX, TE, TE_PYTORCH, TEX, te_release
from te_overlay.overrides.te.without_gpu import CudaMeansCpu

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

_log = logging.getLogger("te_overlay")


def _groups() -> Sequence[Group]:
    """Most of the overlay's code hangs on the table, so it is imported only when it is needed."""
    from te_overlay.overrides.te.table import GROUPS

    return GROUPS


def _targets() -> dict[str, bool]:
    """Each target, and whether te_overlay.standalone supplies it."""
    return {each.target: each.supply is not None for group in _groups() for each in group.patches}


class PatchStatus(NamedTuple):
    target: str
    state: State
    reason: str


class Status(tuple[PatchStatus, ...]):
    def __repr__(self) -> str:
        width = max(len(row.target) for row in self)
        return "\n".join(f"{row.state:7}  {row.target:{width}}  {row.reason}" for row in self)


class _Overlay:
    """The overlay's state. While it is installed, it is the first finder in sys.meta_path."""

    def __init__(self) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.watches: list[RemovableHandle] = []
        self.tensor_methods: list[Supplied] = []
        self.supplied: list[str] = []  # Kept after uninstall, for install to bring them back.
        self.te_major: int | None = None
        self.te_failure: str | None = None
        self.te_is_loading = False
        self.standalone = False

    # Finding modules

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top == "msamp":
            return self._find_msamp(name)
        if top in (TE, TEX) and self.standalone:
            if name not in stand_ins.STANDALONE:
                raise ModuleNotFoundError(stand_ins.needs_real_te(name), name=top)
            return self._supply(name, stand_ins.fill_standalone)
        if name in (TE, TE_PYTORCH) or (top == TE and self.cuda_means_cpu is not None):
            spec = importing.real_spec(name, path, self)
            if spec is not None:
                importing.watch(spec, partial(self._watch_te, name))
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

    def find_distributions(
        self, context: "DistributionFinder.Context | None" = None
    ) -> Iterator["Distribution"]:
        """Only for whoever asks for MS-AMP by name."""
        name = re.sub("[-_.]", "", getattr(context, "name", None) or "").lower()
        if name == "msamp" and not self._is_installed("msamp"):
            from te_overlay.overrides.msamp.metadata import MsAmp

            yield MsAmp()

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
            vars(module)["__getattr__"] = msamp.refuse_part
            self.tensor_methods = [Supplied(*addition) for addition in msamp.ADDED_TO_TORCH]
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
            if name in (TE, TE_PYTORCH):
                self._note_failure(error)  # TE's own __init__ may swallow it.
            raise
        finally:
            self.te_is_loading = was_loading
        if name == TE_PYTORCH and self in sys.meta_path:
            self.patch_te()
        elif self.cuda_means_cpu is not None:
            self.cuda_means_cpu.extend_to({name: sys.modules[name]})

    @property
    def cuda_means_cpu(self) -> CudaMeansCpu | None:
        changes = (outcome.change for outcome in self.outcomes.values())
        return next((change for change in changes if isinstance(change, CudaMeansCpu)), None)

    def patch_te(self) -> None:
        self.te_failure = None
        release = te_release()
        self.te_major = release[0]
        for group in _groups():
            outcomes = patch.apply(group, release)
            # Of the groups that name a target, one at most is for this release.
            for target, outcome in outcomes.items():
                if group.is_for(release) or target not in self.outcomes:
                    self.outcomes.pop(target, None)  # They are undone in the reverse order.
                    self.outcomes[target] = outcome
            if failures := {o.reason for o in outcomes.values() if o.state == "failed"}:
                _log.warning(
                    "te_overlay could not patch TE %d.%d so that it %s: %s",
                    *release, group.purpose, failures.pop(),
                )  # fmt: skip

    # Reporting

    def report(self) -> Iterator[PatchStatus]:
        if TE in sys.modules and TE_PYTORCH not in sys.modules:
            self.try_importing_te()  # It failed before we were watching; this finds out why.
        for target, can_stand_in in _targets().items():
            yield PatchStatus(target, *self._state_of(target, can_stand_in))
        for name in (OLD_TEX, "msamp"):
            if name in self.supplied:
                yield PatchStatus(name, "applied", "supplied by te_overlay")
            elif self._is_installed(name):
                yield PatchStatus(name, "skipped", "the real one is installed")
            else:
                yield PatchStatus(name, "pending", "supplied when it is imported")

    def _state_of(self, target: str, can_stand_in: bool) -> tuple[State, str]:
        broken = self.te_failure and f"Transformer Engine failed to import: {self.te_failure}"
        missing = broken or "Transformer Engine is not installed"
        outcome = self.outcomes.get(target)
        if self.standalone and can_stand_in:
            return "applied", f"supplied by te_overlay.standalone, because {missing}"
        if outcome is not None:
            if outcome.change is not None and not outcome.change.is_intact():
                return "skipped", "another library has since replaced it"
            return outcome.state, outcome.reason
        if broken or not self._is_installed(TE):
            return "skipped", missing
        return "pending", f"{TE_PYTORCH} has not been imported yet"


_overlay = _Overlay()


def install() -> None:
    """Patches TE, now or whenever it is imported. Importing te_overlay has already called this.

    It raises nothing: a patch that fails is taken back, logged, and shown by `status`.
    """
    if _overlay in sys.meta_path:
        return
    sys.meta_path.insert(0, _overlay)
    _overlay.watches = [ddp.watch_for_wrapping(), conversion.watch_for_parallelizing()]
    if sys.modules.get(TE_PYTORCH) is not None:
        _overlay.patch_te()
    for name in tuple(_overlay.supplied):
        importlib.import_module(name)


def uninstall() -> None:
    """Restores every name that `install` changed, and withdraws the modules that it supplied."""
    if _overlay not in sys.meta_path:
        return
    sys.meta_path.remove(_overlay)
    for watch in _overlay.watches:
        watch.remove()
    patch.undo(list(_overlay.outcomes.values()))
    for method in _overlay.tensor_methods:
        method.undo()
    _overlay.outcomes, _overlay.tensor_methods = {}, []
    for name in _overlay.supplied:
        sys.modules.pop(name, None)
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)


def status() -> Status:
    """Reports on the patches.

    Returns:
        A row for each, with its `target`, its `state` and the `reason`. The state is "applied",
        "pending", "skipped" or "failed". It prints as a table.
    """
    if _overlay in sys.meta_path:
        return Status(_overlay.report())
    return Status(PatchStatus(target, "skipped", "uninstalled") for target in _targets())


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
