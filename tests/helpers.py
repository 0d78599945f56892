import importlib.metadata
import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from te_overlay import Dtypes, QuantizedTensor

ROOT = Path(__file__).parents[1]

QTYPES = {
    "e4m3": Dtypes.kfloat8_e4m3,
    "e5m2": Dtypes.kfloat8_e5m2,
    "float16": Dtypes.kfloat16,
    "bfloat16": Dtypes.kbfloat16,
    "float32": Dtypes.kfloat32,
}

TE_VERSION = next(
    (tuple(map(int, found.version.split(".")[:2]))
     for found in importlib.metadata.distributions(name="transformer_engine")),
    None,
)  # fmt: skip


def needs_te(major=None):
    wanted = "Transformer Engine" + (f" {major}.x" if major else "")
    missing = TE_VERSION is None or major not in (None, TE_VERSION[0])
    return pytest.mark.skipif(missing, reason=f"needs the real {wanted}")


needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
needs_no_te = pytest.mark.skipif(TE_VERSION is not None, reason="needs a Python without TE")


def run(*command, check=True, cwd=None, **environment):
    result = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        cwd=cwd,
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result


def run_python(*programs, **options):
    return run(sys.executable, "-c", "\n".join(map(textwrap.dedent, programs)), **options)


def assert_same(actual, expected):
    """Equal values, dtypes and shapes. NaN equals NaN, and the zeros differ."""
    actual, expected = (
        (x.dequantize(x.dtype) if isinstance(x, QuantizedTensor) else x).detach().cpu()
        for x in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        assert ((actual.signbit() == expected.signbit()) | actual.isnan()).all()


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def varied(shape, dtype=torch.float32, seed=0):
    """Random values over many binades."""
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.randint(-12, 6, shape, generator=generator)
    return (torch.randn(shape, generator=generator) * 2.0**exponents).to(dtype)


def random_bytes(shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=generator)


ARRANGEMENTS = ("contiguous", "offset", "reversed axes", "padded rows", "every other")
arrangements = st.sampled_from(ARRANGEMENTS)
sizes = st.one_of(st.integers(0, 40), st.sampled_from([64, 127, 128, 129, 256, 272, 300]))


def arranged(tensor, how, device="cpu"):
    """The same values, laid out differently in memory."""
    shape, like = tensor.shape, {"dtype": tensor.dtype, "device": device}
    if how == "contiguous" or not shape:
        view = torch.zeros(shape, **like)
    elif how == "offset":
        view = torch.zeros(tensor.numel() + 1, **like)[1:].view(shape)
    elif how == "reversed axes":
        view = torch.zeros(shape[::-1], **like).permute(*reversed(range(len(shape))))
    elif how == "padded rows":
        view = torch.zeros([size + 3 for size in shape], **like)[tuple(slice(n) for n in shape)]
    else:
        view = torch.zeros(*shape, 2, **like)[..., 1]
    return view.copy_(tensor)


def whole_storage(view):
    return view.new_empty(0).set_(view.untyped_storage())


def snapshot(tensor):
    """The values, as a plain float32 tensor that nothing else refers to."""
    return torch.empty(tensor.shape).copy_(tensor.detach())


def relative_error(actual, expected):
    return ((snapshot(actual) - snapshot(expected)).norm() / snapshot(expected).norm()).item()


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
