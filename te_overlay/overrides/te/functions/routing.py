"""Gives each call to TE where `abilities` says that TE can run it, and otherwise to us."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, cast

import torch
from torch import Tensor

from te_overlay import emulation, hardware
from te_overlay.overrides.patching.patch import Function, NotApplicable
from te_overlay.overrides.te.functions import abilities, experts, gemms, layouts, quantization
from te_overlay.overrides.te.functions.abilities import Cast, Product
from te_overlay.overrides.te.functions.objects import (
    Operand,
    Quantizer,
    is_delayed,
    kind_of,
    kind_of_class,
    matrix_shape,
)
from te_overlay.scaling.operands import is_scaling_tensor, real_values
from te_overlay.tensor import QuantizedTensor

_NO_CPU = "TE has no CPU kernels"
_GATHERED_BLOCKS = {"mxfp8": 32, "nvfp4": 16, "fp8_blocks": 128}

# A tensor's device, its class, the shape of a buffer, and whether that is the column-wise one.
_Summary = tuple[int, type, torch.Size, bool]


def emulated(name: str, ours: Function) -> Callable[[str, tuple, dict], object]:
    """As TE's kernels do, ours take no part in autograd, its version counts, or autocast."""

    @torch._disable_dynamo
    def run(reason: str, args: tuple, kwargs: dict) -> object:
        if reason:
            emulation.announce(f"TE's {name}", reason)
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            return ours(*args, **kwargs)

    return run


def on_cpu(name: str, ours: Function) -> Function:
    run = emulated(name, ours)
    return lambda *args, **kwargs: run(_NO_CPU, args, kwargs)


def capability_of(index: int) -> abilities.Capability:
    return hardware.capability(torch.device("cuda", index)) if index >= 0 else (0, 0)


# These are asked at every call, so they take what is quickest to read.


@functools.lru_cache(1 << 12)
def _cast_refusal(
    index: int, cls: type, shape: torch.Size, has_hadamard_of: torch.dtype | bool = False,
    is_fused: bool = False,
) -> str | None:  # fmt: skip
    hadamard = (bool(has_hadamard_of), has_hadamard_of == torch.bfloat16)
    call = Cast(kind_of_class(cls), *matrix_shape(shape), *hadamard, is_fused)
    return abilities.refusal(capability_of(index), call)


@functools.lru_cache(1 << 12)
def _gemm_refusal(a: _Summary, transa: bool, b: _Summary, transb: bool) -> str | None:
    """Empty if TE could, once a tensor of ours is decoded."""
    (n, k), (m, _) = _along_k(a, not transa), _along_k(b, transb)
    kinds, layout = (kind_of_class(b[1]), kind_of_class(a[1])), "NT"[transa] + "NT"[transb]
    if issubclass(a[1], QuantizedTensor) or issubclass(b[1], QuantizedTensor):
        return abilities.refusal(capability_of(a[0]), Product(("plain",) * 2, m, k, n)) or ""
    return abilities.refusal(capability_of(a[0]), Product(kinds, m, k, n, layout))


def _along_k(summary: _Summary, columnwise: bool) -> tuple[int, int]:
    """The number of rows, or of columns, and their length."""
    _, cls, shape, is_turned = summary
    kind = kind_of_class(cls)
    is_turned = is_turned and kind != "mxfp8"
    rows, length = (shape[0], shape[1:].numel()) if is_turned else matrix_shape(shape)
    length *= 2 if kind == "nvfp4" else 1
    return (rows, length) if is_turned == columnwise else (length, rows)


def _summary(x: Operand) -> _Summary:
    cls = type(x)
    if cls is Tensor:
        return x.get_device(), cls, x.shape, False  # type: ignore[union-attr]
    own = x.__dict__
    data = own.get("_data")
    if data is None and (data := own.get("_rowwise_data")) is None:
        data = own.get("_transpose")
        if data is not None or (data := own.get("_columnwise_data")) is not None:
            return data.get_device(), cls, data.shape, True
        data = cast(Tensor, x)
    return data.get_device(), cls, data.shape, False


def _why_not_cast(
    x: Tensor, quantizer: Quantizer | None, shape: torch.Size, is_fused: bool = False
) -> str | None:
    hadamard = getattr(quantizer, "with_rht", False) and x.dtype
    cls: type = type(quantizer)
    return _cast_refusal(x.get_device(), cls, shape, hadamard, is_fused)


def _readable(x: Tensor, quantizer: Quantizer | None) -> Tensor:
    """A ScalingTensor or one of ours, as TE can read it."""
    needs_bfloat16 = getattr(quantizer, "with_rht", False)
    return real_values(
        x.detach() if isinstance(x, Tensor) else x, torch.bfloat16 if needs_bfloat16 else None
    )


def _is_ours(x: object) -> bool:
    return isinstance(x, QuantizedTensor) or is_scaling_tensor(x)


def wrap_decoding(te_quantize: Function) -> Function:
    """For the releases whose tensors we do not write."""

    @functools.wraps(te_quantize)
    def quantize(tensor: Tensor, quantizer: Quantizer, *args: object, **kwargs: object) -> object:
        source = _readable(tensor, quantizer) if _is_ours(tensor) else tensor
        return te_quantize(source, quantizer, *args, **kwargs)

    return quantize


def wrap_quantize(te_quantize: Function) -> Function:
    ours = emulated("quantize", quantization.quantize)

    @functools.wraps(te_quantize)
    def quantize(
        tensor: Tensor,
        quantizer: Quantizer,
        output: Operand | None = None,
        noop: Tensor | None = None,
    ) -> object:
        if (
            type(tensor) is not Tensor
            and type(tensor) is not torch.nn.Parameter
            and _is_ours(tensor)
        ):
            return _quantize_ours(quantize, tensor, quantizer, output, noop)
        hadamard = getattr(quantizer, "with_rht", False) and tensor.dtype
        reason = _cast_refusal(tensor.get_device(), type(quantizer), tensor.shape, hadamard)
        if reason is None:
            return te_quantize(tensor, quantizer, output, noop)
        return ours(reason, (tensor, quantizer, output, noop), {})

    return quantize


def _quantize_ours(
    quantize: Function, x: Tensor, quantizer: Quantizer, output: Operand | None, noop: Tensor | None
) -> object:
    """All of its bits are quantized, and the result still shows its dtype."""
    values, dtype = _readable(x, quantizer), x.dtype if isinstance(x, Tensor) else torch.float32
    if output is None and values.dtype != dtype:
        tex = sys.modules["transformer_engine_torch"]
        create = getattr(
            tex, "create_empty_quantized_tensor", quantization.create_empty_quantized_tensor
        )
        output = create(quantizer, list(x.shape), dtype, x.device, False)
    return quantize(values, quantizer, output, noop)


def by_tensor(ours: Function) -> Callable[[Function], Function]:
    """For a function whose first argument is one of TE's tensors."""

    def wrap(te_function: Function) -> Function:
        run = emulated(ours.__name__, ours)

        @functools.wraps(te_function)
        def routed(input: Operand, *args: object, **kwargs: object) -> object:
            summary = _summary(input)
            index, cls, shape = *summary[:2], torch.Size(_along_k(summary, False))
            reason = "" if isinstance(input, QuantizedTensor) else _cast_refusal(index, cls, shape)
            if reason is None:
                return te_function(input, *args, **kwargs)
            return run(reason, (input, *args), kwargs)

        return routed

    return wrap


def wrap_create_empty(te_create: Function) -> Function:
    @functools.wraps(te_create)
    def create_empty_quantized_tensor(
        quantizer: Quantizer, shape: Sequence[int], dtype: torch.dtype, device: torch.device,
        pin_memory: bool,
    ) -> object:  # fmt: skip
        index = torch.cuda.current_device() if torch.cuda.is_available() else -1
        reason = _cast_refusal(index, type(quantizer), torch.Size(shape))
        create = te_create if reason is None else quantization.create_empty_quantized_tensor
        return create(quantizer, shape, dtype, device, pin_memory)

    return create_empty_quantized_tensor


def wrap_split_quantize(te_split: Function) -> Function:
    ours = emulated("split_quantize", experts.split_quantize)

    @functools.wraps(te_split)
    def split_quantize(
        tensor: Tensor, split_sections: Sequence[int], quantizer_list: Sequence[Quantizer],
        *args: bool, **kwargs: bool,
    ) -> object:  # fmt: skip
        tensor = _readable(tensor, None) if isinstance(tensor, QuantizedTensor) else tensor
        arguments = (tensor, split_sections, quantizer_list, *args)
        # Sizes that a power of two divides have a greatest common divisor that it divides.
        shape = torch.Size([math.gcd(*split_sections), *tensor.shape[1:]])
        reason = _why_not_cast(tensor, quantizer_list[0], shape) if quantizer_list else None
        return te_split(*arguments, **kwargs) if reason is None else ours(reason, arguments, kwargs)

    return split_quantize


def wrap_gemm(te_gemm: Function) -> Function:
    ours = emulated("GEMM", gemms.generic_gemm)

    @functools.wraps(te_gemm)
    def generic_gemm(
        A: Operand, transA: bool, B: Operand, transB: bool, *args: object, **kwargs: object
    ) -> object:
        reason = _gemm_refusal(_summary(A), transA, _summary(B), transB)
        if reason is None and len(args) > 1 and args[1] is not None:
            reason = _why_not_output(B, args[1], gemms.result_shape(A, transA, B, transB))  # type: ignore[arg-type]
        if reason is None:
            return te_gemm(A, transA, B, transB, *args, **kwargs)
        if not reason:  # Once our weight is decoded, TE can go on.
            return generic_gemm(_decoded(A), transA, _decoded(B), transB, *args, **kwargs)
        return ours(reason, (A, transA, B, transB, *args), kwargs)

    return generic_gemm


def _why_not_output(b: Operand, quantizer: Quantizer, shape: torch.Size) -> str | None:
    return _cast_refusal(_summary(b)[0], type(quantizer), shape)


def _decoded(x: Operand) -> Operand:
    return x.real_values(x.dtype) if isinstance(x, QuantizedTensor) else x


def wrap_grouped_gemm(te_gemm: Function) -> Function:
    ours = emulated("grouped GEMM", gemms.te_general_grouped_gemm)

    @functools.wraps(te_gemm)
    def te_general_grouped_gemm(
        A: Sequence[Operand], transa: bool, B: Sequence[Operand], transb: bool, *args: object
    ) -> object:
        for a, b in zip(A, B, strict=True):
            reason = _gemm_refusal(_summary(a), transa, _summary(b), transb)
            if reason:
                return ours(reason, (A, transa, B, transb, *args), {})
            if reason is not None:
                return te_general_grouped_gemm(
                    [*map(_decoded, A)], transa, [*map(_decoded, B)], transb, *args
                )
        return te_gemm(A, transa, B, transb, *args)

    return te_general_grouped_gemm


def wrap_gather(te_gather: Function) -> Function:
    """TE joins the ranks' blocks as they are, which is right only for whole ones."""

    @functools.wraps(te_gather)
    def gather_along_first_dim(inp: Operand, *args: object, **kwargs: object) -> object:
        kind = kind_of(inp)
        if step := _GATHERED_BLOCKS.get(kind):
            rows, length = matrix_shape(layouts.shape_of(layouts.as_stored(inp)))
            if rows % step or length % step:
                inp = quantization.values_of(inp)  # TE gathers this, and then quantizes.
        return te_gather(inp, *args, **kwargs)

    return gather_along_first_dim


def then_cast(
    name: str, ours: Function, input_at: int, quantizer_at: int, halves: bool = False,
    result_at: int | None = None, output_at: int | None = None,
) -> Callable[[Function], Function]:  # fmt: skip
    """For a function that quantizes its result. Where TE lacks only the cast, it does the rest."""

    def wrap(te_function: Function) -> Function:
        run, names = emulated(name, ours), list(inspect.signature(ours).parameters)

        @functools.wraps(te_function)
        def routed(*args: Tensor, **kwargs: Tensor) -> object:
            while len(args) <= quantizer_at:
                if names[len(args)] not in kwargs:
                    return te_function(*args, **kwargs)  # It says what is missing.
                args = (*args, kwargs.pop(names[len(args)]))
            x, quantizer = args[input_at], args[quantizer_at]
            if type(x) is not Tensor and isinstance(x, QuantizedTensor):
                return routed(*map(_decoded, args), **kwargs)  # type: ignore[arg-type]
            if not x.is_cuda:
                return run(_NO_CPU, args, kwargs)
            if quantizer is None:
                return te_function(*args, **kwargs)
            shape = torch.Size([*x.shape[:-1], x.shape[-1] // 2]) if halves else x.shape
            # Only the bias gradients are fused with a transpose that needs whole tiles.
            if _why_not_cast(x, quantizer, shape, result_at == 1) is None:  # type: ignore[arg-type]
                return te_function(*args, **kwargs)
            return in_two_steps([*args], kwargs)

        def in_two_steps(args: list, kwargs: dict) -> object:
            quantizer, args[quantizer_at], output = args[quantizer_at], None, None
            if is_delayed(quantizer):  # It is cast from float32, which TE would not hand over.
                return run("", (*args[:quantizer_at], quantizer, *args[quantizer_at + 1 :]), kwargs)
            if output_at is not None:
                output, args[output_at] = args[output_at], None
            results, quantize = (
                te_function(*args, **kwargs),
                sys.modules["transformer_engine_torch"].quantize,
            )
            if result_at is None or not isinstance(results, list | tuple):
                return quantize(results, quantizer, output)
            quantized = quantize(results[result_at], quantizer, output)
            return type(results)([*results[:result_at], quantized, *results[result_at + 1 :]])

        return routed

    return wrap


def lacking(te_function: Function) -> Function:
    """For a function that only TE has. Without our check it could crash the process."""
    has_gpu = torch.cuda.device_count() > 0
    if has_gpu and "quantizer" not in (te_function.__doc__ or ""):
        raise NotApplicable("this machine has a GPU")

    def refuse(reason: str) -> NoReturn:
        name = f"{te_function.__module__}.{te_function.__name__}"
        raise NotImplementedError(f"te_overlay does not supply {name}, and {reason}")

    @functools.wraps(te_function)
    def checked(*args: Operand, **kwargs: Operand) -> object:
        index = torch.cuda.current_device() if has_gpu else refuse(_NO_CPU)
        for each in (*args, *kwargs.values()):
            if kind_of(each) not in ("plain", "other") and (
                reason := _cast_refusal(index, type(each), torch.Size([0, 0]))
            ):
                refuse(reason)
        return te_function(*args, **kwargs)

    return checked
