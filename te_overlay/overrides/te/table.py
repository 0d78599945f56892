"""Every name of TE's that the overlay changes or adds. Install, status and undo all read this."""

from functools import partial

from te_overlay.overrides.patching.patch import Group, Patch
from te_overlay.overrides.te import (
    calibration,
    copies,
    frozen,
    gates,
    mends,
    module_arguments,
    without_gpu,
)
from te_overlay.overrides.te.functions import routing as te2_routing
from te_overlay.overrides.te.functions import table as functions
from te_overlay.overrides.te.functions.table import by_name
from te_overlay.overrides.te.te1 import (
    compiled,
    for_modules,
    gemm_routing,
    gemms,
    routing,
    wrappers,
)
from te_overlay.overrides.te.types import CPP_EXTENSIONS, LINEARS, OLD_TEX, TE_PYTORCH, TEX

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


# cpp_extensions star-imports the compiled module, and then shadows some of its names.
TE1_FUNCTIONS = {TEX: by_name(*_COMPILED), CPP_EXTENSIONS: by_name(*_COMPILED, *_WRAPPERS)}


def _te1_patches(wraps: bool) -> list[Patch]:
    patches = []
    for module, named in TE1_FUNCTIONS.items():
        for name, function in named.items():
            route = gemm_routing.route if "gemm" in name else routing.route
            wrap = partial(route, ours=function) if wraps else None
            patches.append(
                Patch(f"{TEX}|{OLD_TEX}" if module == TEX else module, name, wrap, function)
            )
    return patches


_STATE = f"{TE_PYTORCH}.quantization|{TE_PYTORCH}.fp8"
_UTILS = f"{TE_PYTORCH}.utils"

_MODULES = [
    *functions.SHARED,
    Patch(_STATE, "autocast", change=gates.open_autocast),
    *(Patch(_STATE, name, gates.wrap_check, optional=True) for name in gates.CHECKS),
    Patch(_UTILS, "assert_dim_for_fp8_exec", gates.wrap_alignment_check),
    Patch(_UTILS, "assert_dim_for_all_gather", gates.wrap_alignment_check, optional=True),
    Patch(_UTILS, "check_gemm_dims", gates.wrap_compiled_check, optional=True),
    *(Patch(module, f"{name}.forward", module_arguments.wrap_forward) for module, name in LINEARS),
    *(
        Patch(f"{TE_PYTORCH}.module._common", name, module_arguments.wrap_noop_cat, optional=True)
        for name in ("noop_cat", "_noop_cat")
    ),
    Patch(
        f"{TE_PYTORCH}.module.base",
        "TransformerEngineBaseModule.init_fp8_meta_tensors",
        module_arguments.wrap_state_creation,
    ),
    Patch(TEX, "<the other functions>", change=functions.name_what_is_lacking),
    Patch(TEX, "<copies in tables>", change=functions.TablesOfFunctions),
    Patch(TE_PYTORCH, "cuda", change=without_gpu.CudaMeansCpu),
]
_TE2_MENDS = [*mends.TE2, *frozen.TE2, *copies.PATCHES, *calibration.PATCHES]
_ANYWHERE = "runs its modules on any shape, device and recipe"

GROUPS = (
    Group(
        "takes ScalingTensors, MXTensors, CPU tensors and any shape",
        (1, 1),
        (1, 14),
        _te1_patches(True),
    ),
    Group(_ANYWHERE, (1, 13), (1, 14), [*for_modules.PATCHES, *mends.TE1, *frozen.TE1, *_MODULES]),
    Group("has TE 1.x's FP8 functions", (2, 0), (99, 99), _te1_patches(False)),
    Group(
        "takes ScalingTensors and MXTensors",
        (2, 0),
        (2, 11),
        [Patch(TEX, "quantize", te2_routing.wrap_decoding)],
        is_final=True,
    ),
    Group(
        _ANYWHERE,
        (2, 12),
        (2, 21),
        [*functions.TE2_ROUTED, *functions.TE2_ON_CPU, *_TE2_MENDS, *_MODULES],
    ),
    Group(
        "calibrates without quantizing", (2, 12), (2, 14), calibration.BEFORE_2_15, is_final=True
    ),
)
