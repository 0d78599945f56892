"""The back ends that this machine cannot, or would not, run by itself."""

import hashlib
import platform
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from te_overlay.kernels import build, toolchain
from tests.helpers import ROOT, run, run_python

pytestmark = pytest.mark.slow

TESTING = build.SOURCES.with_name("testing")
CUDA_SOURCES = sorted(build.SOURCES.glob("cuda/*.cu"))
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
    library = build.built(build.Recipe(name, sources, (*toolchain.CXX_FLAGS, *SANITIZE, *flags)))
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


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_cuda_compiles_without_spills(cuda_home, tmp_path, architecture):
    def compile_one(source):
        flags = ("-std=c++17", *toolchain.NVCC_FLAGS, f"-arch=sm_{architecture}", "-Xptxas=-v")
        keep = ("--cubin", "--keep", "--keep-dir", tmp_path, "-o", tmp_path / f"{source.stem}.out")
        return run(cuda_home / "bin/nvcc", *flags, "-Werror=all-warnings", *keep, source).stderr

    with ThreadPoolExecutor(2) as pool:
        report = "".join(pool.map(compile_one, CUDA_SOURCES))
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
    code = (tmp_path / "convert.ptx").read_text()
    assert re.search(r"ld\.global\S*\.v4\.[ub]32", code) and re.search(
        r"st\.global\S*\.v4\.[ub]32", code
    )
    assert ("cvt.rn.satfinite.e4m3x2.f32" in code) == (architecture >= 89)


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
