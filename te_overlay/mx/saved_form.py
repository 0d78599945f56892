"""What a saved MXTensor holds, in each format version."""

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.tensor import Packed, QuantizedTensor, Spec, saved


def _from_version_1(old: saved.State) -> saved.State:
    """It had a `format` in place of the spec, and repeated a square's scale for each row."""
    format, shape, scales = old["format"], old["shape"], old["scales"]
    block, axis = format["block"], old["axis"] - len(shape)
    height = block if format["square"] and len(shape) > 1 and axis >= -2 else 1
    if height > 1:
        rows = Packed(
            old["codes"], scales, None, Spec("", block, 1, "", old["layout"], axis), shape
        )
        repeated = rows.with_layout("plain").block_scales.movedim(-3 - axis, 0)
        once = repeated[::height]
        is_meta = scales.is_meta
        if not (is_meta or once.repeat_interleave(height, 0)[: len(repeated)].equal(repeated)):
            height = 1  # Nothing made from_packed's rows agree.
        elif old["layout"] == "plain":
            scales = once.movedim(0, -3 - axis).clone()
    spec = Spec(
        format["element"], block, height, format["scale"], old["layout"], axis, format["rounding"],
        "amax" if format["two_level"] else "",
    )  # fmt: skip
    return {
        "codes": old["codes"],
        "scales": scales,
        "overall": old["tensor_amax"],
        "spec": spec._asdict(),
        "shape": shape,
        "dtype": old["dtype"],
        "requires_grad": False,
        "is_parameter": False,
    }


_SCHEMA = saved.Schema(
    "MXTensor",
    {
        "codes": Tensor,
        "scales": Tensor,
        "overall": Tensor | None,
        "spec": dict,
        "shape": list,
        "dtype": str,
        "requires_grad": bool,
        "is_parameter": bool,
    },
    {1: _from_version_1},
)


def write(tensor: QuantizedTensor) -> saved.State:
    packed = tensor.packed
    return _SCHEMA.write(
        codes=packed.codes,
        scales=packed.scales,
        overall=packed.overall,
        spec=packed.spec._asdict(),
        shape=list(packed.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
        is_parameter=isinstance(tensor, torch.nn.Parameter),
    )


def read(saved_state: saved.State) -> tuple[Packed, torch.dtype, bool, bool]:
    """The buffers, the dtype, and whether it required gradients and was a parameter."""
    state = _SCHEMA.read(saved_state)
    spec, dtype = Spec(**state["spec"]), getattr(torch, state["dtype"], None)
    rank = len(state["shape"])
    is_known = (
        spec.element in formats.ELEMENTS
        and spec.scale in formats.SCALES
        and spec.overall in ("", "amax", "multiplier", "divisor")
        and min(spec.block, spec.height) > 0
        and -rank <= spec.axis < 0
        and (spec.height == 1 or -rank <= spec.height_axis < 0)
    )
    if not (is_known and isinstance(dtype, torch.dtype)):
        raise ValueError(f"this saved MXTensor is damaged: it has {spec} and {state['dtype']}")
    packed = Packed(state["codes"], state["scales"], state["overall"], spec, state["shape"])
    packed.check()
    return packed, dtype, state["requires_grad"], state["is_parameter"]
