"""Decides, at a module's `forward`, between TE, TE with mended arguments, and our own route."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from te_overlay import emulation
from te_overlay.overrides.te.modules import own_route
from te_overlay.overrides.te.modules.host import host, kind_of
from te_overlay.scaling import ScalingTensor
from te_overlay.scaling.operands import real_values as attached
from te_overlay.tensor import is_plain

Function = Callable[..., Any]

_ALWAYS_ALIGNED = 32  # No recipe asks for more.


def wrap_forward(te_forward: Function) -> Function:
    te = host()
    is_enabled, get_recipe, refusal = (
        te.manager.is_fp8_enabled,
        te.manager.get_fp8_recipe,
        te.refusal,
    )
    option_names = list(inspect.signature(te_forward).parameters)[2:]

    @functools.wraps(te_forward)
    def forward(self: Any, inp: Any, *args: Any, **kwargs: Any) -> Any:
        # The usual call, told apart with as few attribute reads as possible.
        if type(inp) is Tensor and inp.is_cuda and (count := inp.numel()):
            sizes, held = 0, self._parameters
            for name in self.__dict__.get("weight_names") or ("fc1_weight", "fc2_weight"):
                weight = held.get(name)
                if type(weight) is not torch.nn.Parameter:
                    break
                rows, columns = weight.shape
                sizes |= rows | columns
                width = columns if name != "fc2_weight" else rows
            else:
                if is_enabled():
                    is_usual = not (sizes | count // width) % _ALWAYS_ALIGNED and not (
                        te.emulates and refusal(get_recipe())
                    )
                else:
                    is_usual = not self.fp8
                if is_usual:
                    return te_forward(self, inp, *args, **kwargs)
        if len(args) > len(option_names):
            raise TypeError(f"forward() takes at most {len(option_names) + 1} positional arguments")
        options = dict(zip(option_names, args, strict=False), **kwargs)
        if unknown := options.keys() - {*option_names}:
            raise TypeError(f"forward() got an unexpected keyword argument {unknown.pop()!r}")
        return _route(te_forward, self, inp, options)

    return forward


def _alignments(recipe: Any, is_training: bool) -> tuple[int, int]:
    """What TE needs of a matrix's rows and columns."""
    if recipe is None or kind_of(recipe) == "CustomRecipe":
        return 1, 1
    if kind_of(recipe) in ("MXFP8BlockScaling", "NVFP4BlockScaling"):
        return 32, 32
    return 16 if is_training else 8, 16


@torch._disable_dynamo
def _route(te_forward: Function, module: Any, inp: Any, options: dict[str, Any]) -> Any:
    if not hasattr(inp, "device"):
        raise TypeError(f"the input must be a tensor of some kind, not {type(inp).__name__}")
    recipe = host().recipe_for(module)
    weights = {name: getattr(module, name) for name in own_route.weight_names(module)}
    reason = "TE has no CPU kernels" if not inp.is_cuda else recipe and host().refusal(recipe)
    obstacle = own_route.unsupported_option(module, recipe, options)
    tokens, is_grad_enabled = inp.shape[:-1].numel(), torch.is_grad_enabled()
    row_step, column_step = _alignments(recipe, is_grad_enabled)
    weights_fit = not any(
        w.shape[0] % row_step or w.shape[1] % column_step for w in weights.values()
    )

    if not reason and weights_fit:
        has_weight_gradient = is_grad_enabled and any(w.requires_grad for w in weights.values())
        extra = -tokens % _alignments(recipe, has_weight_gradient)[0]
        hides_main_grad = module.fuse_wgrad_accumulation and not all(
            map(is_plain, weights.values())
        )
        can_pad = not extra or _can_pad(module, recipe, options)
        if can_pad and not hides_main_grad and (tokens or obstacle):
            return _call_te(te_forward, module, inp, weights, extra, options)
    if obstacle:
        cause = reason or "TE cannot take this shape or these weights"
        raise NotImplementedError(
            f"te_overlay must run this {type(module).__name__} itself ({cause}), "
            f"and does not support {obstacle}"
        )
    if reason:
        emulation.announce(f"te.{type(module).__name__}", reason)
    # A weight is cached only if TE will never see this module, or the two caches could disagree.
    may_cache = bool(reason) or not weights_fit
    return own_route.Call(module, recipe, options.get("is_first_microbatch"), may_cache).run(inp)


def _can_pad(module: Any, recipe: Any, options: dict[str, Any]) -> bool:
    # The Hadamard transform would mix a normalized padding row into the real ones.
    mixes_rows = (
        hasattr(module, "eps") and kind_of(recipe) == "NVFP4BlockScaling" and not recipe.disable_rht
    )
    return not (
        mixes_rows
        or module.sequence_parallel
        or options.get("fp8_output")
        or options.get("fp8_grad")
    )


def _call_te(
    te_forward: Function,
    module: Any,
    inp: Any,
    weights: dict[str, Any],
    extra: int,
    options: dict[str, Any],
) -> Any:
    scaled = {name: weight for name, weight in weights.items() if not is_plain(weight)}
    plain = {}
    if scaled or not is_plain(inp):
        dtype = own_route.activation_dtype(module, inp)
        inp = inp if is_plain(inp) else attached(inp, dtype)
        # Under torch.autocast, TE quantizes a weight from its own dtype, as it does a parameter.
        dtype = torch.float32 if torch.is_autocast_enabled(inp.device.type) else dtype
        plain = {name: attached(weight, dtype) for name, weight in scaled.items()}
    with _standing_in(module, plain):
        if not extra:
            return te_forward(module, inp, **options)
        rows = inp.reshape(-1, inp.shape[-1])
        # A zero row would leave LayerNorm as beta, and could raise an amax. A repeated row cannot.
        filler = rows[-1:].detach() if hasattr(module, "eps") else rows.new_zeros(1, rows.shape[1])
        results = te_forward(module, torch.cat([rows, filler.expand(extra, -1)]), **options)

    def trimmed(result: Tensor) -> Tensor:
        is_bias = result.ndim == 1
        return result if is_bias else result[: len(rows)].view(*inp.shape[:-1], result.shape[-1])

    return tuple(map(trimmed, results)) if isinstance(results, tuple) else trimmed(results)


@contextlib.contextmanager
def _standing_in(module: Any, weights: dict[str, Tensor]) -> Iterator[None]:
    homes = {
        name: module._parameters if name in module._parameters else vars(module) for name in weights
    }
    originals: dict[str, ScalingTensor] = {name: home[name] for name, home in homes.items()}
    try:
        for name, home in homes.items():
            home[name] = weights[name]
        yield
    finally:
        for name, home in homes.items():
            home[name] = originals[name]
