"""The build cache. A tiny source stands in for the kernels, which take longer to compile."""

import ctypes
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from te_overlay.kernels import build, toolchain
from te_overlay.kernels.toolchain import BuildError
from tests.helpers import run, run_python

pytestmark = pytest.mark.slow

RANK = """
import ctypes, pathlib, sys
from te_overlay.kernels import build
library = build.built(build.Target("tiny", (pathlib.Path(sys.argv[1]),), ()))
print(ctypes.CDLL(library).answer())
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_OVERLAY_CACHE", str(tmp_path / "the cache"))
    file = tmp_path / "tiny.cpp"
    file.write_text('extern "C" [[gnu::visibility("default")]] int answer() { return 42; }')
    return file


def start_rank(source, program=RANK, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", program, source],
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
    (abandoned,) = build.cache_folder().glob("*.build*")
    os.utime(abandoned, (0, 0))
    build.built(build.Target("tiny", (source,), ("-O1",)))
    assert not abandoned.exists()


@pytest.mark.parametrize("lock", ["lambda *_: None", "lambda *_: os.open('/', os.O_WRONLY)"])
def test_ranks_do_not_disturb_each_other_where_locks_do_not_hold(source, lock):
    program = f"import fcntl, os, torch; fcntl.flock = {lock}\n{RANK}"
    first = start_rank(source, program)
    while not list(build.cache_folder().glob("*.build*")):
        assert first.poll() is None, first.communicate()
        time.sleep(0.05)
    with mock.patch.object(fcntl, "flock"):
        build.built(build.Target("tiny", (source,), ()))
    assert first.communicate()[0] == "42\n"


def test_the_key_covers_source_torch_and_instruction_set(source, monkeypatch):
    names = {build.Target("tiny", (source,), flags).library() for flags in [(), ("-mavx2",)]}
    names.add(build.Target("tiny", (source,), (), "9.0").library())
    source.write_text("// changed")
    names.add(build.Target("tiny", (source,), ()).library())
    monkeypatch.setattr("torch.__version__", "9.9")
    names.add(build.Target("tiny", (source,), ()).library())
    assert len(names) == 5


def test_errors_say_what_to_do(source, tmp_path, monkeypatch):
    target = build.Target("tiny", (source,), ())
    source.write_text("this is not C++")
    with pytest.raises(BuildError, match=r"tiny\.cpp:1:1: error"):
        build.built(target)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match=r"no nvcc.*Install the CUDA toolkit"):
        build.built(build.Target("tiny", (source,), (), "9.0"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no C\+\+ compiler.*apt install g\+\+"):
        build.built(target)
    monkeypatch.setenv("TE_OVERLAY_CACHE", str(source / "below a file"))
    with pytest.raises(BuildError, match="Set TE_OVERLAY_CACHE"):
        build.built(target)
    with pytest.raises(BuildError, match="none for 'mps'"):
        build.load("mps")


def test_a_full_disk_is_named_and_leaves_no_library(source):
    program = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n" + RANK
    result = run(sys.executable, "-c", program, source, check=False)
    assert "BuildError" in result.stderr and "File size limit exceeded" in result.stderr
    assert [file.suffix for file in build.cache_folder().iterdir()] in ([], [".lock"])
    assert start_rank(source).communicate()[0] == "42\n"


def test_a_warm_cache_is_only_read(source):
    target = build.Target("tiny", (source,), ())
    library = build.built(target)
    library.with_suffix(".lock").unlink(missing_ok=True)
    before = library.parent.stat().st_mtime_ns
    assert build.built(target) == library and library.parent.stat().st_mtime_ns == before


@pytest.mark.skipif(not toolchain.instruction_set_flags(), reason="needs AVX2")
def test_a_lesser_cpu_does_not_take_our_library():
    program = "from te_overlay.kernels import build; print(build.target_for('cpu').library())"
    assert run_python(program).stdout != run_python(program, ATEN_CPU_CAPABILITY="default").stdout


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_truncated_library_is_built_again(source, kept):
    library = build.built(build.Target("tiny", (source,), ()))
    os.truncate(library, int(library.stat().st_size * kept))
    assert start_rank(source).communicate()[0] == "42\n"


def test_nvcc_behind_a_wrapper_script(tmp_path, monkeypatch, cuda_home):
    wrapper = Path(tmp_path, "nvcc")
    wrapper.write_text(f'#!/bin/sh\nexec {cuda_home}/bin/nvcc "$@"')
    wrapper.chmod(0o755)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert toolchain.find_cuda_home() == cuda_home


@pytest.mark.te
@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_a_toolkit_laid_out_as_pip_does(source, tmp_path, monkeypatch, cuda_home):
    home = tmp_path / f"nvidia/cu{torch.version.cuda.partition('.')[0]}"
    shutil.copytree(cuda_home / "bin", home / "bin")
    (home / "lib").mkdir()
    runtime = min(cuda_home.glob("lib*/libcudart.so.*"))  # It has no name without a version.
    (home / "lib" / runtime.name).symlink_to(runtime)
    for name in ("include", "nvvm"):
        (home / name).symlink_to(cuda_home / name)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert toolchain.find_cuda_home() == home
    library = build.built(build.Target("tiny", (source.rename(tmp_path / "tiny.cu"),), (), "9.0"))
    assert ctypes.CDLL(library).answer() == 42
