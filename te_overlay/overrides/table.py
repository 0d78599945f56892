"""Every name of TE's that the overlay changes or adds. Install, status and undo all read this."""

from functools import partial
from typing import Any

from te_overlay.overrides.modules import cpu_layers, gates, without_gpu
from te_overlay.overrides.modules import routing as module_routing
from te_overlay.overrides.patch import Patch
from te_overlay.overrides.te1 import compiled, gemm_routing, gemms, routing, wrappers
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
        wrap={1: partial(gemm_routing.route if "gemm" in name else routing.route, ours=function)},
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


def _in_every_release(reason: str, *rows: tuple[str, str, Any]) -> tuple[Patch, ...]:
    return tuple(
        Patch(
            "|".join(f"{TE_PYTORCH}.{place}" for place in places.split("|")),
            name,
            reason,
            {1: wrap, 2: wrap},
        )
        for places, name, wrap in rows
    )


_STATE, _BASE = "quantization|fp8", "TransformerEngineBaseModule"

_MODULE_PATCHES = (
    *_in_every_release(
        "takes any shape, device and recipe, and ScalingTensors",
        ("module.linear", "Linear.forward", module_routing.wrap_forward),
        ("module.layernorm_linear", "LayerNormLinear.forward", module_routing.wrap_forward),
        ("module.layernorm_mlp", "LayerNormMLP.forward", module_routing.wrap_forward),
    ),
    *_in_every_release(
        "lets in the recipes that are emulated",
        (_STATE, "check_recipe_support", gates.wrap_check_recipe_support),
        (_STATE, "FP8GlobalStateManager.autocast_enter", gates.wrap_autocast_enter),
        (_STATE, "FP8GlobalStateManager.fp8_autocast_enter", gates.wrap_autocast_enter),
    ),
    *_in_every_release(
        "keeps other modules out of emulated recipes",
        ("module.base", f"{_BASE}.prepare_forward", gates.wrap_prepare_forward),
        ("ops.fuser", "OperationFuser.__call__", gates.wrap_fuser_call),
    ),
    *_in_every_release(
        "takes CPU tensors",
        ("module.layernorm", "LayerNorm.forward", cpu_layers.wrap_norm),
        ("module.rmsnorm", "RMSNorm.forward", cpu_layers.wrap_norm),
        ("attention", "DotProductAttention.forward", cpu_layers.wrap_attention),
        ("attention.rope|attention", "apply_rotary_pos_emb", cpu_layers.wrap_rotary_embedding),
    ),
    *_in_every_release(
        _NO_GPU := "works on a machine with no GPU",
        ("utils", "get_device_compute_capability", without_gpu.wrap_returning((0, 0))),
        ("distributed", "_get_cuda_rng_state", without_gpu.wrap_returning(None)),
        ("distributed", "_set_cuda_rng_state", without_gpu.wrap_returning(None)),
        (_STATE, "FP8GlobalStateManager.fp8_graph_capturing", without_gpu.wrap_returning(False)),
        ("module.base", f"{_BASE}.__init__", without_gpu.wrap_skipping_cuda_calls),
        ("module.base", f"{_BASE}.get_extra_state", without_gpu.wrap_skipping_cuda_calls),
        ("module.base", f"{_BASE}.set_extra_state", without_gpu.wrap_skipping_cuda_calls),
        ("module.base", f"{_BASE}.init_fp8_meta_tensors", without_gpu.wrap_init_meta_tensors),
    ),
    Patch(
        TEX,
        "fused_amax_and_scale_update_after_reduction",
        _NO_GPU,
        dict.fromkeys((1, 2), without_gpu.wrap_scale_update),
    ),
)

PATCHES = _TE1_PATCHES + _TE2_PATCHES + _MODULE_PATCHES
