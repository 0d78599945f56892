"""MXTensors as the output buffers of TE 1.x's casts."""

from collections.abc import Sequence
from typing import Any

from te_overlay import mx
from te_overlay.formats import Format


def counterpart(buffer: mx.MXTensor, shape: Sequence[int]) -> mx.MXTensor:
    """The other buffer of a pair, where the caller gave only one."""
    return mx.empty(shape, buffer.format, layout=buffer.layout, device=buffer.device)


def fill(inp: Any, otype: Format, output: Any, transposed: Any, noop: Any) -> None:
    """`transposed` gets the column-wise data: as the input's transpose, or blocked along axis 0."""
    buffers = [buffer for buffer in (output, transposed) if buffer is not None]
    for buffer in buffers:
        if not isinstance(buffer, mx.MXTensor):
            raise TypeError("if one output buffer is an MXTensor, the other must be one too")
        # TE 1.x has no name for FP6 and FP4, so only an FP8 buffer can contradict `otype`.
        if buffer.format.bits == 8 and buffer.element != otype.name:
            raise TypeError(f"otype is {otype.name}, but an output buffer holds {buffer.element}")
    if transposed is not None:
        if transposed.ndim != 2:
            raise ValueError(f"a transposed output must be 2-D, unlike {transposed}")
        buffers[-1] = transposed.move_axis(0)
    mx.quantize_into(inp, *buffers, skip=noop)
