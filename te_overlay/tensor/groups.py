"""Groups of a matrix's rows, such as each expert's tokens, quantized in one launch.

Each group gets the bytes that it would get alone, in blocks that are one row high. They lie one
after the other, in shared buffers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.kernels import ops
from te_overlay.tensor.packed import Packed
from te_overlay.tensor.quantizing import Options
from te_overlay.tensor.spec import Spec

# A group takes the room of a multiple of this many rows: among the codes that run down columns,
# and among all scales. Its codes along rows take no more room than its rows.
CODES_STEP, SCALES_STEP = 16, 128


def rounded_up(sizes: Sequence[int], step: int) -> list[int]:
    return [size + -size % step for size in sizes]


def finite_amaxes(x: Tensor, sizes: Sequence[int]) -> Tensor:
    amaxes = x.new_zeros(len(sizes), dtype=torch.float32)
    ops.measure_many(x.split(list(sizes)), amaxes, True)
    return amaxes


def quantize(
    x: Tensor, sizes: Sequence[int], spec: Spec, options: Options, rows: bool, columns: bool
) -> list[Packed | None]:
    """Of `x` and of its transpose, as far as they are wanted. Each has the shape of its scales."""
    width, tall = x.shape[1], sum(rounded_up(sizes, SCALES_STEP))

    def buffers(shape: tuple[int, int], lines: int, line_bytes: int) -> Packed:
        scales = x.new_zeros(spec.buffer_shapes(shape)[1], dtype=formats.SCALES[spec.scale].storage)
        codes = x.new_empty(lines, line_bytes, dtype=torch.uint8)
        return Packed(codes, scales, options.amax, spec, shape)

    column_bytes = sum(rounded_up(sizes, CODES_STEP)) * spec.bits // 8
    results = [
        buffers((tall, width), len(x), spec.codes_in(width)) if rows else None,
        buffers((width, tall), width, column_bytes) if columns else None,
    ]
    outputs = [part for each in results for part in (each or (None, None))[:2]]
    ops.mx_quantize_groups(
        x, sizes, formats.of_dtype(x.dtype).name, spec.element, spec.scale, spec.block,
        spec.rounding, *outputs, options.amax, options.seeds, options.least_amax,
    )  # fmt: skip
    return results
