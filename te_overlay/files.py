"""Dictionaries of tensors, ScalingTensors and MXTensors, in safetensors files."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from te_overlay.mx import MXTensor
from te_overlay.scaling import ScalingMeta, ScalingTensor

_KEY = "te_overlay"
_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (MXTensor, ScalingTensor, ScalingMeta)}

Path = str | os.PathLike[str]


def save_file(
    tensors: Mapping[str, Any], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """An MXTensor `w` becomes `w.codes` and `w.scales`, and its format goes in the metadata."""
    import safetensors.torch

    flat: dict[str, torch.Tensor] = {}
    objects = {name: _flatten(name, value, flat) for name, value in tensors.items()}
    described = {name: state for name, state in objects.items() if state is not None}
    header = {"format": "pt", **(metadata or {}), _KEY: json.dumps(described)}
    safetensors.torch.save_file(_unshared(flat), path, header)


def _flatten(name: str, value: Any, flat: dict[str, torch.Tensor]) -> dict[str, Any] | None:
    kind = next((kind for kind, cls in _CLASSES.items() if isinstance(value, cls)), None)
    if kind is None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name!r} is a {type(value).__name__}, which is no kind of tensor")
        if name in flat:
            raise ValueError(f"two tensors would be saved as {name!r}; rename one")
        flat[name] = value
        return None
    fields, parts = {}, {}
    for field, part in value.__getstate__().items():
        if isinstance(part, torch.Tensor | ScalingMeta):
            parts[field] = _flatten(f"{name}.{field}", part, flat)
        else:
            fields[field] = part
    return {"class": kind, "fields": fields, "parts": parts}


def _unshared(flat: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses strided tensors, and those that share memory."""
    seen, result = set(), {}
    for name, tensor in flat.items():
        tensor = tensor.detach().contiguous()
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        result[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    return result


def load_file(path: Path, device: str | int | torch.device = "cpu") -> dict[str, Any]:
    """What `save_file` was given. Any other safetensors file gives its plain tensors."""
    import safetensors

    with safetensors.safe_open(path, "pt", device=str(torch.device(device))) as file:
        described = json.loads((file.metadata() or {}).get(_KEY, "{}"))
        flat = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dictionary)
    try:
        objects = {name: _rebuild(name, state, flat) for name, state in described.items()}
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from error
    return objects | flat


def _rebuild(name: str, state: dict[str, Any] | None, flat: dict[str, torch.Tensor]) -> Any:
    if state is None:
        return flat.pop(name)
    parts = {
        field: _rebuild(f"{name}.{field}", part, flat) for field, part in state["parts"].items()
    }
    rebuilt = object.__new__(_CLASSES[state["class"]])
    rebuilt.__setstate__(state["fields"] | parts)
    return rebuilt
