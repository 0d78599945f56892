"""Padding a model's layers as they run. Their parameters stay as they are."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from te_overlay.padding import functional
from te_overlay.padding.plans import Sizes, plan

# A multiple of every tile's M. The batch is not padded: it is never a leading dimension, so
# cuBLAS and cuDNN gain nothing, and it would make torch.compile specialise on its size.
_ALIGNED_BATCH = 32


class _Padded:
    pad: Sizes
    pads_everywhere: bool

    def _gains(self, x: Tensor) -> bool:
        is_half = functional.compute_dtype(x) in (torch.float16, torch.bfloat16)
        return self.pads_everywhere or (x.is_cuda and is_half)


class PaddedLinear(_Padded, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not self._gains(input) or input.shape[-1] != self.in_features:
            return super().forward(input)
        return functional.linear_with(self.pad, input, self.weight, self.bias)


class PaddedConv2d(_Padded, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not self._gains(input) or input.ndim != 4 or input.shape[1] != self.in_channels:
            return super().forward(input)
        geometry = (self.stride, self.padding)
        return functional.conv2d_with(self.pad, input, self.weight, self.bias, *geometry)


class PaddedLayer(NamedTuple):
    name: str
    features: tuple[int, int]  # inputs, outputs
    padded_features: tuple[int, int]


class Report(list[PaddedLayer]):
    """The layers that were padded. `left_alone` says why any other misaligned one was not."""

    left_alone: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{name}: {before} padded to {after}" for name, before, after in self]
        lines += [f"{name}: left alone, {reason}" for name, reason in self.left_alone.items()]
        return "\n".join(lines) or "Every Linear and Conv2d layer is aligned."


def _obstacle(layer: nn.Linear | nn.Conv2d, force: bool) -> str | None:
    if type(layer) not in (nn.Linear, nn.Conv2d, PaddedLinear, PaddedConv2d):
        return f"as {type(layer).__name__} may compute something else"
    if isinstance(layer, nn.Conv2d) and (
        layer.groups != 1 or layer.dilation != (1, 1) or layer.padding_mode != "zeros"
    ):
        return "as it has groups, dilation or a padding mode"
    if not (force or layer.weight.is_cuda):
        return f"as it is on {layer.weight.device}, which gains nothing"
    return None


def legalize(model: nn.Module, *, force: bool = False) -> Report:
    """Makes each `nn.Linear` and `nn.Conv2d` on a GPU pad its features, whenever it runs in 16
    bits.

    Args:
        model: It is changed in place. Its parameters stay as they are.
        force: Pads on every device and in every dtype.

    Returns:
        A list of the padded layers, each with its `name`, `features` and `padded_features`. The
        list's `left_alone` says why any other misaligned layer was not padded.
    """
    report = Report()
    report.left_alone = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d) or nn.parameter.is_lazy(layer.weight):
            continue
        outputs, inputs = layer.weight.shape[:2]
        found = plan("dense", (_ALIGNED_BATCH, inputs), (outputs, inputs), "float16")
        obstacle = _obstacle(layer, force)
        if not any(found.pad):
            if inputs % 16 or outputs % 8:
                report.left_alone[name] = "as padding would more than triple its work"
        elif obstacle:
            report.left_alone[name] = obstacle
        else:
            layer.__class__ = PaddedLinear if isinstance(layer, nn.Linear) else PaddedConv2d
            assert isinstance(layer, _Padded)
            layer.pad, layer.pads_everywhere = found.pad, force
            report.append(PaddedLayer(name, (inputs, outputs), found.padded_sizes[1:]))
    return report
