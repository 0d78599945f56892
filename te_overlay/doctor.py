"""Reports the set-up, builds the kernels ahead of time, and tries them."""

import contextlib
import importlib
import importlib.metadata
import os
import platform
from collections import Counter
from collections.abc import Iterator

import torch

import te_overlay
from te_overlay import Dtypes, mx
from te_overlay.kernels import build, toolchain
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.scaling import fused_cast_transpose

_PACKAGES = ("te-overlay", "torch", "wrapt", "transformer-engine")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _samples(x: torch.Tensor) -> Iterator[torch.Tensor]:
    """Something from every kernel."""
    for qtype in (Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2):
        codes, transposed = fused_cast_transpose(x, qtype)
        yield from (codes.value, transposed.value, codes.meta.amax, codes.bfloat16())
        yield te_overlay.cast(x, Dtypes.kfloat16).cast(qtype).fp8_transpose().value
    for layout in ("nvidia", "gfx950"):
        swizzled = mx.swizzle(codes.value, layout)
        yield from (swizzled, mx.unswizzle(swizzled, x.shape, layout))
    for element in ("e4m3", "e2m3", "nvfp4"):
        for blocks in mx.quantize_both(x, element, layout="nvidia"):
            yield from (*blocks.packed.buffers(), blocks.dequantize())
    for blocks in mx.quantize_both(x, "e4m3", block=(128, 128), scale="float32"):
        yield from (*blocks.packed.buffers(), blocks.dequantize())
    yield mx.quantize(x, "e3m2", block=24).dequantize()
    # Small integers, so that every sum is exact.
    yield mx.matmul(x[:3].round(), mx.quantize(x.round(), "e4m3", rounding="floor").t())
    weight = te_overlay.ScalingParameter(te_overlay.cast(x, Dtypes.kfloat16))
    weight.grad = LowBitGradient.of(x.flip(0))
    te_overlay.LBAdamW([weight]).step()
    yield weight.value


def _try_cpu(x: torch.Tensor) -> tuple[bool, str]:
    ours = te_overlay.cast(x, Dtypes.kfloat8_e4m3)
    expected = (x * ours.meta.scale).to(torch.float8_e4m3fn).view(torch.uint8)
    same = torch.equal(ours.value, expected)
    isa = " ".join(toolchain.instruction_set_flags()) or platform.machine()
    verdict = "bytes equal torch's cast" if same else "BYTES DIFFER from torch's cast"
    return same, f"{isa}, {torch.get_num_threads()} threads; {verdict}"


def _try_gpu(x: torch.Tensor, index: int) -> tuple[bool, str]:
    pairs = zip(_samples(x), _samples(x.cuda(index)), strict=True)
    same = all(torch.equal(on_cpu, on_gpu.cpu()) for on_cpu, on_gpu in pairs)
    verdict = "bytes equal the CPU's" if same else "BYTES DIFFER from the CPU's"
    return same, f"{torch.cuda.get_device_name(index)}; {verdict}"


def _examine_back_end(device_type: str) -> bool:
    x = torch.randn(333, 528, generator=torch.Generator().manual_seed(0))
    try:
        print(f"  {device_type}: {build.load(device_type)}")
    except toolchain.BuildError as error:
        print(f"  {device_type}: {error}")
        return False
    gpus = range(torch.cuda.device_count())
    results = [_try_cpu(x)] if device_type == "cpu" else [_try_gpu(x, index) for index in gpus]
    for _, description in results or [(True, "built; there is no GPU to try it on")]:
        print(f"    {description}")
    return all(same for same, _ in results)


def examine() -> bool:
    """Prints the report, and returns whether the patches and this machine's back ends work."""
    print(f"Versions\n  python: {platform.python_version()}")
    for package in _PACKAGES:
        print(f"  {package}: {_version(package)}")

    with contextlib.suppress(Exception):  # The status gives the cause.
        importlib.import_module("transformer_engine.pytorch")
    print("\nPatches (te_overlay.status() lists each)")
    counts = Counter((row.state, row.reason) for row in te_overlay.status())
    for (state, reason), count in sorted(counts.items()):
        print(f"  {count} {state}: {reason}")

    print("\nBack ends")
    healthy = _examine_back_end("cpu")
    if torch.cuda.is_available() or (torch.version.cuda and os.environ.get("TORCH_CUDA_ARCH_LIST")):
        healthy &= _examine_back_end("cuda")
    else:
        print("  cuda: no GPU is visible. To build for one, set TORCH_CUDA_ARCH_LIST, such as 9.0")
    healthy &= all(state != "failed" for state, _ in counts)
    print("\nEverything works." if healthy else "\nSomething above has failed.")
    return healthy
