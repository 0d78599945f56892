// The fused Adam step. One launch serves many tensors, and each block stays within one of them.
#include "chunk.cuh"
#include "launch.cuh"

namespace te_overlay {
namespace {

constexpr int64_t kElementsPerBlock = 4 * kThreads * kChunk;

template <Format F>
__device__ __forceinline__ Chunk<Storage<F>> load(const ScaledBuffer& buffer, int64_t at,
                                                  int count) {
  return Chunk<Storage<F>>::load(static_cast<Storage<F>*>(buffer.data) + at, 1, count);
}

template <class T>
__device__ __forceinline__ float widen(const Chunk<T>& chunk, int i) {
  const int32_t stored = chunk.get(i);
  if constexpr (sizeof(T) == 4) return as_float(stored);
  return widen_half(sizeof(T) == 1 ? embed_in_half<Format::kE4M3>(stored) : stored);
}

// Returns the stored magnitude: as float16, unless the chunk holds float32.
template <class T>
__device__ __forceinline__ int32_t narrow(Chunk<T>& chunk, int i, float value, uint16_t noise) {
  if constexpr (sizeof(T) == 4) return chunk.set(i, as_int(value)), magnitude_bits(value);
  const int32_t half = __half_as_ushort(__float2half_rn(value));
  if constexpr (sizeof(T) == 2) return chunk.set(i, half), half & 0x7FFF;
  const int32_t magnitude = round_embedded_e4m3<int32_t>(half, noise);
  return chunk.set(i, e4m3_from_half(magnitude, half)), magnitude;
}

template <class T>
__device__ __forceinline__ void store(const Chunk<T>& chunk, const ScaledBuffer& buffer, int64_t at,
                                      int count) {
  chunk.store(static_cast<T*>(buffer.data) + at, 1, count);
}

template <bool LowBit, Format Gradient>
__device__ __forceinline__ void step_span(const Adam& job, int index, int64_t begin) {
  const AdamTensor& tensor = job.tensors[index];
  const AdamScales scales = job.scales[index];
  const int64_t end = at_most(begin + kElementsPerBlock, tensor.count);
  int32_t amax[kAdamParts] = {};
  for (int64_t at = begin + threadIdx.x * kChunk; at < end; at += kThreads * kChunk) {
    const int count = at_most(end - at, kChunk);
    const auto weights = load<Format::kFloat16>(tensor.parts[kWeight], at, count);
    const auto momenta = load<kMomentumFormat<LowBit>>(tensor.parts[kMomentum], at, count);
    const auto variances = load<kVarianceFormat<LowBit>>(tensor.parts[kVariance], at, count);
    const auto gradients = load<Gradient>(tensor.gradient, at, count);
    Chunk<uint16_t> new_weights = {};
    Chunk<Storage<kMomentumFormat<LowBit>>> new_momenta = {};
    Chunk<Storage<kVarianceFormat<LowBit>>> new_variances = {};
    UNROLLED for (int i = 0; i < kChunk; ++i) {
      float w = widen(weights, i), m = widen(momenta, i), v = widen(variances, i);
      const uint32_t wide_noise = first_noise(tensor.seed, at + i);
      const float denominator = update_moments(m, v, w, widen(gradients, i), scales);
      w = updated_weight(w, m / denominator, wide_noise, scales);
      if constexpr (LowBit) v = low_bit_variance(v, wide_noise, scales);
      const uint16_t noise = first_word_noise(tensor.seed, at + i);
      const int32_t stored[] = {narrow(new_weights, i, w, noise), narrow(new_momenta, i, m, noise),
                                narrow(new_variances, i, v, noise)};
      UNROLLED for (int part = 0; part < kAdamParts; ++part) {
        if (i < count) amax[part] = at_least(stored[part], amax[part]);
      }
    }
    store(new_weights, tensor.parts[kWeight], at, count);
    store(new_momenta, tensor.parts[kMomentum], at, count);
    store(new_variances, tensor.parts[kVariance], at, count);
  }
  UNROLLED for (int part = 0; part < kAdamParts; ++part) {
    raise_to(tensor.parts[part].amax,
             real_amax(amax[part], LowBit || part == kWeight, scales.to_real[part]));
  }
}

template <bool LowBit, Format Gradient>
__global__ void __launch_bounds__(kThreads, 2) step(const __grid_constant__ Adam job) {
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
