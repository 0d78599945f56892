"""A product as the back ends get it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from te_overlay import hardware
from te_overlay.tensor import Packed, Spec, views
from te_overlay.tensor.packed import dense


class Problem(NamedTuple):
    """a @ b.mT + bias, for a [..., M, K] and b [..., N, K].

    With `offsets`, a is a matrix, whose rows up to each offset go with the next of b's matrices.
    """

    a: Packed
    b: Packed
    dtype: torch.dtype
    bias: Tensor | None = None
    fast_accumulation: bool = False
    offsets: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.a.device

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.a.shape[-2], self.a.shape[-1], self.b.shape[-2]

    @property
    def is_quantized(self) -> bool:
        return self.a.spec.bits <= 8 or self.b.spec.bits <= 8

    def native_gemm(self) -> hardware.Gemm | None:
        target = hardware.target_of(self.a.codes.device)
        if not hardware.GEMMS.get(target) or self.a.spec.axis != -1 or self.b.spec.axis != -1:
            return None
        return hardware.gemm_for(target, operand_of(self.a), operand_of(self.b))


class BackEnd(Protocol):
    emulates: bool

    def supports(self, problem: Problem) -> bool: ...

    def run(self, problem: Problem) -> Tensor: ...


def operand_of(packed: Packed) -> hardware.Operand:
    spec = packed.spec
    return hardware.Operand(spec.element, hardware.Scaling(spec.block, spec.height, spec.scale))


def along_k(packed: Packed) -> Packed:
    """Two-dimensional blocks of bytes serve either axis, once their codes are turned."""
    spec = packed.spec
    if spec.axis == -1 or spec.height == 1 or spec.bits != 8:
        return packed
    packed, (rows, length) = packed.with_layout("plain"), packed.shape[-2:]
    codes = dense(packed.codes.narrow(-2, 0, rows), -length % spec.height)
    spec = packed.spec._replace(block=spec.height, height=spec.block, axis=-1)
    return packed._replace(codes=codes, spec=spec)


def without_tensor_scale(packed: Packed) -> tuple[Packed, Tensor | None]:
    """Keeping that scale apart keeps the rest exact in 16 bits."""
    codes, scales, overall, spec, shape = packed
    if not spec.block:
        return (packed if scales is None else Packed(codes, None, overall, spec, shape)), scales
    if overall is None:
        return packed, None
    return Packed(codes, scales, None, Spec(*spec[:-1]), shape), packed.second_scale()


def finished(
    product: Tensor, scales: Sequence[Tensor | None], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Applies what the GEMM could not. Selective checkpointing may keep `product`, so it stays."""
    given = [scale.reshape(()) for scale in scales if scale is not None]
    scale = None if not given else given[0] if len(given) == 1 else given[0] * given[1]
    if scale is not None:
        product = product * scale if bias is None else torch.addcmul(bias, product, scale)
    elif bias is not None:
        product = product + bias
    return product if product.dtype == dtype else product.to(dtype)


def rows_of(packed: Packed, start: int, end: int) -> Packed:
    """Some rows of a matrix that is packed along them. They may cut through square blocks."""
    part = views.narrowed(packed, -2, start, end)
    if part is not None:
        return part
    return rows_of(packed.with_scale_for_each_row(), start, end)


def matrices_of(packed: Packed) -> list[Packed]:
    """Each matrix of a stack that has elements."""
    stack = views.reshaped(packed, (torch.Size(packed.shape[:-2]).numel(), *packed.shape[-2:]))
    stack = stack or Packed.unquantized(packed.dequantize().flatten(0, -3))
    stack = stack.with_layout("plain")
    steps = ([views.Step(torch.ops.aten.select.int, (0, i))] for i in range(stack.shape[0]))
    return [matrix for step in steps if (matrix := views.follow(step, stack))]
