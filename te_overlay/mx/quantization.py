"""From tensors and ScalingTensors to MX tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from te_overlay.kernels import ops
from te_overlay.mx import block_format
from te_overlay.mx.block_format import Block, Element, Options
from te_overlay.mx.tensor import MXTensor, attached
from te_overlay.scaling.operands import AnyTensor, as_tensor
from te_overlay.tensor import Spec, packed_of, quantizing
from te_overlay.tensor.quantizing import Device
from te_overlay.tensor.tracing import traced_whole

if TYPE_CHECKING:
    from typing_extensions import Unpack


def quantize(
    x: AnyTensor,
    element: Element,
    *,
    block: Block | None = None,
    scale: str | None = None,
    axis: int | None = None,
    rounding: str | None = None,
    layout: str = "plain",
    two_level: bool | None = None,
    square: bool | None = None,
    power_of_two: bool | None = None,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
) -> MXTensor:
    """Quantizes a tensor in blocks. Gradients pass straight through.

    Options that are None come from `element`. For a plain name, they are `block=32`, `scale="e8m0"`
    and `rounding="rceil"`.

    Args:
        x: float32, float16 or bfloat16, or a ScalingTensor or MXTensor, of any shape and strides.
        element: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "nvfp4", or a BlockFormat.
        block: A length, or a pair for the last two axes.
        scale: "e8m0", "e4m3", "e5m3" or "float32".
        rounding: How a one-byte scale is rounded: "rceil", "floor" or "nearest".
        two_level: Adds a float32 scale for the whole tensor.
        square: Makes `block=n` mean `(n, n)`.
        power_of_two: Rounds float32 scales up to powers of two.
        axis: The axis that blocks run along, by default the last.
        layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.
        stochastic: Rounds the elements at random.
        generator: The source of that noise, by default torch's own.

    Returns:
        An MXTensor of the same shape and dtype.

    Raises:
        ValueError: An option is unknown or does not go with the others, or a block's side exceeds
            both 65536 and its axis.
        TypeError: `x` is of another type.
        IndexError: `x` has no such axis.
    """
    x = x if isinstance(x, Tensor) else as_tensor(x)
    if block is scale is rounding is two_level is square is power_of_two is None:
        format = block_format.resolve(element)
    else:
        format = block_format.resolve(element, {
            "block": block, "scale": scale, "rounding": rounding, "two_level": two_level,
            "square": square, "power_of_two": power_of_two,
        })  # fmt: skip
    seeds = random_seeds(x, stochastic, generator) if stochastic or generator else None
    return _quantize(x, format.spec(x.ndim, axis, layout), seeds)


def quantize_both(
    x: AnyTensor,
    element: Element,
    *,
    layout: str = "plain",
    stochastic: bool = False,
    generator: torch.Generator | None = None,
    **options: "Unpack[Options]",
) -> tuple[MXTensor, MXTensor]:
    """Quantizes along the last axis and along the one before it, from one read of the input.

    A block of `(1, n)` or `(n, 1)` means `n`, along each of the two axes.

    Args:
        x: float32, float16 or bfloat16, or a ScalingTensor or MXTensor, of any shape and strides.
        element: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "nvfp4", or a BlockFormat.
        layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.
        stochastic: Rounds the elements at random.
        generator: The source of that noise, by default torch's own.
        **options: `block`, `scale`, `rounding`, `two_level`, `square` and `power_of_two`, as in
            `quantize`.

    Returns:
        The two MXTensors, in that order.

    Raises:
        ValueError: As in `quantize`.
        TypeError: As in `quantize`.
        IndexError: `x` has fewer than two axes.
    """
    x = as_tensor(x)
    spec = block_format.resolve(element, options).spec(x.ndim, -1, layout)
    if x.ndim < 2:
        raise IndexError(f"a tensor with {x.ndim} axes has no axis -2 to make blocks along")
    if spec.block == 1:
        spec = spec._replace(block=spec.height, height=1)
    return _quantize_both(x, spec, random_seeds(x, stochastic, generator))


def quantize_into(x: AnyTensor, *outputs: MXTensor, skip: Tensor | None = None) -> None:
    """Fills existing MXTensors, each in its own format, axis and layout.

    Args:
        x: float32, float16 or bfloat16, or a ScalingTensor or MXTensor, of any shape and strides.
        *outputs: MXTensors of the same shape, on the same device.
        skip: One float32 on that device. 1.0 leaves the outputs as they are, and the host never
            reads it.

    Raises:
        TypeError: An output is no MXTensor.
        ValueError: Its shape or device differs.
        RuntimeError: It is a view that shares its scales with the rest of a tensor.
    """
    x = as_tensor(x)
    for output in outputs:
        if not isinstance(output, MXTensor):
            raise TypeError(f"an output must be an MXTensor, not {type(output).__name__}")
        if output.shape != x.shape or output.device != x.device:
            raise ValueError(
                f"cannot quantize a tensor of shape {tuple(x.shape)} on {x.device} into {output}"
            )
    _quantize_into(x, list(outputs), skip)


def empty(
    shape: Sequence[int],
    element: Element,
    *,
    axis: int | None = None,
    layout: str = "plain",
    device: Device = None,
    dtype: torch.dtype = torch.float32,
    **options: "Unpack[Options]",
) -> MXTensor:
    """Allocates an MXTensor, for `quantize_into`, `copy_` or one of TE's casts to fill.

    Args:
        shape: Of the values.
        element: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "nvfp4", or a BlockFormat.
        axis: The axis that blocks run along, by default the last.
        layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.
        device: By default torch's.
        dtype: The dtype that it shows to torch.
        **options: `block`, `scale`, `rounding`, `two_level`, `square` and `power_of_two`, as in
            `quantize`.

    Returns:
        An uninitialised MXTensor.

    Raises:
        ValueError: As in `quantize`.
        IndexError: `shape` has no such axis.
    """
    spec = block_format.resolve(element, options).spec(len(shape), axis, layout)
    return _empty(list(shape), spec, None if device is None else torch.device(device), dtype)


def nbytes(
    shape: Sequence[int],
    element: Element,
    *,
    axis: int | None = None,
    layout: str = "plain",
    **options: "Unpack[Options]",
) -> int:
    """Gives the size of an MXTensor without making one.

    Args:
        shape: Of the values.
        element: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "nvfp4", or a BlockFormat.
        axis: The axis that blocks run along, by default the last.
        layout: Of the scales: "plain", "nvidia", "gfx950", or a registered one.
        **options: `block`, `scale`, `rounding`, `two_level`, `square` and `power_of_two`, as in
            `quantize`.

    Returns:
        The bytes of its codes and scales, with their padding.

    Raises:
        ValueError: As in `quantize`.
        IndexError: `shape` has no such axis.
    """
    return empty(shape, element, axis=axis, layout=layout, device="meta", **options).nbytes


def decode_scales(scales: Tensor, scale: str = "e8m0", *, zero_is_zero: bool = False) -> Tensor:
    """Decodes one-byte scales.

    Args:
        scales: Their bytes.
        scale: "e8m0", "e4m3" or "e5m3".
        zero_is_zero: Reads E8M0's byte 0 as zero, as AMD does, and not as 2^-127.

    Returns:
        A float32 tensor of the same shape.

    Raises:
        ValueError: `scale` is another type.
        TypeError: `scales` does not hold it.
    """
    return ops.mx_decode_scales(scales, block_format.scale_name(scale), zero_is_zero)


def random_seeds(
    like: Tensor, stochastic: bool, generator: torch.Generator | None = None, count: int = 2
) -> Tensor | None:
    if not stochastic:
        if generator is not None:
            raise ValueError("a generator is only used with stochastic=True")
        return None
    if generator is None:
        return torch.randint(2**62, (count,), device=like.device)
    seeds = torch.randint(2**62, (count,), generator=generator, device=generator.device)
    return seeds.to(like.device)


def _detached(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


@traced_whole("quantize(Tensor x, str spec, Tensor? seeds) -> Tensor")
def _quantize(x: Tensor, spec: Spec, seeds: Tensor | None) -> MXTensor:
    options = quantizing.USUAL if seeds is None else quantizing.Options(seeds)
    return attached(quantizing.quantize(packed_of(_detached(x)), spec, options), x.dtype, x)


@traced_whole("quantize_both(Tensor x, str spec, Tensor? seeds) -> (Tensor, Tensor)")
def _quantize_both(x: Tensor, spec: Spec, seeds: Tensor | None) -> tuple[MXTensor, MXTensor]:
    rows, columns = quantizing.quantize_both(
        packed_of(_detached(x)), spec, quantizing.Options(seeds)
    )
    return attached(rows, x.dtype, x), attached(columns, x.dtype, x)


@traced_whole("quantize_into(Tensor x, Tensor(a!)[] outputs, Tensor? skip) -> ()")
def _quantize_into(x: Tensor, outputs: list[MXTensor], skip: Tensor | None) -> None:
    targets = [output.target_of_write() for output in outputs]
    for target in targets:
        target.check()
    quantizing.quantize_into(packed_of(_detached(x)), targets, skip)
    torch.autograd.graph.increment_version(outputs)


@traced_whole("empty(SymInt[] shape, str spec, Device? device, ScalarType dtype) -> Tensor")
def _empty(shape: list[int], spec: Spec, device: Device, dtype: torch.dtype) -> MXTensor:
    return MXTensor.wrap(quantizing.empty(shape, spec, device), dtype)
