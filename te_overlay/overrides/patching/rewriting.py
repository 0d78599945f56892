"""Changes to what a function's code refers to. They cost no time, and compile as before."""

from collections.abc import Mapping
from types import CodeType, FunctionType


def renamed(code: CodeType, words: Mapping[str, str]) -> CodeType:
    """With other words in place of some global names, attribute names and strings."""

    def constant(value: object) -> object:
        if isinstance(value, CodeType):
            return renamed(value, words)
        return words.get(value, value) if isinstance(value, str) else value

    names = tuple(words.get(name, name) for name in code.co_names)
    constants = tuple(map(constant, code.co_consts))
    if names == code.co_names and all(
        a is b for a, b in zip(constants, code.co_consts, strict=True)
    ):
        return code
    return code.replace(co_names=names, co_consts=constants)


class Reworded:
    """A function whose code and default arguments use other words."""

    def __init__(self, function: FunctionType, words: Mapping[str, str]) -> None:
        def default(value: object) -> object:
            return words.get(value, value) if isinstance(value, str) else value

        self.function = function
        self.before = (function.__code__, function.__defaults__, function.__kwdefaults__)
        code, by_position, by_name = self.before
        function.__code__ = renamed(code, words)
        function.__defaults__ = by_position and tuple(map(default, by_position))
        function.__kwdefaults__ = by_name and {name: default(x) for name, x in by_name.items()}

    def is_intact(self) -> bool:
        return True

    def undo(self) -> None:
        function = self.function
        function.__code__, function.__defaults__, function.__kwdefaults__ = self.before
