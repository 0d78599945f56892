"""Builds each device's library once, and loads it from the cache ever after."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from te_overlay.kernels import toolchain
from te_overlay.kernels.toolchain import BuildError

SOURCES = Path(__file__).with_name("csrc")

_HASH_BYTES = 32
_ABANDONED_AFTER_SECONDS = 24 * 3600

_log = logging.getLogger("te_overlay")
_loaded: dict[str, Path] = {}

# cpp_extension reads its settings from the environment, so it gets a process of its own.
_BUILD_PROGRAM = (
    "import json, sys; job = json.load(sys.stdin); sys.path[:] = job.pop('path'); "
    "from torch.utils.cpp_extension import load; load(**job, is_python_module=False)"
)


@dataclass(frozen=True)
class Target:
    """Everything that decides a library's content, besides the headers and torch."""

    name: str
    sources: tuple[Path, ...]
    cxx_flags: tuple[str, ...]
    cuda_architectures: str = ""
    nvcc_flags: tuple[str, ...] = toolchain.NVCC_FLAGS

    def library(self) -> Path:
        digest = hashlib.sha256()
        machine = (platform.machine(), platform.libc_ver(), torch.version.git_version)
        flags = (self.cxx_flags, self.nvcc_flags, self.cuda_architectures)
        digest.update(repr((torch.__version__, machine, flags)).encode())
        for file in (*self.sources, *sorted(SOURCES.rglob("*.*h"))):
            digest.update(file.read_bytes())
        return cache_folder() / f"{self.name}-{digest.hexdigest()[:20]}.so"


def cache_folder() -> Path:
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("TE_OVERLAY_CACHE") or f"{root}/te_overlay").expanduser().absolute()


def target_for(device_type: str) -> Target:
    binding = SOURCES / "binding/register.cpp"
    if device_type == "cpu":
        flags = (*toolchain.CXX_FLAGS, *toolchain.instruction_set_flags())
        return Target("cpu", (binding, *sorted(SOURCES.glob("cpu/*.cpp"))), flags)
    if device_type == "cuda" and torch.version.cuda:
        flags = (*toolchain.CXX_FLAGS, "-DTE_OVERLAY_CUDA")
        sources = (binding, *sorted(SOURCES.glob("cuda/*.cu")))
        return Target("cuda", sources, flags, toolchain.cuda_architectures())
    raise BuildError(
        f"te_overlay has kernels for the CPU and for NVIDIA GPUs, and none for '{device_type}' "
        f"in torch {torch.__version__}"
    )


def load(device_type: str, target: Target | None = None) -> Path:
    """Registers the kernels for "cpu" or "cuda" with torch, and returns their library.

    `target` builds them in another way, for tuning or testing. A process loads only the first.
    """
    if device_type not in _loaded:
        library = built(target or target_for(device_type))
        try:
            torch.ops.load_library(str(library))
        except OSError as error:
            raise BuildError(
                f"{library} does not load; delete it to rebuild it. {error.__cause__ or error}"
            ) from error
        _loaded[device_type] = library
    return _loaded[device_type]


def built(target: Target) -> Path:
    """The target's library. Of several processes that miss it, one builds and the rest wait."""
    library = target.library()
    try:
        if not _is_whole(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            with _turn_to_build(library):
                if not _is_whole(library):
                    _build(target, library)
    except OSError as error:
        raise BuildError(
            f"cannot build the kernels in {library.parent}: {error}. "
            "Set TE_OVERLAY_CACHE to a folder that you can write to."
        ) from error
    return library


def _is_whole(library: Path) -> bool:
    """Loading a truncated library kills the process, so each one ends with its own hash."""
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-_HASH_BYTES]).digest() == content[-_HASH_BYTES:]


@contextlib.contextmanager
def _turn_to_build(library: Path) -> Iterator[None]:
    """Only saves work. Where locks fail or do not hold, as on NFS, each process builds its own."""
    from filelock import FileLock

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            # The system releases this lock when its holder is killed, which torch's own does not.
            held.enter_context(FileLock(library.with_suffix(".lock")))
        yield


def _build(target: Target, library: Path) -> None:
    environment = _build_environment(target)
    _log.warning("te_overlay: compiling the %s kernels, once, into %s", target.name, library)
    _remove_abandoned_builds(library.parent)
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build", dir=library.parent) as folder:
        if target.cuda_architectures:
            # torch links with -lcudart, and pip's toolkit has that library only with its version.
            runtime = toolchain.find_cuda_runtime(Path(environment["CUDA_HOME"]))
            Path(folder, "libcudart.so").symlink_to(runtime)
        job = {
            "path": [str(entry) for entry in sys.path],
            "name": "kernels",
            "sources": [str(source) for source in target.sources],
            "extra_cflags": target.cxx_flags,
            "extra_ldflags": (*target.cxx_flags, "-L."),
            "extra_cuda_cflags": target.nvcc_flags,
            "build_directory": folder,
        }
        result = subprocess.run(
            [sys.executable, "-c", _BUILD_PROGRAM],
            input=json.dumps(job),
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode != 0:
            raise BuildError(f"compiling the {target.name} kernels failed:\n{result.stdout}")
        _publish(Path(folder, "kernels.so"), library)


def _remove_abandoned_builds(cache: Path) -> None:
    """Only age tells a killed build from one that another machine is still running."""
    for folder in cache.glob("*.build*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(folder)


def _publish(product: Path, library: Path) -> None:
    with product.open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())
        file.flush()
        os.fsync(file.fileno())
    # On NFS, replacing a library that another machine has loaded would kill its process.
    if not _is_whole(library):
        product.replace(library)


def _build_environment(target: Target) -> dict[str, str]:
    toolchain.find_cxx()
    # A virtual environment that was not activated still has ninja beside its Python.
    search_path = (os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent))
    environment = {**os.environ, "PATH": os.pathsep.join(search_path)}
    if target.cuda_architectures:
        environment["CUDA_HOME"] = str(toolchain.find_cuda_home())
        environment["TORCH_CUDA_ARCH_LIST"] = target.cuda_architectures
    return environment
