"""The other functions that TE 1.x's modules call, in its forms, over the ones that TE 2 gets."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from te_overlay import hardware
from te_overlay.overrides.patching.patch import Function, Patch
from te_overlay.overrides.te import without_gpu
from te_overlay.overrides.te.functions import activations, norms, optimizers, rope, routing
from te_overlay.overrides.te.functions.table import by_name, cpu_patches
from te_overlay.overrides.te.te1 import casting, compiled, gemms
from te_overlay.overrides.te.te1.routing import is_ragged
from te_overlay.overrides.te.types import CPP_EXTENSIONS, TEX, AnyDType, format_of_te
from te_overlay.scaling.operands import real_values
from te_overlay.tensor import QuantizedTensor


def _dtype(number: int) -> AnyDType:
    return sys.modules[TEX].DType(number)


def _finished(
    values: Tensor, otype: AnyDType, scaling: Sequence[Tensor], offsets: Sequence[int],
    output: Tensor | None = None,
) -> Tensor:  # fmt: skip
    target = format_of_te(otype)
    if target.bits > 8:
        return values.to(target.dtype) if output is None else output.copy_(values)
    output = torch.empty_like(values, dtype=torch.uint8) if output is None else output
    casting.cast(values, otype, casting.Slots(*scaling, *offsets), output)  # type: ignore[arg-type]
    return output


def _norms(
    name: str, compute: Callable[..., tuple[Tensor, ...]], count: int
) -> dict[str, Function]:
    """`count` arguments, from the input up to `eps`, come first."""

    def plain(*args: Tensor) -> list[Tensor]:
        result, *statistics = compute(*args[:count], args[-1])
        return [result.to(args[0].dtype), *statistics]

    def plain_into(*args: Tensor) -> list[Tensor]:
        result, *statistics = compute(*args[: count - 1], args[count], args[-1])
        return [args[count - 1].copy_(result), *statistics]

    def fp8_into(
        *args: Tensor, scale_offset: int = 0, amax_offset: int = 0, scale_inv_offset: int = 0
    ) -> list[Tensor]:
        scale, output, amax, scale_inv, otype, _, zero_centered, *offsets = args[count:]
        result, *statistics = compute(*args[:count], zero_centered)
        places = offsets or (scale_offset, amax_offset, scale_inv_offset)
        return [_finished(result, otype, (scale, amax, scale_inv), places, output), *statistics]  # type: ignore[arg-type]

    def fp8(*args: Tensor, **offsets: int) -> list[Tensor]:
        return fp8_into(*args[: count + 1], None, *args[count + 1 :], **offsets)  # type: ignore[arg-type]

    def fp8_inference(*args: Tensor) -> Tensor:
        *first, index, otype, margin, zero_centered = args
        return fp8(*first, _dtype(int(otype)), margin, zero_centered, *[index] * 3)[0]  # type: ignore[arg-type]

    return {
        f"{name}_fwd": plain, f"{name}_fwd_noalloc": plain_into, f"{name}_fwd_fp8": fp8,
        f"{name}_fwd_fp8_noalloc": fp8_into, f"{name}_fwd_fp8_inf_ts": fp8_inference,
        f"{name}_fwd_inf_ts": lambda *args: plain(*args)[0],
    }  # fmt: skip


def _activation(name: str) -> dict[str, Function]:
    curve = activations.ACTIVATIONS[name]()

    def forward(
        x: Tensor, scale: Tensor, amax: Tensor, scale_inv: Tensor, index: int, otype: int
    ) -> Tensor:
        result = curve.apply(x.float()).flatten(0, -2)
        return _finished(result, _dtype(otype), (scale, amax, scale_inv), [index] * 3)

    def backward(grad: Tensor, x: Tensor, otype: AnyDType) -> Tensor:
        return curve.backward(grad.float().flatten(0, -2), x.float().flatten(0, -2)).to(
            format_of_te(otype).dtype
        )

    return {f"{name}_ts": forward, f"d{name}": backward}


def fused_cast_transpose_bgrad_dgelu(
    grad_output: Tensor, gelu_input: Tensor, *args: Tensor, **offsets: int
) -> list[Tensor]:
    gradient = activations.ACTIVATIONS["gelu"]().backward(grad_output.float(), gelu_input.float())
    cast: Callable[..., Sequence] = compiled.fused_cast_transpose_bgrad
    bias_gradient, *codes = cast(gradient, *args, **offsets)
    return [bias_gradient.to(grad_output.dtype), *codes]


def fused_fp8_transpose_bgrad(
    grad_output: Tensor, scale: Tensor, amax: Tensor, scale_inv: Tensor, otype: AnyDType,
    grad_bias_type: AnyDType, scale_offset: int = 0, amax_offset: int = 0,
    scale_inv_offset: int = 0,
) -> list[Tensor]:  # fmt: skip
    values = compiled.cast_from_fp8(grad_output, scale_inv, otype, torch.float32, scale_inv_offset)
    return [
        values.sum(0).to(format_of_te(grad_bias_type).dtype),
        compiled.fp8_transpose(grad_output, otype),
    ]


def cast_from_fp8_ts(
    codes: Tensor, scale_inv: Tensor, index: int, itype: int, otype: int
) -> Tensor:
    return compiled.cast_from_fp8(codes, scale_inv, _dtype(itype), _dtype(otype), index)


def te_gemm_ts(*args: Tensor) -> Tensor:
    """Each operand has the index of its scale too, and types are numbers."""
    listed: list[object] = [*args]
    for place in (3, 8, 12, 15):
        listed[place] = _dtype(int(args[place]))
    for place in (6, 1):
        scale_inv, index = args[place], listed.pop(place + 1)
        listed[place] = scale_inv[index] if scale_inv.numel() else scale_inv  # type: ignore[index]
    gemms.te_gemm(*listed)  # type: ignore[arg-type]
    return args[10]


def te_grouped_gemm_ts(
    A: list[Tensor], _a_scales: Tensor, _a_offset: int, A_type: int, transa: int, B: list[Tensor],
    _b_scales: Tensor, _b_offset: int, B_type: int, transb: int, D: list[Tensor], _d_offset: int,
    none: Tensor, D_type: int, _amax: Tensor, bias: list[Tensor], bias_type: int,
    pre_gelu_out: list[Tensor], grad: int, workspace: list[Tensor], *rest: int,
) -> list[Tensor]:  # fmt: skip
    """Only unquantized operands come this way."""
    for a, b, d, own_bias, pre_gelu in zip(A, B, D, bias, pre_gelu_out, strict=True):
        te_gemm_ts(
            a, none, 0, A_type, transa, b, none, 0, B_type, transb, d, none, D_type, none,  # type: ignore[arg-type]
            own_bias, bias_type, pre_gelu, grad, workspace[0], *rest,  # type: ignore[arg-type]
        )  # fmt: skip
    return D


def wrap_fp8_grouped_gemm(te_gemm: Function) -> Function:
    """Where TE cannot run all groups, each is routed by itself."""
    signature = inspect.signature(te_gemm)

    @functools.wraps(te_gemm)
    def fp8_grouped_gemm(*args: object, **kwargs: object) -> object:
        given = signature.bind(*args, **kwargs).arguments
        A, B, out = given["A"], given["B"], given["out"]
        fits = not any(x.shape[0] % 8 or x.shape[1] % 16 for x in (*A, *B))
        if fits and hardware.FP8 in hardware.gemms_on(A[0].device):
            return te_gemm(*args, **kwargs)
        scales, shared = (
            given["A_scale_inv"],
            (
                "gelu",
                "accumulate",
                "use_bias",
                "use_split_accumulator",
                "fp8_meta_tensor",
                "D_dtype",
            ),
        )
        outputs = out if len(out) == len(A) else out[0].split(given["m_splits"])
        gelu_inputs, first_out = [], given.get("out_offset")
        for index, (a, b, output) in enumerate(zip(A, B, outputs, strict=True)):
            a_slot = (
                (scales[0], given["A_fp8_tensor_offset"] + index)
                if len(scales) == 1
                else (scales[index], 0)
            )
            _, gelu_input = sys.modules[CPP_EXTENSIONS].fp8_gemm(
                a, *a_slot, given["A_dtype"], b, given["B_scale_inv"],
                given["B_fp8_tensor_offset"] + index, given["B_dtype"],
                given["out_dtype"], given["workspaces"][0], out=output,
                out_index=first_out if first_out is None else first_out + index,
                bias=given["bias"][index] if given.get("use_bias") else None,
                **{name: given[name] for name in shared if name in given},
            )  # fmt: skip
            gelu_inputs.append(gelu_input)
        return out, gelu_inputs

    return fp8_grouped_gemm


def _wrap_decoding(te_gemm: Function) -> Function:
    """An unquantized GEMM gets a converted weight as it is."""

    def decoded(x: object) -> object:
        return real_values(x.detach(), x.dtype) if isinstance(x, QuantizedTensor) else x

    @functools.wraps(te_gemm)
    def gemm(A: object, *args: object, **kwargs: object) -> object:
        return te_gemm(
            [*map(decoded, A)] if isinstance(A, list | tuple) else decoded(A), *args, **kwargs
        )

    return gemm


def _unless_ragged(ours: Function) -> Callable[[Function], Function]:
    def wrap(te_function: Function) -> Function:
        @functools.wraps(te_function)
        def routed(grad_output: Tensor, *args: object, **kwargs: object) -> object:
            fits = grad_output.is_cuda and not is_ragged(grad_output)
            return (te_function if fits else ours)(grad_output, *args, **kwargs)

        return routed

    return wrap


def _update_scales(
    reduced: Tensor,
    histories: list[Tensor],
    scales: list[Tensor],
    inverses: list[Tensor],
    *rest: object,
) -> None:
    optimizers.update_delayed_scales(reduced, histories, scales, *rest)  # type: ignore[arg-type]
    for scale, inverse in zip(scales, inverses, strict=True):
        torch.reciprocal(scale, out=inverse)


def _rope(is_backward: bool) -> dict[str, Function]:
    def padded_batch(x: Tensor, freqs: Tensor, transposes_memory: bool) -> Tensor:
        result = rope.fused_rope(x, freqs, None, "NVTE_SBHD", False, None, 1, 0, is_backward)
        return result.transpose(0, 1).contiguous().transpose(0, 1) if transposes_memory else result

    def packed(x: Tensor, cu_seqlens: Tensor, freqs: Tensor, cp_size: int, cp_rank: int) -> Tensor:
        return rope.fused_rope(
            x, freqs, None, "NVTE_THD", False, cu_seqlens, cp_size, cp_rank, is_backward
        )

    direction = "backward" if is_backward else "forward"
    return {f"fused_rope_{direction}": padded_batch, f"fused_rope_thd_{direction}": packed}


_ON_CPU: dict[str, Function] = {
    **_norms("layernorm", norms.layer_norm, 4),
    **_norms("rmsnorm", norms.rms_norm, 3),
    **{
        key: function
        for name in ("gelu", "relu", "qgelu", "srelu", "geglu", "reglu", "swiglu")
        for key, function in _activation(name).items()
    },
    **_rope(False),
    **_rope(True),
    **by_name(cast_from_fp8_ts, te_gemm_ts, te_grouped_gemm_ts),
    "fused_amax_and_scale_update_after_reduction": _update_scales,
}


class _CpuKernels:
    """Some functions are torch operators, whose names end in _ts."""

    def __init__(self, tex: ModuleType) -> None:
        without_gpu.require_no_gpu()
        self.library = torch.library.Library("tex_ts", "IMPL")
        for name, ours in _ON_CPU.items():
            if name.endswith("_ts"):
                self.library.impl(name, routing.on_cpu(name, ours), "CPU")
                self.library.impl(name, torch.library.fallthrough_kernel, "AutogradCPU")

    def is_intact(self) -> bool:
        return True

    def undo(self) -> None:
        self.library._destroy()


PATCHES = [
    *cpu_patches(TEX, {name: ours for name, ours in _ON_CPU.items() if not name.endswith("_ts")}),
    Patch(TEX, "tex_ts", change=_CpuKernels),
    Patch(CPP_EXTENSIONS, "gemm", _wrap_decoding),
    Patch(CPP_EXTENSIONS, "grouped_gemm", _wrap_decoding),
    Patch(CPP_EXTENSIONS, "fp8_grouped_gemm", wrap_fp8_grouped_gemm),
    *(
        Patch(TEX, ours.__name__, _unless_ragged(ours))
        for ours in (fused_cast_transpose_bgrad_dgelu, fused_fp8_transpose_bgrad)
    ),
]
