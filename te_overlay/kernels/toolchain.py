"""The compilers, and the flags that suit this machine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from te_overlay import hardware

# Fusing a multiply and an add would round differently on each device.
CXX_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden")
NVCC_FLAGS = ("-O3", "-fmad=false", "-Xcompiler=-fvisibility=hidden")


class BuildError(RuntimeError):
    """The kernels could not be built. The message says what to do."""


def instruction_set_flags() -> tuple[str, ...]:
    """Follows torch's choice, which ATEN_CPU_CAPABILITY can lower. Arm's NEON needs no flag."""
    capability = torch.backends.cpu.get_cpu_capability()
    flags = ["avx2", "fma", "f16c"] if capability in ("AVX2", "AVX512") else []
    if capability == "AVX512":
        flags += ["avx512f", "avx512bw", "avx512dq", "avx512vl"]
    return tuple(f"-m{flag}" for flag in flags + ["avx512bf16"] * hardware.CPU_DOTS_BFLOAT16)


def cuda_architectures() -> str:
    """Those of the visible GPUs, or else the ones that TORCH_CUDA_ARCH_LIST names."""
    present = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    names = ";".join(f"{major}.{minor}" for major, minor in sorted(present))
    names = names or ";".join(os.environ.get("TORCH_CUDA_ARCH_LIST", "").split())
    if not names:
        raise BuildError(
            "no GPU is visible; to build for one, set TORCH_CUDA_ARCH_LIST to its compute "
            "capability, such as 9.0"
        )
    return names


def find_cxx() -> str:
    name = os.environ.get("CXX", "c++")
    path = shutil.which(name)
    if path is None:
        raise BuildError(
            f"te_overlay compiles its kernels on first use, and found no C++ compiler ({name!r}). "
            "Install g++ (apt install g++, or dnf install gcc-c++), or set CXX to one."
        )
    return path


def find_cuda_home() -> Path:
    """CUDA_HOME, or else the toolkit that pip installed for this torch, or else the system's."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    major = str(torch.version.cuda).partition(".")[0]
    from_pip = [f"{entry}/nvidia/cu{major}/bin" for entry in sys.path]
    usual = [*from_pip, os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    folders = f"{home}/bin" if home else os.pathsep.join(usual)
    nvcc = shutil.which("nvcc", path=folders)
    if nvcc is None:
        raise BuildError(
            "te_overlay compiles its CUDA kernels on first use, and found no nvcc in "
            f"{folders if home else 'PATH or /usr/local/cuda/bin'}. Install the CUDA toolkit "
            f"that matches torch's (CUDA {torch.version.cuda}), and set CUDA_HOME to it. From "
            "CUDA 13, te_overlay's extra `cuda` installs it with pip; leave CUDA_HOME unset then."
        )
    # nvcc may be a wrapper script, so ask it where it really is.
    report = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
    ).stderr
    here = re.search(r"_HERE_=(.+)", report)
    if here is None:
        raise BuildError(f"{nvcc} does not run; reinstall the CUDA toolkit.\n{report}")
    return Path(here[1]).parent


def find_cuda_runtime(home: Path) -> Path:
    """Where the toolkit has none, the result leads nowhere, and the linker looks further."""
    return min(home.glob("lib*/libcudart.so*"), default=home / "lib64/libcudart.so")
