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


BITS = {"e4m3": 8, "e5m2": 8, "e2m3": 6, "e3m2": 6, "e2m1": 4}
ELEMENTS = tuple(BITS)


def scale_values(name):
    """The value of each scale byte."""
    codes = np.arange(256, dtype=np.uint8)
    if name == "e8m0":
        return codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    if name == "e4m3":
        return np.abs(codes.view(TYPES["e4m3"]).astype(np.float64))
    exponent, mantissa = (codes >> 3).astype(int), (codes & 7) / 8
    values = np.where(exponent == 0, mantissa * 2.0**-14, (1 + mantissa) * 2.0 ** (exponent - 15))
    return np.where(codes == 255, np.nan, values)


def pack(codes, bits):
    """Little-endian bit fields along the last axis."""
    step = {8: 1, 6: 4, 4: 2}[bits]
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % step)])
    fields = np.unpackbits(codes[..., None], axis=-1, bitorder="little")[..., :bits]
    stream = fields.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(stream, axis=-1, bitorder="little")


def _nearest_codes(values, element):
    """Rounds float64 once. ml_dtypes would go through float32."""
    count = 1 << BITS[element] - 1
    grid = np.arange(count, dtype=np.uint8).view(TYPES[element]).astype(np.float64)
    codes = _round_to_grid(np.abs(values), grid[np.isfinite(grid)], "nearest")
    signed = codes + count * np.signbit(values)
    return np.where(np.isnan(values), 0x7F * (count == 128), signed).astype(np.uint8)


def _round_to_grid(values, grid, rounding):
    above = np.minimum(np.searchsorted(grid, values), len(grid) - 1)
    below = np.searchsorted(grid, values, side="right") - 1
    if rounding != "nearest":
        return above if rounding == "rceil" else np.maximum(below, 0)
    middle = (grid[above] + grid[below]) / 2
    return np.where((values > middle) | ((values == middle) & (above % 2 == 0)), above, below)


@np.errstate(all="ignore")
def mx_quantize(x, element, block=32, scale="e8m0", rounding="rceil", axis=-1, square=False):
    """Packed codes, plain scales and the decoded values. E8M0's rceil is TE's float32 rule."""
    rows = np.moveaxis(as_numpy(x), axis, -1)
    length, top = rows.shape[-1], largest(element)
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -length % block)])
    blocks = padded.reshape(*rows.shape[:-1], padded.shape[-1] // block, block)
    amax = np.abs(blocks).max(-1)
    for first in range(0, rows.shape[-2] if square else 0, block):
        amax[..., first : first + block, :] = amax[..., first : first + block, :].max(
            -2, keepdims=True
        )

    table = scale_values(scale)
    grid = table[: np.isnan(table).argmax()]
    if rounding == "floor":
        wanted = amax.astype(np.float64) / 2 ** math.floor(math.log2(top))
    else:
        wanted = amax * np.float32(1 / top) if scale == "e8m0" else amax.astype(np.float64) / top
    scales = _round_to_grid(wanted.astype(np.float64), grid, rounding)
    scales = np.maximum(scales, (amax > 0) & (scale != "e8m0"))
    scales = np.where(np.isfinite(amax), scales, len(grid)).astype(np.uint8)

    factors = table[scales][..., None]
    codes = _nearest_codes(blocks / np.where(factors == 0, 1, factors), element)
    values = (codes.view(TYPES[element]).astype(np.float64) * factors).reshape(padded.shape)
    results = (pack(codes.reshape(padded.shape), BITS[element]), scales, values[..., :length])
    return [torch.from_numpy(np.moveaxis(result, -1, axis).copy()) for result in results]


@np.errstate(all="ignore")
def nvfp4_quantize(x, square=False, divides_first=False):
    """TE's documented float32 steps, for a matrix of whole blocks."""
    f32 = np.float32
    blocks = as_numpy(x).reshape(x.shape[0], -1, 16)
    amax = np.abs(blocks).max(-1)
    if square:
        amax = amax.reshape(-1, 16, amax.shape[1]).max(1).repeat(16, 0)
    to_tensor = f32(2688) / amax.max() if amax.max() else f32(1)
    wanted = amax / f32(6) * to_tensor if divides_first else amax * (to_tensor * f32(1 / 6))
    scales = np.minimum(wanted, 448).astype(TYPES["e4m3"])
    factors = np.minimum(1 / (scales.astype(f32) * (1 / to_tensor)), np.finfo(f32).max)
    codes = np.clip(blocks * factors[..., None], -6, 6).astype(TYPES["e2m1"])
    values = codes.astype(f32) * (scales.astype(f32) * amax.max() * f32(1 / 2688))[..., None]
    packed = pack(codes.view(np.uint8).reshape(x.shape), 4)
    return [torch.from_numpy(r) for r in (packed, scales.view(np.uint8), values.reshape(x.shape))]


@np.errstate(all="ignore")
def float32_blocks(x, element, block, power_of_two):
    """The steps of TE's reference quantizer for a matrix: codes, scales and decoded values."""
    f32, (rows, columns) = np.float32, x.shape
    padded = np.pad(as_numpy(x), [(0, -rows % block[0]), (0, -columns % block[1])])
    tiles = padded.reshape(-1, block[0], padded.shape[1] // block[1], block[1])
    amax = np.abs(tiles).max((1, 3), keepdims=True)
    scale = f32(largest(element)) / amax
    scale = np.where(np.isinf(scale), f32(torch.finfo(x.dtype).max), scale)
    if power_of_two:
        scale = np.ldexp(f32(1), np.frexp(scale)[1] - 1)
    scale = np.where(amax == 0, f32(1), scale)
    codes = np.clip(tiles * scale, -largest(element), largest(element)).astype(TYPES[element])
    values = (codes.astype(f32) * (1 / scale)).reshape(padded.shape)[:rows, :columns]
    codes = codes.view(np.uint8).reshape(padded.shape)[:rows, :columns]
    return [torch.from_numpy(r.copy()) for r in (codes, (1 / scale)[:, 0, :, 0], values)]
