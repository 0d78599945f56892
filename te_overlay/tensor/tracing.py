"""Functions that torch.compile sees as one operator.

Dynamo then never reads the Python that builds and takes apart quantized tensors. The compiler's
later stages run it, and keep the kernels that it calls.
"""

import contextlib
import functools
import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import config as compiler_config
from torch.compiler import is_dynamo_compiling

from te_overlay.tensor.spec import Spec

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

library = torch.library.Library("te_overlay_tensor", "DEF")


def _revision() -> str:
    digest = hashlib.sha256()
    # A Path for each file would double the time, which every import pays.
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(name for name in names if name.endswith(".py")):
            with io.FileIO(f"{folder}/{name}") as source:
                digest.update(source.read())
    return digest.hexdigest()[:16]


# The compiler's cache on disk is keyed by what Dynamo sees, so it would outlive an upgrade.
compiler_config.cache_key_tag += f" te_overlay {_revision()}"


def traced_whole(
    schema: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """For a function that is called by position. A `str spec` in the schema stands for a Spec."""

    def define(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        name = library.define(schema)
        operator = getattr(torch.ops.te_overlay_tensor, name).default
        is_spec = [argument.name == "spec" for argument in operator._schema.arguments]
        untyped: Callable[..., _Result] = function

        def from_operator(*args: str) -> _Result:
            pairs = zip(args, is_spec, strict=True)
            return untyped(*[Spec.from_text(x) if is_text else x for x, is_text in pairs])

        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            if is_dynamo_compiling():
                return operator(*[x.as_text() if isinstance(x, Spec) else x for x in args])
            return untyped(*args)

        library.impl(name, from_operator, "CompositeImplicitAutograd")
        return call

    return define


def opaque(
    schema: str, function: Callable[..., torch.Tensor], fake: Callable[..., torch.Tensor]
) -> None:
    """Defines an operator whose work depends on values, so that no stage can trace it."""
    name = library.define(schema)
    library.impl(name, function, "CompositeExplicitAutograd")
    library.impl(name, fake, "Meta")


def is_traced(buffer: torch.Tensor) -> bool:
    """Whether a compiler is only following the program, so that `buffer` has no values."""
    return isinstance(buffer, FakeTensor | FunctionalTensor)


def is_functionalizing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def outside_faking(buffer: torch.Tensor) -> contextlib.AbstractContextManager:
    """A compiler asks a real view for its buffers while it fakes all other tensors."""
    is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return (
        unset_fake_temporarily()
        if is_faking and not is_traced(buffer)
        else contextlib.nullcontext()
    )
