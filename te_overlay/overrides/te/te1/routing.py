"""On TE 1.x, sends each call to TE if TE would get it right, and to our function if not."""

import functools
import inspect
from collections.abc import Sequence

from torch import Tensor

from te_overlay.overrides.patching.patch import Function
from te_overlay.tensor import is_plain

_BUFFER_NAMES = {"out", "output", "cast_out", "transpose_out", "input_cast", "input_transpose"}


def route(original: Function, ours: Function) -> Function:
    """A plain closure: torch.compile would run the original behind wrapt's FunctionWrapper."""
    # TE's Python functions changed their order of arguments; the compiled ones did not.
    is_python = inspect.isfunction(original) and original.__code__.co_argcount > 0
    names = list(inspect.signature(original if is_python else ours).parameters)

    def divert(*args: object, **kwargs: object) -> object:
        if len(args) > len(names):
            raise TypeError(f"{ours.__name__} takes at most {len(names)} positional arguments")
        return ours(**dict(zip(names, args, strict=False)), **kwargs)

    if names[0] == "input_list":
        return functools.wraps(original)(_route_lists(original, divert))
    # Summing a bias gradient needs whole vectors. Until release 1.7, when its module had this
    # name, so did each of TE's transposes.
    is_picky = "bgrad" in ours.__name__ or original.__module__ == "transformer_engine_extensions"
    transposes = "transpose" in ours.__name__
    return functools.wraps(original)(_route(original, divert, names, transposes, is_picky))


def _route(
    te: Function, ours: Function, names: list[str], transposes: bool, is_picky: bool
) -> Function:
    """TE ignores strides, and the size and dtype of its buffers. Every attribute read counts."""
    buffer_names = [name for name in names if name in _BUFFER_NAMES]
    start = names.index(buffer_names[0]) if buffer_names else 0
    first, positions = names[0], slice(start, start + len(buffer_names))

    def routed(*args: object, **kwargs: object) -> object:
        x = args[0] if args else kwargs.get(first)
        if not ((type(x) is Tensor or is_plain(x)) and x.is_cuda and x.is_contiguous()):
            return ours(*args, **kwargs)
        count = x.numel()
        if not count or (
            transposes and (x.ndim != 2 or x.storage_offset() & 15 or (is_picky and is_ragged(x)))
        ):
            return ours(*args, **kwargs)
        buffers = (*args[positions], *map(kwargs.get, buffer_names)) if kwargs else args[positions]
        for buffer in buffers:
            if buffer is None:
                continue
            # TE fills the front of a longer buffer.
            if not (type(buffer) is Tensor or is_plain(buffer)):
                return ours(*args, **kwargs)
            size = buffer.nbytes
            fits = size == count or (size > count and buffer.itemsize == 1)
            is_placed = fits and (not buffer.storage_offset() & 7 if transposes else x.ndim == 2)
            if not (is_placed and buffer.is_contiguous()):
                return ours(*args, **kwargs)
        return te(*args, **kwargs) if kwargs else te(*args)

    return routed


def is_ragged(matrix: Tensor) -> bool:
    return bool(matrix.shape[0] % 8 or matrix.shape[1] * matrix.itemsize % 8)


def _route_lists(te: Function, ours: Function) -> Function:
    def routed(*args: object, **kwargs: object) -> object:
        inputs = args[0] if args else kwargs.get("input_list", ())
        lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
        is_usual = (
            isinstance(inputs, list | tuple)
            and len(inputs) > 0
            and all(map(_te_reads, lists))
            and all(x.ndim == 2 and x.dtype == inputs[0].dtype for x in inputs)
        )
        return (te if is_usual else ours)(*args, **kwargs)

    return routed


def _te_reads(entries: Sequence[object]) -> bool:
    return all(
        is_plain(x) and x.is_cuda and x.is_contiguous() and _is_aligned(x)
        if isinstance(x, Tensor)
        else hasattr(x, "__index__")
        for x in entries
    )


def _is_aligned(tensor: Tensor) -> bool:
    """TE moves matrices eight bytes at a time. Its scalars need no more than their own size."""
    return tensor.ndim < 2 or tensor.storage_offset() * tensor.itemsize % 8 == 0
