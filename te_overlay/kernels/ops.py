"""The operators' schemas. csrc/binding implements them, and is built when one is first called.

Formats and layouts go by name. Each argument that a call spells out costs time, so the rare ones
come last.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from te_overlay.formats import SCALE_TILES
from te_overlay.kernels import build

_library = torch.library.Library("te_overlay", "DEF")


def _define(
    name: str, arguments: str, fake: Callable[..., Tensor] | None = None
) -> Callable[..., Tensor]:
    """An operator either returns one tensor, like `fake`, or only writes to its arguments."""

    def build_and_call(*args: object) -> Tensor:
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if not tensors:
            raise ValueError(f"{name} was given no tensor")
        for device_type in {tensor.device.type for tensor in tensors}:
            build.load(device_type)
        return operator(*args)

    schema = f"{name}({arguments}) -> {'Tensor' if fake else '()'}"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # A device's compiled kernel outranks this one once it is loaded, so later calls pay no check.
    _library.impl(name, build_and_call, "CompositeExplicitAutograd")
    _library.impl(name, fake or (lambda *args: None), "Meta")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator = getattr(torch.ops.te_overlay, name).default
    return operator


# output = transposed.t() = input * scale, in the target format.
# Raises amax to the input's, and sets scale_inv to 1 / scale. A skip flag of 1.0 does nothing.
cast = _define(
    "cast",
    "Tensor input, str target, Tensor(a!)? output, Tensor(b!)? transposed, "
    "Tensor? scale, Tensor(c!)? amax, Tensor(d!)? scale_inv, int scale_index=0, int amax_index=0, "
    "int scale_inv_index=0, Tensor? skip=None, bool amax_keeps_nan=False",
)

# The same, for input * source_scale_inv, with the largest power of two that fits as the scale.
# A correct source_amax saves a pass over the input. A wrong one does not change the result.
cast_dynamic = _define(
    "cast_dynamic",
    "Tensor input, str source, str target, Tensor(a!)? output, Tensor(b!)? transposed, "
    "Tensor? source_scale_inv, Tensor? source_amax, Tensor(c!)? scale, Tensor(d!)? amax, "
    "Tensor(e!) scale_inv, bool accumulate_amax=False, int amax_index=0, int scale_inv_index=0, "
    "Tensor? skip=None",
)

# input * scale_inv, rounded once.
dequantize = _define(
    "dequantize",
    "Tensor input, str source, Tensor? scale_inv, ScalarType dtype, int scale_inv_index=0",
    lambda input, source, scale_inv, dtype, *_: torch.empty_like(input, dtype=dtype),
)

# Raises amax to the input's. NaN counts, unless only finite numbers do.
measure = _define("measure", "Tensor input, str source, Tensor(a!) amax, bool finite_only=False")

copy_bytes = _define(
    "copy_bytes", "Tensor input, Tensor(a!)? output, Tensor(b!)? transposed, Tensor? skip=None"
)

# values *= scale, each rounded at random to a neighbour that the target holds, unless skip is 1.0.
round_at_random = _define(
    "round_at_random", "Tensor(a!) values, str target, Tensor scale, Tensor seed, Tensor? skip"
)

# scale = 2^(floor(log2(limit / amax)) - margin), wherever amax is positive and finite.
update_scale = _define("update_scale", "Tensor amax, Tensor(a!) scale, float limit, int margin")


def padded_shape(shape: Sequence[int], tile: Sequence[int], columnwise: bool) -> list[int]:
    (rows, columns), (down, across) = shape, tile[::-1] if columnwise else tile
    return [(rows + down - 1) // down * down, (columns + across - 1) // across * across]


swizzle = _define(
    "swizzle",
    "Tensor plain, str layout, bool columnwise",
    lambda plain, layout, columnwise: plain.new_empty(
        padded_shape(plain.shape, SCALE_TILES[layout], columnwise), dtype=torch.uint8
    ),
)

unswizzle = _define(
    "unswizzle",
    "Tensor swizzled, SymInt[] shape, str layout, bool columnwise",
    lambda swizzled, shape, *_: swizzled.new_empty(shape, dtype=torch.uint8),
)

# Blocks run along the last axis for codes and scales, and along the one before it for codes_t and
# scales_t, which are stored transposed. Two seeds, one for each, turn stochastic rounding on.
# A block is `block` long, and spans `height` rows.
mx_quantize = _define(
    "mx_quantize",
    "Tensor input, str source, str element, str scale, int block, str rounding, str layout, "
    "Tensor(a!)? codes, Tensor(b!)? scales, Tensor(c!)? codes_t, Tensor(d!)? scales_t, "
    "Tensor? source_scale_inv=None, Tensor? tensor_amax=None, Tensor? seeds=None, "
    "Tensor? skip=None, int height=1, float least_amax=0.",
)

mx_dequantize = _define(
    "mx_dequantize",
    "Tensor codes, Tensor scales, str element, str scale, int block, str layout, SymInt length, "
    "ScalarType dtype, Tensor? overall=None, bool zero_is_zero=False, int height=1, "
    "str overall_is='amax'",
    lambda codes, *args: codes.new_empty((*codes.shape[:-1], args[5]), dtype=args[6]),
)

mx_decode_scales = _define(
    "mx_decode_scales",
    "Tensor scales, str scale, bool zero_is_zero",
    lambda scales, *_: scales.new_empty(scales.shape, dtype=torch.float32),
)

# The same codes, taking another number of bits each.
mx_repack = _define(
    "mx_repack",
    "Tensor codes, int input_bits, int output_bits",
    lambda codes, old, new: codes.new_empty(
        (*codes.shape[:-1], codes.shape[-1] * new // old), dtype=torch.uint8
    ),
)

# input @ codes.mT in float32. With offsets, the rows up to each meet the next matrix of a stack.
# Without an input, each row of the codes meets itself.
few_rows_matmul = _define(
    "few_rows_matmul",
    "Tensor? input, Tensor codes, Tensor? scales, str element, str scale, int block, str layout, "
    "int height, Tensor? offsets",
    lambda input, codes, *_: codes.new_empty(
        (1 if input is None else input.shape[0], codes.shape[-2]), dtype=torch.float32
    ),
)

# For each seed, `states` holds a weight's values, scale_inv and amax, and the values and scales of
# each moment. `gradients` holds values, scales and a multiplier. All have the same formats.
adam_step = _define(
    "adam_step",
    "Tensor(a!)?[] states, Tensor?[] gradients, int[] seeds, int step, float lr, float beta1, "
    "float beta2, float eps, float weight_decay, bool decoupled, bool maximize",
)
