"""Each activation, its derivative, and their fused forms, from one table."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from te_overlay.overrides.patching.patch import Function
from te_overlay.overrides.te.functions import quantization
from te_overlay.overrides.te.functions.objects import Operand, Quantizer, matrix_shape

aten = torch.ops.aten


class Curve(NamedTuple):
    """A function of one float32 tensor."""

    apply: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # From the upstream gradient and the input.


def _swish(alpha: float, limit: float = torch.inf) -> Curve:
    def backward(upstream: Tensor, x: Tensor) -> Tensor:
        return aten.silu_backward(upstream, alpha * x.clamp(max=limit)) * (x <= limit)

    return Curve(lambda x: (x := x.clamp(max=limit)) * (alpha * x).sigmoid(), backward)


def _soft_limit(limit: float) -> Curve:
    return Curve(
        lambda x: limit * (x / limit).tanh(),
        lambda up, x: aten.tanh_backward(up, (x / limit).tanh()),
    )


def _product(a: Curve, b: Curve) -> Curve:
    return Curve(
        lambda x: a.apply(x) * b.apply(x),
        lambda up, x: a.backward(up * b.apply(x), x) + b.backward(up * a.apply(x), x),
    )


_IDENTITY = Curve(lambda x: x, lambda up, x: up)
_SIGMOID = Curve(torch.sigmoid, lambda up, x: aten.sigmoid_backward(up, x.sigmoid()))
_CURVES = {
    "gelu": Curve(
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda up, x: aten.gelu_backward(up, x, approximate="tanh"),
    ),
    "qgelu": _swish(1.702),
    "relu": Curve(torch.relu, lambda up, x: aten.threshold_backward(up, x, 0)),
    "srelu": Curve(lambda x: x.relu().square_(), lambda up, x: up * (2 * x.relu())),
    "silu": Curve(functional.silu, aten.silu_backward),
}


def _gated(gate: Curve, linear: Curve = _IDENTITY) -> Curve:
    """The first half of each row gates the second."""

    def apply(x: Tensor) -> Tensor:
        first, second = _halves(x)
        return gate.apply(first) * linear.apply(second)

    def backward(upstream: Tensor, x: Tensor) -> Tensor:
        first, second = _halves(x)
        of_first = gate.backward(upstream * linear.apply(second), first)
        return torch.cat([of_first, linear.backward(upstream * gate.apply(first), second)], -1)

    return Curve(apply, backward)


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    if x.shape[-1] % 2:
        raise ValueError(f"a gated activation needs an even width, not {x.shape[-1]}")
    return x.tensor_split(2, -1)


def _clamped_swiglu(
    limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0
) -> Curve:
    linear = Curve(
        lambda x: x.clamp(-limit, limit) + glu_linear_offset, lambda up, x: up * (x.abs() <= limit)
    )
    return _gated(_swish(alpha, limit), linear)


def _situglu(beta1: float = 4.0, beta2: float = 25.0) -> Curve:
    return _gated(_product(_soft_limit(beta1), _SIGMOID), _soft_limit(beta2))


def _fixed(curve: Curve) -> Callable[..., Curve]:
    return lambda: curve


_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}

# From each activation's own options to its curve.
ACTIVATIONS: dict[str, Callable[..., Curve]] = {
    **{name: _fixed(curve) for name, curve in _CURVES.items()},
    **{name: _fixed(_gated(_CURVES[gate])) for name, gate in _GATES.items()},
    "glu": _fixed(_gated(_SIGMOID)),
    "clamped_swiglu": _clamped_swiglu,
    "situglu": _situglu,
}
# Those that TE also has with a scale for each row, and how many options they take.
_SCALED = {"swiglu": 0, "srelu": 0, "clamped_swiglu": 3, "situglu": 2}


def is_gated(name: str) -> bool:
    return name.endswith("glu")


def _forward(make: Callable[..., Curve]) -> Function:
    def forward(
        input: Tensor, quantizer: Quantizer | None, *args: float, **options: float
    ) -> Operand:
        result = make(*args, **options).apply(quantization.values_of(input).float())
        return quantization.finished(result, input.dtype, quantizer)

    return forward


def _gradient(curve: Curve, upstream: Tensor, x: Tensor) -> Tensor:
    upstream, x = (quantization.values_of(each).float() for each in (upstream, x))
    return curve.backward(upstream.reshape(*x.shape[:-1], upstream.shape[-1]), x)


def _backward(make: Callable[..., Curve]) -> Function:
    def backward(
        grad: Tensor, fwd_input: Tensor, quantizer: Quantizer | None, *args: float, **options: float
    ) -> Operand:
        result = _gradient(make(*args, **options), grad, fwd_input)
        return quantization.finished(result, fwd_input.dtype, quantizer)

    return backward


def _with_bias_gradient(curve: Curve) -> Function:
    def backward(grad: Tensor, fwd_input: Tensor, quantizer: Quantizer | None) -> list[Operand]:
        result = _gradient(curve, grad, fwd_input)
        return [
            column_sums(result).to(grad.dtype),
            quantization.finished(result, grad.dtype, quantizer),
        ]

    return backward


def column_sums(x: Tensor) -> Tensor:
    return x.reshape(matrix_shape(x.shape)).sum(0)


def bgrad_quantize(input: Tensor, quantizer: Quantizer | None) -> list[Operand]:
    x = quantization.values_of(input)
    return [
        column_sums(x),
        x.contiguous() if quantizer is None else quantization.quantize(x, quantizer),
    ]


def _regrouped(x: Tensor, run: int, undo: bool = False) -> Tensor:
    """From runs of gates and of linear units that alternate, to two halves."""
    if not run:
        return x
    runs = x.shape[-1] // (2 * run)
    return x.unflatten(-1, (2, runs, run) if undo else (runs, 2, run)).transpose(-3, -2).flatten(-3)


def _scaled(name: str) -> tuple[Function, Function]:
    make, count = ACTIVATIONS[name], _SCALED[name]

    def parsed(args: tuple, options: dict) -> tuple[Curve, int, bool]:
        names = ("glu_interleave_size", "compute_scale_grad")[not is_gated(name) :]
        options = {**dict(zip(names, args[count:], strict=False)), **options}
        run, has_gradient = (
            options.pop(names[0] if is_gated(name) else "", 0),
            options.pop(names[-1], True),
        )
        return make(*args[:count], **options), run, has_gradient

    def forward(
        input: Tensor,
        act_scales: Tensor,
        quantizer: Quantizer | None,
        *args: float,
        **options: float,
    ) -> Operand:
        curve, run, _ = parsed(args, options)
        result = curve.apply(_regrouped(input.float(), run)) * act_scales.view(*input.shape[:-1], 1)
        return quantization.finished(result, input.dtype, quantizer)

    def backward(
        grad: Tensor, fwd_input: Tensor, act_scales: Tensor, quantizer: Quantizer | None,
        *args: float, **options: float,
    ) -> tuple[Operand, Tensor | None]:  # fmt: skip
        curve, run, has_gradient = parsed(args, options)
        x = _regrouped(fwd_input.float(), run)
        upstream = grad.float().reshape(*x.shape[:-1], grad.shape[-1])
        result = curve.backward(upstream * act_scales.view(*x.shape[:-1], 1), x)
        of_scales = None
        if has_gradient:
            of_scales = (upstream * curve.apply(x)).sum(-1).to(act_scales.dtype).view_as(act_scales)
        return quantization.finished(
            _regrouped(result, run, True), fwd_input.dtype, quantizer
        ), of_scales

    return forward, backward


class Entry(NamedTuple):
    name: str
    function: Function
    input_at: int  # the position of the activation's input
    quantizer_at: int
    halves: bool = False  # Whether the result is half as wide as that input.
    result_at: int | None = None  # among several results, that of the quantized one


def entries() -> Iterator[Entry]:
    yield Entry("bgrad_quantize", bgrad_quantize, 0, 1, result_at=1)
    for name, make in ACTIVATIONS.items():
        derivative = "clamped_dswiglu" if name == "clamped_swiglu" else f"d{name}"
        yield Entry(name, _forward(make), 0, 1, is_gated(name))
        yield Entry(derivative, _backward(make), 1, 2)
        if name in _CURVES:
            yield Entry(f"dbias_d{name}", _with_bias_gradient(make()), 1, 2, result_at=1)
        if name in _SCALED:
            forward, backward = _scaled(name)
            yield Entry(f"scaled_{name}", forward, 0, 2, is_gated(name))
            yield Entry(f"scaled_{derivative}", backward, 1, 3, result_at=0)
