// MX dequantization, 16 elements a thread.
#include "launch.cuh"
#include "packed_chunk.cuh"

namespace te_overlay {
namespace {

template <Format Element, Format Target>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ Dequantize job) {
  constexpr int kBits = minifloat(Element).bits();
  const Blocks& input = job.input;
  const ScaleRule rule(job.format);
  const int shift = __ffs(static_cast<int>(job.format.block)) - 1;
  const int64_t per_row = ceil_div(input.length, kChunk);
  for (int64_t chunk = thread_in_grid(); chunk < input.rows * per_row; chunk += threads_in_grid()) {
    const int64_t row = chunk / per_row, position = (chunk - row * per_row) * kChunk;
    const int32_t scale = input.scale(row, position >> shift);
    Values values = decode_chunk<Element>(load_packed<kBits>(input.codes_at(row, position, kBits)));
    const float factor = rule.value(scale);
    UNROLLED for (float& value : values.at) value *= factor;
    auto* to = static_cast<Storage<Target>*>(job.output) + row * input.length + position;
    encode_chunk<Target>(values).store(to, 1, input.length - position);
  }
}

}  // namespace

void run(const Dequantize& job, Stream stream) {
  const int64_t chunks = job.input.rows * ceil_div(job.input.length, kChunk);
  with_element_format(job.format.element, [&](auto element) {
    with_wide_format(job.target, [&](auto target) {
      launch(dequantize<decltype(element)::value, decltype(target)::value>,
             ceil_div(chunks, kThreads), job, stream);
    });
  });
}

}  // namespace te_overlay
