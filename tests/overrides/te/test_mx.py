"""MX tensors and ScalingTensors through TE's own calls."""

import pytest
import torch

import te_overlay
from te_overlay import Dtypes, cast, mx
from tests import reference
from tests.helpers import assert_same, needs_te, varied

pytestmark = pytest.mark.te


@pytest.mark.parametrize("has_scale", [True, False])
def test_an_mx_tensor_as_input(te1, device, has_scale):
    t = mx.quantize(varied((40, 70)).to(device), "e2m1", axis=0, layout="nvidia")
    values = reference.mx_quantize(varied((40, 70)), "e2m1", axis=0)[2]
    scale, amax, scale_inv = torch.tensor([3.0, 0, 0], device=device)
    scalars = {"scale": scale if has_scale else None, "amax": amax, "scale_inv": scale_inv}
    kind, factor = (
        te1.tex.DType.kFloat8E4M3,
        reference.power_of_two_scale(values.abs().max(), "e4m3"),
    )
    expected = reference.encode(values, "e4m3", 3 if has_scale else factor)
    assert_same(te1.texcpp.cast_to_fp8(t, None, None, kind, **scalars), expected)
    codes, transposed = te1.texcpp.fp8_cast_transpose_fused(t, None, None, kind, **scalars)
    te1.tex.fused_cast_transpose(t, *scalars.values(), codes.zero_(), None, kind)
    assert_same(codes, expected)
    assert_same(transposed, expected.t())
    assert amax.item() == values.abs().max().item()


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
@pytest.mark.parametrize("turned", [True, False])
def test_mx_tensors_as_output_buffers(te1, device, element, turned):
    x, kind = varied((40, 70)), te1.tex.DType.kFloat8E4M3
    like = {"layout": "nvidia", "device": device}
    rowwise = mx.empty((40, 70), element, **like)
    other = (
        mx.empty((70, 40), element, **like)
        if turned
        else mx.empty((40, 70), element, axis=0, **like)
    )
    te1.tex.fused_cast_transpose(x.to(device), None, None, None, rowwise, other, kind)
    lone = te1.texcpp.cast_to_fp8(
        x.to(device), None, None, kind, out=mx.empty((40, 70), element, **like)
    )
    made = te1.texcpp.fp8_cast_transpose_fused(
        cast(x.to(device), Dtypes.kfloat32), None, None, kind, lone.clone()
    )
    for t, source in [
        (rowwise, x),
        (other.move_axis(-1), x.t()),
        (lone, x),
        (made[0], x),
        (made[1], x.t()),
    ]:
        codes, scales, _ = reference.mx_quantize(source, element)
        assert_same(t.codes, codes)
        assert_same(t.scales, reference.swizzle(scales, "nvidia"))


def test_mx_buffers_that_do_not_fit(te1):
    x, good = torch.ones(8, 32), mx.quantize(torch.zeros(8, 32), "e4m3")
    for other, message in [
        (mx.empty((8, 32), "e4m3"), "cannot quantize"),
        (mx.empty((32, 8), "e5m2"), "otype is e4m3"),
        (torch.empty(32, 8).byte(), "must be one too"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            te1.tex.fused_cast_transpose(
                x, None, None, None, good, other, te1.tex.DType.kFloat8E4M3
            )
    assert not good.codes.any()


@pytest.fixture
def tex():
    import transformer_engine.pytorch  # noqa: F401
    import transformer_engine_torch

    return transformer_engine_torch


def mxfp8_quantizer(tex, swizzled=False, internal=False, **usage):
    from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer

    quantizer = MXFP8Quantizer(tex.DType.kFloat8E4M3, **usage)
    quantizer.optimize_for_gemm, quantizer.internal = swizzled, internal
    return quantizer


def assert_is_te_mxfp8_of(result, x, swizzled):
    matrix = x.reshape(-1, x.shape[-1])
    assert result._with_gemm_swizzled_scales == swizzled
    for direction, axis in (("rowwise", 1), ("columnwise", 0)):
        codes, scales, _ = reference.mx_quantize(matrix, "e4m3", axis=axis)
        data, actual = (
            getattr(result, f"_{direction}_{part}").cpu() for part in ("data", "scale_inv")
        )
        assert data.is_contiguous() and actual.is_contiguous()
        assert_same(data, codes[: matrix.shape[0], : matrix.shape[1]].reshape(x.shape))
        tiled = reference.swizzle(scales.movedim(axis, 1), "nvidia")
        assert actual.shape == tiled.movedim(1, axis).shape
        if swizzled:
            assert_same(actual.flatten(), tiled.flatten())
        else:
            assert_same(actual[: scales.shape[0], : scales.shape[1]], scales)
    expected = reference.mx_quantize(x, "e4m3")[2].float()
    assert_same(result.dequantize(dtype=torch.float32), expected)


@needs_te(2)
@pytest.mark.parametrize("internal", [False, True])
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(64, 96), (2, 64, 128), (33, 70)])
def test_mxfp8_quantizer(tex, device, shape, swizzled, internal):
    x = varied(shape, torch.bfloat16)
    result = mxfp8_quantizer(tex, swizzled, internal)(x.to(device))
    assert type(result).__name__ == ("MXFP8TensorStorage" if internal else "MXFP8Tensor")
    assert type(result).__module__.startswith("transformer_engine")
    assert_is_te_mxfp8_of(result, x, swizzled)
    for _ in range(2):
        tex.swizzle_scales_for_gemm_(result)
        assert_is_te_mxfp8_of(result, x, True)


@needs_te(2)
def test_mxfp8_in_place_with_gradients_and_one_direction(tex, device):
    x, quantizer = varied((64, 96)).to(device).requires_grad_(), mxfp8_quantizer(tex)
    out = quantizer.make_empty(x.shape, device=device)
    address = out._rowwise_data.data_ptr()
    assert quantizer.quantize(cast(x, Dtypes.kfloat32), out=out) is out
    quantizer.update_quantized(x * 0, out, noop_flag=torch.ones(1, device=device))
    assert_is_te_mxfp8_of(out, x, False)
    assert out._rowwise_data.data_ptr() == address

    (quantizer(x).dequantize() * 2).sum().backward()
    assert x.grad.unique().tolist() == [2]
    columns = mxfp8_quantizer(tex, rowwise=False)(x.detach())
    assert columns._rowwise_data is None
    assert_same(
        tex.dequantize(columns, tex.DType.kFloat32),
        reference.mx_quantize(x, "e4m3", axis=0)[2].float(),
    )


@needs_te(2)
@pytest.mark.parametrize("kind", ["delayed", "current", "mxfp8"])
@pytest.mark.parametrize("source", ["scaled", "mx"])
def test_quantizers_take_our_tensors(tex, device, source, kind):
    from transformer_engine.pytorch.tensor import float8_tensor

    x, e4m3 = varied((2, 32, 64)).to(device), tex.DType.kFloat8E4M3
    inp = cast(x, Dtypes.kfloat16) if source == "scaled" else mx.quantize(x, "e3m2")
    values = inp.float().cpu()
    if kind == "mxfp8":
        assert_is_te_mxfp8_of(mxfp8_quantizer(tex)(inp), values, False)
        return
    if kind == "delayed":
        scale, amax = torch.tensor([3.0], device=device), torch.zeros(1, device=device)
        quantizer = float8_tensor.Float8Quantizer(scale, amax, e4m3)
    else:
        scale = torch.tensor(448.0) / values.abs().max()
        quantizer = float8_tensor.Float8CurrentScalingQuantizer(e4m3, torch.device(device))
    expected = reference.encode(values, "e4m3", scale.item())
    for result in (
        quantizer(inp),
        tex.quantize(inp, quantizer),
        quantizer.quantize(inp, out=quantizer(x * 0)),
    ):
        assert_same(result._data, expected)
        if device == "cpu" or torch.cuda.get_device_capability() < (10, 0):  # Blackwell has none.
            assert_same(result._transpose, expected.movedim(-1, 0))
        assert_same(result.dequantize(), reference.decode(expected, "e4m3", (1 / scale).item()))
    assert kind == "current" or amax.item() == values.abs().max().item()


@needs_te(2)
@pytest.mark.parametrize("layout", ["plain", "nvidia", "gfx950"])
def test_to_and_from_te(layout):
    x = varied((128, 256), torch.bfloat16)
    rowwise, columnwise = mx.quantize_both(x, "e4m3", layout=layout)
    theirs = te_overlay.to_te(rowwise, columnwise)
    assert_is_te_mxfp8_of(theirs, x, layout == "nvidia")
    assert (
        theirs.dtype == torch.bfloat16
        and theirs._rowwise_data.data_ptr() == rowwise.codes.data_ptr()
    )
    assert (theirs._rowwise_scale_inv.data_ptr() == rowwise.scales.data_ptr()) == (
        layout != "gfx950"
    )
    back = te_overlay.from_te(theirs, columnwise=True)
    assert back.codes.data_ptr() == theirs._columnwise_data.data_ptr()
    assert_same(back.dequantize(), columnwise.dequantize())
    with pytest.raises(ValueError, match="FP8 in blocks of 32"):
        te_overlay.to_te(mx.quantize(x, "e2m1"))
