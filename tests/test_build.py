"""The build cache. A tiny source stands in for the kernels, which take longer to compile."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from te_overlay.kernels import build, toolchain
from te_overlay.kernels.toolchain import BuildError
from tests.helpers import run, run_python

pytestmark = pytest.mark.slow

RANK = """
import ctypes, pathlib, sys
from te_overlay.kernels import build
library = build.built(build.Recipe("tiny", (pathlib.Path(sys.argv[1]),), ()))
print(ctypes.CDLL(library).answer())
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_OVERLAY_CACHE", str(tmp_path / "the cache"))
    file = tmp_path / "tiny.cpp"
    file.write_text('extern "C" int answer() { return 42; }')
    return file


def start_rank(source, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", RANK, source],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_eight_ranks_build_once(source):
    outputs = [rank.communicate() for rank in [start_rank(source) for _ in range(8)]]
    assert [out for out, _ in outputs] == ["42\n"] * 8
    assert sum(err.count("compiling the tiny kernels") for _, err in outputs) == 1
    assert start_rank(source, CXX="/missing").communicate() == ("42\n", "")


def test_a_killed_build_leaves_nothing_in_the_way(source, tmp_path):
    started, stalling = tmp_path / "started", tmp_path / "stalling-g++"
    stalling.write_text(
        f'#!/bin/sh\ncase "$*" in *tiny.cpp*) touch {started}; sleep 20;; esac\nexec g++ "$@"'
    )
    stalling.chmod(0o755)
    rank = start_rank(source, CXX=str(stalling))
    while not started.exists():
        assert rank.poll() is None, rank.communicate()
        time.sleep(0.05)
    os.killpg(rank.pid, signal.SIGKILL)
    rank.wait()
    assert start_rank(source).communicate()[0] == "42\n"
    assert sorted(file.suffix for file in build.cache_folder().iterdir())[-1] == ".so"
    assert not list(build.cache_folder().glob("*.build*"))


def test_the_key_covers_source_torch_and_instruction_set(source, monkeypatch):
    names = {build.Recipe("tiny", (source,), flags).library() for flags in [(), ("-mavx2",)]}
    names.add(build.Recipe("tiny", (source,), (), "9.0").library())
    source.write_text("// changed")
    names.add(build.Recipe("tiny", (source,), ()).library())
    monkeypatch.setattr("torch.__version__", "9.9")
    names.add(build.Recipe("tiny", (source,), ()).library())
    assert len(names) == 5


def test_errors_say_what_to_do(source, tmp_path, monkeypatch):
    recipe = build.Recipe("tiny", (source,), ())
    source.write_text("this is not C++")
    with pytest.raises(BuildError, match=r"tiny\.cpp:1:1: error"):
        build.built(recipe)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match=r"no nvcc.*Install the CUDA toolkit"):
        build.built(build.Recipe("tiny", (source,), (), "9.0"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no C\+\+ compiler.*apt install g\+\+"):
        build.built(recipe)
    monkeypatch.setenv("TE_OVERLAY_CACHE", str(source / "below a file"))
    with pytest.raises(BuildError, match="Set TE_OVERLAY_CACHE"):
        build.built(recipe)
    with pytest.raises(BuildError, match="none for 'mps'"):
        build.load("mps")


def test_a_full_disk_is_named_and_leaves_no_library(source):
    program = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n" + RANK
    result = run(sys.executable, "-c", program, source, check=False)
    assert "BuildError" in result.stderr and "File size limit exceeded" in result.stderr
    assert [file.suffix for file in build.cache_folder().iterdir()] in ([], [".lock"])
    assert start_rank(source).communicate()[0] == "42\n"


def test_a_warm_cache_is_only_read(source):
    recipe = build.Recipe("tiny", (source,), ())
    library = build.built(recipe)
    library.with_suffix(".lock").unlink(missing_ok=True)
    before = library.parent.stat().st_mtime_ns
    assert build.built(recipe) == library and library.parent.stat().st_mtime_ns == before


@pytest.mark.skipif(not toolchain.instruction_set_flags(), reason="needs AVX2")
def test_a_lesser_cpu_does_not_take_our_library():
    program = "from te_overlay.kernels import build; print(build.recipe_for('cpu').library())"
    assert run_python(program).stdout != run_python(program, ATEN_CPU_CAPABILITY="default").stdout


def test_a_damaged_library_is_named(source):
    library = build.recipe_for("cpu").library()
    library.parent.mkdir()
    library.write_text("damaged")
    result = run_python(
        "import torch, te_overlay; te_overlay.mx.swizzle(torch.ones(1, 1).byte())", check=False
    )
    assert f"{library} does not load; delete it" in result.stderr


def test_nvcc_behind_a_wrapper_script(tmp_path, monkeypatch, cuda_home):
    wrapper = Path(tmp_path, "nvcc")
    wrapper.write_text(f'#!/bin/sh\nexec {cuda_home}/bin/nvcc "$@"')
    wrapper.chmod(0o755)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert toolchain.find_cuda_home() == cuda_home
