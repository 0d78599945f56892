"""Making TE's modules and recipes, and a linear layer on ml_dtypes to hold them against."""

import math

import torch
from torch.nn import functional

from tests import reference
from tests.helpers import TE_VERSION

IS_TE2 = bool(TE_VERSION) and TE_VERSION[0] > 1
RECIPES = [None, "delayed", *(["current", "mxfp8", "fp8_blocks", "nvfp4"] if IS_TE2 else [])]
KINDS = ["Linear", "LayerNormLinear", "LayerNormMLP"]


def make_recipe(name, **options):
    from transformer_engine.common import recipe

    if name == "nvfp4":
        return recipe.NVFP4BlockScaling(**{"disable_stochastic_rounding": True, **options})
    kinds = {
        "delayed": "DelayedScaling",
        "current": "Float8CurrentScaling",
        "mxfp8": "MXFP8BlockScaling",
        "fp8_blocks": "Float8BlockScaling",
    }
    return name and getattr(recipe, kinds[name])(**options)


def autocast(te, recipe):
    recipe = make_recipe(recipe) if isinstance(recipe, str) else recipe
    return te.fp8_autocast(enabled=recipe is not None, fp8_recipe=recipe)


def make(te, kind, inputs=33, outputs=40, device="cpu", **options):
    module = getattr(te, kind)(inputs, outputs, device=device, **options)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 2 else 1))
    return module


def hadamard(x):
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1.0])
    matrix = torch.tensor([[1.0, 1], [1, -1]])
    matrix = torch.kron(torch.kron(matrix, matrix), torch.kron(matrix, matrix))
    x = functional.pad(x, (0, -x.shape[1] % 16))
    return (x.reshape(-1, 16) @ (signs[:, None] * matrix / 4)).view(x.shape)


def quantized(x, recipe, role, in_weight_gradient=False):
    """The values that a GEMM sees, when it sums along the rows of `x`."""
    fp8 = "e5m2" if role == "gradient" else "e4m3"
    if recipe is None or x.numel() == 0:
        return x.double()
    if recipe == "mxfp8":
        return reference.mx_quantize(x, "e4m3")[2]
    if recipe == "fp8_blocks":
        block = (128 if role == "weight" else 1, 128)
        return reference.float32_blocks(x, "e4m3", block, True)[2].double()
    if recipe == "nvfp4":
        x = hadamard(x) if in_weight_gradient else x
        padded = functional.pad(x, (0, -x.shape[1] % 16, 0, -x.shape[0] % 16)).contiguous()
        return reference.nvfp4_quantize(padded, role == "weight", TE_VERSION < (2, 14))[2][
            : len(x), : x.shape[1]
        ].double()
    scale = (
        1.0
        if recipe == "delayed"
        else (torch.tensor(reference.largest(fp8)) / x.abs().max()).item()
    )
    return reference.decode(reference.encode(x, fp8, scale), fp8).double() / scale


class ReferenceLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.saved = (x, weight, recipe)
        return (quantized(x, recipe, "input") @ quantized(weight, recipe, "weight").t()).float()

    @staticmethod
    def backward(ctx, upstream):
        x, weight, recipe = ctx.saved
        for_input = (
            quantized(upstream, recipe, "gradient") @ quantized(weight.t(), recipe, "weight").t()
        )
        for_weight = (
            quantized(upstream.t(), recipe, "gradient", True)
            @ quantized(x.t(), recipe, "input", True).t()
        )
        return for_input.float(), for_weight.float(), None


def reference_forward(
    module, x, recipe, activation=lambda x: functional.gelu(x, approximate="tanh")
):
    def linear(x, weight, bias):
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        if recipe:  # TE's quantized GEMMs take a bfloat16 bias.
            bias = bias + (bias.bfloat16() - bias).detach()
        return ReferenceLinear.apply(rows, weight, recipe).view(*x.shape[:-1], len(weight)) + (
            bias if bias.numel() else 0
        )

    if hasattr(module, "eps"):
        gamma = module.layer_norm_weight + module.zero_centered_gamma
        if module.layer_norm_bias is None:
            x = functional.rms_norm(x, gamma.shape, gamma, module.eps)
        else:
            x = functional.layer_norm(x, gamma.shape, gamma, module.layer_norm_bias, module.eps)
    if hasattr(module, "fc1_weight"):
        return linear(
            activation(linear(x, module.fc1_weight, module.fc1_bias)),
            module.fc2_weight,
            module.fc2_bias,
        )
    weight, bias = (
        torch.cat([getattr(module, n) for n in names])
        for names in (module.weight_names, module.bias_names)
    )
    return linear(x, weight, bias)


def with_gradients(result, x, module):
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    return [result, *torch.autograd.grad(result, [x, *module.parameters()], upstream)]


def assert_all_close(actuals, expecteds, tolerance=1e-5):
    """By norm: a sum that differs in its last bit can move a later element to another code."""
    for actual, expected in zip(actuals, expecteds, strict=True):
        assert actual.shape == expected.shape
        assert (
            actual.float().cpu() - expected.float().cpu()
        ).norm().item() <= tolerance * expected.float().norm().item()


def check_against_reference(te, module, shape, recipe, **options):
    x = torch.randn(shape, requires_grad=True)
    with autocast(te, recipe):
        result = module(x)
    expected = with_gradients(reference_forward(module, x, recipe, **options), x, module)
    tolerance = 2e-3 if recipe and hasattr(module, "fc1_weight") else 1e-5
    assert_all_close(with_gradients(result, x, module), expected, tolerance)


def gated(function):
    return lambda x: function(x[..., :40]) * x[..., 40:]


def quick_gelu(x):
    return x / (1 + torch.exp(-1.702 * x))


def tanh_gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "gelu": tanh_gelu,
    "qgelu": quick_gelu,
    "relu": lambda x: x * (x > 0),
    "srelu": lambda x: x * x * (x > 0),
    "geglu": gated(tanh_gelu),
    "reglu": gated(lambda x: x * (x > 0)),
    "swiglu": gated(lambda x: x * x.sigmoid()),
}
if IS_TE2:
    ACTIVATIONS |= {
        "silu": lambda x: x * x.sigmoid(),
        "qgeglu": gated(quick_gelu),
        "sreglu": gated(lambda x: x * x * (x > 0)),
        "clamped_swiglu": lambda x: (
            quick_gelu(x[..., :40].clamp(max=0.5)) * (x[..., 40:].clamp(-0.5, 0.5) + 1)
        ),
    }
