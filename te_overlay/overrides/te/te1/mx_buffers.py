"""MXTensors as the output buffers of TE 1.x's casts."""

from collections.abc import Sequence

from torch import Tensor

from te_overlay import mx
from te_overlay.formats import Format
from te_overlay.scaling.operands import (
    AnyTensor,
)


def counterpart(buffer: object, shape: Sequence[int]) -> mx.MXTensor:
    """The other buffer of a pair, where the caller gave only one."""
    assert isinstance(buffer, mx.MXTensor)
    return mx.empty(shape, buffer.format, layout=buffer.scale_layout, device=buffer.device)


def fill(
    inp: AnyTensor,
    otype: Format,
    output: Tensor | None,
    transposed: Tensor | None,
    noop: Tensor | None,
) -> None:
    """`transposed` gets the column-wise data: as the input's transpose, or blocked along axis 0."""
    buffers = []
    for buffer in (output, transposed):
        if buffer is None:
            continue
        if not isinstance(buffer, mx.MXTensor):
            raise TypeError("if one output buffer is an MXTensor, the other must be one too")
        # TE 1.x has no name for FP6 and FP4, so only an FP8 buffer can contradict `otype`.
        if buffer.spec.bits == 8 and buffer.element != otype.name:
            raise TypeError(f"otype is {otype.name}, but an output buffer holds {buffer.element}")
        if buffer is transposed and buffer.ndim != 2:
            raise ValueError(f"a transposed output must be 2-D, unlike {buffer}")
        buffers.append(buffer.move_axis(0) if buffer is transposed else buffer)
    mx.quantize_into(inp, *buffers, skip=noop)
