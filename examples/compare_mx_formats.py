"""Quantizes a model's weights to each MX format, and plots the error against the bits spent."""

from collections import Counter

import matplotlib.pyplot as plt
from weights import matrices, parser_for

from te_overlay import mx

FORMATS = {
    **{
        f"MX {name.upper()}": mx.BlockFormat(name)
        for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
    },
    "MX E2M1, floor": mx.BlockFormat("e2m1", rounding="floor"),
    "E2M1, 32, E5M3 scale": mx.BlockFormat("e2m1", scale="e5m3", rounding="nearest"),
    "E2M3, 16, E5M3 scale": mx.BlockFormat("e2m3", 16, "e5m3"),
    "NVFP4": mx.NVFP4,
}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--plot", default="mx_formats.png", help="default: %(default)s")
    arguments = parser.parse_args()

    noise, size, signal, count = Counter(), Counter(), 0.0, 0
    for name, matrix in matrices(arguments.model, arguments.device):
        if not matrix.isfinite().all():
            print(f"{name} holds NaN or Inf, and is left out")
            continue
        signal += matrix.float().square().sum().item()
        count += matrix.numel()
        for label, format in FORMATS.items():
            quantized = mx.quantize(matrix, format)
            noise[label] += quantized.dequantize().sub_(matrix).square_().sum().item()
            size[label] += quantized.nbytes
    if not signal:
        raise SystemExit(f"{arguments.model} has no finite, non-zero matrix to measure")

    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    print(f"{'format':24} {'bits a value':>12} {'error':>8}")
    for label in FORMATS:
        bits, error = 8 * size[label] / count, 100 * (noise[label] / signal) ** 0.5
        print(f"{label:24} {bits:12.2f} {error:7.2f}%")
        axes.scatter(bits, error, label=label)
    axes.set(xlabel="bits a value, scales included", ylabel="relative error (%)", ylim=0)
    axes.set_title(f"{count / 1e6:.0f} million weights of {arguments.model}")
    axes.legend(ncols=2, fontsize="small")
    axes.grid(alpha=0.3)
    figure.savefig(arguments.plot, dpi=120)
    print(f"The plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
