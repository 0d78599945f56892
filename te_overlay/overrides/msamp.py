"""The part of MS-AMP's package that we supply: each module, and the names in it."""

from typing import Any

from torch import nn

from te_overlay import scaling
from te_overlay.overrides.modules.own_route import weight_names
from te_overlay.overrides.te1 import compiled, wrappers
from te_overlay.scaling import Dtypes, QType
from te_overlay.training import conversion, data_parallel
from te_overlay.training.adam import LBAdam, LBAdamW
from te_overlay.training.scaled import ScalingParameter


def _te_weights(module: nn.Module) -> list[str]:
    is_ours = any(
        cls.__module__.startswith("transformer_engine.pytorch.module")
        and cls.__name__ in ("Linear", "LayerNormLinear", "LayerNormMLP")
        for cls in type(module).__mro__
    )
    return weight_names(module) if is_ours else []


def initialize(
    model: nn.Module, optimizer: Any = None, opt_level: str = "O1", use_te: bool = False
) -> tuple[nn.Module, LBAdam]:
    """Gives torch's linear layers, or TE's with `use_te`, scaled float16 weights and FP8 gradients.

    Returns the model, changed in place, and the optimizer to use from now on. At "O1" its states
    are float32; at "O2" they are FP8 and scaled float16.
    """
    find = _te_weights if use_te else conversion.torch_linear_weights
    return conversion.initialize(model, optimizer, opt_level, find)


class LinearReplacer:
    @staticmethod
    def replace(
        model: nn.Module,
        weight_qtype: QType = Dtypes.kfloat16,
        src_rank: int = 0,
        group: Any = None,
    ) -> nn.Module:
        conversion.convert(model, conversion.torch_linear_weights, weight_qtype)
        data_parallel.broadcast(model, group, src_rank)
        return model


class TeReplacer:
    @staticmethod
    def replace(model: nn.Module) -> nn.Module:
        conversion.convert(model, _te_weights)
        return model


class TeExtensionOverrider:
    """MS-AMP's three functions. Importing te_overlay has already put ours in place."""

    fused_cast_transpose = staticmethod(compiled.fused_cast_transpose)
    cast_to_fp8 = staticmethod(wrappers.cast_to_fp8)
    fp8_cast_transpose_fused = staticmethod(wrappers.fp8_cast_transpose_fused)


def _names(*objects: Any) -> dict[str, Any]:
    return {each.__name__: each for each in objects}


MODULES: dict[str, dict[str, Any]] = {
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
    "msamp.nn.linear": _names(conversion.FP8Linear, LinearReplacer),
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
