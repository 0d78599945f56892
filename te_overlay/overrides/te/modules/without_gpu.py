"""TE's bookkeeping on a machine with no GPU. With one, none of these patches is applied."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor

from te_overlay import formats
from te_overlay.overrides.patching.patch import NotApplicable
from te_overlay.overrides.te.modules.host import host, kind_of
from te_overlay.overrides.te.types import fp8_format_of_te

Function = Callable[..., Any]


class _TorchWithoutGpu(wrapt.BaseObjectProxy):
    """What one TE function sees as `torch`. The real module is never changed."""

    cuda = types.SimpleNamespace(is_available=lambda: True, synchronize=lambda: None)

    def load(self, file: Any, **options: Any) -> Any:
        return torch.load(file, **{**options, "map_location": "cpu"})


class _CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **kwargs)


def _instead(te_function: Any, replacement: Function) -> Function:
    if torch.cuda.device_count() > 0:
        raise NotApplicable("this machine has a GPU")

    @functools.wraps(te_function)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    return patched


def wrap_returning(value: Any) -> Callable[[Function], Function]:
    return lambda te_function: _instead(te_function, lambda *args, **kwargs: value)


def wrap_skipping_cuda_calls(te_function: Any) -> Function:
    """For methods that check for a GPU, or wait for one, in the middle of other work."""
    names = {**te_function.__globals__, "torch": _TorchWithoutGpu(torch)}
    twin = types.FunctionType(
        te_function.__code__, names, None, te_function.__defaults__, te_function.__closure__
    )
    return _instead(te_function, twin)


def wrap_init_meta_tensors(te_init: Function) -> Function:
    def init_fp8_meta_tensors(self: Any, *recipe: Any) -> None:
        if not recipe or kind_of(recipe[0]) == "DelayedScaling":  # TE 1.x has no other.
            with _CudaMeansCpu():
                te_init(self, *recipe)
        else:  # The other recipes have no state, only quantizers that we do not use.
            for key in ("scaling_fwd", "scaling_bwd", host().manager.get_buffer_info()):
                self.fp8_meta.pop(key, None)
            self.fp8_meta_tensors_initialized = False

    return _instead(te_init, init_fp8_meta_tensors)


def wrap_scale_update(te_update: Function) -> Function:
    return _instead(te_update, _update_scales)


def _update_scales(
    reduced: Tensor, histories: list[Tensor], scales: list[Tensor], *rest: Any
) -> None:
    """Delayed scaling's step, as TE's kernel does it: a slot that saw nothing stays as it is."""
    *inverses, algorithm, dtype, margin = rest  # Only TE 1.x keeps the inverses.
    limit = torch.tensor(fp8_format_of_te(dtype).max * 2.0**-margin, dtype=torch.float32)
    latests = reduced.split([len(scale) for scale in scales])
    for index, (history, scale, latest) in enumerate(zip(histories, scales, latests, strict=True)):
        rolled = torch.cat([history[1:], latest[None]])
        amax = rolled.nan_to_num(0.0, torch.inf).amax(0) if algorithm == "max" else latest
        rolled[0] = 0
        history.copy_(torch.where(latest != 0, rolled, history))
        is_usable = (latest != 0) & (amax > 0) & amax.isfinite()
        scale.copy_(torch.where(is_usable, limit / amax, scale).clamp(max=formats.FLOAT32.max))
        if inverses:
            torch.reciprocal(scale, out=inverses[0][index])
