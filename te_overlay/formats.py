"""The number formats, as frozen records. The kernels know them by `name`."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    max: float
    dtype: torch.dtype | None = None  # torch's own type for one value, if it has one


FLOAT32 = Format("float32", 32, torch.finfo(torch.float32).max, torch.float32)
BFLOAT16 = Format("bfloat16", 16, torch.finfo(torch.bfloat16).max, torch.bfloat16)
FLOAT16 = Format("float16", 16, torch.finfo(torch.float16).max, torch.float16)
E4M3 = Format("e4m3", 8, 448.0, torch.float8_e4m3fn)
E5M2 = Format("e5m2", 8, 57344.0, torch.float8_e5m2)

# The rows and columns of scales that each layout keeps together.
SCALE_TILES = {"plain": (1, 1), "nvidia": (128, 4), "gfx950": (32, 8)}

_WIDE = {wide.dtype: wide for wide in (FLOAT32, BFLOAT16, FLOAT16)}


def of_dtype(dtype: torch.dtype) -> Format:
    """The format of an unquantized tensor."""
    if dtype not in _WIDE:
        raise TypeError(f"expected a float32, float16 or bfloat16 tensor, not {dtype}")
    return _WIDE[dtype]
