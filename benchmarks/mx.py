"""MX quantization and dequantization against torchao: python -m benchmarks.mx"""

import torch
from torchao.prototype.mx_formats import kernels as ao_kernels
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.utils import to_blocked

from benchmarks.harness import Table, eager_and_compiled, parse_arguments, same_bytes
from te_overlay import mx
from te_overlay.formats import ELEMENTS


def agree_with_torchao(ours, theirs):
    for tensor, (scales, codes) in zip(ours, theirs, strict=True):
        converted = mx.to_torchao(tensor.move_axis(-1))
        if not same_bytes((converted.scale, converted.qdata), (scales, codes)):
            return False
    return True


def gpu_peers(x, element, axes, swizzled):
    """torchao's Triton kernels, which exist for E4M3 only."""
    if not x.is_cuda or element != "e4m3":
        return {}

    def triton():
        results = []
        for axis in axes:
            kernel = ao_kernels.triton_to_mxfp8_dim0 if axis else ao_kernels.triton_to_mxfp8_dim1
            codes, scales = kernel(x, 32, "rceil")
            scales = ao_kernels.triton_mx_block_rearrange(scales) if swizzled else scales
            results.append((scales, codes if axis else codes.t()))
        return results

    return {"torchao Triton": triton}


def quantize(table, x, element, axes, layout):
    kind, swizzled = mx.to_torchao(mx.quantize(x[:1], element)).elem_dtype, layout != "plain"

    def ours():
        if len(axes) == 2:
            return mx.quantize_both(x, element, layout=layout)
        return [mx.quantize(x, element, axis=axes[0], layout=layout)]

    def torchao(x):
        inputs = [x if axis else x.t().contiguous() for axis in axes]
        pairs = [to_mx(each, kind, 32, ScaleCalculationMode.RCEIL) for each in inputs]
        # As bytes, because torch.compile cannot handle E8M0 tensors on the CPU.
        return [(to_blocked(s.view(torch.uint8)) if swizzled else s, codes) for s, codes in pairs]

    name = {(1,): "rows", (0,): "columns", (1, 0): "both axes"}[axes]
    table.row(
        f"quantize {element}, {name}{', swizzled' * swizzled}", x.shape, ours,
        lambda: eager_and_compiled("torchao", torchao, x) | gpu_peers(x, element, axes, swizzled),
        x.nbytes + len(axes) * mx.nbytes(x.shape, element), agree_with_torchao,
    )  # fmt: skip


def dequantize(table, x, element):
    ours = mx.quantize(x, element)
    theirs = mx.to_torchao(ours)
    arguments = (theirs.qdata, ours.scales, theirs.elem_dtype, 32, x.dtype)
    table.row(
        f"dequantize {element}", x.shape, lambda: ours.dequantize(x.dtype),
        lambda: eager_and_compiled("torchao", to_dtype, *arguments), x.nbytes + ours.nbytes,
    )  # fmt: skip


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, ["4096x4096", "32x32"])
    table = Table(arguments)
    for shape in arguments.shapes:
        x = torch.randn(shape, device=table.device, dtype=torch.bfloat16)
        for element in ELEMENTS if x.numel() > 1 << 16 else ["e4m3"]:
            for axes in [(1,), (0,), (1, 0)]:
                for layout in ("plain", "nvidia"):
                    quantize(table, x, element, axes, layout)
            dequantize(table, x, element)
