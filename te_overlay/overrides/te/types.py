"""TE's names, and small types for where it is missing. We take these and TE's own alike."""

import enum
import functools
import re
import sys
from importlib import metadata
from typing import Protocol, SupportsInt

import torch

from te_overlay import formats
from te_overlay.formats import Format
from te_overlay.scaling.dtypes import FORMAT_BY_NAME, format_of

TE = "transformer_engine"
TE_PYTORCH = "transformer_engine.pytorch"
CPP_EXTENSIONS = "transformer_engine.pytorch.cpp_extensions"
LINEARS = [
    (f"{TE_PYTORCH}.module.linear", "Linear"),
    (f"{TE_PYTORCH}.module.layernorm_linear", "LayerNormLinear"),
    (f"{TE_PYTORCH}.module.layernorm_mlp", "LayerNormMLP"),
    (f"{TE_PYTORCH}.module.grouped_linear", "GroupedLinear"),
]
TEX = "transformer_engine_torch"
OLD_TEX = "transformer_engine_extensions"  # TEX's name until TE 1.7


def te_release() -> tuple[int, int]:
    """A TE that gives no version is taken for the latest that we know of its kind."""
    # TE copies `__version__` from its metadata only after it has imported what we patch.
    version = getattr(sys.modules.get(TE), "__version__", None) or next(
        (each.version for each in metadata.distributions(name=TE)), ""
    )
    if found := re.match(r"(\d+)\.(\d+)", str(version)):
        return int(found[1]), int(found[2])
    return (
        (1, 14) if hasattr(sys.modules.get(CPP_EXTENSIONS), "fused_attn_fwd_qkvpacked") else (2, 21)
    )


class Named(Protocol):
    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...


# A member of any release's DType, one of MS-AMP's QTypes, or torch's own.
AnyDType = Named | torch.dtype
Index = SupportsInt | None


class DType(enum.IntEnum):
    kByte = 0
    kInt32 = 1
    kFloat32 = 3
    kFloat16 = 4
    kBFloat16 = 5
    kFloat8E4M3 = 6
    kFloat8E5M2 = 7


class FP8FwdTensors(enum.IntEnum):
    GEMM1_INPUT = 0
    GEMM1_WEIGHT = 1
    GEMM1_OUTPUT = 2
    GEMM2_INPUT = 3
    GEMM2_WEIGHT = 4
    GEMM2_OUTPUT = 5
    GEMM3_INPUT = 6
    GEMM3_WEIGHT = 7
    GEMM3_OUTPUT = 8


class FP8BwdTensors(enum.IntEnum):
    GRAD_OUTPUT1 = 0
    GRAD_INPUT1 = 1
    GRAD_OUTPUT2 = 2
    GRAD_INPUT2 = 3
    GRAD_OUTPUT3 = 4
    GRAD_INPUT3 = 5


class FP8TensorMeta:
    """Slot i is `scale[i]`, `scale_inv[i]` and `amax_history[0][i]`."""

    scale: torch.Tensor | None = None
    scale_inv: torch.Tensor | None = None
    amax_history: torch.Tensor | None = None


TYPES = (DType, FP8FwdTensors, FP8BwdTensors, FP8TensorMeta)

_BY_TORCH_DTYPE = {known.dtype: known for known in FORMAT_BY_NAME.values()}


def _look_up(dtype: AnyDType | None) -> Format:
    known = _BY_TORCH_DTYPE.get(dtype) if isinstance(dtype, torch.dtype) else None
    return known or format_of(dtype)  # type: ignore[arg-type]


_look_up_cached = functools.lru_cache(typed=True)(_look_up)  # A pybind enum is slow to name.


def format_of_te(dtype: AnyDType | None) -> Format:
    """By name, never by number: 7 is E5M2 in one TE release and E4M3 in another."""
    return _look_up(dtype) if torch.compiler.is_compiling() else _look_up_cached(dtype)


def torch_dtype_of(dtype: AnyDType) -> torch.dtype:
    found = format_of_te(dtype)
    return found.dtype or found.storage


def index_of(index: Index) -> int:
    """torch.compile cannot trace int() of a pybind enum, but it can trace its `value`."""
    if index is None:
        raise ValueError("a meta was given without the index of a slot in it")
    return int(getattr(index, "value", index))


def fp8_format_of_te(dtype: AnyDType | None) -> Format:
    found = format_of_te(dtype)
    if found is not formats.E4M3 and found is not formats.E5M2:
        raise TypeError(f"expected kFloat8E4M3 or kFloat8E5M2, not {dtype!r}")
    return found
