// The fused Adam step. One launch serves many tensors, and each block stays within one of them.
#include "chunk.cuh"
#include "launch.cuh"

namespace te_overlay {
namespace {

constexpr int64_t kElementsPerBlock = 4 * kThreads * kChunk;

template <Format F>
__device__ __forceinline__ Values load(const ScaledBuffer& buffer, int64_t at, int64_t count) {
  return decode_chunk<F>(
      Chunk<Storage<F>>::load(static_cast<Storage<F>*>(buffer.data) + at, 1, count));
}

template <Format F>
__device__ __forceinline__ void store(const Values& values, const ScaledBuffer& buffer, int64_t at,
                                      int64_t count, int32_t& amax) {
  encode_chunk<F>(values).store(static_cast<Storage<F>*>(buffer.data) + at, 1, count);
  UNROLLED for (int i = 0; i < kChunk; ++i) {
    amax = at_least(i < count ? magnitude_bits(values.at[i]) : 0, amax);
  }
}

template <bool LowBit, Format Gradient>
__device__ __forceinline__ void step_span(const Adam& job, int index, int64_t begin) {
  const AdamTensor& tensor = job.tensors[index];
  const AdamScales scales = job.scales[index];
  const int64_t end = at_most(begin + kElementsPerBlock, tensor.count);
  int32_t amax[kAdamParts] = {};
  for (int64_t at = begin + threadIdx.x * kChunk; at < end; at += kThreads * kChunk) {
    const int count = at_most(end - at, kChunk);
    Values w = load<Format::kFloat16>(tensor.parts[kWeight], at, count);
    Values m = load<kMomentumFormat<LowBit>>(tensor.parts[kMomentum], at, count);
    Values v = load<kVarianceFormat<LowBit>>(tensor.parts[kVariance], at, count);
    const Values g = load<Gradient>(tensor.gradient, at, count);
    UNROLLED for (int i = 0; i < kChunk; ++i) {
      const uint32_t noise = noise_at(static_cast<uint32_t>(at) + i, tensor.seed);
      adam_update<LowBit>(w.at[i], m.at[i], v.at[i], g.at[i], noise, job.settings, scales,
                          [](float value) { return sqrtf(value); });
    }
    store<Format::kFloat16>(w, tensor.parts[kWeight], at, count, amax[kWeight]);
    store<kMomentumFormat<LowBit>>(m, tensor.parts[kMomentum], at, count, amax[kMomentum]);
    store<kVarianceFormat<LowBit>>(v, tensor.parts[kVariance], at, count, amax[kVariance]);
  }
  UNROLLED for (int part = 0; part < kAdamParts; ++part) {
    raise_to(tensor.parts[part].amax, as_int(as_float(amax[part]) / scales.encode[part]));
  }
}

template <bool LowBit, Format Gradient>
__global__ void __launch_bounds__(kThreads) step(const __grid_constant__ Adam job) {
  int64_t span = blockIdx.x;
  for (int index = 0; index < job.count; ++index) {
    const int64_t spans = ceil_div(job.tensors[index].count, kElementsPerBlock);
    for (; span < spans; span += gridDim.x) {
      step_span<LowBit, Gradient>(job, index, span * kElementsPerBlock);
    }
    span -= spans;
  }
}

}  // namespace

void run(const Adam& job, Stream stream) {
  int64_t spans = 0;
  for (int i = 0; i < job.count; ++i) spans += ceil_div(job.tensors[i].count, kElementsPerBlock);
  if (spans == 0) return;
  with_adam_formats(job, [&](auto low_bit, auto gradient) {
    launch(step<decltype(low_bit)::value, decltype(gradient)::value>, spans, job, stream);
  });
}

}  // namespace te_overlay
