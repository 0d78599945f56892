"""Times our call, its peers and a plain copy side by side, and prints one table row for them."""

import argparse
import contextlib
import functools
import platform
import statistics
import time
import timeit
import warnings
from pathlib import Path

import torch

ROUNDS = 5
SECONDS_PER_ROUND = 0.04


def parse_arguments(description, shapes):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", nargs="+", default=shapes, metavar="ROWSxCOLUMNS")
    parser.add_argument("--only", default="", help="run the rows whose name contains this text")
    arguments = parser.parse_args()
    arguments.shapes = [tuple(map(int, shape.split("x"))) for shape in arguments.shapes]
    return arguments


def hardware(device):
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    model = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        model = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return f"{model}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def eager_and_compiled(name, function, *arguments):
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    return {
        f"{name} eager": lambda: function(*arguments),
        f"{name} compiled": lambda: compiled(*arguments),
    }


@functools.cache
def _larger_than_l2(device):
    return torch.empty(1 << 28, dtype=torch.uint8, device=device)


def _time_once(function, device):
    if device == "cpu":
        start = time.perf_counter()
        function()
        return time.perf_counter() - start
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _larger_than_l2(device).zero_()
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def medians(functions, device):
    """Seconds for each function. They take turns, so that a busy moment hurts them all."""
    times = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            deadline = time.perf_counter() + SECONDS_PER_ROUND
            if not times[name] or times[name][-1] < SECONDS_PER_ROUND:
                function()  # Warms the caches that the others have filled.
            times[name].append(_time_once(function, device))
            while time.perf_counter() < deadline:
                times[name].append(_time_once(function, device))
    return {name: statistics.median(each) for name, each in times.items()}


def microseconds(function, *arguments):
    """For a call that is too short to time by itself."""
    return min(timeit.repeat(lambda: function(*arguments), number=10_000, repeat=20)) * 100


def duration(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.4g} ms"


def same_bytes(ours, theirs):
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, theirs)), strict=True)
    return all(
        torch.equal(*(x.contiguous().flatten().view(torch.uint8) for x in pair)) for pair in pairs
    )


def within(tolerance):
    def agree(ours, theirs):
        return (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()

    return agree


def anything(*results):
    """For work whose results the tests check."""
    return True


class Table:
    def __init__(self, arguments):
        self.device, self.only = arguments.device, arguments.only
        print(f"{hardware(self.device)}; torch {torch.__version__}\n")
        print("| Work | Shape | Ours | Peers | Against the fastest | Of copy bandwidth |")
        print("|---|---|---|---|---|---|")

    def row(self, work, shape, ours, make_peers, bytes_moved=0, agree=same_bytes):
        """`bytes_moved` counts reads and writes; the copy moves as many."""
        if self.only not in work:
            return
        peers, failed, expected = {}, [], ours()
        for name, peer in make_peers().items():
            try:
                result = peer()
            except Exception as error:  # Such as a kernel for another GPU generation.
                warnings.warn(f"{name} cannot run {work}: {error!r:.200}", stacklevel=2)
                failed.append(f"{name} FAILS")
                continue
            assert agree(expected, result), f"{work}: we differ from {name}"
            peers[name] = peer
        source = torch.ones(bytes_moved // 8, dtype=torch.int32, device=self.device)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        times = medians({"ours": ours, "copy": copy, **peers}, self.device)
        cells = [
            work,
            " x ".join(map(str, shape)),
            duration(times["ours"]),
            ", ".join([*(f"{name} {duration(times[name])}" for name in peers), *failed]),
            f"{min(times[name] for name in peers) / times['ours']:.2f}x" if peers else "",
            f"{times['copy'] / times['ours']:.0%}" if bytes_moved > 1 << 20 else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
