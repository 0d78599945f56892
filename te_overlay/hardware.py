"""What each kind of device can do. No other module asks a device for its generation."""

import functools
from itertools import product
from typing import NamedTuple

import torch

from te_overlay.formats import ELEMENTS

CUBLAS_ALIGNMENT = 16  # bytes, of every address and leading dimension

_THE_CPU = torch.device("cpu")
_CPU = torch.cpu.get_capabilities()
CPU_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
CPU_HAS_BFLOAT16 = CPU_HAS_AVX512 and bool(_CPU.get("avx512_bf16"))
# Whether its vector units multiply bfloat16 faster than float32. With AMX, only that does.
CPU_DOTS_BFLOAT16 = CPU_HAS_BFLOAT16 and not _CPU.get("amx_bf16")


class Scaling(NamedTuple):
    block: int = 0  # 0 means one scale for the whole tensor, or none
    height: int = 1
    scale: str = "float32"

    def __str__(self) -> str:
        shape = self.block if self.height == 1 else f"{self.height} x {self.block}"
        return f" ({shape} per {self.scale} scale)" if self.block else ""


class Operand(NamedTuple):
    element: str
    scaling: Scaling = Scaling()

    def __str__(self) -> str:
        return f"{self.element}{self.scaling}"


class Gemm(NamedTuple):
    """A scaled product of two matrices, whose blocks run along K."""

    name: str
    element_pairs: tuple[tuple[str, ...], ...]
    scalings: tuple[Scaling, Scaling]
    tile: tuple[int, int, int]  # M, K and N must be multiples of these.

    def takes(self, a: Operand, b: Operand) -> bool:
        same_scaling = (a.scaling, b.scaling) == self.scalings
        return same_scaling and (a.element, b.element) in self.element_pairs


_FP8_PAIRS = (("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3"))
_MX, _NV = Scaling(32, 1, "e8m0"), Scaling(16, 1, "e4m3")
_STRIPS, _SQUARES = Scaling(128), Scaling(128, 128)

FP8 = Gemm("FP8", _FP8_PAIRS, (Scaling(), Scaling()), (1, 16, 16))
MXFP8 = Gemm("MXFP8", _FP8_PAIRS, (_MX, _MX), (1, 32, 16))
NVFP4 = Gemm("NVFP4", (("e2m1", "e2m1"),), (_NV, _NV), (1, 32, 16))
AMD_MX = Gemm("MX", tuple(product(ELEMENTS, repeat=2)), (_MX, _MX), (16, 128, 16))
FP8_BLOCKS = (
    Gemm("FP8 1x128 by 128x128", _FP8_PAIRS, (_STRIPS, _SQUARES), (4, 128, 128)),
    Gemm("FP8 1x128 by 1x128", _FP8_PAIRS, (_STRIPS, _STRIPS), (4, 128, 16)),
    Gemm("FP8 128x128 by 1x128", _FP8_PAIRS, (_SQUARES, _STRIPS), (128, 128, 16)),
)

GEMMS: dict[str, tuple[Gemm, ...]] = {
    "cpu": (),
    "ampere": (),
    "ada": (FP8,),
    "hopper": (FP8, *FP8_BLOCKS),
    "blackwell": (FP8, MXFP8, NVFP4),  # cuBLAS has neither MXFP6 nor MXFP4.
    "gfx950": (FP8, AMD_MX),
}

_NVIDIA_FROM = (((10, 0), "blackwell"), ((9, 0), "hopper"), ((8, 9), "ada"))
_CUDA_VERSION = tuple(map(int, (torch.version.cuda or "99").split(".")))


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, and (0, 0) for any other device."""
    return _capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def target_of(device: torch.device) -> str:
    """A name in GEMMS, or that of a device which has no scaled GEMM that we know of."""
    if device == _THE_CPU:  # Ten times as quick as reading its type.
        return "cpu"
    if device.type == "cuda" and torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    found = capability(device)
    for first, name in _NVIDIA_FROM:
        if found >= first:
            return name
    return "ampere" if device.type == "cuda" else device.type


def target_named(target: str | torch.device | None) -> str:
    if target is None:
        target = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(target, torch.device) or target.startswith("cuda"):
        return target_of(torch.device(target))
    if target.lower() not in GEMMS:
        raise ValueError(f"unknown target {target!r}; the known ones are {', '.join(GEMMS)}")
    return target.lower()


def gemms_of(target: str) -> tuple[Gemm, ...]:
    gemms = GEMMS.get(target, ())
    return gemms if _CUDA_VERSION >= (12, 9) else tuple(g for g in gemms if g not in FP8_BLOCKS)


def gemms_on(device: torch.device) -> tuple[Gemm, ...]:
    return gemms_of(target_of(device))


def gemm_for(target: str, a: Operand, b: Operand) -> Gemm | None:
    for gemm in gemms_of(target):
        if gemm.takes(a, b):
            return gemm
    return None


def grouped_gemms_on(device: torch.device) -> tuple[Gemm, ...]:
    """Those that torch runs for all experts in one launch: from E4M3, into bfloat16."""
    return {9: (FP8,), 10: (FP8, MXFP8)}.get(capability(device)[0], ())


def has_mx_instructions(device: torch.device) -> bool:
    return capability(device) >= (10, 0)
