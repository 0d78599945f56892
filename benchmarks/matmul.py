"""mx.matmul, and padding to tensor-core tiles: python -m benchmarks.matmul"""

import functools

import torch
from torch.nn import functional

from benchmarks.harness import Table, anything, eager_and_compiled, parse_arguments, within
from te_overlay import Dtypes, cast, hardware, mx, padding


def emulation(table, m, k, n, element):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    a, b = (mx.quantize(torch.randn(rows, k, device=table.device), element) for rows in (m, n))
    dtype = torch.bfloat16 if a.is_cuda else torch.float32
    theirs = [(mx.to_torchao(x).qdata, x.scales) for x in (a, b)]
    kind = mx.to_torchao(a).elem_dtype

    def torchao(left, right):
        """The steps of torchao's emulated mm, in the type that is fastest on this device."""
        return to_dtype(*left, kind, 32, dtype) @ to_dtype(*right, kind, 32, dtype).t()

    def peers():
        def unquantized(dtype):
            left, right = a.dequantize(dtype), b.dequantize(dtype).t()
            return lambda: left @ right

        # A CPU without bfloat16 instructions is very slow at many rows of it.
        is_usable = a.is_cuda or m <= 64 or hardware.CPU_HAS_BFLOAT16
        kinds = {dtype, *[torch.bfloat16] * is_usable}
        plain = {
            f"unquantized {str(kind)[6:]}": unquantized(kind) for kind in sorted(kinds, key=str)
        }
        return plain if m > 64 else plain | eager_and_compiled("torchao", torchao, *theirs)

    table.row(
        f"mx.matmul {element}",
        (m, k, n),
        lambda: mx.matmul(a, b.t(), dtype),
        peers,
        agree=within(0.01),
    )


def misaligned_fp8(table, sizes):
    def job(m, k, n):
        a, b = (
            cast(torch.randn(rows, k, device=table.device), Dtypes.kfloat8_e4m3) for rows in (m, n)
        )
        return lambda: mx.matmul(a, b.t(), torch.bfloat16)

    aligned = [size + -size % 16 for size in sizes]
    a, b = (torch.randn(rows, sizes[1], device=table.device).bfloat16() for rows in sizes[::2])
    peers = {f"aligned {aligned}": job(*aligned)}
    if a.is_cuda or hardware.CPU_HAS_BFLOAT16:
        peers["unquantized bfloat16"] = lambda: a @ b.t()
    else:
        peers["unquantized float32"] = functools.partial(torch.mm, a.float(), b.float().t())
    table.row("FP8, misaligned", sizes, job(*sizes), lambda: peers, agree=anything)


def padded_linear(table, m, k, n):
    dtype = torch.float32 if table.device == "cpu" else torch.float16
    x, weight = (torch.randn(rows, k, device=table.device, dtype=dtype) for rows in (m, n))
    peers = {"unpadded": lambda: functional.linear(x, weight)}
    table.row(
        "padding.linear",
        (m, k, n),
        lambda: padding.linear(x, weight),
        lambda: peers,
        agree=within(0.01),
    )


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, [f"{m}x4096x4096" for m in (1, 4, 7, 16, 64, 4096)])
    table = Table(arguments)
    for shape in arguments.shapes:
        for element in ("e4m3", "e2m1"):
            emulation(table, *shape, element)
    shrink = 8 if table.device == "cpu" else 1  # A CPU gains nothing here; it shows the overhead.
    for m, k, n in [(5743, 4096, 4096), (4096, 4090, 4096), (4096, 4096, 4090)]:
        misaligned_fp8(table, (m // shrink, k, n))
    for m, k, n in [(8192, 768, 50257), (4096, 4095, 4095)]:
        padded_linear(table, m // shrink, k, n)
