"""The part of MS-AMP's package that we supply: each module, and the names in it."""

from typing import Any, NoReturn

from te_overlay import scaling
from te_overlay.overrides.te1 import compiled, wrappers


class TeExtensionOverrider:
    """MS-AMP's three functions. Importing te_overlay has already put ours in place."""

    fused_cast_transpose = staticmethod(compiled.fused_cast_transpose)
    cast_to_fp8 = staticmethod(wrappers.cast_to_fp8)
    fp8_cast_transpose_fused = staticmethod(wrappers.fp8_cast_transpose_fused)


class TeReplacer:
    """A real MS-AMP imports this name when it starts."""

    @staticmethod
    def replace(model: Any) -> NoReturn:
        raise NotImplementedError("MS-AMP's TeReplacer works only with Transformer Engine 1.1")


def _names(*objects: Any) -> dict[str, Any]:
    return {each.__name__: each for each in objects}


MODULES: dict[str, dict[str, Any]] = {
    "msamp": {"__version__": "0.4.0"},
    "msamp.common": {},
    "msamp.common.dtype": _names(scaling.Dtypes, scaling.QType, scaling.Floating),
    "msamp.common.dtype.dtypes": _names(scaling.Dtypes, scaling.QType),
    "msamp.common.dtype.floating": _names(scaling.Floating),
    "msamp.common.tensor": _names(scaling.ScalingTensor, scaling.ScalingMeta, scaling.TypeCast),
    "msamp.common.tensor.cast": _names(scaling.TypeCast),
    "msamp.common.tensor.meta": _names(scaling.ScalingMeta),
    "msamp.common.tensor.tensor": _names(scaling.ScalingTensor),
    "msamp.te": _names(TeReplacer),
    "msamp.te.extension": _names(TeExtensionOverrider),
}

# A real MS-AMP's copies of these would overwrite TE's modules with code written for TE 1.1.
ALWAYS_OURS = "msamp.te"

# What importing MS-AMP adds to torch.Tensor.
TENSOR_METHODS = {
    "cast": scaling.cast,
    "fused_cast_transpose": scaling.fused_cast_transpose,
    "qtype": property(lambda tensor: scaling.Dtypes.dtype_to_qtype[tensor.dtype]),
}


def not_supplied(name: str) -> str:
    parts = ", ".join(module for module in MODULES if module.count(".") == 2)
    return f"{name} is not among the parts of MS-AMP that te_overlay supplies: {parts}"
