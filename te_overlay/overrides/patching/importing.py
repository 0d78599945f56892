"""Loaders for the import system. wrapt's own hooks can neither be removed nor see a failure."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

import wrapt


class SupplyingLoader(Loader):
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self.fill(module)


def supplied_spec(name: str, fill: Callable[[ModuleType], None]) -> ModuleSpec:
    """A package, so that asking it for a submodule comes back to us."""
    return ModuleSpec(name, SupplyingLoader(fill), origin="te_overlay", is_package=True)


def is_supplied(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return isinstance(getattr(spec, "loader", None), SupplyingLoader)


class WatchingLoader(wrapt.BaseObjectProxy):
    """Lets `around(run)` decide what happens before and after a module's code runs."""

    def __init__(self, loader: Loader | None, around: Callable[[Callable[[], None]], None]) -> None:
        super().__init__(loader)
        self._self_around = around

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.__wrapped__
        self._self_around(lambda: self.__wrapped__.exec_module(module))


def watch(spec: ModuleSpec, around: Callable[[Callable[[], None]], None]) -> None:
    spec.loader = WatchingLoader(spec.loader, around)  # type: ignore[assignment]


def real_spec(name: str, path: Sequence[str] | None, ours: object) -> ModuleSpec | None:
    """What the other finders make of `name`. A bare folder of that name does not count."""
    for finder in sys.meta_path:
        spec = None if finder is ours else finder.find_spec(name, path)
        if spec is not None:
            return spec if spec.origin is not None else None
    return None
