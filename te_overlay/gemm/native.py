"""torch's scaled GEMMs, given their operands in the shapes and orders that they demand."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

from te_overlay import formats, hardware
from te_overlay.gemm.problem import Problem, finished, matrices_of
from te_overlay.kernels import ops
from te_overlay.padding import plans
from te_overlay.padding.functional import padded
from te_overlay.tensor import Packed, layouts, tracing
from te_overlay.tensor.spec import ceil_div

_SCALING_TYPES = {
    (1, 0): ScalingType.TensorWise,
    (1, 16): ScalingType.BlockWise1x16,
    (1, 32): ScalingType.BlockWise1x32,
    (1, 128): ScalingType.BlockWise1x128,
    (128, 128): ScalingType.BlockWise128x128,
}


def aligned(tensor: Tensor) -> Tensor:
    """cuBLASLt gets a bare address, such as that of a slice of a flat buffer."""
    is_aligned = tensor.storage_offset() * tensor.itemsize % hardware.CUBLAS_ALIGNMENT == 0
    if is_aligned and tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def padded_codes(matrix: Packed, rows: int, length: int) -> Tensor:
    """Row-major codes, with zeros up to `rows` x `length`."""
    element, codes = formats.ELEMENTS[matrix.spec.element], matrix.codes
    (height, count), width = matrix.shape, length * element.bits // 8
    is_ready = codes.stride() == (width, 1) and (height, count) == (rows, length)
    if not (is_ready and codes.storage_offset() % hardware.CUBLAS_ALIGNMENT == 0):
        used, source = ceil_div(count * element.bits, 8), codes
        codes = source.new_empty(rows, width, dtype=torch.uint8)
        top = codes.narrow(0, 0, height)
        ops.copy_bytes(source.narrow(1, 0, used), top.narrow(1, 0, used), None)
        if used < width:
            top.narrow(1, used, width - used).zero_()
        if height < rows:
            codes.narrow(0, height, rows - height).zero_()
        if count * element.bits % 8:
            top.select(1, used - 1).bitwise_and_(0x0F)  # Its high nibble is beyond the row.
    return codes.view(element.dtype or torch.float4_e2m1fn_x2)


def _scales(matrix: Packed, rows: int) -> Tensor:
    spec, scales = matrix.spec, matrix.block_scales
    if not spec.block:
        return aligned(scales.reshape(()))
    if spec.scale != "float32":
        # Padding to a GEMM's tile never leaves the layout's own, larger, tile.
        swizzled = layouts.as_bytes(matrix.with_layout("nvidia").block_scales)
        return aligned(swizzled).view(formats.SCALES[spec.scale].dtype or torch.uint8).flatten()
    # Both kinds are column-major: strips as [rows, blocks], and squares as [blocks, rows].
    if spec.height == 1:
        stored = padded(scales.t(), rows - len(scales))
    else:
        stored = padded(scales, -scales.shape[1] % 4)
    return aligned(stored).as_strided(stored.shape[::-1], (1, stored.shape[1]))


def _scaled_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, blocks: list[int],
    bias: Tensor | None, dtype: torch.dtype, fast: bool,
) -> Tensor:  # fmt: skip
    kinds = _SCALING_TYPES[blocks[0], blocks[1]], _SCALING_TYPES[blocks[2], blocks[3]]
    swizzle = SwizzleType.SWIZZLE_32_4_4 if a_scales.itemsize == 1 else SwizzleType.NO_SWIZZLE
    return functional.scaled_mm(
        a, b, a_scales, kinds[0], b_scales, kinds[1], swizzle, swizzle, bias, dtype,
        use_fast_accum=fast,
    )  # fmt: skip


tracing.opaque(
    "scaled_mm(Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, int[] blocks, Tensor? bias, "
    "ScalarType dtype, bool fast) -> Tensor",
    _scaled_mm,
    _scaled_mm,
)


class ScaledMm:
    """One call for each matrix of a batch."""

    emulates = False

    def supports(self, problem: Problem) -> bool:
        return (
            problem.native_gemm() is not None
            and problem.a.codes.numel() * problem.b.codes.numel() > 0
        )

    def run(self, problem: Problem) -> Tensor:
        a, b = problem.a, problem.b
        if len(a.shape) == len(b.shape) == 2:
            return self._run_one(problem)
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        lefts, rights = matrices_of(a), matrices_of(b)
        orders = (_broadcast_order(x.shape[:-2], batch) for x in (a, b))
        products = [
            self._run_one(problem._replace(a=lefts[i], b=rights[j]))
            for i, j in zip(*orders, strict=True)
        ]
        return torch.stack(products).view(*batch, *products[0].shape)

    def _run_one(self, problem: Problem) -> Tensor:
        a, b, dtype, bias = problem[:4]
        gemm = problem.native_gemm()
        assert gemm is not None
        plan = plans.to_tile(problem.sizes, gemm.tile)
        m, k, n = plan.padded_sizes
        second_scales = (a.second_scale(), b.second_scale())
        takes_bias = dtype != torch.float32 and gemm not in hardware.FP8_BLOCKS
        is_fused = all(scale is None for scale in second_scales) and (
            bias is None or (takes_bias and bias.dtype == dtype)
        )
        # Inductor refuses swizzled scales, so it is not shown them.
        is_hidden = a.spec.scale != "float32" and tracing.is_traced(a.codes)
        product = (torch.ops.te_overlay_tensor.scaled_mm if is_hidden else _scaled_mm)(
            padded_codes(a, m, k), padded_codes(b, n, k).t(), _scales(a, m), _scales(b, n),
            [a.spec.height, a.spec.block, b.spec.height, b.spec.block],
            aligned(padded(bias, plan.pad[2])) if is_fused and bias is not None else None,
            dtype if is_fused else torch.float32,
            problem.fast_accumulation and gemm is hardware.FP8,
        )  # fmt: skip
        if plan.pad[0] or plan.pad[2]:
            wanted = product.narrow(0, 0, plan.sizes[0]).narrow(1, 0, plan.sizes[2])
            product = wanted.clone(memory_format=torch.contiguous_format)
        return product if is_fused else finished(product, second_scales, bias, dtype)


def _broadcast_order(own: Sequence[int], batch: torch.Size) -> list[int]:
    """For each matrix of `batch`, which of an operand's own matrices takes part."""
    order = [0]
    for size, wanted in zip([1] * (len(batch) - len(own)) + list(own), batch, strict=True):
        order = [index * size + step % size for index in order for step in range(wanted)]
    return order


class ScaledGroupedMm:
    """One call for all groups, which reads the offsets on the device."""

    emulates = False

    def supports(self, problem: Problem) -> bool:
        a, b = problem.a, problem.b
        gemm = problem.native_gemm()
        return (
            gemm is not None
            and gemm in hardware.grouped_gemms_on(problem.device)
            and problem.dtype == torch.bfloat16
            and (a.spec.element, b.spec.element) == ("e4m3", "e4m3")
            and not (a.spec.block and (a.spec.overall or b.spec.overall))
            and not plans.to_tile(problem.sizes, gemm.tile).pad[2]
            and min(problem.sizes) > 0
            and not tracing.is_traced(a.codes)  # torch has no fake implementation of it.
        )

    def run(self, problem: Problem) -> Tensor:
        a, b, offsets = problem.a, problem.b, problem.offsets
        assert offsets is not None
        (m, k, n), groups = problem.sizes, len(offsets)
        k += -k % (a.spec.block or hardware.CUBLAS_ALIGNMENT)
        stacked = b._replace(codes=b.codes.flatten(0, 1), shape=(groups * n, b.shape[2]))
        left, right = padded_codes(a, m, k), padded_codes(stacked, groups * n, k)
        if a.spec.block:
            kind, swizzle = ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4
            scales = [_swizzled_by_group(a, offsets), _swizzled_by_matrix(b)]
        else:
            kind, swizzle = ScalingType.RowWise, SwizzleType.NO_SWIZZLE
            scales = [x.block_scales.reshape(()).repeat(x.shape[:-1]) for x in (a, b)]
        return functional.scaled_grouped_mm(  # type: ignore[attr-defined]
            left, right.view(groups, n, k).mT, scales[0], kind, scales[1], kind, swizzle, swizzle,
            offs=offsets,
        )  # fmt: skip


_TILE_ROWS = formats.SCALE_TILES["nvidia"][0]


def _swizzled_by_group(rows: Packed, offsets: Tensor) -> Tensor:
    """Each group's scales start a new tile."""
    scales = rows.with_layout("plain").block_scales
    index = torch.arange(len(scales), device=rows.device)
    gaps = -offsets.diff(prepend=offsets.new_zeros(1)) % _TILE_ROWS
    moved_by = functional.pad(gaps.cumsum(0), (1, 0))[torch.bucketize(index, offsets, right=True)]
    spread = scales.new_zeros(len(scales) + len(offsets) * _TILE_ROWS, scales.shape[1])
    return layouts.swizzle(spread.index_copy_(0, index + moved_by, scales)).view(
        torch.float8_e8m0fnu
    )


def _swizzled_by_matrix(stack: Packed) -> Tensor:
    groups, rows, _ = stack.shape
    if rows % _TILE_ROWS == 0:
        swizzled = stack.with_layout("nvidia").block_scales
    else:
        scales = padded(stack.with_layout("plain").block_scales, -rows % _TILE_ROWS, 0)
        swizzled = layouts.swizzle(scales.flatten(0, 1))
    return aligned(swizzled).view(groups, -1).view(torch.float8_e8m0fnu)
