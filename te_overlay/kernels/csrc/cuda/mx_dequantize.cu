// MX dequantization. Each store of a team of threads fills whole cache lines.
#include "packed_chunk.cuh"
#include "shares.cuh"

namespace te_overlay {
namespace {

template <Format Target>
using Rows = Spans<Dequantize, kPerAccess<uint8_t, Storage<Target>>, kLoads>;

template <Format Element, Format Target>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ Rows<Target> spans) {
  constexpr int kBits = minifloat(Element).bits(), kStep = Rows<Target>::kStep;
  const Dequantize& job = spans.job;
  const Blocks& input = job.input;
  const ScaleRule rule(job.format);
  const int shift = __ffs(static_cast<int>(job.format.block)) - 1;
  spans.for_each([&](int64_t row, int64_t column) {
    if (row >= input.rows || column >= input.length) return;
    const int64_t first_scale = input.scale_index(row, 0), left = input.length - column;
    PackedPiece<kBits, Rows<Target>::kCount> pieces[kLoads];
    int32_t scales[kLoads];
    UNROLLED for (int i = 0; i < kLoads; ++i) {
      // Past the end of the row, the first piece is read again, so that no load has to branch.
      const int64_t position = column + (i * kStep < left ? i * kStep : 0);
      pieces[i].load(input.codes_at(row, position, kBits));
      scales[i] = input.scale(first_scale + column_offset(input.layout, position >> shift));
    }
    auto* to = static_cast<Storage<Target>*>(job.output) + row * input.length + column;
    UNROLLED for (int i = 0; i < kLoads; ++i) {
      auto values = decode_chunk<Element>(pieces[i].unpacked());
      const float factor = rule.value(scales[i]);
      UNROLLED for (float& value : values.at) value *= factor;
      encode_chunk<Target>(values).store(to + i * kStep, 1, left - i * kStep);
    }
  });
}

}  // namespace

void run(const Dequantize& job, Stream stream) {
  with_element_format(job.format.element, [&](auto element) {
    with_wide_format(job.target, [&](auto target) {
      constexpr Format kTarget = decltype(target)::value;
      launch(dequantize<decltype(element)::value, kTarget>,
             Rows<kTarget>(job, job.input.rows, job.input.length), stream);
    });
  });
}

}  // namespace te_overlay
