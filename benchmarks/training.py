"""Quantized layers and the optimizer step: python -m benchmarks.training

The TE rows need a real Transformer Engine 2.x.
"""

import functools
import importlib.util
from unittest import mock

import torch
from torch import nn

import te_overlay
from benchmarks.harness import Table, microseconds, parse_arguments
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.nn.linear import linear


def anything(*results):
    return True


def within_fp8_error(ours, theirs):
    return (ours - theirs).float().norm() < 0.06 * theirs.float().norm()


def adam(table, count, shape):
    def optimizer(make):
        layers = (nn.Linear(*shape[::-1], bias=False, device=table.device) for _ in range(count))
        model = nn.Sequential(*layers)
        made = make(model)
        for param in model.parameters():
            gradient = torch.randn(shape, device=table.device)
            is_converted = isinstance(param, te_overlay.ScalingParameter)
            param.grad = LowBitGradient.of(gradient) if is_converted else gradient
        return made.step

    def peers():
        from torchao.optim import AdamW8bit, AdamWFp8

        torch.compiler.reset()
        return {
            "torch fused": optimizer(lambda m: torch.optim.AdamW(m.parameters(), fused=True)),
            "torchao 8-bit": optimizer(lambda m: AdamW8bit(m.parameters())),
            "torchao FP8": optimizer(lambda m: AdamWFp8(m.parameters())),
        }

    # The steps return nothing to compare; the tests hold ours against torch's.
    ours = optimizer(lambda model: te_overlay.initialize(model, None, "O2")[1])
    table.row(
        "AdamW step, O2", (count, *shape), ours, peers, 11 * count * shape[0] * shape[1], anything
    )


def torchao_layer(x, weight, upstream, compiled):
    """torchao's emulation of the three GEMMs: each operand to MXFP8 and back."""
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    kind = torch.float8_e4m3fn
    wrap = torch.compile if compiled else lambda function: function

    # In two steps, because torch.compile cannot keep E8M0 scales inside one CPU graph.
    @wrap
    def quantize(matrix):
        return to_mx(matrix.contiguous(), kind, 32, ScaleCalculationMode.RCEIL)

    def rounded(matrix):
        scales, codes = quantize(matrix)
        return decode(codes, scales.view(torch.uint8), kind, 32, matrix.dtype)

    decode, pairs = wrap(to_dtype), [(x, weight), (upstream, weight.t()), (upstream.t(), x.t())]
    return lambda: [rounded(a) @ rounded(b).t() for a, b in pairs]


def passes(forward, weight, tokens):
    """A layer's forward and backward pass, and the three matrices in them."""
    both = torch.randn(2, tokens, len(weight), generator=torch.Generator().manual_seed(0))
    x, upstream = both.to(weight.device, weight.dtype)
    x.requires_grad_()

    def run():
        result = forward(x)
        return [result, *torch.autograd.grad(result, (x, weight), upstream)]

    return run, (x.detach(), weight.detach(), upstream)


def mxfp8_layer(table, name, forward, weight, tokens):
    ours, operands = passes(forward, weight, tokens)

    def agree(ours, theirs):
        return all(map(within_fp8_error, ours, theirs))

    def peers():
        return {
            "unquantized": passes(lambda x: nn.functional.linear(x, weight), weight, tokens)[0],
            "torchao eager": torchao_layer(*operands, compiled=False),
            "torchao compiled": torchao_layer(*operands, compiled=True),
        }

    table.row(f"{name}, MXFP8", (tokens, len(weight)), ours, peers, agree=agree)


def layer_dtype(table):
    return torch.float32 if table.device == "cpu" else torch.bfloat16


def own_layer(table, tokens, features):
    weight = nn.Linear(features, features, device=table.device, dtype=layer_dtype(table)).weight
    forward = functools.partial(linear, weight=weight, bias=None, recipe="mxfp8")
    mxfp8_layer(table, "quantized linear", forward, weight, tokens)


def te_layers(table, tokens, features):
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe

    options = {"device": table.device, "params_dtype": layer_dtype(table)}
    layer = te.Linear(features, features, bias=False, **options)

    def under(used):
        def forward(x):
            with te.fp8_autocast(fp8_recipe=used):
                return layer(x)

        return forward

    mxfp8_layer(table, "te.Linear", under(recipe.MXFP8BlockScaling()), layer.weight, tokens)
    if table.device != "cpu":
        delayed = under(recipe.DelayedScaling())
        padded, aligned = (passes(delayed, layer.weight, rows)[0] for rows in (tokens - 1, tokens))
        name, shape = "te.Linear, one token short", (tokens, features)
        table.row(name, shape, padded, lambda: {"aligned": aligned}, agree=anything)


def module_pass_through_microseconds():
    """What the two patches on the way add to a module call that TE takes, under FP8."""
    import transformer_engine.pytorch as te
    from te_overlay.overrides.te.modules import gates, host, routing

    def bare(module, inp):
        pass

    layer, x = te.Linear(64, 64, device="cpu"), torch.ones(64, 64)
    functions = (bare, routing.wrap_forward(bare), gates.wrap_prepare_forward(bare))
    with (
        te.fp8_autocast(),
        mock.patch.object(torch.Tensor, "is_cuda", torch.Tensor.is_cpu),
        mock.patch.object(host.host(), "emulates", False),
    ):
        times = [microseconds(function, layer, x) for function in functions]
    return times[1] + times[2] - 2 * times[0]


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, ["4096x4096"])
    table = Table(arguments)
    for count, shape in [(4, (4096, 4096)), (120, (576, 1536)), (8, (256, 256))]:
        adam(table, count, shape)
    for shape in arguments.shapes:
        own_layer(table, *shape)
    if importlib.util.find_spec("transformer_engine"):
        for shape in arguments.shapes:
            te_layers(table, *shape)
        added = module_pass_through_microseconds()
        print(f"\nA module call that passes through to TE takes {added:.2f} µs longer.")
