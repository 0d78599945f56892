"""FP8 casts through TE 1.x's calls, and the scale swizzle: python -m benchmarks.casts"""

from unittest import mock

import torch

import te_overlay.standalone  # isort: split

import transformer_engine.pytorch.cpp_extensions as texcpp
import transformer_engine_extensions as tex

from benchmarks.harness import Table, eager_and_compiled, microseconds, parse_arguments
from te_overlay import Dtypes, mx
from te_overlay.overrides.te.te1 import compiled, routing

E4M3 = tex.DType.kFloat8E4M3


def torch_cast(x, scale, amax, scale_inv):
    amax.copy_(torch.maximum(amax, x.abs().max()))
    scale_inv.copy_(1 / scale)
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def torch_cast_transpose(*arguments):
    codes = torch_cast(*arguments)
    return codes, codes.t().contiguous()


def torch_dequantize(codes, scale_inv):
    return (codes.float() * scale_inv).bfloat16()


def msamp_sequence(value, amax, source_scale_inv, scale_inv):
    """The steps that MS-AMP's override takes, with TE's cast where there is one."""
    exponent = torch.floor(torch.log2(448 / amax[0]))
    scale = torch.where((amax[0] > 0) & amax[0].isfinite(), 2**exponent, 1)
    scalars = (scale * source_scale_inv, amax.clone(), torch.ones_like(scale))
    te_cast = getattr(tex.cast_to_fp8, "__wrapped__", None) if value.is_cuda else None
    codes = te_cast(value, *scalars, E4M3) if te_cast else torch_cast(value, *scalars)
    scale_inv.copy_(1 / scale)
    return codes, codes.t().contiguous()


def torch_swizzle(scales, layout, columnwise):
    scales = scales.t() if columnwise else scales
    rows, columns = (128, 4) if layout == "nvidia" else (32, 8)
    padding = (0, -scales.shape[1] % columns, 0, -scales.shape[0] % rows)
    padded = torch.nn.functional.pad(scales, padding) if any(padding) else scales
    down, across = padded.shape[0] // rows, padded.shape[1] // columns
    if layout == "nvidia":
        return padded.reshape(down, 4, 32, across, 4).permute(0, 3, 2, 1, 4).contiguous()
    return padded.reshape(down, 2, 16, across, 2, 4).permute(0, 3, 5, 2, 4, 1).contiguous()


def te_peer(x, scale, amax, scale_inv, transposes):
    has_te = hasattr(texcpp, "gemm") or hasattr(texcpp, "general_gemm")
    if not (has_te and x.is_cuda and x.is_contiguous()):
        return {}
    if transposes and torch.cuda.get_device_capability() >= (10, 0):
        return {}  # There, TE makes no transpose.
    if hasattr(texcpp, "gemm"):
        own = (texcpp.fp8_cast_transpose_fused if transposes else texcpp.cast_to_fp8).__wrapped__
        return {"TE": lambda: own(x, None, None, E4M3, scale=scale, amax=amax, scale_inv=scale_inv)}
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer

    quantizer = Float8Quantizer(scale, amax, E4M3, columnwise=transposes)
    quantizer.internal = True

    def quantize():
        result = quantizer(x)
        return (result._data, result._transpose) if transposes else result._data

    return {"TE": quantize}


def casts(table, x, how=""):
    shape = x.shape
    scale, amax, scale_inv = scalars = tuple(torch.full((1,), 64.0, device=x.device) for _ in "abc")
    meta = tex.FP8TensorMeta()
    meta.scale, meta.amax_history, meta.scale_inv = scale, amax[None], scale_inv
    # On TE 1.x the patched call would hand a plain CUDA tensor to TE, and time TE against itself.
    ours = te_overlay.overrides.te.te1.wrappers if x.is_cuda else texcpp

    table.row(
        f"cast{how}", shape, lambda: ours.cast_to_fp8(x, meta, 0, E4M3),
        lambda: eager_and_compiled("torch", torch_cast, x, *scalars) | te_peer(x, *scalars, False),
        3 * x.numel(),
    )  # fmt: skip
    table.row(
        f"cast+transpose{how}", shape, lambda: ours.fp8_cast_transpose_fused(x, meta, 0, E4M3),
        lambda: eager_and_compiled("torch", torch_cast_transpose, x, *scalars)
        | te_peer(x, *scalars, True),
        4 * x.numel(),
    )  # fmt: skip
    if how:
        return

    weight = te_overlay.cast(x, Dtypes.kfloat16)
    parts = (weight.value, weight.meta.amax, weight.meta.scale_inv, scale_inv)
    table.row(
        "ScalingTensor cast+transpose", shape,
        lambda: texcpp.fp8_cast_transpose_fused(weight, meta, 0, E4M3),
        lambda: {"MS-AMP's steps": lambda: msamp_sequence(*parts)}
        if x.is_cuda else eager_and_compiled("MS-AMP's steps", msamp_sequence, *parts),
        4 * x.numel(),
    )  # fmt: skip

    codes = torch_cast(x, *scalars)
    table.row(
        "dequantize", shape, lambda: ours.cast_from_fp8(codes, meta, 0, E4M3, tex.DType.kBFloat16),
        lambda: eager_and_compiled("torch", torch_dequantize, codes, scale_inv),
        3 * x.numel(),
    )  # fmt: skip


def swizzle(table, shape, layout, columnwise):
    size = shape[::-1] if columnwise else shape
    scales = torch.randint(256, size, dtype=torch.uint8, device=table.device)
    table.row(
        f"swizzle {layout}{', column-wise' * columnwise}", size,
        lambda: mx.swizzle(scales, layout, columnwise=columnwise),
        lambda: eager_and_compiled("torch", torch_swizzle, scales, layout, columnwise),
        2 * scales.numel(),
    )  # fmt: skip


def pass_through_microseconds():
    """What the router adds to a call that TE takes. It needs neither a GPU nor TE."""

    def te(*args):
        pass

    x = torch.ones(16, 16)
    arguments = (x, None, None, None, x.byte(), x.byte(), E4M3)
    with mock.patch.object(torch.Tensor, "is_cuda", torch.Tensor.is_cpu):
        routed = routing.route(te, compiled.fused_cast_transpose)
        return microseconds(routed, *arguments) - microseconds(te, *arguments)


if __name__ == "__main__":
    arguments = parse_arguments(
        __doc__, ["16x16", "1024x1024", "3001x5003", "4096x4096", "16384x16384"]
    )
    table = Table(arguments)
    for shape in arguments.shapes:
        casts(table, torch.randn(shape, device=table.device, dtype=torch.bfloat16))
    wide = torch.randn(2500, 7000, device=table.device, dtype=torch.bfloat16)
    casts(table, wide[:, 3:3334], ", a slice of columns")
    casts(table, wide.t(), ", a transposed view")
    casts(table, wide[:, ::2], ", every other column")
    for shape in [(128, 4), (8320, 1028)]:
        for layout in ("nvidia", "gfx950"):
            for columnwise in (False, True):
                swizzle(table, shape, layout, columnwise)
    print(f"\nA call that passes through to TE takes {pass_through_microseconds():.2f} µs longer.")
