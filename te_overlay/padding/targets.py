"""The scaled GEMMs that each kind of device has, as data."""

from itertools import product
from typing import NamedTuple

import torch

from te_overlay.formats import ELEMENTS


class Operand(NamedTuple):
    element: str
    block: int = 0  # 0 means one scale for the whole tensor, or none
    scale: str = ""

    def __str__(self) -> str:
        return (
            f"{self.element} ({self.block} per {self.scale} scale)" if self.block else self.element
        )


class Gemm(NamedTuple):
    """None of these takes a batch."""

    name: str
    element_pairs: tuple[tuple[str, ...], ...]
    block: int
    scale: str
    tile: tuple[int, int, int]  # M, K and N must be multiples of these.

    def takes(self, a: Operand, b: Operand) -> bool:
        same_scaling = a[1:] == b[1:] == (self.block, self.scale)
        return same_scaling and (a.element, b.element) in self.element_pairs


_FP8_PAIRS = (("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3"))

FP8 = Gemm("FP8", _FP8_PAIRS, 0, "", (1, 16, 16))
MXFP8 = Gemm("MXFP8", _FP8_PAIRS, 32, "e8m0", (1, 32, 16))
NVFP4 = Gemm("NVFP4", (("e2m1", "e2m1"),), 16, "e4m3", (1, 32, 16))
AMD_MX = Gemm("MX", tuple(product(ELEMENTS, repeat=2)), 32, "e8m0", (16, 128, 16))

GEMMS: dict[str, tuple[Gemm, ...]] = {
    "cpu": (),
    "ampere": (),
    "ada": (FP8,),
    "hopper": (FP8,),
    "blackwell": (FP8, MXFP8, NVFP4),  # cuBLAS has neither MXFP6 nor MXFP4.
    "gfx950": (FP8, AMD_MX),
}

_NVIDIA_FROM = (((10, 0), "blackwell"), ((9, 0), "hopper"), ((8, 9), "ada"))


def of_device(device: torch.device) -> str:
    """A name in GEMMS, or that of a device which has no scaled GEMM that we know of."""
    if device.type != "cuda":
        return device.type
    if torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    capability = torch.cuda.get_device_capability(device)
    for first, name in _NVIDIA_FROM:
        if capability >= first:
            return name
    return "ampere"


def gemms_on(device: torch.device) -> tuple[Gemm, ...]:
    return GEMMS.get(of_device(device), ())


def resolve(target: str | torch.device | None) -> str:
    if target is None:
        target = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(target, torch.device) or target.startswith("cuda"):
        return of_device(torch.device(target))
    if target.lower() not in GEMMS:
        raise ValueError(f"unknown target {target!r}; the known ones are {', '.join(GEMMS)}")
    return target.lower()


def gemm_for(target: str, a: Operand, b: Operand) -> Gemm | None:
    for gemm in GEMMS.get(target, ()):
        if gemm.takes(a, b):
            return gemm
    return None
