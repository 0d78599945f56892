// A few rows by a quantized matrix, which is decoded in registers. A warp takes one of its rows.
#include "../kernels.h"
#include "packed_chunk.cuh"
#include "shares.cuh"

namespace te_overlay {
namespace {

constexpr int kMaxRows = 4, kCount = 8, kStep = kWarp * kCount;

struct Warps {
  Matmul job;
  Divisor columns;
};

// This thread's share of the sums for `count` input rows.
template <Format Element>
__device__ __forceinline__ void sum_row(const Matmul& job, int64_t row, const float* input,
                                        int count, float (&sums)[kMaxRows]) {
  constexpr int kBits = minifloat(Element).bits();
  const Blocks& matrix = job.matrix;
  const ScaleRule rule(job.format);
  const int shift = __ffs(static_cast<int>(job.format.block)) - 1, length = job.length;
  const int64_t first_scale = matrix.scale_index(row, 0);
  for (int first = threadIdx.x % kWarp * kCount; first < length; first += kLoads * kStep) {
    PackedPiece<kBits, kCount> pieces[kLoads];
    int32_t scales[kLoads];
    UNROLLED for (int i = 0; i < kLoads; ++i) {
      // Past the end of the row, the first piece is read again, so that no load has to branch.
      const int at = first + (first + i * kStep < length ? i * kStep : 0);
      pieces[i].load(matrix.codes_at(row, at, kBits));
      const int64_t index = first_scale + column_offset(matrix.layout, at >> shift);
      scales[i] = matrix.scales ? matrix.scale(index) : as_int(1.0f);
    }
    UNROLLED for (int i = 0; i < kLoads; ++i) {
      if (first + i * kStep >= length) break;
      const auto weights = decode_chunk<Element>(pieces[i].unpacked());
      const float factor = rule.value(scales[i]);
      UNROLLED for (float weight : weights.at) {
        if (!job.input) sums[0] = fmaf(weight * factor, weight * factor, sums[0]);
      }
      UNROLLED for (int r = 0; r < kMaxRows; ++r) {
        if (r >= count || !job.input) break;
        const float* from = input + int64_t{r} * length + first + i * kStep;
        float part = 0;
        UNROLLED for (int four = 0; four < kCount; four += 4) {
          const uint4 x = *reinterpret_cast<const uint4*>(from + four);
          const uint32_t words[] = {x.x, x.y, x.z, x.w};
          UNROLLED for (int j = 0; j < 4; ++j) {
            part = fmaf(weights.at[four + j], as_float(int32_t(words[j])), part);
          }
        }
        sums[r] = fmaf(part, factor, sums[r]);
      }
    }
  }
}

// Without a number of blocks, the compiler spills to stay within 64 registers.
template <Format Element>
__global__ void __launch_bounds__(kThreads, 2) few_rows(const __grid_constant__ Warps warps) {
  const Matmul& job = warps.job;
  const int64_t count = job.groups * job.columns;
  for (int64_t row = thread_in_grid() / kWarp; row < count; row += threads_in_grid() / kWarp) {
    const int64_t group = warps.columns.quotient(row), column = row - group * job.columns;
    const auto [first, last] = job.rows_of(group);
    for (int64_t top = first; top < last; top += kMaxRows) {
      const int rows = at_most(last - top, kMaxRows);
      float sums[kMaxRows] = {};
      sum_row<Element>(job, row, static_cast<const float*>(job.input) + top * job.length, rows,
                       sums);
      UNROLLED for (int r = 0; r < kMaxRows; ++r) {
        if (r >= rows) break;
        for (int distance = 1; distance < kWarp; distance *= 2) {
          sums[r] += as_float(__shfl_xor_sync(kWholeWarp, as_int(sums[r]), distance));
        }
        if (threadIdx.x % kWarp == 0) job.store(top + r, column, sums[r]);
      }
    }
  }
}

}  // namespace

MatmulInputs matmul_inputs() { return {false, false}; }

void run(const Matmul& job, Stream stream) {
  const int grid = grid_for(ceil_div(job.groups * job.columns * kWarp, kThreads));
  with_element_format(job.format.element, [&](auto element) {
    launch(few_rows<decltype(element)::value>, grid, Warps{job, Divisor(job.columns)}, stream);
  });
}

}  // namespace te_overlay
