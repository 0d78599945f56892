"""Quantized layers and the optimizer step: python -m benchmarks.training

The TE rows need a real Transformer Engine 2.x.
"""

import copy
import functools
import importlib.util
from unittest import mock

import torch
from torch import nn

import te_overlay
from benchmarks.harness import Table, anything, microseconds, parse_arguments, within
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.nn.linear import linear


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
        return all(map(within(0.06), ours, theirs))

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
        peers = {"aligned": aligned, "unquantized": passes(layer, layer.weight, tokens - 1)[0]}
        table.row(name, shape, padded, peers.copy, agree=anything)


def pass_through_microseconds():
    """What each patch adds to a call that TE takes. TE's function is replaced by an empty one."""
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex

    from te_overlay.overrides.te import module_arguments
    from te_overlay.overrides.te.functions import activations, routing

    def bare(*args):
        pass

    x, quantizer = torch.ones(64, 64), te.MXFP8Quantizer(tex.DType.kFloat8E4M3)
    x = x.cuda() if torch.cuda.is_available() else x
    quantizer.internal = True
    stored, gelu = quantizer(x), next(each for each in activations.entries() if each.name == "gelu")
    calls = {
        "forward": (module_arguments.wrap_forward(bare), te.Linear(64, 64), x),
        "quantize": (routing.wrap_quantize(bare), x, quantizer),
        "gelu": (routing.then_cast(*gelu)(bare), x, quantizer),
        "generic_gemm": (routing.wrap_gemm(bare), stored, True, stored, False, *[None] * 12),
    }
    with (
        mock.patch.object(routing, "capability_of", lambda index: (10, 0)),
        mock.patch.object(
            torch.Tensor, "is_cuda", torch.Tensor.is_cuda if x.is_cuda else torch.Tensor.is_cpu
        ),
    ):
        routing._cast_refusal.cache_clear(), routing._gemm_refusal.cache_clear()
        return {
            name: microseconds(*call) - microseconds(bare, *call[1:])
            for name, call in calls.items()
        }


def converted_layer(table):
    """As in a microbatch after the first, the weight's quantized copy is there."""

    def job(layer):
        x = torch.randn(8, 64, device=table.device, requires_grad=True)

        def run():
            layer.zero_grad()
            layer(x).sum().backward()

        return run

    plain = nn.Linear(64, 64, device=table.device)
    ours, peers = job(te_overlay.convert(copy.deepcopy(plain))), {"unquantized": job(plain)}
    table.row("converted Linear", (8, 64, 64), ours, lambda: peers, agree=anything)


def llama_step(table, tokens):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1024, hidden_size=576, intermediate_size=1536, num_hidden_layers=4,
        num_attention_heads=9, use_cache=False,
    )  # fmt: skip
    batch = torch.randint(1024, (tokens // 64, 64), device=table.device)

    def job(level):
        model = transformers.LlamaForCausalLM(config).to(table.device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if level:
            model, optimizer = te_overlay.initialize(model, optimizer, level)

        def run():
            optimizer.zero_grad()
            with torch.autocast(table.device, torch.bfloat16, enabled=table.device != "cpu"):
                model(batch, labels=batch).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        return run

    table.row(
        "Llama step, O2",
        (tokens, 576),
        job("O2"),
        lambda: {"unquantized": job(None)},
        agree=anything,
    )


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, ["4096x4096"])
    table = Table(arguments)
    for count, shape in [(4, (4096, 4096)), (120, (576, 1536)), (8, (256, 256))]:
        adam(table, count, shape)
    for shape in arguments.shapes:
        own_layer(table, *shape)
    converted_layer(table)
    for tokens in (512, 64) if importlib.util.find_spec("transformers") else ():
        llama_step(table, tokens)
    if importlib.util.find_spec("transformer_engine"):
        for shape in arguments.shapes:
            te_layers(table, *shape)
        added = ", ".join(
            f"{name} {time:.2f} µs" for name, time in pass_through_microseconds().items()
        )
        print(f"\nA call that passes through to TE takes longer by: {added}.")
