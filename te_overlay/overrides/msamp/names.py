"""The part of MS-AMP's package that we supply: each module, and the names in it."""

import torch
from torch import nn

from te_overlay import scaling
from te_overlay.distributed import averaging
from te_overlay.nn import conversion
from te_overlay.nn.layers import FP8Linear
from te_overlay.nn.parameter import ScalingParameter
from te_overlay.optim import initialization
from te_overlay.optim.adam import LBAdam, LBAdamW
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
    """Gives the model scaled float16 weights and FP8 gradients, as `te_overlay.convert` does.

    Returns the model, changed in place, and the optimizer to use from now on. At "O1" its states
    are float32; at "O2" they are FP8 and scaled float16. `use_te` converts TE's layers too, and
    leaves the quantizing of GEMMs to TE's autocast.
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


MODULES: dict[str, dict[str, object]] = {
    "msamp": {"__version__": "0.4.0", **_names(initialize, conversion.clip_grad_norm_)},
    "msamp.common": {},
    "msamp.common.dtype": _names(Dtypes, QType, scaling.Floating),
    "msamp.common.dtype.dtypes": _names(Dtypes, QType),
    "msamp.common.dtype.floating": _names(scaling.Floating),
    "msamp.common.tensor": _names(scaling.ScalingTensor, scaling.ScalingMeta, scaling.TypeCast),
    "msamp.common.tensor.cast": _names(scaling.TypeCast),
    "msamp.common.tensor.meta": _names(scaling.ScalingMeta),
    "msamp.common.tensor.tensor": _names(scaling.ScalingTensor),
    "msamp.nn": _names(ScalingParameter, LinearReplacer, conversion.clip_grad_norm_),
    "msamp.nn.linear": _names(FP8Linear, LinearReplacer),
    "msamp.optim": _names(LBAdam, LBAdamW),
    "msamp.te": _names(TeReplacer),
    "msamp.te.extension": _names(TeExtensionOverrider),
}

# A real MS-AMP's copies of these would overwrite TE's modules with code written for TE 1.1.
ALWAYS_OURS = "msamp.te"

# What importing MS-AMP adds to torch.Tensor.
TENSOR_METHODS = {
    "cast": scaling.cast,
    "fused_cast_transpose": scaling.fused_cast_transpose,
    "qtype": property(lambda tensor: Dtypes.dtype_to_qtype[tensor.dtype]),
}


def not_supplied(name: str) -> str:
    return (
        f"{name} is not among the parts of MS-AMP that te_overlay supplies. In place of its "
        "DeepSpeed, Megatron and FSDP, use msamp.initialize with torch's DistributedDataParallel."
    )
