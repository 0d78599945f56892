"""Importing, installing and undoing. Each case gets a fresh interpreter."""

import os
import re
import sys

import pytest

import te_overlay
from tests.helpers import TE_VERSION, needs_no_gpu, needs_no_te, needs_te, run, run_python

pytestmark = pytest.mark.te

SNAPSHOT = """
    import sys, torch

    def snapshot():
        modules = {n: m for n, m in sys.modules.items() if n.startswith("transformer_engine")}
        owners = {**modules, "Tensor": torch.Tensor}
        owners |= {
            f"{n}.{k}": v for n, m in modules.items() for k, v in vars(m).items()
            if isinstance(v, type) and v.__module__ == n
        }
        return {(n, k): v for n, owner in owners.items() for k, v in vars(owner).items()}

    def changed(before, after):
        return {key for key in {*before, *after} if before.get(key) is not after.get(key)}
"""

CAST_WORKS = """
    import torch, transformer_engine_extensions as tex
    from transformer_engine.pytorch.cpp_extensions import cast_to_fp8
    x = te_overlay.cast(torch.ones(2, 2), te_overlay.Dtypes.kfloat16)
    codes = cast_to_fp8(x, None, None, tex.DType.kFloat8E4M3, scale_inv=torch.ones(1))
    assert codes.unique().tolist() == [0x78]
"""


def path_with(folder):
    return f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"


def write_package(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return path_with(folder)


def test_import_is_light(tmp_path):
    program = """
        import sys, torch
        before = set(sys.modules)
        import te_overlay
        assert "te_overlay.overrides.te.table" not in sys.modules
        te_overlay.status()
        heavy = ("transformer_engine", "msamp", "torch.utils.cpp_extension", "torch._dynamo")
        assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
        assert not torch.cuda.is_initialized() and not hasattr(torch.Tensor, "cast")
    """
    run_python(program, TE_OVERLAY_CACHE=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


@needs_te()
@pytest.mark.parametrize("first", ["te_overlay", "transformer_engine.pytorch"])
def test_either_import_order(first):
    program = f"""
        import {first}
        import te_overlay
        assert (te_overlay.status()[0].state == "pending") == ({first!r} == "te_overlay")
        import transformer_engine.pytorch, te_overlay.standalone
        assert te_overlay.status()[0].state == "applied"
        assert transformer_engine.pytorch.Linear.__module__.endswith("module.linear")
    """
    run_python(program, CAST_WORKS)


@needs_te()
def test_install_twice_and_uninstall():
    program = """
        import transformer_engine.pytorch.cpp_extensions as cpp
        before, finders = snapshot(), list(sys.meta_path)
        import te_overlay
        patched = snapshot()
        te_overlay.install()
        assert changed(before, patched) and not changed(patched, snapshot())
        import msamp.te.extension, transformer_engine_extensions
        te_overlay.uninstall(), te_overlay.uninstall()
        assert not changed(before, snapshot()), changed(before, snapshot())
        assert sys.meta_path == finders and "msamp" not in sys.modules
        assert {row.state for row in te_overlay.status()} == {"skipped"}
        te_overlay.install()
        assert hasattr(torch.Tensor, "cast")
    """
    run_python(SNAPSHOT, program, CAST_WORKS)


@needs_te(1)
def test_te1_has_no_copy_left_unpatched_and_still_gets_its_own_calls():
    program = """
        import transformer_engine.pytorch.cpp_extensions as cpp, transformer_engine_torch as tex
        from transformer_engine.pytorch.cpp_extensions import fp8_cast_transpose_fused
        originals = [cpp.cast_to_fp8, fp8_cast_transpose_fused, tex.fused_cast_transpose]
        import te_overlay
        assert not [key for key, v in snapshot().items() if any(v is f for f in originals)]
        assert fp8_cast_transpose_fused is cpp.fp8_cast_transpose_fused
        assert cpp.cast_to_fp8.__wrapped__ is originals[0] is not tex.cast_to_fp8.__wrapped__

        class ClaimsCuda(torch.Tensor):
            is_cuda = True

        # TE's Python function calls this name, and ours does not.
        reached = []
        tex.fused_cast_transpose_noop = lambda *args, **kwargs: reached.append(args[0])
        x, codes = torch.ones(16, 16).as_subclass(ClaimsCuda), torch.zeros(2, 16, 16).byte()
        scalars = {name: torch.ones(1).as_subclass(ClaimsCuda) for name in ("scale", "amax", "scale_inv")}
        for inp, out in [(x, codes[0]), (x.t(), codes[0]), (x, codes[0].t())]:
            fp8_cast_transpose_fused(inp, None, None, tex.DType.kFloat8E4M3, out, codes[1], **scalars)
        assert len(reached) == 1 and reached[0] is x and codes.unique().tolist() == [0x38]
        assert "another library" in str(te_overlay.status())
    """
    run_python(SNAPSHOT, program)


@needs_te(2)
def test_te2_keeps_the_meaning_of_its_names():
    program = """
        import transformer_engine.pytorch.cpp_extensions as cpp, transformer_engine_torch as new
        before = dict(vars(cpp)), dict(vars(new))
        import torch, te_overlay, transformer_engine_extensions as old
        for names, module in zip(before, (cpp, new)):
            changed = {name for name, value in names.items() if getattr(module, name) is not value}
            assert {"quantize", "dequantize", "generic_gemm"} <= changed
            assert all(getattr(module, name).__wrapped__ is names[name] for name in changed)
        assert old.DType is new.DType and old.FP8TensorMeta is new.FP8TensorMeta
        assert old.fp8_transpose is not new.fp8_transpose
    """
    run_python(program)


@needs_no_te
def test_te_is_not_faked_until_standalone_is_imported():
    program = """
        import importlib.util, sys, pytest, te_overlay, transformer_engine_extensions
        assert importlib.util.find_spec("transformer_engine") is None
        assert te_overlay.status()[0][1:] == ("skipped", "Transformer Engine is not installed")
        import te_overlay.standalone, transformer_engine.pytorch as te
        assert te_overlay.status()[0].state == "applied" and not hasattr(te, "Linear")
        for statement in (
            "te.Linear",
            "from transformer_engine.pytorch import Linear",
            "import transformer_engine.common.recipe",
            "transformer_engine_extensions.gelu",
        ):
            with pytest.raises((AttributeError, ImportError), match="real Transformer Engine"):
                exec(statement)
        te_overlay.uninstall()
        assert not [name for name in sys.modules if name.startswith("transformer_engine")]
        te_overlay.install()
    """
    run_python(program, CAST_WORKS)


@pytest.mark.parametrize(
    ("top", "order"),
    [
        ("raise OSError('libcudnn is gone')", "te_overlay, te"),
        (swallow := "try: from . import pytorch\nexcept ImportError: pass", "te_overlay, te"),
        (swallow, "te, te_overlay"),
    ],
)
def test_a_broken_te_is_reported(tmp_path, top, order):
    files = {
        "transformer_engine/__init__.py": top,
        "transformer_engine/pytorch/__init__.py": "raise ImportError('libcudnn is gone')",
        "te.py": "try: import transformer_engine\nexcept OSError: pass",
    }
    program = f"""
        import {order}
        first = te_overlay.status()[0]
        assert first.state == "skipped" and "libcudnn is gone" in first.reason, first
        import te_overlay.standalone
    """
    result = run_python(program, CAST_WORKS, PYTHONPATH=write_package(tmp_path, files))
    assert "stands in for a TE that fails to import" in result.stderr


def test_msamp_resolves_to_ours():
    program = """
        import pytest, torch, te_overlay
        from msamp.common.dtype import Dtypes, Floating
        from msamp.common.tensor import ScalingMeta, ScalingTensor, TypeCast
        from msamp.te import extension
        x = torch.ones(2, 3)
        assert type(x.cast(Dtypes.kfloat16)) is te_overlay.ScalingTensor is ScalingTensor
        assert x.fused_cast_transpose(Dtypes.kfloat8_e4m3)[1].shape == (3, 2)
        assert x.qtype == Dtypes.kfloat32
        job = torch.compile(lambda x: x.cast(Dtypes.kfloat16).float(), backend="eager")
        assert torch.equal(job(x), x)
        with pytest.raises(ImportError, match="msamp.deepspeed"):
            import msamp.deepspeed
    """
    run_python(program)


def test_a_real_msamp_keeps_all_but_its_te_modules(tmp_path):
    files = {
        "msamp/__init__.py": "from msamp.te import TeReplacer",
        "msamp/common.py": "REAL = True",
        "msamp/te/__init__.py": "raise SystemExit('this would overwrite TE')",
    }
    program = """
        import torch, te_overlay, msamp.common, msamp.te.extension
        assert msamp.common.REAL and not hasattr(torch.Tensor, "cast")
        assert te_overlay.status()[-1][1:] == ("skipped", "the real one is installed")
    """
    run_python(program, PYTHONPATH=write_package(tmp_path, files))


def test_doctor():
    report = run(sys.executable, "-m", "te_overlay", "doctor").stdout
    assert "torch: 2." in report and "Everything works." in report
    assert re.search(r"\d+ (applied|skipped): ", report) and len(report.splitlines()) < 40
    assert "bytes equal torch's cast" in report and "DIFFER" not in report


# Names that a release lacks, or has its own of.
NOT_APPLIED = {
    (1, 13): """assert_dim_for_all_gather check_fp8_block_scaling_support check_gemm_dims
        check_mxfp8_support check_nvfp4_support noop_cat""",
    (2, 12): """_create_columnwise _launch_grouped_dbias _noop_cat check_gemm_dims create_empty_quantized_tensor dglu
        dsituglu fp8_transpose reset_recipe_state glu multi_tensor_scale_tensor nvfp4_2d_scale_transpose
        nvfp4_data_transpose scaled_clamped_dswiglu scaled_clamped_swiglu scaled_dsituglu
        scaled_dsrelu scaled_dswiglu scaled_situglu scaled_srelu scaled_swiglu shape situglu
        splits_to_offsets splits_to_offsets_multi""",
    (2, 16): """_noop_cat assert_dim_for_all_gather check_gemm_dims dsituglu fp8_transpose
        scaled_clamped_dswiglu scaled_clamped_swiglu scaled_dsituglu scaled_dsrelu scaled_dswiglu
        scaled_situglu scaled_srelu scaled_swiglu situglu splits_to_offsets_multi""",
    (2, 19): """_noop_cat assert_dim_for_all_gather check_gemm_dims dsituglu fp8_transpose
        reset_recipe_state scaled_dsituglu scaled_situglu situglu""",
    (2, 21): "_noop_cat assert_dim_for_all_gather fp8_transpose reset_recipe_state",
}  # fmt: skip


@pytest.mark.skipif(TE_VERSION not in NOT_APPLIED, reason="needs a real TE that is pinned here")
@needs_no_gpu
def test_which_patches_apply(te):
    from te_overlay.overrides.te.table import GROUPS

    states = {row.target: row.state for row in te_overlay.status()}
    meant = {each.target for group in GROUPS if group.is_for(TE_VERSION) for each in group.patches}
    left = {target.rpartition(".")[2] for target in meant if states[target] != "applied"}
    assert left == set(NOT_APPLIED[TE_VERSION].split()) and "failed" not in states.values()


@needs_te()
def test_a_renamed_attribute_takes_back_its_group_and_no_more():
    program = """
        import transformer_engine.pytorch as te
        del te.utils.assert_dim_for_fp8_exec
        forward, code = te.Linear.forward, te.Linear.__init__.__code__
        import te_overlay
        failed = [row for row in te_overlay.status() if row.state == "failed"]
        assert failed and all("assert_dim_for_fp8_exec" in row.reason for row in failed)
        assert te.Linear.forward is forward and te.Linear.__init__.__code__ is code
    """
    assert "could not patch" in run_python(program, CAST_WORKS).stderr


@needs_no_te
@pytest.mark.parametrize("version", ["2.99.0", "3.0.0", "unknown"])
def test_a_te_that_we_do_not_know_still_imports(tmp_path, version):
    files = {
        "transformer_engine/__init__.py": f"__version__ = {version!r}",
        "transformer_engine/pytorch/__init__.py": "class Linear: ...",
    }
    program = """
        import te_overlay, transformer_engine.pytorch as te
        assert te.Linear and "applied" not in {row.state for row in te_overlay.status()}
    """
    run_python(program, PYTHONPATH=write_package(tmp_path, files))


@needs_no_te
@pytest.mark.parametrize("first", ["te_overlay", "transformer_engine"])
def test_the_release_is_known_while_te_is_still_importing(tmp_path, first):
    files = {
        "transformer_engine-2.5.0.dist-info/METADATA": "Name: transformer_engine\nVersion: 2.5.0",
        "transformer_engine/__init__.py": "from . import pytorch\n__version__ = '2.5.0'",
        "transformer_engine/pytorch/__init__.py": "import transformer_engine_torch",
        "transformer_engine_torch.py": "def quantize(): ...",
    }
    program = f"""
        import {first}
        import te_overlay, transformer_engine.pytorch
        rows = {{row.target: row for row in te_overlay.status()}}
        assert rows["transformer_engine_torch.quantize"].state == "applied"
        assert "2.12 to" in rows["transformer_engine_torch.generic_gemm"].reason
    """
    run_python(program, PYTHONPATH=write_package(tmp_path, files))


@needs_te()
@needs_no_gpu
def test_uninstalling_gives_te_its_own_code_back():
    program = """
        import pytest, transformer_engine.pytorch as te
        code = te.Linear.__init__.__code__, te.Linear.__init__.__defaults__
        import te_overlay
        assert te.Linear(4, 4).weight.is_cpu
        te_overlay.uninstall()
        assert (te.Linear.__init__.__code__, te.Linear.__init__.__defaults__) == code
        with pytest.raises((AssertionError, RuntimeError)):
            te.Linear(4, 4)
    """
    run_python(program)
