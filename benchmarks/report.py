"""Every check and benchmark for one device: python -m benchmarks.report

Writes benchmarks-DEVICE.md, its plot, and one log for each part. A part that fails or runs out of
time does not stop the others. Run it where Transformer Engine is installed, to compare with TE.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PYTHON = (sys.executable, "-m")
PYTEST = (*PYTHON, "pytest", "-q", "-p", "no:cacheprovider")

# The seconds that each part may take on a GPU. The stages add up to under eight minutes.
BUILD_LIMIT, CHECK_LIMIT = 70, 130
BENCHMARK_LIMITS = {"casts": 55, "mx": 75, "matmul": 35, "training": 50, "footprint": 60}
CPU_SLOWDOWN = 15


def checks(device):
    """On the CPU, each is the nearest thing that a CPU can do."""
    huge = (*PYTEST, "--huge", "-m", "huge and gpu" if device == "cuda" else "huge and not gpu")
    if device == "cpu":
        return {
            "parity": (*PYTEST, "-m", "kernels and not gpu"),
            "sanitizer": (*PYTEST, "tests/test_back_ends.py", "-k", "on_the_host"),
            "graph capture": (*PYTEST, "tests/test_operators.py", "-k", "whole_graph and cpu"),
            "over 2^31 elements": huge,
        }

    def sanitized(tool, *tests):
        # Without torch's cache, each tensor is an allocation whose bounds the tool knows.
        options = ("--error-exitcode=1", f"--tool={tool}", "--kernel-name", "kns=te_overlay")
        uncached = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")
        return (*uncached, "compute-sanitizer", *options, *PYTEST, "-m", "kernels and gpu", *tests)

    return {
        "parity": (
            *PYTEST,
            "-m",
            "gpu and not huge and not te and not kernels",
            "-k",
            "not graphs",
        ),
        "parity of the kernels": (*PYTEST, "-m", "gpu and kernels"),
        "parity with TE": (*PYTEST, "-m", "gpu and te"),
        "memcheck": sanitized("memcheck"),
        "racecheck": sanitized("racecheck", "-k", "fuzzed"),
        "graph capture": (*PYTEST, "tests/test_gpu_parity.py", "-k", "graphs"),
        "over 2^31 elements": huge,
    }


def benchmark(name, device):
    return (*PYTHON, f"benchmarks.{name}", f"--device={device}")


def run_part(name, command, limit, logs):
    """Returns the verdict, and whatever the part had printed by its end."""
    stem, start = logs / re.sub(r"\W+", "-", name), time.perf_counter()
    output, errors = stem.with_suffix(".log"), stem.with_suffix(".err")
    with output.open("w") as out, errors.open("w") as err:
        part = subprocess.Popen(command, cwd=ROOT, stdout=out, stderr=err, start_new_session=True)
    try:
        verdict = "passed" if part.wait(limit) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        os.killpg(part.pid, signal.SIGKILL)
        part.wait()
        verdict = "OUT OF TIME"
    print(f"{name}: {verdict}, {time.perf_counter() - start:.0f} s; see {output}", flush=True)
    return verdict, output.read_text()


def plot(text, path):
    from matplotlib.figure import Figure

    rows = [line.split(" | ") for line in text.splitlines() if re.search(r"\| [\d.]+x \|", line)]
    bars = {
        row[0].strip("| "): float(row[4].rstrip("x"))
        for row in rows
        if row[1] in ("4096 x 4096", "8320 x 1028", "4 x 4096 x 4096")
        and not re.search("e5m2|e3m2|swizzled|inear", row[0])
    }
    axes = Figure(figsize=(7, 1 + len(bars) / 4), layout="constrained").subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values())), fmt=" %.1fx")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="times as fast as the fastest peer, on large tensors", xmargin=0.12)
    axes.invert_yaxis()
    axes.figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="for the page and plot")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/report")
    parser.add_argument("--time-factor", type=float, help="multiplies every time limit")
    arguments = parser.parse_args()
    device, logs = arguments.device, arguments.logs
    factor = arguments.time_factor or (CPU_SLOWDOWN if device == "cpu" else 1)
    for folder in (arguments.output, logs):
        folder.mkdir(parents=True, exist_ok=True)

    doctor = (*PYTHON, "te_overlay", "doctor")
    results = {"doctor": run_part("doctor", doctor, BUILD_LIMIT * factor, logs)}
    with ThreadPoolExecutor(16 if device == "cuda" else 1) as pool:
        running = {
            name: pool.submit(run_part, name, command, CHECK_LIMIT * factor, logs)
            for name, command in checks(device).items()
        }
        # A GPU's machine has cores to spare, so the peers fill torch.compile's cache meanwhile.
        for name in ("casts", "mx", "matmul", "training") if device == "cuda" else ():
            pool.submit(
                run_part, f"warm-up, {name}", benchmark(name, device), CHECK_LIMIT * factor, logs
            )
    results |= {name: future.result() for name, future in running.items()}
    for name, limit in BENCHMARK_LIMITS.items():
        results[name] = run_part(name, benchmark(name, device), limit * factor, logs)

    stem = f"benchmarks-{device}"
    page = [
        f"# Benchmarks: {device}",
        f"Written by `python -m benchmarks.report --device {device}`. "
        "[Performance](performance.md) gives the method.",
        f"![Speed against the fastest peer]({stem}.png)",
        *(f"## {name}\n\n{results[name][1].strip()}" for name in BENCHMARK_LIMITS),
        "## Parts\n\n| Part | Result |\n|---|---|\n"
        + "\n".join(f"| {name} | {verdict} |" for name, (verdict, _) in results.items()),
    ]
    (arguments.output / f"{stem}.md").write_text(text := "\n\n".join(page) + "\n")
    plot(text, arguments.output / f"{stem}.png")
    return any(verdict != "passed" for verdict, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
