"""Quantized layers and the optimizer step: python -m benchmarks.training

The TE rows need a real Transformer Engine 2.x.
"""

import importlib.util
import timeit
from unittest import mock

import torch
from torch import nn

import te_overlay
from benchmarks.harness import Table, eager_and_compiled, parse_arguments
from benchmarks.matmul import close


def anything(*results):
    return True


def adam(table, count, shape):
    def optimizer(make):
        layers = (nn.Linear(*shape[::-1], bias=False, device=table.device) for _ in range(count))
        model = nn.Sequential(*layers)
        made = make(model)
        for param in model.parameters():
            gradient = torch.randn(shape, device=table.device)
            param.grad = getattr(param, "keep_gradient", lambda same: same)(gradient)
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


def torchao_layer(x, weight, upstream):
    """torchao's emulation of the three GEMMs: each operand to MXFP8 and back."""
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    def rounded(matrix):
        kind = torch.float8_e4m3fn
        scales, codes = to_mx(matrix.contiguous(), kind, 32, ScaleCalculationMode.RCEIL)
        return to_dtype(codes, scales.view(torch.uint8), kind, 32, matrix.dtype)

    pairs = [(x, weight), (upstream, weight.t()), (upstream.t(), x.t())]
    return [rounded(a) @ rounded(b).t() for a, b in pairs]


def te_layers(table, tokens, features):
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe

    like = {
        "device": table.device,
        "dtype": torch.float32 if table.device == "cpu" else torch.bfloat16,
    }
    layer = te.Linear(
        features, features, bias=False, device=table.device, params_dtype=like["dtype"]
    )

    def job(rows, used=None):
        x, upstream = torch.randn(2, rows, features, generator=torch.Generator().manual_seed(0)).to(
            **like
        )
        x.requires_grad_()

        def run():
            with te.fp8_autocast(enabled=used is not None, fp8_recipe=used):
                result = layer(x) if used else nn.functional.linear(x, layer.weight)
            return [result, *torch.autograd.grad(result, (x, layer.weight), upstream)]

        return run, (x.detach(), layer.weight.detach(), upstream)

    shape, (emulated, operands) = (tokens, features), job(tokens, recipe.MXFP8BlockScaling())
    peers = lambda: {"unquantized": job(tokens)[0]}  # noqa: E731
    table.row("te.Linear, MXFP8", shape, emulated, peers, agree=anything)
    peers = lambda: eager_and_compiled("torchao", torchao_layer, *operands)  # noqa: E731
    table.row("te.Linear, MXFP8", shape, emulated, peers, agree=lambda a, b: all(map(close, a, b)))
    if table.device != "cpu":
        delayed = recipe.DelayedScaling()
        peers = lambda: {"aligned": job(tokens, delayed)[0]}  # noqa: E731
        table.row(
            "te.Linear, padded tokens",
            (tokens - 1, features),
            job(tokens - 1, delayed)[0],
            peers,
            agree=anything,
        )


def module_pass_through_microseconds():
    """What the two patches on the way add to a module call that TE takes, under FP8."""
    import transformer_engine.pytorch as te

    from te_overlay.overrides.modules import gates, host, routing

    def bare(module, inp):
        pass

    layer, x = te.Linear(64, 64, device="cpu"), torch.ones(64, 64)
    with te.fp8_autocast(), mock.patch.object(torch.Tensor, "is_cuda", torch.Tensor.is_cpu):
        with mock.patch.dict(host.host()._refusals, {type(host.host().recipe()): None}):
            functions = (bare, routing.wrap_forward(bare), gates.wrap_prepare_forward(bare))
            times = [
                min(timeit.repeat(lambda f=f: f(layer, x), number=10_000, repeat=20)) * 100
                for f in functions
            ]
    return times[1] + times[2] - 2 * times[0]


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, ["4096x4096"])
    table = Table(arguments)
    for count, shape in [(4, (4096, 4096)), (120, (576, 1536)), (8, (256, 256))]:
        adam(table, count, shape)
    if importlib.util.find_spec("transformer_engine"):
        for shape in arguments.shapes:
            te_layers(table, *shape)
        print(
            f"\nA module call that passes through takes {module_pass_through_microseconds():.2f} µs longer."
        )
