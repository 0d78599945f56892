"""The part of MS-AMP's package that we supply: each module, and the names in it."""

import importlib
from typing import NoReturn

import torch
from torch import nn

from te_overlay import scaling
from te_overlay.distributed import averaging
from te_overlay.nn import conversion
from te_overlay.nn.layers import FP8Linear
from te_overlay.nn.parameter import ScalingParameter
from te_overlay.optim import initialization
from te_overlay.optim.adam import LBAdam, LBAdamW
from te_overlay.overrides.msamp import helpers
from te_overlay.overrides.patching.patch import Function
from te_overlay.overrides.te.te1 import compiled, wrappers
from te_overlay.scaling import Dtypes, QType


def _te_weights(module: nn.Module) -> list[str]:
    is_linear = any(
        cls.__module__.startswith("transformer_engine.pytorch.module")
        and cls.__name__ in ("Linear", "LayerNormLinear", "LayerNormMLP")
        for cls in type(module).__mro__
    )
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return [name for name, param in own if param.ndim == 2] if is_linear else []


def _all_weights(module: nn.Module) -> list[str]:
    return _te_weights(module) or conversion.known_weights(module)


def initialize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    opt_level: str = "O1",
    use_te: bool = False,
    *,
    recipe: str | None = "fp8",
    filter: conversion.Filter | None = None,
) -> tuple[nn.Module, LBAdam]:
    """Converts a model as `convert` does, and replaces its optimizer with a low-bit Adam.

    Args:
        model: It is changed in place.
        optimizer: torch's Adam or AdamW. Its groups, state and hooks carry over. None makes an
            AdamW with torch's defaults.
        opt_level: "O1" keeps the moments in float32, and "O2" in FP8 and float16.
        use_te: Converts TE's layers too, and leaves the quantizing of GEMMs to TE's autocast.
        recipe: How the GEMMs are quantized: "fp8", "fp8_blocks", "mxfp8", "nvfp4", or None for not
            at all.
        filter: `filter(module, name)` returns False to leave a layer as it is.

    Returns:
        The model, and the optimizer to use from now on.

    Raises:
        ValueError: The level is unknown, the optimizer is of another kind or has `amsgrad`,
            `capturable` or `differentiable`, or `convert` refuses the model. Nothing has changed.
        TypeError: A weight is not float32, float16 or bfloat16.
    """
    find, recipe = (_all_weights, None) if use_te else (conversion.known_weights, recipe)
    return initialization.initialize(model, optimizer, opt_level, recipe, filter, find)


class LinearReplacer:
    @staticmethod
    def replace(
        model: nn.Module,
        weight_qtype: QType = Dtypes.kfloat16,
        src_rank: int = 0,
        group: averaging.Group = None,
    ) -> nn.Module:
        conversion.convert(model, find=conversion.linear_weights, weight_qtype=weight_qtype)
        averaging.broadcast_weights(model, src_rank, group)
        return model


class TeReplacer:
    @staticmethod
    def replace(model: nn.Module) -> nn.Module:
        return conversion.convert(model, None, find=_te_weights)


class TeExtensionOverrider:
    """MS-AMP's three functions. Importing te_overlay has already put ours in place."""

    fused_cast_transpose = staticmethod(compiled.fused_cast_transpose)
    cast_to_fp8 = staticmethod(wrappers.cast_to_fp8)
    fp8_cast_transpose_fused = staticmethod(wrappers.fp8_cast_transpose_fused)


def _names(*objects: type | Function) -> dict[str, object]:
    return {each.__name__: each for each in objects}


def _te_module(name: str) -> type:
    """TE's own modules take ScalingTensors, so MS-AMP's subclasses of them are those."""
    if not name.startswith("MSAMP"):
        raise AttributeError(f"msamp.te.modules has no {name}")
    return getattr(
        importlib.import_module("transformer_engine.pytorch"), name.removeprefix("MSAMP")
    )


VERSION = "0.4.0"

MODULES: dict[str, dict[str, object]] = {
    "msamp": {"__version__": VERSION, **_names(initialize, conversion.clip_grad_norm_)},
    "msamp.common": {},
    "msamp.common.dtype": _names(Dtypes, QType, scaling.Floating),
    "msamp.common.dtype.dtypes": _names(Dtypes, QType),
    "msamp.common.dtype.floating": _names(scaling.Floating),
    "msamp.common.tensor": _names(
        scaling.ScalingTensor,
        scaling.ScalingMeta,
        scaling.TypeCast,
        helpers.HookManager,
        helpers.TensorDist,
    ),
    "msamp.common.tensor.cast": _names(scaling.TypeCast),
    "msamp.common.tensor.hook": _names(helpers.HookManager),
    "msamp.common.tensor.meta": _names(scaling.ScalingMeta),
    "msamp.common.tensor.tensor": _names(scaling.ScalingTensor),
    "msamp.common.utils": _names(
        helpers.Device, helpers.DistUtil, helpers.TransformerEngineWrapper
    ),
    "msamp.nn": _names(
        ScalingParameter,
        helpers.ScalingModule,
        FP8Linear,
        LinearReplacer,
        conversion.clip_grad_norm_,
    ),
    "msamp.nn.distributed": {"FP8DistributedDataParallel": nn.parallel.DistributedDataParallel},
    "msamp.nn.linear": _names(FP8Linear, LinearReplacer),
    "msamp.operators": {},
    "msamp.operators.gemm": _names(helpers.Gemm),
    "msamp.optim": {
        **_names(LBAdam, LBAdamW, helpers.DSAdam),
        "LBAdamWBase": LBAdamW,
        "LBOptimizer": LBAdam,
    },
    "msamp.te": _names(TeReplacer),
    "msamp.te.extension": _names(TeExtensionOverrider),
    "msamp.te.modules": {"__getattr__": _te_module},
    "msamp.te.replacer": _names(TeReplacer),
}

# So that MS-AMP's own checkpoints load with weights_only=True.
torch.serialization.add_safe_globals([
    (QType, "msamp.common.dtype.dtypes.QType"),
    (helpers.HookManager, "msamp.common.tensor.hook.HookManager"),
    (scaling.ScalingMeta, "msamp.common.tensor.meta.ScalingMeta"),
    (scaling.ScalingTensor, "msamp.common.tensor.tensor.ScalingTensor"),
])  # fmt: skip

# A real MS-AMP's copies of these would overwrite TE's modules with code written for TE 1.1.
ALWAYS_OURS = "msamp.te"

ADDED_TO_TORCH: list[tuple[object, str, object]] = [
    (torch.Tensor, "cast", scaling.cast),
    (torch.Tensor, "fused_cast_transpose", scaling.fused_cast_transpose),
    (torch.Tensor, "qtype", property(lambda tensor: Dtypes.dtype_to_qtype[tensor.dtype])),
    (torch, "fp8e4m3", Dtypes.qtype_to_dtype[Dtypes.kfloat8_e4m3]),
    (torch, "fp8e5m2", Dtypes.qtype_to_dtype[Dtypes.kfloat8_e5m2]),
]


def not_supplied(name: str) -> str:
    return (
        f"{name} is not among the parts of MS-AMP that te_overlay supplies. In place of its "
        "DeepSpeed, Megatron and FSDP, shard the model with torch's FSDP2:\n\n"
        "    from torch.distributed.fsdp import fully_shard\n\n"
        "    for layer in model.layers:\n"
        "        fully_shard(layer)\n"
        "    fully_shard(model)\n"
        "    optimizer = torch.optim.AdamW(model.parameters())\n"
        '    model, optimizer = msamp.initialize(model, optimizer, opt_level="O2")'
    )


def refuse_part(name: str) -> NoReturn:
    """`from msamp import deepspeed` would otherwise lose the message."""
    kind = ImportError if name in ("deepspeed", "fsdp", "megatron") else AttributeError
    raise kind(not_supplied(f"msamp.{name}"))
