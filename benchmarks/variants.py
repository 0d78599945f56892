"""Builds the kernels with several settings at once, and times each: python -m benchmarks.variants

A setting NAME=1,2 defines TE_OVERLAY_NAME as 1 and as 2, and every combination is built. Each
variant must give the same bytes as the first.
"""

import argparse
import dataclasses
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

import te_overlay
from benchmarks.harness import hardware, medians
from te_overlay import Dtypes, mx
from te_overlay.kernels import build
from te_overlay.scaling import fused_cast_transpose


def target_with(device, settings):
    usual, flags = build.target_for(device), tuple(f"-DTE_OVERLAY_{each}" for each in settings)
    if device == "cpu":
        return dataclasses.replace(usual, cxx_flags=usual.cxx_flags + flags)
    return dataclasses.replace(usual, nvcc_flags=usual.nvcc_flags + flags)


def calls(x):
    """Each kernel's call, and the bytes that it moves for an element."""
    fp8, meta = Dtypes.kfloat8_e4m3, te_overlay.ScalingMeta(Dtypes.kfloat8_e4m3, window_size=2)
    meta.amax_counter += 2  # Past the warm-up, a cast reads its input once.
    scaled, fp4 = te_overlay.cast(x, fp8), mx.quantize(x, "e2m1")
    squares = {"block": (128, 128), "scale": "float32"}
    return {
        "cast": (lambda: te_overlay.cast(x, fp8, meta).value, 3),
        "cast+transpose": (lambda: fused_cast_transpose(x, fp8, meta)[1].value, 4),
        "to bfloat16": (scaled.bfloat16, 3),
        "to float32": (scaled.float, 5),
        "MXFP8": (lambda: mx.quantize(x, "e4m3", layout="nvidia").codes, 3.03),
        "MXFP8, both": (lambda: mx.quantize_both(x, "e4m3")[1].codes, 4.06),
        "128 x 128": (lambda: mx.quantize(x, "e4m3", **squares).codes, 3),
        "MXFP4": (lambda: mx.quantize(x, "e2m1").codes, 2.53),
        "from MXFP4": (lambda: fp4.dequantize(torch.bfloat16), 2.53),
    }


def measure(device, settings, side):
    """For each call, its share of the copy bandwidth and a checksum. Needs a process of its own."""
    build.load(device, target_with(device, settings))
    torch.manual_seed(0)
    x = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    copy, work = torch.empty_like(x), calls(x)
    functions = {name: function for name, (function, _) in work.items()}
    times = medians({"copy": lambda: copy.copy_(x), **functions}, device)
    results = {}
    for name, (function, moved) in work.items():
        words = function().contiguous().view(torch.int64).flatten()
        checksum = (words * torch.arange(1, len(words) + 1, device=device)).sum().item()
        results[name] = (times["copy"] / 4 * moved / times[name], checksum)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=["LOADS=4,2,8", "TEAM=8,32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--side", type=int, default=8192, help="of the square input")
    arguments = parser.parse_args()
    device, pairs = arguments.device, [each.split("=") for each in arguments.settings]
    choices = [[f"{name}={value}" for value in values.split(",")] for name, values in pairs]
    variants = list(itertools.product(*choices))
    with ThreadPoolExecutor(os.cpu_count() // 2 or 1) as pool:
        list(pool.map(lambda settings: build.built(target_with(device, settings)), variants))

    print(f"{hardware(device)}; share of copy bandwidth\n")
    first = None
    for settings in variants:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results = process.submit(measure, device, settings, arguments.side).result()
        if first is None:
            first = results
            print(f"| Variant | {' | '.join(results)} |\n|{'---|' * (len(results) + 1)}")
        cells = [
            f"{share:.0%}" if checksum == first[name][1] else "DIFFERS"
            for name, (share, checksum) in results.items()
        ]
        print(f"| {' '.join(settings)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
