"""ScalingTensors and MXTensors on their way into TE's modules. TE's own code does the rest."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from te_overlay.overrides.patching.patch import Function
from te_overlay.padding.functional import compute_dtype
from te_overlay.scaling.operands import AnyTensor, is_scaling_tensor, real_values
from te_overlay.tensor import QuantizedTensor


def wrap_forward(te_forward: Function) -> Function:
    needs_cuda = torch.cuda.device_count() > 0

    @functools.wraps(te_forward)
    def forward(self: nn.Module, inp: Tensor, *args: object, **kwargs: object) -> object:
        is_usual = type(inp) is Tensor and inp.is_cpu is not needs_cuda and not _needs_two_axes(inp)
        if is_usual and (torch.compiler.is_compiling() or not _loose_weights(self)):
            return te_forward(self, inp, *args, **kwargs)
        if not (isinstance(inp, Tensor) or is_scaling_tensor(inp)):
            raise TypeError(f"the input must be a tensor of some kind, not {type(inp).__name__}")
        if needs_cuda and inp.device.type == "cpu":
            raise RuntimeError(
                "on a machine with a GPU, TE's modules run only there; to use the CPU, hide the "
                'GPU with CUDA_VISIBLE_DEVICES=""'
            )
        return _with_real_values(te_forward, self, inp, args, kwargs)

    return forward


def _needs_two_axes(inp: Tensor) -> bool:
    """TE takes no vector, and reshapes with a -1, which a second empty axis makes ambiguous."""
    return inp.ndim == 1 or (not inp.numel() and 0 in inp.shape[1:-1])


def _loose_weights(module: nn.Module) -> list[str]:
    """The weights that are plain attributes, as a ScalingTensor must be."""
    own = module.__dict__
    names = own.get("weight_names") or ("fc1_weight", "fc2_weight", "weight0")
    if own.keys().isdisjoint(names):
        return []
    return [name for name, x in own.items() if "weight" in name and is_scaling_tensor(x)]


def _with_real_values(
    te_forward: Function, module: nn.Module, inp: AnyTensor, args: tuple, kwargs: dict
) -> object:
    own = module.__dict__
    loose = (
        {}
        if torch.compiler.is_compiling()
        else {name: own[name] for name in _loose_weights(module)}
    )
    like = next(module.parameters(), inp)
    dtype = like.dtype if isinstance(like, Tensor) else torch.float32
    is_cast = torch.is_autocast_enabled(inp.device.type)
    inp = real_values(inp, compute_dtype(torch.empty(0, dtype=dtype, device=inp.device)))
    # Under torch.autocast, TE quantizes a weight from its own dtype.
    own.update(
        {name: real_values(x, torch.float32 if is_cast else dtype) for name, x in loose.items()}
    )
    leading, is_reshaped = inp.shape[:-1], _needs_two_axes(inp)
    try:
        matrix = inp.reshape(leading.numel(), inp.shape[-1]) if is_reshaped else inp
        results = te_forward(module, matrix, *args, **kwargs)
    finally:
        own.update(loose)
    if not is_reshaped:
        return results
    return tree_map_only(
        Tensor, lambda x: x.view(*leading, x.shape[1]) if x.ndim == 2 else x, results
    )


def wrap_noop_cat(te_cat: Callable[[Sequence[Tensor], int], Tensor]) -> Function:
    """TE compares the addresses of a split weight's parts, which ours do not have."""

    @functools.wraps(te_cat)
    def noop_cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        if len(tensors) > 1 and any(isinstance(x, QuantizedTensor) for x in tensors):
            return torch.cat(list(tensors), dim)
        return te_cat(tensors, dim)

    return noop_cat


def wrap_state_creation(te_init: Function) -> Function:
    """Training updates this state in place, though the first call may be in inference mode."""

    @functools.wraps(te_init)
    def init_fp8_meta_tensors(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return te_init(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return te_init(*args, **kwargs)

    return init_fp8_meta_tensors
