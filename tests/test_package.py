"""The package as users get it: installed elsewhere, read-only, and running the example."""

import math
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from te_overlay.kernels import build
from tests.helpers import ROOT, needs_te, run, run_python, varied

safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/cast_model_weights.py"


@pytest.fixture
def model(tmp_path):
    tensors = {
        "odd": varied((131, 77), torch.bfloat16),
        "zeros": torch.zeros(4, 4),
        "overflowed": torch.full((2, 2), torch.inf),
        "bias": torch.ones(5),
        "indices": torch.ones(3, 3).long(),
    }
    safetensors.save_file(tensors, tmp_path / "a model.safetensors")
    return tmp_path / "a model.safetensors"


def files_in(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example(tmp_path, model, source):
    clone, site = tmp_path / "clone", tmp_path / "site packages"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = (sys.executable, "-m", "pip")
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], ["commit", "-m", "A snapshot"]):
            run(*git, *command)
        requirement = f"git+{clone.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement)
    before = files_in(site)

    # The wheel builds its kernels afresh. The same sources then find them in the cache.
    cache = {"TE_OVERLAY_CACHE": tmp_path / "cache"} if source == "wheel" else {}
    result = run(sys.executable, EXAMPLE, model, cwd=tmp_path, PYTHONPATH=site, **cache)
    assert "131 x 77" in result.stdout and "Every byte equals plain torch's" in result.stdout
    assert source == "git" or result.stderr.count("compiling the cpu kernels") == 1
    assert files_in(site) == before, "nothing may be written beside the package"


def test_the_example_names_a_bad_file(tmp_path):
    (tmp_path / "text.safetensors").write_text("not a model")
    for name in ("text.safetensors", "missing.safetensors"):
        result = run(sys.executable, EXAMPLE, os.fspath(tmp_path / name), check=False)
        assert (
            result.returncode == 1 and result.stderr.strip().count(f"cannot read {tmp_path}") == 1
        )


def test_the_mx_examples(tmp_path, model):
    pytest.importorskip("matplotlib")
    result = run(sys.executable, ROOT / "examples/compare_mx_formats.py", model, cwd=tmp_path)
    assert "NVFP4" in result.stdout and (tmp_path / "mx_formats.png").stat().st_size
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = ROOT / "examples/custom_scale_layout.py"
    assert (
        "gfx1250"
        in run(
            sys.executable,
            script,
            TORCH_EXTENSIONS_DIR=tmp_path,
            PATH=folders,
            TE_OVERLAY_CACHE=build.cache_folder(),
        ).stdout
    )


def test_the_padding_example(model):
    result = run(sys.executable, ROOT / "examples/pad_gpt2_head.py", model)
    assert "lm_head: (77, 131) padded to (80, 136)" in result.stdout


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a text.txt").write_text("Zwölf Boxkämpfer jagen Viktor.\r\n" * 60, "utf-8-sig")
    return tmp_path / "a text.txt"


def test_the_fine_tuning_example(tmp_path, text):
    pytest.importorskip("transformers")
    command = (sys.executable, ROOT / "examples/fine_tune.py", text, "--from-scratch", "--steps=5")
    result = run(*command, cwd=tmp_path)
    assert "O2: 6.13 bytes" in result.stdout
    assert (tmp_path / "fine_tune.png").stat().st_size
    text.write_text("Too wide.", "utf-16")
    assert "as UTF-8" in run(*command, cwd=tmp_path, check=False).stderr


@pytest.mark.te
@needs_te(2)
def test_the_recipes_example(tmp_path, text):
    pytest.importorskip("matplotlib"), pytest.importorskip("tqdm")
    script = ROOT / "examples/train_te_recipes.py"
    result = run(sys.executable, script, text, "--steps=10", cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"(\d\.\d{4})  [+-]", result.stdout)]
    assert len(losses) == 5 and max(losses) < math.log(256) - 1


def test_a_compiled_graph_is_not_reused_after_an_upgrade(tmp_path):
    shutil.copytree(ROOT / "te_overlay", tmp_path / "te_overlay")
    program = """
        import torch
        from te_overlay import mx
        job = torch.compile(lambda x: mx.quantize(x, "e4m3").dequantize() + 1, fullgraph=True)
        print(job(torch.ones(32))[0].item())
    """

    def result():
        return run_python(
            program,
            cwd=tmp_path,
            TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache",
            TORCHINDUCTOR_AUTOGRAD_CACHE=1,
        ).stdout

    assert float(result()) == 2
    source = tmp_path / "te_overlay/mx/quantization.py"
    source.write_text(source.read_text().replace("packed_of(_detached(x))", "packed_of(x * 2)"))
    assert float(result()) == 3
