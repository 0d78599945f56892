"""Dictionaries of tensors, ScalingTensors and MXTensors, in safetensors files."""

import copyreg
import json
import os
from collections.abc import Mapping

import torch

from te_overlay.mx import MXTensor
from te_overlay.scaling import ScalingMeta, ScalingTensor
from te_overlay.tensor import QuantizedTensor, saved

_KEY = "te_overlay"
_CLASSES: dict[str, type] = {cls.__name__: cls for cls in (MXTensor, ScalingTensor, ScalingMeta)}

Path = str | os.PathLike[str]
Saved = torch.Tensor | ScalingTensor | ScalingMeta


def save_file(
    tensors: Mapping[str, Saved], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a safetensors file. An MXTensor `w` becomes `w.codes` and `w.scales`.

    Args:
        tensors: Tensors, MXTensors, ScalingTensors and ScalingMetas, by name.
        path: The file to write.
        metadata: Text to keep in the header, beside the description of each format.

    Raises:
        TypeError: A value is none of these.
        ValueError: Two tensors would be saved under one name.
    """
    import safetensors.torch

    flat: dict[str, torch.Tensor] = {}
    objects = {name: _flatten(name, value, flat) for name, value in tensors.items()}
    described = {name: state for name, state in objects.items() if state is not None}
    header = {"format": "pt", **(metadata or {}), _KEY: json.dumps(described)}
    safetensors.torch.save_file(_unshared(flat), path, header)


def _flatten(name: str, value: Saved, flat: dict[str, torch.Tensor]) -> saved.State | None:
    kind = next((kind for kind, cls in _CLASSES.items() if isinstance(value, cls)), None)
    if kind is None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name!r} is a {type(value).__name__}, which is no kind of tensor")
        if name in flat:
            raise ValueError(f"two tensors would be saved as {name!r}; rename one")
        flat[name] = value.real_values(value.dtype) if isinstance(value, QuantizedTensor) else value
        return None
    fields, parts = {}, {}
    for field, part in vars(_CLASSES[kind])["__getstate__"](value).items():
        if isinstance(part, torch.Tensor | ScalingMeta):
            parts[field] = _flatten(f"{name}.{field}", part, flat)
        else:
            fields[field] = part
    return {"class": kind, "fields": fields, "parts": parts}


def _unshared(flat: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses strided tensors, and those that share memory. It ignores lazy signs."""
    seen, result = set(), {}
    for name, tensor in flat.items():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        result[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    return result


def load_file(path: Path, device: str | int | torch.device = "cpu") -> dict[str, Saved]:
    """Reads a safetensors file.

    Args:
        path: The file to read.
        device: Where the tensors go.

    Returns:
        What `save_file` was given. A file from anywhere else gives its plain tensors.

    Raises:
        ValueError: The file is damaged, or a later release saved it.
    """
    import safetensors

    with safetensors.safe_open(path, "pt", device=str(torch.device(device))) as file:
        described = json.loads((file.metadata() or {}).get(_KEY, "{}"))
        flat = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dictionary)
    try:
        objects = {name: _rebuild(name, state, flat) for name, state in described.items()}
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from error
    return objects | flat


def _rebuild(name: str, state: saved.State | None, flat: dict[str, torch.Tensor]) -> Saved:
    if state is None:
        return flat.pop(name)
    parts = {
        field: _rebuild(f"{name}.{field}", part, flat) for field, part in state["parts"].items()
    }
    kind = _CLASSES[state["class"]]
    rebuilt = copyreg.__newobj__(kind)  # type: ignore[attr-defined]
    rebuilt.__setstate__(state["fields"] | parts)
    return rebuilt
