"""Every name of TE's that the overlay changes or adds. Install, status and undo all read this."""

from collections.abc import Callable
from functools import partial

from te_overlay.overrides.patching.patch import Function, Group, Patch
from te_overlay.overrides.te.modules import cpu_layers, gates, without_gpu
from te_overlay.overrides.te.modules import routing as module_routing
from te_overlay.overrides.te.te1 import compiled, gemm_routing, gemms, routing, wrappers
from te_overlay.overrides.te.te2 import quantizers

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


def _by_name(functions: tuple[Function, ...]) -> dict[str, Function]:
    return {function.__name__: function for function in functions}


# cpp_extensions star-imports the compiled module, and then shadows some of its names.
TE1_FUNCTIONS = {TEX: _by_name(_COMPILED), CPP_EXTENSIONS: _by_name(_COMPILED + _WRAPPERS)}


def _te1_patches(wraps: bool) -> list[Patch]:
    patches = []
    for module, functions in TE1_FUNCTIONS.items():
        for name, function in functions.items():
            route = gemm_routing.route if "gemm" in name else routing.route
            wrap = partial(route, ours=function) if wraps else None
            patches.append(
                Patch(f"{TEX}|{OLD_TEX}" if module == TEX else module, name, wrap, function)
            )
    return patches


def _in(places: str, name: str, wrap: Callable[..., Function], optional: bool = False) -> Patch:
    modules = "|".join(f"{TE_PYTORCH}.{place}" for place in places.split("|"))
    return Patch(modules, name, wrap, optional=optional)


_STATE, _BASE = "quantization|fp8", "TransformerEngineBaseModule"
_LATEST = (2, 21)

GROUPS = (
    Group(
        "takes ScalingTensors, MXTensors, CPU tensors and any shape",
        (1, 1),
        (1, 14),
        _te1_patches(True),
    ),
    Group("has TE 1.x's FP8 functions", (2, 0), (99, 99), _te1_patches(False)),
    Group(
        "takes ScalingTensors and MXTensors",
        (2, 0),
        _LATEST,
        [Patch(TEX, "quantize", quantizers.wrap_quantize)],
    ),
    Group(
        "runs MXFP8 before Blackwell and on the CPU",
        (2, 12),
        _LATEST,
        [
            Patch(MXFP8_TENSOR, "MXFP8Tensor.__new__", quantizers.wrap_new),
            Patch(TEX, "dequantize", quantizers.wrap_dequantize),
            Patch(TEX, "swizzle_scales_for_gemm_", quantizers.wrap_swizzle),
            Patch(MXFP8_TENSOR, "MXFP8Tensor.dequantize", quantizers.wrap_dequantize_method),
            Patch(MXFP8_TENSOR, "MXFP8TensorStorage.dequantize", quantizers.wrap_dequantize_method),
        ],
    ),
    Group(
        "runs its modules on any shape, device and recipe",
        (1, 13),
        _LATEST,
        [
            _in("module.linear", "Linear.forward", module_routing.wrap_forward),
            _in("module.layernorm_linear", "LayerNormLinear.forward", module_routing.wrap_forward),
            _in("module.layernorm_mlp", "LayerNormMLP.forward", module_routing.wrap_forward),
            _in(_STATE, "check_recipe_support", gates.wrap_check_recipe_support, True),
            _in(_STATE, "FP8GlobalStateManager.autocast_enter", gates.wrap_autocast_enter, True),
            _in(
                _STATE, "FP8GlobalStateManager.fp8_autocast_enter", gates.wrap_autocast_enter, True
            ),
            _in("module.base", f"{_BASE}.prepare_forward", gates.wrap_prepare_forward),
            _in("ops.fuser", "OperationFuser.__call__", gates.wrap_fuser_call),
            _in("module.layernorm", "LayerNorm.forward", cpu_layers.wrap_norm),
            _in("module.rmsnorm", "RMSNorm.forward", cpu_layers.wrap_norm),
            _in("attention", "DotProductAttention.forward", cpu_layers.wrap_attention),
            _in(
                "attention.rope|attention", "apply_rotary_pos_emb", cpu_layers.wrap_rotary_embedding
            ),
            _in("utils", "get_device_compute_capability", without_gpu.wrap_returning((0, 0))),
            _in("distributed", "_get_cuda_rng_state", without_gpu.wrap_returning(None)),
            _in("distributed", "_set_cuda_rng_state", without_gpu.wrap_returning(None)),
            _in(
                _STATE,
                "FP8GlobalStateManager.fp8_graph_capturing",
                without_gpu.wrap_returning(False),
            ),
            _in("module.base", f"{_BASE}.__init__", without_gpu.wrap_skipping_cuda_calls),
            _in("module.base", f"{_BASE}.get_extra_state", without_gpu.wrap_skipping_cuda_calls),
            _in("module.base", f"{_BASE}.set_extra_state", without_gpu.wrap_skipping_cuda_calls),
            _in(
                "module.base", f"{_BASE}.init_fp8_meta_tensors", without_gpu.wrap_init_meta_tensors
            ),
            Patch(
                TEX, "fused_amax_and_scale_update_after_reduction", without_gpu.wrap_scale_update
            ),
        ],
    ),
)
