"""Modules that we supply under TE's names."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from te_overlay.overrides.patching.patch import Function
from te_overlay.overrides.te.types import CPP_EXTENSIONS, OLD_TEX, TE, TE_PYTORCH, TEX, TYPES

STANDALONE = (TE, TE_PYTORCH, CPP_EXTENSIONS, TEX)


def needs_real_te(name: str) -> str:
    return (
        f"{name} needs the real Transformer Engine; te_overlay supplies only TE 1.x's FP8 "
        "functions. Install it with: pip install 'transformer-engine[pytorch]'"
    )


def _refuse_the_rest(module: ModuleType, message: Callable[[str], str]) -> None:
    def refuse(name: str) -> NoReturn:
        raise AttributeError(message(f"{module.__name__}.{name}"))

    vars(module)["__getattr__"] = refuse


def _te1_functions(module: str) -> dict[str, Function]:
    from te_overlay.overrides.te.table import TE1_FUNCTIONS  # Not at te_overlay's own import.

    return TE1_FUNCTIONS.get(module, {})


def fill_standalone(module: ModuleType) -> None:
    if functions := _te1_functions(module.__name__):
        vars(module).update(functions, **{kind.__name__: kind for kind in TYPES})
    _refuse_the_rest(module, needs_real_te)


def fill_old_tex(module: ModuleType, te_major: int | None) -> None:
    """Not an alias of TE 2's module, whose `fp8_transpose` takes other arguments."""
    if te_major == 1:
        sys.modules[OLD_TEX] = sys.modules[TEX]
        return
    vars(module).update(_te1_functions(TEX))
    for kind in TYPES:
        real = getattr(sys.modules[TEX], kind.__name__, kind) if te_major else kind
        setattr(module, kind.__name__, real)
    gone = "{} is not among the functions of TE 1.x that te_overlay restores".format
    _refuse_the_rest(module, gone if te_major else needs_real_te)
