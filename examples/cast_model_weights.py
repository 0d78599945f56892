"""Puts every weight matrix of a model through TE 1.x's three casts, as a ScalingTensor."""

import time
from collections import Counter

import torch
from weights import matrices, parser_for

import te_overlay.standalone  # Plain `import te_overlay` is enough where TE is installed.

# isort: split
import transformer_engine.pytorch.cpp_extensions as texcpp
import transformer_engine_extensions as tex
from msamp.common.dtype import Dtypes

E4M3, SLOT = tex.DType.kFloat8E4M3, tex.FP8FwdTensors.GEMM1_WEIGHT


def torch_cast(weight):
    scale = torch.exp2(torch.floor(torch.log2(448 / weight.meta.amax[0])))
    scaled = weight.value.float() * (scale.nan_to_num(posinf=1) * weight.meta.scale_inv)
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def torch_swizzle(scales):
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape)


def block_scales(matrix):
    """One E8M0 byte for each 32 values of a row."""
    blocks = torch.nn.functional.pad(matrix.float(), (0, -matrix.shape[1] % 32)).unflatten(
        1, (-1, 32)
    )
    return (torch.log2(blocks.abs().amax(2) / 448).ceil().clamp(-127, 127) + 127).to(torch.uint8)


def jobs(weight, meta, scales):
    """For each call: ours, the same in plain torch, and the bytes that it must move."""
    # Placeholders, as MS-AMP passes them: the call gives them their shape and dtype.
    codes, transposed = (torch.empty(0, 0, device=weight.device) for _ in range(2))

    def fused_cast_transpose():
        tex.fused_cast_transpose(
            weight, None, None, meta.scale_inv[int(SLOT)], codes, transposed, E4M3
        )
        return transposed

    def torch_transposed():
        return torch_cast(weight).t().contiguous()

    return {
        "cast_to_fp8": (
            lambda: texcpp.cast_to_fp8(weight, meta, SLOT, E4M3),
            lambda: torch_cast(weight),
            3 * weight.numel(),
        ),
        "fp8_cast_transpose_fused": (
            lambda: texcpp.fp8_cast_transpose_fused(weight, meta, SLOT, E4M3)[1],
            torch_transposed,
            4 * weight.numel(),
        ),
        "fused_cast_transpose": (fused_cast_transpose, torch_transposed, 4 * weight.numel()),
        "mx.swizzle": (
            lambda: te_overlay.mx.swizzle(scales),
            lambda: torch_swizzle(scales),
            2 * scales.numel(),
        ),
    }


def best_seconds(function, device):
    times = []
    for _ in range(3):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    arguments = parser_for(__doc__).parse_args()
    device = torch.device(arguments.device)
    meta = tex.FP8TensorMeta()
    meta.scale, meta.scale_inv = torch.ones(3, device=device), torch.ones(3, device=device)
    meta.amax_history = torch.zeros(1, 3, device=device)

    moved, our_seconds, torch_seconds = Counter(), Counter(), Counter()
    for name, matrix in matrices(arguments.model, device):
        weight = matrix.cast(Dtypes.kfloat16)
        if weight.has_inf_or_nan():
            print(f"{name:44} holds NaN or Inf, and is left out")
            continue
        for call, (ours, plain, size) in jobs(weight, meta, block_scales(matrix)).items():
            assert torch.equal(ours(), plain()), f"{call} differs from torch on {name}"
            moved[call] += size
            our_seconds[call] += best_seconds(ours, device)
            torch_seconds[call] += best_seconds(plain, device)
        codes = texcpp.cast_to_fp8(weight, meta, SLOT, E4M3)
        restored = texcpp.cast_from_fp8(codes, meta, SLOT, E4M3, tex.DType.kFloat32)
        error = (restored - matrix).norm() / matrix.float().norm().clamp(min=1e-30)
        print(f"{name:44} {matrix.shape[0]:6} x {matrix.shape[1]:<6} error {error:.2%}")

    print(f"\nEvery byte equals plain torch's. GB/s on {device}, counting reads and writes:")
    print(f"{'':26} {'te_overlay':>10} {'torch':>10}")
    for call, size in moved.items():
        ours, plain = size / our_seconds[call] / 1e9, size / torch_seconds[call] / 1e9
        print(f"{call:26} {ours:10.2f} {plain:10.2f} {ours / plain:7.1f}x")


if __name__ == "__main__":
    main()
