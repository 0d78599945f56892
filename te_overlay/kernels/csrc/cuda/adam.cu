// The fused Adam step. One launch serves many tensors, and each block stays within one of them.
#include "chunk.cuh"
#include "launch.cuh"

namespace te_overlay {
namespace {

constexpr int64_t kBlocksPerSpan = 512;

// Where a thread's elements lie.
struct Place {
  int64_t block, element, padded_element;
  int count, padded_count;
};

// A thread's part of one buffer of T.
template <class T, int Count>
class Part {
 public:
  static constexpr bool kHasScales = sizeof(T) != 4;

  __device__ __forceinline__ Part(const BlockedBuffer& buffer, const Place& place)
      : at_(static_cast<T*>(buffer.data) + (kHasScales ? place.padded_element : place.element)),
        scale_(kHasScales && place.padded_count > 0 ? buffer.scales + place.block : nullptr),
        count_(kHasScales ? place.padded_count : place.count),
        stored_(Chunk<T, Count>::load(at_, 1, count_)),
        code_(scale_ ? *scale_ : 0) {}

  __device__ __forceinline__ Values<Count> real_values(float multiplier = 1.0f) const {
    const float factor = (kHasScales ? AdamScaleRule<T>{}.from_half(code_) : 1.0f) * multiplier;
    Values<Count> values;
    UNROLLED for (int i = 0; i < Count; ++i) {
      const int32_t bits = stored_.get(i);
      values.at[i] = factor * (sizeof(T) == 4 ? as_float(bits)
                               : sizeof(T) == 2
                                   ? widen_half(bits)
                                   : widen_half(embed_in_half<Format::kE4M3>(sign_extended(bits))));
    }
    return values;
  }

  // Stores the block's new scale, and applies it. Every thread of a warp must call this.
  __device__ __forceinline__ void scale(Values<Count>& values) const {
    if constexpr (kHasScales) {
      constexpr int kThreadsPerBlock = kAdamBlock / Count;
      const AdamScaleRule<T> scaling;
      int32_t amax = 0;
      UNROLLED for (float value : values.at) amax = at_least(magnitude_bits(value), amax);
      const int32_t code = scaling.rule.code(largest_among(amax, kThreadsPerBlock));
      __syncwarp();  // The others have read the old scale.
      if (scale_ && threadIdx.x % kThreadsPerBlock == 0) *scale_ = code;
      UNROLLED for (float& value : values.at) value *= scaling.to_half(code);
    }
  }

  template <class NoiseAt>
  __device__ __forceinline__ void store(const Values<Count>& values, NoiseAt noise_at) const {
    Chunk<T, Count> chunk = {};
    UNROLLED for (int i = 0; i < Count; ++i) {
      const int32_t half = __half_as_ushort(__float2half_rn(values.at[i]));
      chunk.set(i, sizeof(T) == 4   ? as_int(values.at[i])
                   : sizeof(T) == 2 ? half
                                    : e4m3_from_half(round_embedded_e4m3(half, noise_at(i)), half));
    }
    chunk.store(at_, 1, count_);
  }

 private:
  T* const at_;
  uint8_t* const scale_;
  const int count_;
  const Chunk<T, Count> stored_;
  const int32_t code_;
};

// Returns the largest magnitude of the new weights, as float16.
template <Moments M, class G, int Count>
__device__ __forceinline__ int32_t step_at(const Place& place, const AdamTensor& tensor,
                                           const AdamSettings& s, const AdamScales& k) {
  using V = VarianceStorage<M>;
  uint16_t* weights = tensor.weight + place.element;
  const auto stored_weights = Chunk<uint16_t, Count>::load(weights, 1, place.count);
  const Part<MomentumStorage<M>, Count> momentum(tensor.momentum, place);
  const Part<V, Count> variance(tensor.variance, place);
  const Values<Count> g = Part<G, Count>(tensor.gradient, place).real_values(k.gradient);
  Values<Count> w = decode_chunk<Format::kFloat16>(stored_weights);
  Values<Count> m = momentum.real_values(), v = variance.real_values();

  const auto noise = [&](int i) { return first_noise(tensor.seed, place.padded_element + i); };
  UNROLLED for (int i = 0; i < Count; ++i) {
    update_moments<M>(m.at[i], v.at[i], w.at[i], g.at[i], s, k);
    w.at[i] = updated_weight(w.at[i], quotient_of<M>(m.at[i], v.at[i], s), noise(i), s, k);
  }
  momentum.scale(m), variance.scale(v);
  if constexpr (M != Moments::kFloat32) {
    UNROLLED for (int i = 0; i < Count; ++i) v.at[i] = low_bit_variance<V>(v.at[i], noise(i));
  }
  momentum.store(
      m, [&](int i) -> int32_t { return first_word_noise(tensor.seed, place.padded_element + i); });
  variance.store(v, [](int) { return 0; });

  const auto halves = encode_chunk<Format::kFloat16>(w);
  halves.store(weights, 1, place.count);
  int32_t largest = 0;
  UNROLLED for (int i = 0; i < Count; ++i) {
    if (i < place.count) largest = at_least(halves.get(i) & 0x7FFF, largest);
  }
  return largest;
}

template <Moments M, class G>
__device__ __forceinline__ void step_span(const Adam& job, int index, int64_t begin) {
  constexpr int kCount = kPerAccess<uint16_t, MomentumStorage<M>>, kTeam = kAdamBlock / kCount;
  const AdamTensor& tensor = job.tensors[index];
  const AdamScales scales = job.scales[index];
  const int64_t end = at_most(begin + kBlocksPerSpan, tensor.blocks());
  const int within = threadIdx.x % kTeam * kCount;
  int32_t largest = 0;
  for (int64_t first = begin; first < end; first += kThreads / kTeam) {
    const int64_t block = first + threadIdx.x / kTeam, row = tensor.blocks_per_row.quotient(block);
    const int64_t column = (block - row * tensor.blocks_per_row.value()) * kAdamBlock + within;
    const int padded_count = block < end ? kCount : 0;
    const Place place{block, row * tensor.columns + column, block * kAdamBlock + within,
                      static_cast<int>(at_most(tensor.columns - column, padded_count)),
                      padded_count};
    largest = at_least(step_at<M, G, kCount>(place, tensor, job.settings, scales), largest);
  }
  raise_to(tensor.amax, real_amax(largest, scales));
}

template <Moments M, class G>
__global__ void __launch_bounds__(kThreads, 2) step(const __grid_constant__ Adam job) {
  int64_t span = blockIdx.x;
  for (int index = 0; index < job.count; ++index) {
    const int64_t spans = ceil_div(job.tensors[index].blocks(), kBlocksPerSpan);
    for (; span < spans; span += gridDim.x) step_span<M, G>(job, index, span * kBlocksPerSpan);
    span -= spans;
  }
}

}  // namespace

void run(const Adam& job, Stream stream) {
  int64_t spans = 0;
  for (int i = 0; i < job.count; ++i) spans += ceil_div(job.tensors[i].blocks(), kBlocksPerSpan);
  if (spans == 0) return;
  with_adam_formats(job, [&](auto moments, auto gradient) {
    launch(step<decltype(moments)::value, Storage<decltype(gradient)::value>>, grid_for(spans), job,
           stream);
  });
}

}  // namespace te_overlay
