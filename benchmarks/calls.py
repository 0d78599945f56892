"""The other public calls, on small, large and odd shapes: python -m benchmarks.calls

The TE rows need a real Transformer Engine 2.x.
"""

import copy
import importlib.util

import torch
from torch import nn
from torch.nn import functional

import te_overlay
from benchmarks.harness import Table, anything, parse_arguments, within
from te_overlay import Dtypes, mx, padding

FORMATS = {
    "nvfp4": {"element": "nvfp4"},
    "1 x 128": {"element": "e4m3", "block": 128, "scale": "float32"},
    "128 x 128": {"element": "e4m3", "block": (128, 128), "scale": "float32"},
    "block 8": {"element": "e4m3", "block": 8},
    "block 48": {"element": "e2m1", "block": 48},
    "block 48, columns": {"element": "e4m3", "block": 48, "axis": 0},
    "block 512": {"element": "e4m3", "block": 512},
    "stochastic": {"element": "e2m1", "stochastic": True},
}


def quantization(table, x):
    for name, options in FORMATS.items():
        made = mx.quantize(x, **options)
        moved = x.nbytes + made.nbytes
        table.row(f"quantize {name}", x.shape, lambda o=options: mx.quantize(x, **o), dict, moved)
        if "stochastic" not in options:
            table.row(
                f"dequantize {name}", x.shape, lambda t=made: t.dequantize(x.dtype), dict, moved
            )
    target = mx.quantize(x, "e4m3")
    moved = x.nbytes + target.nbytes
    table.row("quantize_into", x.shape, lambda: mx.quantize_into(x, target), dict, moved)
    table.row(
        "te_overlay.cast", x.shape, lambda: te_overlay.cast(x, Dtypes.kfloat8_e4m3), dict, moved
    )


def unswizzle(table, rows, blocks):
    swizzled = mx.swizzle(
        torch.randint(256, (rows, blocks), dtype=torch.uint8, device=table.device)
    )

    def with_torch():
        tiles = swizzled.view(len(swizzled) // 128, -1, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return tiles.reshape(swizzled.shape)[:rows, :blocks].contiguous()

    table.row(
        "unswizzle", (rows, blocks), lambda: mx.unswizzle(swizzled, (rows, blocks)),
        lambda: {"torch eager": with_torch}, 2 * rows * blocks,
    )  # fmt: skip


def products(table, x):
    (m, k), n = x.shape, x.shape[1] + 3
    weight = torch.randn(n, k, device=x.device, dtype=x.dtype)

    def row(name, ours, rows=x, peer=functional.linear, operand=weight):
        peers = {"unquantized bfloat16": lambda: peer(rows, operand)}
        table.row(name, (len(rows), k, n), ours, lambda: peers, agree=within(0.2))

    fp4 = mx.quantize(weight, "nvfp4")
    row("F.linear, NVFP4 weight", lambda: functional.linear(x, fp4))
    row("F.linear, NVFP4 weight", lambda one=x[:1]: functional.linear(one, fp4), x[:1])

    from te_overlay.overrides.te.te1.gemms import fp8_gemm

    e4m3, workspace = Dtypes.kfloat8_e4m3, x.new_empty(1, dtype=torch.uint8)
    a, b = (te_overlay.cast(each, e4m3) for each in (weight, x))
    operands = [y for each in (a, b) for y in (each.value, each.meta.scale_inv.view(1), 0, e4m3)]
    row("fp8_gemm", lambda: fp8_gemm(*operands, x.dtype, workspace)[0])

    experts = torch.stack([weight, weight.flip(0), weight.flip(1), -weight])
    ends = [m // 7, m // 7, m // 2, m]
    stack, offsets = mx.quantize(experts, "e2m1").mT, torch.tensor(ends, device=x.device)

    def one_by_one(rows, weights):
        return torch.cat([*map(functional.linear, rows.tensor_split(ends[:-1]), weights)])

    row(
        "grouped_matmul",
        lambda: mx.grouped_matmul(x, stack, offsets, x.dtype),
        x,
        one_by_one,
        experts,
    )


def padded_products(table, side):
    def pair(name, ours, theirs, *shapes):
        operands = [torch.randn(each, device=table.device, dtype=torch.bfloat16) for each in shapes]
        peers = {"unpadded": lambda: theirs(*operands)}
        table.row(name, shapes[0], lambda: ours(*operands), lambda: peers, agree=within(0.01))

    pair("padding.bmm", padding.bmm, torch.bmm, (8, side, side + 2), (8, side + 2, side + 4))
    pair(
        "padding.conv2d",
        padding.conv2d,
        functional.conv2d,
        (15, 29, side // 8 + 3, 32),
        (61, 29, 3, 3),
    )


def clipping(table, x):
    plain = nn.Sequential(*(nn.Linear(*[x.shape[1]] * 2, device=x.device) for _ in range(4)))
    models = te_overlay.convert(copy.deepcopy(plain)), plain
    for model in models:
        model(x[:8].float()).square().sum().backward()
    ours, theirs = (lambda m=m: nn.utils.clip_grad_norm_(m.parameters(), 1e9) for m in models)
    shape = (4, x.shape[1], x.shape[1])
    table.row("clip_grad_norm_", shape, ours, lambda: {"unquantized": theirs}, agree=within(0.2))


def same_values(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return all(torch.equal(a.dequantize(), b.dequantize()) for a, b in pairs if a.size(0))


def te_calls(table, x):
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex
    from transformer_engine.common import recipe

    e4m3, one = tex.DType.kFloat8E4M3, torch.ones(1, device=x.device)
    quantizers = {
        "DelayedScaling": te.Float8Quantizer(one, one.clone(), e4m3),
        "Float8CurrentScaling": te.Float8CurrentScalingQuantizer(e4m3, device=x.device),
        "Float8BlockScaling": te.Float8BlockQuantizer(
            e4m3, rowwise=True, columnwise=True, block_scaling_dim=1
        ),
        "MXFP8BlockScaling": te.MXFP8Quantizer(e4m3),
        "NVFP4BlockScaling": te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
    }
    (tokens, width), options = x.shape, {"device": x.device, "params_dtype": x.dtype}
    layers = {
        "LayerNormMLP": (te.LayerNormMLP(width, width + 3, **options), ()),
        "GroupedLinear": (
            te.GroupedLinear(8, width, width // 2, **options),
            ([tokens // 8] * 7 + [tokens - tokens // 8 * 7],),
        ),
    }

    def passes(layer, arguments, used):
        def run():
            layer.zero_grad()
            with te.autocast(enabled=used is not None, recipe=used):
                result = layer(x.detach().requires_grad_(), *arguments)
            result.backward(torch.ones_like(result))
            return result

        return run

    for name, quantizer in quantizers.items():
        quantizer.internal = True
        table.row(f"TE's quantizer, {name}", x.shape, lambda q=quantizer: q(x), dict, 4 * x.numel())
    # Ragged, as a router leaves them.
    cuts = torch.randint(tokens + 1, (63,), generator=torch.Generator().manual_seed(0)).sort()[0]
    parts = x.tensor_split(cuts)
    sizes = [*map(len, parts)]
    for name, quantizer in quantizers.items():
        own = [copy.deepcopy(quantizer) for _ in parts]
        peers = {"a call for each": lambda own=own: [*map(tex.quantize, parts, own)]}
        table.row(
            f"64 experts' tokens, {name}", x.shape,
            lambda own=own: tex.split_quantize(x, sizes, own), peers.copy, agree=same_values,
        )  # fmt: skip
    for kind, (layer, arguments) in layers.items():
        for name in quantizers:
            ours = passes(copy.deepcopy(layer), arguments, getattr(recipe, name)())
            peers = {"unquantized bfloat16": passes(layer, arguments, None)}
            table.row(f"te.{kind}, {name}", x.shape, ours, peers.copy, agree=anything)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, ["40x64", "777x1531", "2048x2048"])
    table = Table(arguments)
    for rows, columns in arguments.shapes:
        x = torch.randn(rows, columns, device=table.device, dtype=torch.bfloat16)
        for part in (quantization, products, clipping):
            part(table, x)
        unswizzle(table, 4 * rows, columns // 2)
        padded_products(table, rows // 4 + 3)
        if importlib.util.find_spec("transformer_engine"):
            te_calls(table, x)
