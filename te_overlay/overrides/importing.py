"""Loaders for the import system. wrapt's own hooks can neither be removed nor see a failure."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt


class SupplyingLoader:
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None


def supplied_spec(name: str, fill: Callable[[ModuleType], None]) -> ModuleSpec:
    """A package, so that asking it for a submodule comes back to us."""
    loader: Any = SupplyingLoader(fill)
    return ModuleSpec(name, loader, origin="te_overlay", is_package=True)


def is_supplied(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return isinstance(getattr(spec, "loader", None), SupplyingLoader)


class WatchingLoader(wrapt.BaseObjectProxy):
    """Lets `around(run)` decide what happens before and after a module's code runs."""

    def __init__(self, loader: Any, around: Callable[[Callable[[], None]], None]) -> None:
        super().__init__(loader)
        self._self_around = around

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.__wrapped__
        self._self_around(lambda: self.__wrapped__.exec_module(module))


def real_spec(name: str, path: Any, ours: object) -> ModuleSpec | None:
    """What the other finders make of `name`. A bare folder of that name does not count."""
    for finder in sys.meta_path:
        spec = None if finder is ours else finder.find_spec(name, path)
        if spec is not None:
            return spec if spec.origin is not None else None
    return None
