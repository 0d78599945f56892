"""How a layer quantizes the operands of its three GEMMs."""

from typing import NamedTuple

from te_overlay import formats, mx
from te_overlay.nn.quantizers import BlockScaling, PowerOfTwoScaling, Quantizer


class Recipe(NamedTuple):
    input: Quantizer
    weight: Quantizer
    gradient: Quantizer


_MXFP8 = BlockScaling(mx.BlockFormat("e4m3"))
_STRIPS, _SQUARES = (
    BlockScaling(mx.BlockFormat("e4m3", block, "float32", power_of_two=True))
    for block in (128, (128, 128))
)

RECIPES = {
    "fp8": Recipe(*map(PowerOfTwoScaling, (formats.E4M3, formats.E4M3, formats.E5M2))),
    "fp8_blocks": Recipe(_STRIPS, _SQUARES, _STRIPS),
    "mxfp8": Recipe(_MXFP8, _MXFP8, _MXFP8),
    "nvfp4": Recipe(
        BlockScaling(mx.NVFP4, hadamard=True),
        BlockScaling(mx.block_format.resolve(mx.NVFP4, {"square": True})),
        BlockScaling(mx.NVFP4, stochastic=True, hadamard=True),
    ),
}
