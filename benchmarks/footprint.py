"""Import, first build, and time and memory at ten times the size: python -m benchmarks.footprint"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import te_overlay
from benchmarks.harness import duration, hardware, medians, parse_arguments
from te_overlay import Dtypes, mx
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.overrides.te.te1.wrappers import fp8_cast_transpose_fused


def seconds_in_new_process(setup, statement, **environment):
    program = f"import time; {setup}; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"  # noqa: E501
    command = [sys.executable, "-c", program]
    return float(subprocess.check_output(command, env=os.environ | environment))


def start_up(device):
    with tempfile.TemporaryDirectory() as folder:
        # With byte code, as pip installs it. The first run writes that.
        cached = {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        times = [
            seconds_in_new_process("import torch", "import te_overlay", **cached) for _ in range(5)
        ]
        print(f"Importing te_overlay after torch takes {duration(statistics.median(times))}.")
        setup, statement = "from te_overlay.kernels import build", f"build.load({device!r})"
        seconds = seconds_in_new_process(setup, statement, TE_OVERLAY_CACHE=folder)
        print(f"The first build of the {device} kernels takes {seconds:.0f} s.")


def peak_bytes(function, device):
    """What the call adds, at its peak, to the memory in use."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before

    def resident(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    function()
    return resident("VmHWM") - before


def calls(x):
    """Each call, and the bytes that it returns for each element."""
    scaled, blocks = te_overlay.cast(x, Dtypes.kfloat16), mx.quantize(x, "e2m1")
    weight = te_overlay.ScalingParameter(scaled.clone())
    weight.grad = LowBitGradient.of(x.float())
    fp8, scale_inv = Dtypes.kfloat8_e4m3, x.new_ones(1, dtype=torch.float32)

    def cast_transpose():
        return fp8_cast_transpose_fused(scaled, None, None, fp8, scale_inv=scale_inv)

    return {
        "cast": (lambda: te_overlay.cast(x, fp8), 1),
        "ScalingTensor cast+transpose": (cast_transpose, 2),
        "quantize e4m3, both": (lambda: mx.quantize_both(x, "e4m3", layout="nvidia"), 2 + 1 / 16),
        "quantize nvfp4": (lambda: mx.quantize(x, "nvfp4"), 1 / 2 + 1 / 16),
        "dequantize e2m1": (lambda: blocks.dequantize(x.dtype), 2),
        "AdamW step, O2": (te_overlay.LBAdamW([weight]).step, 0),
    }


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, ["8192x8192", "81920x8192"])
    device = arguments.device
    print(f"{hardware(device)}; torch {torch.__version__}\n")
    print("| Work | Shape | Time | For an element: time | peak bytes | bytes of results |")
    print("|---|---|---|---|---|---|")
    for rows, columns in arguments.shapes:
        x = torch.randn(columns, device=device) * torch.randn(rows, 1, device=device)
        for name, (function, results) in calls(x := x.bfloat16()).items():
            if arguments.only not in name:
                continue
            seconds = medians({name: function}, device)[name]
            peak = peak_bytes(function, device) / x.numel()
            cells = (
                duration(seconds),
                f"{seconds / x.numel() * 1e12:.3g} ps",
                f"{peak:.2f}",
                f"{results:.2f}",
            )
            print(f"| {name} | {rows} x {columns} | {' | '.join(cells)} |", flush=True)
    print()
    start_up(device)
