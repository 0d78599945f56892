"""The operators' schemas. csrc/binding implements them, and is built when one is first called.

Formats and layouts go by name. Each argument that a call spells out costs time, so the rare ones
come last.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from te_overlay.formats import SCALE_TILES
from te_overlay.kernels import build

_library = torch.library.Library("te_overlay", "DEF")
_call_boxed = torch._C._dispatch_call_boxed


def _define(name: str, arguments: str, result: str = "()") -> Callable:
    def build_and_call(*args: object) -> object:
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if not tensors:
            raise ValueError(f"{name} was given no tensor")
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise TypeError(f"{name} takes no sparse tensor; call to_dense() first")
        for device_type in {tensor.device.type for tensor in tensors}:
            build.load(device_type)
        return operator(*args)

    def call(*args: object, **kwargs: object) -> object:
        # Looking for __torch_function__, as `operator` does, takes a third of a small call's time.
        if is_dynamo_compiling():
            return operator(*args, **kwargs)
        return _call_boxed(handle, *args, **kwargs)

    _library.define(f"{name}({arguments}) -> {result}", tags=(torch.Tag.pt2_compliant_tag,))
    # A device's compiled kernel outranks this one once it is loaded, so later calls pay no check.
    _library.impl(name, build_and_call, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator = getattr(torch.ops.te_overlay, name).default
    handle = operator._handle
    return call


def describe_results(name: str, fake: Callable[..., object]) -> None:
    """`fake` returns uninitialised results, for compilers and the meta device."""
    _library.impl(name, fake, "Meta")


def _writing(name: str, arguments: str) -> Callable[..., None]:
    def write_nothing(*args: object) -> None:
        # One meta tensor sends the whole call here.
        first = next(each for each in tree_leaves(args) if isinstance(each, Tensor))
        if not first.is_meta:
            raise ValueError(f"{name} runs on {first.device}, but was given a meta tensor")

    call = _define(name, arguments)
    describe_results(name, write_nothing)
    return call


def _returning(name: str, arguments: str, fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    call = _define(name, arguments, "Tensor")
    describe_results(name, fake)
    return call


# output = transposed.t() = input * scale, in the target format.
# Raises amax to the input's, and sets scale_inv to 1 / scale. A skip flag of 1.0 does nothing.
cast = _writing(
    "cast",
    "Tensor input, str target, Tensor(a!)? output, Tensor(b!)? transposed, "
    "Tensor? scale, Tensor(c!)? amax, Tensor(d!)? scale_inv, int scale_index=0, int amax_index=0, "
    "int scale_inv_index=0, Tensor? skip=None, bool amax_keeps_nan=False",
)

# The same, for input * source_scale_inv, with the largest power of two that fits as the scale.
# A correct source_amax saves a pass over the input. A wrong one does not change the result.
cast_dynamic = _writing(
    "cast_dynamic",
    "Tensor input, str source, str target, Tensor(a!)? output, Tensor(b!)? transposed, "
    "Tensor? source_scale_inv, Tensor? source_amax, Tensor(c!)? scale, Tensor(d!)? amax, "
    "Tensor(e!) scale_inv, bool accumulate_amax=False, int amax_index=0, int scale_inv_index=0, "
    "Tensor? skip=None",
)

# The same into new tensors: scale_inv, the codes, and if asked their transpose.
to_fp8: Callable[..., list[Tensor]] = _define(
    "to_fp8",
    "Tensor input, str source, str target, Tensor? source_scale_inv=None, "
    "Tensor? source_amax=None, bool transposes=False",
    "Tensor[]",
)
describe_results(
    "to_fp8",
    lambda input, *args: [
        input.new_empty(1, dtype=torch.float32),
        input.new_empty(input.shape, dtype=torch.uint8),
        *([input.new_empty(input.shape[::-1], dtype=torch.uint8)] if args[4:] == (True,) else []),
    ],
)

# `cast` for each input, with three of the indices each. An empty list stands for None. All are
# checked before any runs, and contiguous matrices of one dtype share a launch.
cast_many = _writing(
    "cast_many",
    "Tensor[] inputs, str target, Tensor(a!)[] outputs, Tensor(b!)[] transposed, "
    "Tensor[] scales, Tensor(c!)[] amaxes, Tensor(d!)[] scale_invs, int[] indices",
)

# input * scale_inv, rounded once.
dequantize = _returning(
    "dequantize",
    "Tensor input, str source, Tensor? scale_inv, ScalarType dtype, int scale_inv_index=0",
    lambda input, source, scale_inv, dtype, *_: torch.empty_like(input, dtype=dtype),
)

# Raises amax to the input's. NaN counts, unless only finite numbers do.
measure = _writing("measure", "Tensor input, str source, Tensor(a!) amax, bool finite_only=False")

# The same in one launch, with an element of amaxes for each input.
measure_many = _writing(
    "measure_many", "Tensor[] inputs, Tensor(a!) amaxes, bool finite_only=False"
)

copy_bytes = _writing(
    "copy_bytes", "Tensor input, Tensor(a!)? output, Tensor(b!)? transposed, Tensor? skip=None"
)

# values *= scale, each rounded at random to a neighbour that the target holds, unless skip is 1.0.
round_at_random = _writing(
    "round_at_random", "Tensor(a!) values, str target, Tensor scale, Tensor seed, Tensor? skip"
)

# scale = 2^(floor(log2(limit / amax)) - margin), wherever amax is positive and finite.
update_scale = _writing("update_scale", "Tensor amax, Tensor(a!) scale, float limit, int margin")

# What takes each amax to the top of an FP8 format. It is NaN where the amax is not finite.
current_scale = _returning(
    "current_scale",
    "Tensor amax, str target, bool power_of_two",
    lambda amax, *_: amax.new_empty(amax.shape),
)


def padded_shape(shape: Sequence[int], tile: Sequence[int], columnwise: bool) -> list[int]:
    (rows, columns), (down, across) = shape, tile[::-1] if columnwise else tile
    return [(rows + down - 1) // down * down, (columns + across - 1) // across * across]


swizzle = _returning(
    "swizzle",
    "Tensor plain, str layout, bool columnwise",
    lambda plain, layout, columnwise: plain.new_empty(
        padded_shape(plain.shape, SCALE_TILES[layout], columnwise), dtype=torch.uint8
    ),
)

unswizzle = _returning(
    "unswizzle",
    "Tensor swizzled, SymInt[] shape, str layout, bool columnwise",
    lambda swizzled, shape, *_: swizzled.new_empty(shape, dtype=torch.uint8),
)

# Blocks run along the last axis for codes and scales, and along the one before it for codes_t and
# scales_t, which are stored transposed. Two seeds, one for each, turn stochastic rounding on.
# A block is `block` long, and spans `height` rows.
mx_quantize_into = _writing(
    "mx_quantize_into",
    "Tensor input, str source, str element, str scale, int block, str rounding, str layout, "
    "Tensor(a!)? codes, Tensor(b!)? scales, Tensor(c!)? codes_t, Tensor(d!)? scales_t, "
    "Tensor? source_scale_inv=None, Tensor? tensor_amax=None, Tensor? seeds=None, "
    "Tensor? skip=None, int height=1, float least_amax=0.",
)

# The same into new tensors: codes and scales along `axis`, and with `both` along the one before it
# too. They keep the input's order of axes. tensor/quantizing.py describes the results.
mx_quantize: Callable[..., list[Tensor]] = _define(
    "mx_quantize",
    "Tensor input, str source, str element, str scale='e8m0', int block=32, str rounding='rceil', "
    "str layout='plain', int axis=-1, bool both=False, int height=1, "
    "Tensor? source_scale_inv=None, Tensor? tensor_amax=None, Tensor? seeds=None, "
    "float least_amax=0.",
    "Tensor[]",
)

# `mx_quantize_into` in one launch for groups of a matrix's rows, each with its own amax and two
# seeds. Blocks are one row high. csrc/kernels.h says where each group's results lie. Scales between
# groups are not written.
mx_quantize_groups = _writing(
    "mx_quantize_groups",
    "Tensor input, int[] sizes, str source, str element, str scale, int block, str rounding, "
    "Tensor(a!)? codes, Tensor(b!)? scales, Tensor(c!)? codes_t, Tensor(d!)? scales_t, "
    "Tensor? amaxes, Tensor? seeds, float least_amax",
)

mx_dequantize = _returning(
    "mx_dequantize",
    "Tensor codes, Tensor scales, str element, str scale, int block, str layout, SymInt length, "
    "ScalarType dtype, Tensor? overall=None, bool zero_is_zero=False, int height=1, "
    "str overall_is='amax'",
    lambda codes, *args: codes.new_empty((*codes.shape[:-1], args[5]), dtype=args[6]),
)

mx_decode_scales = _returning(
    "mx_decode_scales",
    "Tensor scales, str scale, bool zero_is_zero",
    lambda scales, *_: scales.new_empty(scales.shape, dtype=torch.float32),
)

# The same codes, taking another number of bits each.
mx_repack = _returning(
    "mx_repack",
    "Tensor codes, int input_bits, int output_bits",
    lambda codes, old, new: codes.new_empty(
        (*codes.shape[:-1], codes.shape[-1] * new // old), dtype=torch.uint8
    ),
)

# input @ codes.mT * multipliers + bias, summed in float32. Zeros complete the input's rows. With
# offsets, the rows up to each meet the next matrix of a stack. Without an input, each row of the
# codes meets itself. `fits_bfloat16` is about both operands, apart from their multipliers.
decoding_matmul = _returning(
    "decoding_matmul",
    "Tensor? input, str source, Tensor codes, str element, Tensor? input_multiplier, "
    "Tensor? multiplier, Tensor? bias, ScalarType dtype, bool fits_bfloat16, Tensor? scales=None, "
    "str scale='float32', int block=16, str layout='plain', int height=1, Tensor? offsets=None",
    lambda input, _, codes, *args: codes.new_empty(
        (1 if input is None else input.shape[0], codes.shape[-2]), dtype=args[4]
    ),
)

# For each seed, `states` holds a weight's values, scale_inv and amax, and the values and scales of
# each moment. `gradients` holds values, scales and a multiplier. All have the same formats.
adam_step = _writing(
    "adam_step",
    "Tensor(a!)?[] states, Tensor?[] gradients, int[] seeds, int step, float lr, float beta1, "
    "float beta2, float eps, float weight_decay, bool decoupled, bool maximize",
)
