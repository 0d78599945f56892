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

# The seconds that each part may take on a GPU. The stages add up to under nine minutes.
BUILD_LIMIT, CHECK_LIMIT = 70, 130
BENCHMARK_LIMITS = {
    "casts": 55,
    "mx": 75,
    "matmul": 35,
    "training": 50,
    "calls": 60,
    "footprint": 60,
}
CPU_SLOWDOWN = 15


def checks(device):
    """On the CPU, each is the nearest thing that a CPU can do."""
    huge = (*PYTEST, "--huge", "-m", "huge and gpu" if device == "cuda" else "huge and not gpu")
    if device == "cpu":
        return {
            "parity": (*PYTEST, "-m", "kernels and not gpu"),
            "sanitizer": (*PYTEST, "tests/kernels/test_back_ends.py", "-k", "on_the_host"),
            "graph capture": (
                *PYTEST,
                "tests/kernels/test_operators.py",
                "-k",
                "whole_graph and cpu",
            ),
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
        "graph capture": (*PYTEST, "tests/kernels/test_gpu_parity.py", "-k", "graphs"),
        "over 2^31 elements": huge,
    }


def benchmark(name, device):
    return (*PYTHON, f"benchmarks.{name}", f"--device={device}")


def file_of(name, suffix, logs):
    return logs / (re.sub(r"\W+", "-", name) + suffix)


def run_part(name, command, limit, logs):
    output, start = file_of(name, ".log", logs), time.perf_counter()
    with output.open("w") as out, output.with_suffix(".err").open("w") as err:
        part = subprocess.Popen(command, cwd=ROOT, stdout=out, stderr=err, start_new_session=True)
    try:
        verdict = "passed" if part.wait(limit) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        os.killpg(part.pid, signal.SIGKILL)
        part.wait()
        verdict = "OUT OF TIME"
    if verdict == "passed" and "pytest" in command and " passed" not in output.read_text():
        verdict = "SKIPPED"
    output.with_suffix(".verdict").write_text(verdict)
    print(f"{name}: {verdict}, {time.perf_counter() - start:.0f} s; see {output}", flush=True)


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


def write_page(device, logs, folder):
    """Returns whether every part passed. One that ran out of time keeps its rows so far."""

    def read(name, suffix, missing):
        file = file_of(name, suffix, logs)
        return file.read_text().strip() if file.exists() else missing

    parts = ["doctor", *checks(device), *BENCHMARK_LIMITS]
    verdicts, stem = (
        {name: read(name, ".verdict", "not run") for name in parts},
        f"benchmarks-{device}",
    )
    page = [
        f"# Benchmarks: {device}",
        f"Written by `python -m benchmarks.report --device {device}`. "
        "[Performance](performance.md) gives the method.",
        f"![Speed against the fastest peer]({stem}.png)",
        *(f"## {name}\n\n{read(name, '.log', 'Not run.')}" for name in BENCHMARK_LIMITS),
        "## Parts\n\n| Part | Result |\n|---|---|\n"
        + "\n".join(f"| {name} | {verdict} |" for name, verdict in verdicts.items()),
    ]
    (folder / f"{stem}.md").write_text(text := "\n\n".join(page) + "\n")
    plot(text, folder / f"{stem}.png")
    return set(verdicts.values()) == {"passed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--only", nargs="+", metavar="PART", help="the others keep their logs")
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="for the page and plot")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/report")
    parser.add_argument("--time-factor", type=float, help="multiplies every time limit")
    arguments = parser.parse_args()
    device, logs = arguments.device, arguments.logs / arguments.device
    factor = arguments.time_factor or (CPU_SLOWDOWN if device == "cpu" else 1)
    for folder in (arguments.output, logs):
        folder.mkdir(parents=True, exist_ok=True)

    def run(name, command, limit):
        if not arguments.only or name in arguments.only:
            run_part(name, command, limit * factor, logs)

    run("doctor", (*PYTHON, "te_overlay", "doctor"), BUILD_LIMIT)
    together = checks(device)
    if device == "cuda":  # With cores to spare, the peers fill torch.compile's cache meanwhile.
        compiling = ("casts", "mx", "matmul", "training")
        together |= {f"warm-up, {name}": benchmark(name, device) for name in compiling}
    with ThreadPoolExecutor(len(together) if device == "cuda" else 1) as pool:
        list(pool.map(lambda part: run(*part, CHECK_LIMIT), together.items()))
    for name, limit in BENCHMARK_LIMITS.items():
        run(name, benchmark(name, device), limit)
    return 0 if write_page(device, logs, arguments.output) else 1


if __name__ == "__main__":
    sys.exit(main())
