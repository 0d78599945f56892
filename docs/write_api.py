"""Writes api.md from the docstrings: python docs/write_api.py"""

import inspect
from pathlib import Path

import docstring_parser

import te_overlay

PAGE = Path(__file__).with_name("api.md")
MODULES = (te_overlay, te_overlay.mx, te_overlay.padding)

# The classes' other methods are torch's or MS-AMP's, or serve our own layers.
METHODS = {
    "LBAdam": ["all_reduce_grads"],
    "MXTensor": ["from_packed", "value_at", "with_layout", "move_axis"],
    "QuantizedTensor": ["dequantize"],
    "ScalingTensor": ["cast"],
    "TypeCast": ["cast_to_fp8", "cast_to_fp16", "cast_from_fp8", "cast_from_fp16"],
}


def exported(module):
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield name, value
            yield from ((f"{name}.{each}", getattr(value, each)) for each in METHODS.get(name, ()))


def parameters_of(value):
    """A class that users do not call, or call as its base, has none of its own."""
    if inspect.isclass(value) and "Args:" not in value.__doc__:
        return None
    is_tensor = inspect.isclass(value) and issubclass(value, te_overlay.QuantizedTensor)
    found = inspect.signature(value.__new__ if is_tensor else value).parameters
    return [each for name, each in found.items() if name not in ("self", "cls")]


def parsed(value):
    return docstring_parser.parse(value.__doc__, docstring_parser.DocstringStyle.GOOGLE)


class _Text(str):
    __repr__ = str.__str__


def _shown(parameter):
    default = parameter.default
    if inspect.isfunction(default):
        default = _Text("...")
    elif isinstance(default, te_overlay.scaling.QType):
        default = _Text(f"Dtypes.{default.name.lower()}")
    return parameter.replace(annotation=parameter.empty, default=default)


def _line(text):
    return " ".join(text.split())


def _table(heading, rows):
    lines = [f"| `{name}` | {_line(text)} |" for name, text in rows]
    return lines and "\n".join([f"| {heading} | |", "|---|---|", *lines])


def entry(name, value):
    if not callable(value):
        return [f"### {name}", f"`{value!r}`"]
    doc, parameters = parsed(value), parameters_of(value)
    signature = parameters is not None and inspect.Signature(map(_shown, parameters))
    by_kind = {
        kind: [(each.arg_name, each.description) for each in doc.params if each.args[0] == kind]
        for kind in ("param", "attribute")
    }
    parts = [
        f"{'####' if '.' in name else '###'} {name}",
        signature and f"`{name}{signature}`",
        *map(_line, doc.description.strip().split("\n\n")),
        _table("Argument", by_kind["param"]),
        _table("Attribute", by_kind["attribute"]),
        doc.returns and f"**Returns:** {_line(doc.returns.description)}",
        _table("Raises", [(each.type_name, each.description) for each in doc.raises]),
    ]
    return [part for part in parts if part]


def page():
    parts = [
        "# API reference",
        "`python docs/write_api.py` writes this page from the docstrings. Any call that needs a "
        "kernel builds\nthe kernels first, and raises a `RuntimeError` that says what to do if it "
        "cannot.",
    ]
    for module in MODULES:
        parts.append(f"## {module.__name__}")
        parts += [part for each in exported(module) for part in entry(*each)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
