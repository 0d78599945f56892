"""The number formats, as frozen records. The kernels know them by `name`."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    max: float
    dtype: torch.dtype | None = None  # torch's own type for one value, if it has one

    @property
    def storage(self) -> torch.dtype:
        """The dtype of a buffer that holds it."""
        return self.dtype if self.dtype and self.bits > 8 else torch.uint8


FLOAT32 = Format("float32", 32, torch.finfo(torch.float32).max, torch.float32)
BFLOAT16 = Format("bfloat16", 16, torch.finfo(torch.bfloat16).max, torch.bfloat16)
FLOAT16 = Format("float16", 16, torch.finfo(torch.float16).max, torch.float16)
E4M3 = Format("e4m3", 8, 448.0, torch.float8_e4m3fn)
E5M2 = Format("e5m2", 8, 57344.0, torch.float8_e5m2)
E2M3 = Format("e2m3", 6, 7.5)
E3M2 = Format("e3m2", 6, 28.0)
E2M1 = Format("e2m1", 4, 6.0)
E8M0 = Format("e8m0", 8, 2.0**127, torch.float8_e8m0fnu)
E5M3 = Format("e5m3", 8, 114688.0)

ELEMENTS = {element.name: element for element in (E4M3, E5M2, E2M3, E3M2, E2M1)}
SCALES = {scale.name: scale for scale in (E8M0, E4M3, E5M3, FLOAT32)}
BY_NAME = ELEMENTS | SCALES | {wide.name: wide for wide in (BFLOAT16, FLOAT16)}

# The rows and columns of scales that each layout keeps together.
SCALE_TILES = {"plain": (1, 1), "nvidia": (128, 4), "gfx950": (32, 8)}

WIDE = {wide.storage: wide for wide in (FLOAT32, BFLOAT16, FLOAT16)}


def of_dtype(dtype: torch.dtype) -> Format:
    """The format of an unquantized tensor."""
    if dtype not in WIDE:
        raise TypeError(f"expected the dtype float32, float16 or bfloat16, not {dtype}")
    return WIDE[dtype]
