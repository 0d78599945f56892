"""Which of our functions stands for which of TE's."""

import contextlib
import functools
import sys
from types import BuiltinFunctionType, ModuleType

from te_overlay.overrides.patching.patch import Changes, Function, NotApplicable, Patch, Wrapped
from te_overlay.overrides.te import without_gpu
from te_overlay.overrides.te.functions import (
    activations,
    attention,
    moe,
    norms,
    optimizers,
    quantization,
    ragged_nvfp4,
    rope,
    routing,
)
from te_overlay.overrides.te.types import TE_PYTORCH, TEX


def by_name(*functions: Function) -> dict[str, Function]:
    return {function.__name__: function for function in functions}


def cpu_patches(module: str, functions: dict[str, Function]) -> list[Patch]:
    """TE runs these on any CUDA tensor, so with a GPU they stay untouched."""
    return [
        Patch(module, name, without_gpu.instead(routing.on_cpu(name, ours)), optional=True)
        for name, ours in functions.items()
    ]


_TRITON = f"{TE_PYTORCH}.triton"
_SOFTMAXES: dict[str, Function] = {
    "scaled": attention.scaled_softmax_forward,
    "scaled_masked": attention.scaled_masked_softmax_forward,
    "scaled_upper_triang_masked": attention.causal_softmax_forward,
    "scaled_aligned_causal_masked": attention.causal_softmax_forward,
}

# The same in TE 1 and 2.
SHARED: list[Patch] = [
    *cpu_patches(TEX, {
        **{f"{name}_softmax_forward": ours for name, ours in _SOFTMAXES.items()},
        **{f"{name}_softmax_backward": attention.softmax_backward for name in _SOFTMAXES},
        **by_name(
            norms.layernorm_bwd, norms.rmsnorm_bwd, attention.fa_prepare_fwd,
            attention.fa_prepare_bwd, moe.moe_permute_fwd, moe.moe_unpermute_fwd,
            moe.moe_unpermute_bwd, optimizers.multi_tensor_adam,
            optimizers.multi_tensor_adam_capturable, optimizers.multi_tensor_adam_fp8,
            optimizers.multi_tensor_sgd, optimizers.multi_tensor_scale,
            optimizers.multi_tensor_l2norm, optimizers.multi_tensor_unscale_l2norm,
        ),
        "moe_permute_bwd": moe.moe_unpermute_fwd,
        "fused_multi_row_padding": moe.copy_rows_of_groups,
        "multi_tensor_adam_capturable_master": optimizers.multi_tensor_adam_capturable,
    }),
    Patch(TEX, "get_fused_attn_backend", without_gpu.instead(attention.get_fused_attn_backend)),
    Patch(
        f"{TE_PYTORCH}.graph", "make_graphed_callables",
        without_gpu.instead(without_gpu.run_eagerly),
    ),
]  # fmt: skip

TE2_ON_CPU: list[Patch] = [
    *cpu_patches(TEX, {
        **by_name(
            norms.rmsnorm_bwd_add, quantization.compute_amax, quantization.fp8_transpose,
            quantization.swap_first_dims, attention.dropout_fwd, attention.dropout_bwd,
            attention.convert_thd_to_bshd, attention.convert_bshd_to_thd,
            attention.copy_to_kv_cache, rope.fused_qkv_rope_forward, rope.fused_qkv_rope_backward,
            moe.splits_to_offsets, moe.splits_to_offsets_multi,
            optimizers.multi_tensor_adam_param_remainder, quantization.nvfp4_data_transpose,
            quantization.nvfp4_2d_scale_transpose,
        ),
        "fused_rope_forward": rope.fused_rope,
        "fused_rope_backward": functools.partial(rope.fused_rope, is_backward=True),
        "fused_multi_row_unpadding": moe.copy_rows_of_groups,
        "multi_tensor_scale_tensor": optimizers.multi_tensor_scale,
        "fused_amax_and_scale_update_after_reduction": optimizers.update_delayed_scales,
    }),
    *cpu_patches(f"{_TRITON}.permutation", by_name(
        moe.make_row_id_map, moe.permute_with_mask_map, moe.unpermute_with_mask_map,
        moe.unpermute_with_mask_map_bwd_with_merging_probs, moe.make_chunk_sort_map,
        moe.sort_chunks_by_map,
    )),
    *cpu_patches(f"{_TRITON}.pad", by_name(moe.pad_columnwise_scale_inv)),
    *cpu_patches(
        f"{_TRITON}.grouped_dbias_dscales", {"_launch_grouped_dbias": moe.add_bias_gradients}
    ),
    Patch(f"{_TRITON}.cross_entropy", "cross_entropy_forward", routing.lacking, optional=True),
]  # fmt: skip

_THEN_CAST = [
    *activations.entries(),
    ("layernorm_fwd", norms.layernorm_fwd, 0, 5, False, 0, 4),
    ("rmsnorm_fwd", norms.rmsnorm_fwd, 0, 4, False, 0, 3),
]

TE2_ROUTED: list[Patch] = [
    *ragged_nvfp4.PATCHES,
    Patch(TEX, "quantize", routing.wrap_quantize),
    Patch(TEX, "split_quantize", routing.wrap_split_quantize),
    Patch(TEX, "dequantize", routing.by_tensor(quantization.dequantize)),
    Patch(
        TEX, "swizzle_scales_for_gemm_", routing.by_tensor(quantization.swizzle_scales_for_gemm_)
    ),
    Patch(TEX, "create_empty_quantized_tensor", routing.wrap_create_empty, optional=True),
    Patch(f"{TE_PYTORCH}.distributed", "gather_along_first_dim", routing.wrap_gather),
    Patch(TEX, "generic_gemm", routing.wrap_gemm),
    Patch(TEX, "te_general_grouped_gemm", routing.wrap_grouped_gemm),
    *(Patch(TEX, entry[0], routing.then_cast(*entry), optional=True) for entry in _THEN_CAST),  # type: ignore[arg-type]
]

# They ask about the build, and start no kernel.
_QUESTIONS = (
    "get_cu",
    "get_num_",
    "get_grouped_",
    "ubuf_",
    "nvte_built",
    "ep_zero",
    "nvfp4_gemm_swizzled",
)


def name_what_is_lacking(tex: ModuleType) -> Changes:
    changes = Changes()
    for name, value in vars(tex).copy().items():
        if isinstance(value, ModuleType):
            changes += name_what_is_lacking(value)
        elif isinstance(value, BuiltinFunctionType) and not name.startswith(_QUESTIONS):
            with contextlib.suppress(NotApplicable):
                changes.append(Wrapped(tex, name, routing.lacking))
    return changes


class TablesOfFunctions:
    """Some of TE's modules put its functions in dictionaries when they were imported."""

    def __init__(self, tex: ModuleType) -> None:
        self.replaced: list[tuple[dict, object, object]] = []
        own = [module for name, module in sys.modules.copy().items() if name.startswith(TE_PYTORCH)]
        for table in (x for module in own for x in vars(module).values() if type(x) is dict):
            for key, value in table.copy().items():
                ours = isinstance(value, BuiltinFunctionType) and vars(tex).get(value.__name__)
                if ours and getattr(ours, "__wrapped__", None) is value:
                    self.replaced.append((table, key, value))
                    table[key] = ours

    def is_intact(self) -> bool:
        return True

    def undo(self) -> None:
        for table, key, value in self.replaced:
            table[key] = value
