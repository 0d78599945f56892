import os
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest
import torch

import te_overlay
from te_overlay.kernels import build, toolchain

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cpu-library", type=Path, help="serve CPU tensors from this library")
    parser.addoption("--huge", action="store_true", help="also run the tests that need 10 GB")


def pytest_configure(config):
    os.environ.setdefault("NVTE_TORCH_COMPILE", "0")  # TE would compile its small fusions.
    if library := config.getoption("--cpu-library"):
        torch.ops.load_library(library)
        build._loaded["cpu"] = library
    # The tests' subprocesses must import this checkout, wherever they run.
    root = str(Path(te_overlay.__file__).parents[1])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs 10 GB of memory; pass --huge")
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned_allocations(request):
    """Around kernels and TE, torch.empty gives 255 or NaN, so a byte never written shows."""
    poison = any(map(request.node.get_closest_marker, ("kernels", "te")))
    torch._C._set_deterministic_algorithms(poison, warn_only=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def te(monkeypatch):
    import transformer_engine.pytorch as te
    import transformer_engine.pytorch.fp8  # noqa: F401

    # TE 2.21 unpickles delayed scaling's state only when it is told to.
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    te.fp8.FP8GlobalStateManager.reset()
    return te


@pytest.fixture(scope="session")
def te1():
    """TE 1.x's two modules: patched on a real TE, and standalone without one."""
    import te_overlay.standalone  # noqa: F401, I001
    import transformer_engine.pytorch.cpp_extensions as texcpp
    import transformer_engine_extensions as tex

    return SimpleNamespace(tex=tex, texcpp=texcpp)


@pytest.fixture(scope="session")
def cuda_home():
    try:
        return toolchain.find_cuda_home()
    except toolchain.BuildError:
        pytest.skip("needs nvcc")
