"""Every name of TE's that the overlay changes or adds. Install, status and undo all read this."""

from functools import partial
from typing import Any

from te_overlay.overrides.patch import Patch
from te_overlay.overrides.te1 import compiled, gemms, routing, wrappers
from te_overlay.overrides.te2 import quantizers

TE = "transformer_engine"
TE_PYTORCH = "transformer_engine.pytorch"
CPP_EXTENSIONS = "transformer_engine.pytorch.cpp_extensions"
MXFP8_TENSOR = "transformer_engine.pytorch.tensor.mxfp8_tensor"
TEX = "transformer_engine_torch"
OLD_TEX = "transformer_engine_extensions"  # TEX's name until TE 1.7

_COMPILED = (
    compiled.fused_cast_transpose,
    compiled.fused_cast_transpose_noop,
    compiled.fused_cast_transpose_bgrad,
    compiled.fused_multi_cast_transpose,
    compiled.fused_multi_cast_transpose_alloc,
    compiled.cast_to_fp8,
    compiled.cast_to_fp8_noalloc,
    compiled.cast_from_fp8,
    compiled.fp8_transpose,
    compiled.fp8_transpose_noalloc,
    compiled.fp8_transpose_noalloc_noop,
    gemms.te_gemm,
)
_WRAPPERS = (
    wrappers.cast_to_fp8,
    wrappers.cast_from_fp8,
    wrappers.fp8_cast_transpose_fused,
    wrappers.fp8_cast_transpose_bgrad_fused,
    wrappers.fp8_multi_cast_transpose_fused,
    gemms.fp8_gemm,
)


def _by_name(functions: tuple[Any, ...]) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


# cpp_extensions star-imports the compiled module, and then shadows some of its names.
TE1_FUNCTIONS = {TEX: _by_name(_COMPILED), CPP_EXTENSIONS: _by_name(_COMPILED + _WRAPPERS)}


_TE1_PATCHES = tuple(
    Patch(
        module,
        name,
        "takes ScalingTensors, MXTensors, CPU tensors and any shape",
        wrap={1: partial(gemms.route if "gemm" in name else routing.route, ours=function)},
        supply=function,
    )
    for module, functions in TE1_FUNCTIONS.items()
    for name, function in functions.items()
)

_NO_MX_HARDWARE = "runs MXFP8 before Blackwell and on the CPU"
_SINCE_2_12 = "swizzle_scales_for_gemm_"

_TE2_PATCHES = (
    Patch(TEX, "quantize", "takes ScalingTensors and MXTensors", {2: quantizers.wrap_quantize}),
    *(
        Patch(module, name, _NO_MX_HARDWARE, {2: wrap}, requires=_SINCE_2_12)
        for module, name, wrap in (
            (MXFP8_TENSOR, "MXFP8Tensor.__new__", quantizers.wrap_new),
            (TEX, "dequantize", quantizers.wrap_dequantize),
            (TEX, "swizzle_scales_for_gemm_", quantizers.wrap_swizzle),
            (MXFP8_TENSOR, "MXFP8Tensor.dequantize", quantizers.wrap_dequantize_method),
            (MXFP8_TENSOR, "MXFP8TensorStorage.dequantize", quantizers.wrap_dequantize_method),
        )
    ),
)

PATCHES = _TE1_PATCHES + _TE2_PATCHES
