import copy

import pytest
import safetensors.torch
import torch

import te_overlay
from te_overlay import Dtypes, cast, mx
from tests.helpers import ROOT, assert_same, run_python


def samples():
    x = torch.arange(-60.0, 60).view(3, 40) ** 3
    scaled = cast(x, Dtypes.kfloat8_e5m2)
    return {
        "fp6": mx.quantize(x.bfloat16(), "e2m3", axis=0, block=2),
        "fp8": mx.quantize(x, "e4m3", layout="nvidia", rounding="floor"),
        "nvfp4": mx.quantize(x, "nvfp4"),
        "scaled": scaled,
        "shares its meta": scaled.t(),
        "plain": x.t(),
    }


def assert_are_the_samples(loaded):
    assert loaded.keys() == samples().keys()
    for name, expected in samples().items():
        assert_same(loaded[name].float(), expected.float())
        assert repr(loaded[name].cpu()) == repr(expected) and loaded[name].dtype == expected.dtype


def test_round_trips(tmp_path, device):
    moved = {name: value.to(device) for name, value in samples().items()}
    torch.save(moved, tmp_path / "a.pt")
    te_overlay.save_file(moved, tmp_path / "a.safetensors")
    assert_are_the_samples(torch.load(tmp_path / "a.pt", weights_only=True))
    assert_are_the_samples(te_overlay.load_file(tmp_path / "a.safetensors", device))
    twins = copy.deepcopy(moved)
    moved["fp8"].codes.zero_(), moved["scaled"].mul_(2)
    assert_are_the_samples(twins)


def test_files_of_format_version_1_still_load():
    assert_are_the_samples(te_overlay.load_file(ROOT / "tests/saved/version_1.safetensors"))
    assert_are_the_samples(torch.load(ROOT / "tests/saved/version_1.pt", weights_only=True))


def test_squares_and_parameters_of_format_version_1():
    saved = torch.load(ROOT / "tests/saved/version_1_squares.pt", weights_only=True)
    for name, tensor in saved["tensors"].items():
        assert_same(tensor.dequantize(), saved["values"][name])
    shapes = [saved["tensors"][name].scales.shape for name in ("plain", "down", "rows that differ")]
    assert shapes == [(3, 3), (2, 2), (20, 3)]
    assert isinstance(saved["tensors"]["parameter"], torch.nn.Parameter)


def test_a_whole_model_and_optimizer_of_format_version_1():
    saved = torch.load(ROOT / "tests/saved/version_1_model.pt", weights_only=False)
    model, optimizer, x = saved["model"], saved["optimizer"], saved["input"]
    assert_same(model(x), saved["output"])
    assert saved["format"] == mx.NVFP4
    torch.testing.assert_close(
        optimizer.state_dict()["state"], saved["state"]["state"], rtol=0, atol=0
    )
    model.load_state_dict(model.state_dict())
    model(x).square().sum().backward()
    optimizer.step()
    assert model(x).norm() < saved["output"].norm()


def test_files_of_format_version_2():
    """They are the samples, and these formats that version 1 lacked."""
    x = torch.arange(-200.0, 200).view(20, 20) ** 3
    expected = mx.quantize(x, "e4m3", block=(16, 8), scale="float32", power_of_two=True)
    folder = ROOT / "tests/saved"
    for loaded in (
        te_overlay.load_file(folder / "version_2.safetensors"),
        torch.load(folder / "version_2.pt"),
    ):
        tensor = loaded.pop("rectangles")
        assert tensor.format == expected.format
        assert_same(tensor, expected)
        assert_are_the_samples(loaded)


def test_lazy_signs_are_saved(tmp_path):
    z = torch.tensor([1 + 2j])
    te_overlay.save_file({"negated": z.conj().imag, "conjugated": z.conj()}, tmp_path / "f")
    loaded = te_overlay.load_file(tmp_path / "f")
    assert (loaded["negated"].item(), loaded["conjugated"].item()) == (-2, 1 - 2j)


def test_importing_the_package_is_enough_to_load():
    run_python("import te_overlay, torch; torch.load('tests/saved/version_1.pt')", cwd=ROOT)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: tensors.update({"fp8.codes": tensors["fp8.codes"][1:]}), "takes codes"),
        (lambda tensors, header: tensors.pop("fp8.scales"), r"lacks 'fp8\.scales'"),
        (lambda tensors, header: header.update(te_overlay=header["te_overlay"].replace('"version": 1', '"version": 3')), "version 3"),
        (lambda tensors, header: header.update(te_overlay=header["te_overlay"].replace('"e2m3"', '"e9m9"')), "damaged"),
    ],
)  # fmt: skip
def test_damaged_files_are_refused(tmp_path, damage, message):
    with safetensors.safe_open(ROOT / "tests/saved/version_1.safetensors", "pt") as file:
        tensors, header = (
            {name: file.get_tensor(name) for name in list(file.keys())},
            file.metadata(),
        )
    damage(tensors, header)
    safetensors.torch.save_file(tensors, tmp_path / "damaged", header)
    with pytest.raises(ValueError, match=message):
        te_overlay.load_file(tmp_path / "damaged")


def test_other_files_and_clashing_names(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2)}, path := tmp_path / "theirs.safetensors")
    with pytest.raises(ValueError, match=r"saved as 'w\.codes'"):
        te_overlay.save_file({"w": samples()["fp8"], "w.codes": torch.ones(1)}, path)
    assert te_overlay.load_file(path)["w"].tolist() == [1, 1]
