"""Expected values, from NumPy and ml_dtypes. Nothing here calls te_overlay."""

import math

import ml_dtypes
import numpy as np
import torch

TYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
FP8 = ("e4m3", "e5m2")
WIDE = (torch.float32, torch.float16, torch.bfloat16)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def largest(name):
    return float(ml_dtypes.finfo(TYPES[name]).max)


def as_numpy(tensor):
    return tensor.detach().cpu().float().numpy()


@np.errstate(all="ignore")
def encode(x, name, scale=1.0):
    """Saturating codes of x * scale, one to a byte, with CUDA's NaN."""
    scaled = np.asarray(as_numpy(x) * np.float32(scale))
    codes = np.asarray(np.clip(scaled, -largest(name), largest(name))).astype(TYPES[name])
    return torch.from_numpy(np.where(np.isnan(scaled), np.uint8(0x7F), codes.view(np.uint8)))


@np.errstate(all="ignore")
def decode(codes, name, scale_inv=1.0, dtype=torch.float32):
    values = codes.cpu().numpy().view(TYPES[name]).astype(np.float32) * np.float32(scale_inv)
    return rounded(values, dtype)


@np.errstate(all="ignore")
def rounded(values, dtype):
    narrowed = np.asarray(values).astype(TYPES[name_of(dtype)]).astype(np.float32)
    return torch.from_numpy(narrowed).to(dtype)


def power_of_two_scale(amax, name):
    return 2.0 ** min(126, math.floor(math.log2(largest(name) / float(amax))))


def swizzle(scales, layout):
    """The vendors' descriptions of their layouts, as a reshape and a permutation."""
    tile = {"nvidia": (128, 4), "gfx950": (32, 8)}[layout]
    padding = [(0, -size % step) for size, step in zip(scales.shape, tile, strict=True)]
    padded = np.pad(scales.cpu().numpy(), padding)
    down, across = padded.shape[0] // tile[0], padded.shape[1] // tile[1]
    if layout == "nvidia":
        tiles = padded.reshape(down, 4, 32, across, 4).transpose(0, 3, 2, 1, 4)
    else:
        tiles = padded.reshape(down, 2, 16, across, 2, 4).transpose(0, 3, 5, 2, 4, 1)
    return torch.from_numpy(tiles.reshape(padded.shape).copy())
