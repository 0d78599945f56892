"""The back ends that this machine cannot, or would not, run by itself."""

import hashlib
import platform
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from te_overlay import hardware
from te_overlay.kernels import build, toolchain
from tests.helpers import ROOT, run, run_python

pytestmark = pytest.mark.slow

TESTING = Path(__file__).with_name("host")
CUDA_SOURCES = sorted(build.SOURCES.glob("cuda/*.cu"))
FORMATS = (
    "float32",
    "bfloat16",
    "float16",
    "e4m3",
    "e5m2",
    "e2m3",
    "e3m2",
    "e2m1",
    "e8m0",
    "e5m3",
    "none",
)
SANITIZE = ("-fsanitize=address,alignment", "-fsanitize-undefined-trap-on-error", "-O1", "-g1")

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def run_kernel_tests(*options):
    command = (sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-p", "no:cacheprovider")
    result = run(*command, "-m", "kernels and not gpu", *options, cwd=ROOT)
    assert " passed" in result.stdout


def run_sanitized(monkeypatch, tmp_path, name, sources, *flags):
    runtimes = [run("g++", f"-print-file-name=lib{name}.so").stdout for name in ("asan", "stdc++")]
    monkeypatch.setenv("LD_PRELOAD", " ".join(map(str.strip, runtimes)))
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    # Python loads the library, so it needs the sanitizer. The compiler is only slowed by it.
    (tmp_path / "g++").write_text('#!/bin/sh\nunset LD_PRELOAD\nexec g++ "$@"')
    (tmp_path / "g++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    sources = (build.SOURCES / "binding/register.cpp", *sources)
    library = build.built(build.Target(name, sources, (*toolchain.CXX_FLAGS, *SANITIZE, *flags)))
    run_kernel_tests(f"--cpu-library={library}")


def test_cuda_sources_on_the_host_under_address_sanitizer(cuda_home, tmp_path, monkeypatch):
    sources = [tmp_path / f"{source.stem}.cpp" for source in CUDA_SOURCES]
    stand_in = hashlib.sha256((TESTING / "cuda_runtime.h").read_bytes()).hexdigest()
    for copy, source in zip(sources, CUDA_SOURCES, strict=True):
        copy.write_text(f"// {stand_in}\n{source.read_text()}")  # The hash renews the cache.
    folders = (TESTING, build.SOURCES / "cuda", cuda_home / "include")
    flags = (*(f"-I{folder}" for folder in folders), "--param=asan-stack=0", "-fno-strict-aliasing")
    run_sanitized(monkeypatch, tmp_path, "cuda_on_host", sources, *flags)


@on_x86
def test_cpu_sources_without_avx2_under_address_sanitizer(monkeypatch, tmp_path):
    run_sanitized(monkeypatch, tmp_path, "baseline", sorted(build.SOURCES.glob("cpu/*.cpp")))


@pytest.mark.skipif(not hardware.CPU_HAS_AVX512, reason="needs a CPU with AVX-512")
def test_cpu_sources_with_avx2(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    run_kernel_tests()


@on_x86
def test_cpu_sources_of_this_machine_under_address_sanitizer(monkeypatch, tmp_path):
    sources, flags = sorted(build.SOURCES.glob("cpu/*.cpp")), toolchain.instruction_set_flags()
    run_sanitized(monkeypatch, tmp_path, "native", sources, *flags)


@on_x86
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_arm_gives_the_same_bytes(tmp_path):
    def digest(compiler, flags, *emulator):
        sources = (TESTING / "digest.cpp", *build.SOURCES.glob("cpu/*.cpp"))
        run(
            compiler,
            "-std=c++17",
            *toolchain.CXX_FLAGS,
            *flags,
            *sources,
            "-o",
            tmp_path / compiler,
        )
        return run(*emulator, tmp_path / compiler).stdout.splitlines()

    with ThreadPoolExecutor() as pool:
        native = pool.submit(digest, "g++", toolchain.instruction_set_flags())
        arm = pool.submit(digest, "aarch64-linux-gnu-g++", ["-static"], "qemu-aarch64")
    assert arm.result() == native.result() != []


def machine_code(cubin):
    """The instructions of each kernel, by its name."""
    nvidia = pytest.importorskip("nvidia")
    tools = [path for root in nvidia.__path__ for path in Path(root).glob("*/bin/cuobjdump")]
    if not tools:
        pytest.skip("needs nvidia-cuda-cuobjdump")
    listing = run(tools[0], "-sass", cubin, NVDISASM_PATH=tools[0].parent).stdout
    for kernel in listing.split("Function : ")[1:]:
        name = run("c++filt", kernel.split()[0]).stdout
        name = re.sub(r"void |te_overlay::|\(anonymous namespace\)::", "", name)
        name = re.sub(r"\(Format\)(\d+)", lambda number: FORMATS[int(number[1])], name)
        yield name, "\n".join(re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][^;]+);", kernel))


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_cuda_machine_code(cuda_home, tmp_path, architecture):
    def compile_one(source):
        flags = ("-std=c++17", *toolchain.NVCC_FLAGS, f"-arch=sm_{architecture}", "-Xptxas=-v")
        output = ("--cubin", "-o", tmp_path / f"{source.stem}.cubin")
        return run(cuda_home / "bin/nvcc", *flags, "-Werror=all-warnings", *output, source).stderr

    with ThreadPoolExecutor(2) as pool:
        report = "".join(pool.map(compile_one, CUDA_SOURCES))
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}

    kernels = dict(pair for cubin in tmp_path.glob("*.cubin") for pair in machine_code(cubin))
    assert len(kernels) > 70
    for name, code in kernels.items():
        assert not re.search(r"\b(LDL|STL)\b", code), f"{name} uses local memory"
        if name.startswith("each<"):  # Scalars, and the block sizes that are not tuned.
            continue
        loads, stores = (len(re.findall(rf"\b{op}\S*\.128", code)) for op in ("LDG", "STG"))
        assert not re.search(r"I2F\.U64", code), f"{name} has a 64-bit division"
        if name.startswith(("convert_rows", "dequantize", "step")):
            # The wider side moves 16 bytes a thread, and never half a sector beside the last.
            assert max(loads, stores) >= (1 if name.startswith("step") else 4), name
            assert not re.search(r"STG\S*\.128 .*\+0x10\]", code), name
        else:
            assert loads and (stores or name.startswith("few_rows")), name
        if name.startswith("convert_rows"):
            runs = re.split(r"\b(?:STG|BRA|FMUL|FMNMX)\b", code)
            assert max(run.count("LDG") for run in runs) >= 4, f"{name} waits for each load"
        if name.startswith("quantize") or re.match(r"(convert|dequantize).*(e4m3|e5m2)", name):
            assert bool(re.search(r"F2FP\S*\.E(4M3|5M2)", code)) == (architecture >= 89), name


@pytest.mark.te
@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_cuda_library_links_and_registers(cuda_home):
    program = """
        import torch, te_overlay.kernels.build
        te_overlay.kernels.build.load("cuda")
        names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("te_overlay::")]
        assert names and all(torch._C._dispatch_has_kernel_for_dispatch_key(n, "CUDA") for n in names)
    """
    run_python(program, TORCH_CUDA_ARCH_LIST="9.0")
