"""Reads the weight matrices that the examples work on."""

import argparse
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "model",
        nargs="?",
        default="distilbert/distilgpt2",
        help="a .safetensors file, or a model on the Hugging Face Hub (default: %(default)s)",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def matrices(model, device):
    """Each 2-D float32, float16 or bfloat16 tensor, with its name."""
    is_file = model.endswith(".safetensors") or Path(model).is_file()
    found = 0
    try:
        path = model if is_file else hf_hub_download(model, "model.safetensors")
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dictionary)
                part = file.get_slice(name)
                shape, is_float = part.get_shape(), part.get_dtype() in ("F32", "F16", "BF16")
                if is_float and len(shape) == 2 and all(shape):
                    found += 1
                    yield name, file.get_tensor(name).to(device, copy=True)
    except (OSError, ValueError, SafetensorError) as error:
        raise SystemExit(f"cannot read {model}: {error}") from error
    if not found:
        raise SystemExit(f"{model} holds no float32, float16 or bfloat16 matrix")
