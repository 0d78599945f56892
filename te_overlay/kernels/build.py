"""Builds each device's library once, and loads it from the cache ever after."""

import hashlib
import json
import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from te_overlay.kernels import toolchain
from te_overlay.kernels.toolchain import BuildError

SOURCES = Path(__file__).with_name("csrc")

_log = logging.getLogger("te_overlay")
_loaded: dict[str, Path] = {}

# cpp_extension reads its settings from the environment, so it gets a process of its own.
_BUILD_PROGRAM = (
    "import json, sys; job = json.load(sys.stdin); sys.path[:] = job.pop('path'); "
    "from torch.utils.cpp_extension import load; load(**job, is_python_module=False)"
)


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a library's content, besides the headers and torch."""

    name: str
    sources: tuple[Path, ...]
    cxx_flags: tuple[str, ...]
    cuda_architectures: str = ""

    def library(self) -> Path:
        digest = hashlib.sha256()
        machine = (platform.machine(), platform.libc_ver(), torch.version.git_version)
        flags = (self.cxx_flags, toolchain.NVCC_FLAGS, self.cuda_architectures)
        digest.update(repr((torch.__version__, machine, flags)).encode())
        for file in (*self.sources, *sorted(SOURCES.rglob("*.*h"))):
            digest.update(file.read_bytes())
        return cache_folder() / f"{self.name}-{digest.hexdigest()[:20]}.so"


def cache_folder() -> Path:
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("TE_OVERLAY_CACHE") or f"{root}/te_overlay").expanduser().absolute()


def recipe_for(device_type: str) -> Recipe:
    binding = SOURCES / "binding/register.cpp"
    if device_type == "cpu":
        flags = (*toolchain.CXX_FLAGS, *toolchain.instruction_set_flags())
        return Recipe("cpu", (binding, *sorted(SOURCES.glob("cpu/*.cpp"))), flags)
    if device_type == "cuda" and torch.version.cuda:
        flags = (*toolchain.CXX_FLAGS, "-DTE_OVERLAY_CUDA")
        sources = (binding, *sorted(SOURCES.glob("cuda/*.cu")))
        return Recipe("cuda", sources, flags, toolchain.cuda_architectures())
    raise BuildError(
        f"te_overlay has kernels for the CPU and for NVIDIA GPUs, and none for '{device_type}' "
        f"in torch {torch.__version__}"
    )


def load(device_type: str) -> Path:
    """Registers the kernels for "cpu" or "cuda" with torch, and returns their library."""
    if device_type not in _loaded:
        library = built(recipe_for(device_type))
        try:
            torch.ops.load_library(str(library))
        except OSError as error:
            raise BuildError(
                f"{library} does not load; delete it to rebuild it. {error.__cause__ or error}"
            ) from error
        _loaded[device_type] = library
    return _loaded[device_type]


def built(recipe: Recipe) -> Path:
    """The recipe's library. Of several processes that miss it, one builds and the rest wait."""
    library = recipe.library()
    try:
        if not library.exists():
            from filelock import FileLock

            library.parent.mkdir(parents=True, exist_ok=True)
            # The system releases this lock when its holder is killed, which torch's own does not.
            with FileLock(library.with_suffix(".lock")):
                if not library.exists():
                    _build(recipe, library)
    except OSError as error:
        raise BuildError(
            f"cannot build the kernels in {library.parent}: {error}. "
            "Set TE_OVERLAY_CACHE to a folder that you can write to."
        ) from error
    return library


def _build(recipe: Recipe, library: Path) -> None:
    environment = _build_environment(recipe)
    _log.warning("te_overlay: compiling the %s kernels, once, into %s", recipe.name, library)
    for abandoned in library.parent.glob(f"{library.stem}.build*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build", dir=library.parent) as folder:
        job = {
            "path": [str(entry) for entry in sys.path],
            "name": "kernels",
            "sources": [str(source) for source in recipe.sources],
            "extra_cflags": recipe.cxx_flags,
            "extra_ldflags": recipe.cxx_flags,
            "extra_cuda_cflags": toolchain.NVCC_FLAGS,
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
            raise BuildError(f"compiling the {recipe.name} kernels failed:\n{result.stdout}")
        # Only a whole library, which the builder has loaded once, ever bears the final name.
        with Path(folder, "kernels.so").open("rb") as product:
            os.fsync(product.fileno())
        Path(folder, "kernels.so").replace(library)


def _build_environment(recipe: Recipe) -> dict[str, str]:
    toolchain.find_cxx()
    # A virtual environment that was not activated still has ninja beside its Python.
    search_path = (os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent))
    environment = {**os.environ, "PATH": os.pathsep.join(search_path)}
    if recipe.cuda_architectures:
        environment["CUDA_HOME"] = str(toolchain.find_cuda_home())
        environment["TORCH_CUDA_ARCH_LIST"] = recipe.cuda_architectures
    return environment
