"""Products of decoded operands, in a type that holds them exactly."""

import torch
from torch import Tensor

from te_overlay import hardware
from te_overlay.gemm.problem import Problem, finished, rows_of, without_tensor_scale
from te_overlay.tensor import Packed

# With this few rows a CPU spends its time on decoding, which is faster in cache-sized panels.
_FEW_ROWS = 128
_PANEL_ELEMENTS = 1 << 20


def has_tensor_scale(packed: Packed) -> bool:
    return (packed.overall if packed.spec.block else packed.scales) is not None


def fits(packed: Packed, dtype: torch.dtype) -> bool:
    """Whether a 16-bit type holds it exactly, apart from its scale for the whole tensor."""
    spec = packed.spec
    if packed.codes.itemsize > 1:
        return packed.codes.dtype == dtype and not spec.block
    return not spec.block or (
        dtype == torch.bfloat16 and (spec.scale != "float32" or spec.rounding == "rceil")
    )


def working_dtype(problem: Problem) -> torch.dtype:
    a, b = problem.a, problem.b
    if a.codes.is_cuda:
        narrow = [torch.bfloat16, torch.float16]
    elif has_tensor_scale(a) or has_tensor_scale(b) or problem.dtype != torch.bfloat16:
        return torch.float32  # A CPU can only return a 16-bit product as 16 bits,
    else:
        narrow = [torch.bfloat16] * hardware.CPU_HAS_BFLOAT16  # and is slow without instructions.
    exact = [dtype for dtype in narrow if fits(a, dtype) and fits(b, dtype)]
    return exact[0] if exact else torch.float32


def decode(packed: Packed, dtype: torch.dtype) -> Tensor:
    if packed.scales is None and packed.codes.dtype == dtype:
        return packed.codes
    return packed.dequantize(dtype)


class Decoded:
    """Takes every product."""

    emulates = True

    def supports(self, problem: Problem) -> bool:
        return True

    def run(self, problem: Problem) -> Tensor:
        working, dtype, bias = working_dtype(problem), problem.dtype, problem.bias
        a, b, a_scale, b_scale = problem.a, problem.b, None, None
        # In float32, decoding can apply a tensor's only scale.
        if working != torch.float32 or (a.spec.block and a.spec.overall):
            (a, a_scale), (b, b_scale) = without_tensor_scale(a), without_tensor_scale(b)
        if a_scale is None and b_scale is None and (bias is None or bias.dtype == dtype):
            return self._multiply(decode(a, working), b, bias, dtype)
        product = self._multiply(decode(a, working), b, None, torch.float32)
        return finished(product, (a_scale, b_scale), bias, dtype)

    def _multiply(self, a: Tensor, b: Packed, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _product(a, decode(b, a.dtype).mT, bias, dtype)


class DecodedInPanels(Decoded):
    """For a few rows by a large matrix whose blocks our own kernel does not take, on a CPU."""

    def supports(self, problem: Problem) -> bool:
        (m, k, n), b = problem.sizes, problem.b
        return (
            b.codes.is_cpu
            and len(problem.a.shape) == len(b.shape) == 2
            and b.spec.bits <= 8
            and b.spec.axis == -1
            and m <= _FEW_ROWS
            and k * n > _PANEL_ELEMENTS
        )

    def _multiply(self, a: Tensor, b: Packed, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        (n, k), b = b.shape, b.with_layout("plain")
        count = max(_PANEL_ELEMENTS // k, 16)
        count += -count % b.spec.height
        products = []
        for start in range(0, n, count):
            panel = rows_of(b, start, min(start + count, n))
            part = None if bias is None else bias[start : start + count]
            products.append(_product(a, decode(panel, a.dtype).t(), part, dtype))
        return torch.cat(products, 1)


def _product(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rounded once."""
    are_matrices = a.ndim == b.ndim == 2
    if a.dtype == dtype and are_matrices:
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    if a.dtype == torch.float32 or (a.dtype == dtype and bias is None):
        product = torch.matmul(a, b)
    elif not a.is_cuda or a.numel() * b.numel() == 0:
        product = torch.matmul(a.float(), b.float())
    elif are_matrices:
        product = torch.mm(a, b, out_dtype=torch.float32)
    else:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left, right = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
        product = torch.bmm(left, right, out_dtype=torch.float32).unflatten(0, batch)
    return finished(product, (), bias, dtype)
