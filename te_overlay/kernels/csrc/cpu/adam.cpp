// The fused Adam step, a few blocks of one row at a time.
#include "../kernels.h"
#include "group.h"
#include "parallel.h"

namespace te_overlay {
namespace {

static_assert(kAdamBlock == kGroup);

constexpr int kBatchBlocks = 16;  // As floats, these stay in the first-level cache.
constexpr int kBatch = kBatchBlocks * kAdamBlock;
constexpr int kPair = 2 * kLanes;  // Two vectors of floats fill one of 16-bit words.
constexpr int64_t kBlocksPerRun = 256;

template <class T>
HOST_DEVICE void load_pair(const T* from, float factor, Floats* two) {
  if constexpr (sizeof(T) == 1) {
    widen_halves(embed_in_half<Format::kE4M3>(load_sign_extended(from)), two);
  } else {
    for (int i = 0; i < 2; ++i) {
      const T* at = from + i * kLanes;
      two[i] = sizeof(T) == 2 ? widen_half(load<HalfWords>(at)) : load<Floats>(at);
    }
  }
  two[0] *= factor, two[1] *= factor;
}

template <class T>
HOST_DEVICE void store_pair(T* to, Floats low, Floats high, Words noise) {
  if constexpr (sizeof(T) == 4) {
    store(to, low), store(to + kLanes, high);
  } else {
    const Words halves = narrow_to_halves(low, high);
    if constexpr (sizeof(T) == 2) store(to, halves);
    if constexpr (sizeof(T) == 1) {
      store_words_as_bytes(to, e4m3_from_half(round_embedded_e4m3(halves, noise), halves));
    }
  }
}

// One buffer's part of a batch. A ragged end that has no padding of its own gets some here.
template <class T, bool IsPadded = sizeof(T) != 4>
class Part {
 public:
  T* values;
  float factors[kBatchBlocks];

  Part(const BlockedBuffer& buffer, int64_t first_block, int64_t first_element, int count)
      : real_(static_cast<T*>(buffer.data) + (IsPadded ? first_block * kAdamBlock : first_element)),
        scales_(IsPadded ? buffer.scales + first_block : nullptr),
        count_(count) {
    values = real_;
    if (!IsPadded && count % kAdamBlock) {
      values = static_cast<T*>(memcpy(padded_, real_, count * sizeof(T)));
      memset(padded_ + count, 0, (-count & (kAdamBlock - 1)) * sizeof(T));
    }
    uint8_t few[kBatchBlocks] = {};
    const uint8_t* codes = scales_;
    if (IsPadded && blocks() < kBatchBlocks)
      codes = static_cast<uint8_t*>(memcpy(few, codes, blocks()));
    for (int i = 0; i < kBatchBlocks; i += kLanes) {
      store(factors + i, IsPadded ? AdamScaleRule<T>{}.from_half(load_low_bytes<1>(codes + i))
                                  : splat<Floats>(1.0f));
    }
  }

  int blocks() const { return ceil_div(count_, kAdamBlock); }

  // Stores new scales, and turns `factors` into those that lead to stored values.
  HOST_DEVICE void choose_scales(Ints (&largest)[kBatchBlocks]) {
    if constexpr (IsPadded) {
      int32_t codes[kBatchBlocks];
      for (int i = 0; i < kBatchBlocks; i += kLanes) {
        const AdamScaleRule<T> scaling;
        const Ints chosen = scaling.rule.code(largest_of_each(largest + i));
        store(codes + i, chosen), store(factors + i, scaling.to_half(chosen));
      }
      for (int i = 0; i < blocks(); ++i) scales_[i] = codes[i];
    }
  }

  // The next batch's share of what lies at `at` in this one.
  void prefetch_next(int at) const { __builtin_prefetch(real_ + kBatch + at); }

  void write_back() const {
    if (values != real_) memcpy(real_, padded_, count_ * sizeof(T));
  }

 private:
  T* const real_;
  uint8_t* const scales_;
  const int count_;
  T padded_[IsPadded ? 1 : kBatch];
};

// Returns the largest magnitudes of the new weights, as float16.
template <Moments M, class G>
__attribute__((noinline)) Words step_batch(const AdamTensor& tensor, const AdamSettings s,
                                           const AdamScales k, int64_t block, int64_t element,
                                           int count) {
  using V = VarianceStorage<M>;
  Part<uint16_t, false> weight({tensor.weight, nullptr}, block, element, count);
  Part<MomentumStorage<M>> momentum(tensor.momentum, block, element, count);
  Part<V> variance(tensor.variance, block, element, count);
  const Part<G> gradient(tensor.gradient, block, element, count);
  const int blocks = weight.blocks();

  Floats w[kBatch / kLanes], m[kBatch / kLanes], v[kBatch / kLanes], update[kBatch / kLanes];
  Ints largest_m[kBatchBlocks], largest_v[kBatchBlocks];
  for (int b = blocks; b < kBatchBlocks; ++b) largest_m[b] = largest_v[b] = Ints{};
  for (int b = 0; b < blocks; ++b) {
    const float to_gradient = gradient.factors[b] * k.gradient;
    Ints of_m = {}, of_v = {};
    FOR_EACH_PART(part) {
      if (part % 2) continue;
      const int i = b * kParts + part, at = i * kLanes;
      Floats g[2];
      load_pair(weight.values + at, 1.0f, w + i);
      load_pair(momentum.values + at, momentum.factors[b], m + i);
      load_pair(variance.values + at, variance.factors[b], v + i);
      load_pair(gradient.values + at, to_gradient, g);
      UNROLLED for (int j = i; j < i + 2; ++j) {
        update_moments<M>(m[j], v[j], w[j], g[j - i], s, k);
        of_m = at_least(magnitude_bits(m[j]), of_m), of_v = at_least(magnitude_bits(v[j]), of_v);
      }
    }
    largest_m[b] = of_m, largest_v[b] = of_v;
  }
  momentum.choose_scales(largest_m), variance.choose_scales(largest_v);

  Unsigneds first;
  for (int i = 0; i < kLanes; ++i) first[i] = first_noise(0, i);
  first += first_noise(tensor.seed, block * kAdamBlock);
  Unsigneds noise = first;
  for (int i = 0; i < blocks * kParts; ++i, noise += kLanes * kNoiseStep) {
    // Only the first loop reads memory, which would otherwise idle from here on.
    if (i % kParts == 0) {
      const int at = i * kLanes;
      weight.prefetch_next(at), momentum.prefetch_next(at);
      variance.prefetch_next(at), gradient.prefetch_next(at);
    }
    update[i] = quotient_of<M>(m[i], v[i], s);
    if constexpr (M != Moments::kFloat32) {
      v[i] = low_bit_variance<V>(v[i] * variance.factors[i / kParts], noise);
    }
  }

  noise = first;
  Words word_noise, largest = {};
  for (int i = 0; i < kPair; ++i) word_noise[i] = first_word_noise(0, i);
  word_noise += first_word_noise(tensor.seed, block * kAdamBlock);
  for (int i = 0, at = 0; i < blocks * kParts; i += 2, at += kPair) {
    const float factor = M == Moments::kFloat32 ? 1.0f : momentum.factors[i / kParts];
    UNROLLED for (int j = i; j < i + 2; ++j, noise += kLanes * kNoiseStep) {
      w[j] = updated_weight(w[j], update[j], noise, s, k);
    }
    store_pair(weight.values + at, w[i], w[i + 1], Words{});
    store_pair(momentum.values + at, m[i] * factor, m[i + 1] * factor, word_noise);
    store_pair(variance.values + at, v[i], v[i + 1], Words{});
    word_noise += static_cast<uint16_t>(kPair * kWordNoiseStep);
  }
  weight.write_back(), momentum.write_back(), variance.write_back();
  for (int i = count; i % kPair; ++i)
    weight.values[i] = 0;  // The padding may not have stayed zero.
  for (int at = 0; at < count; at += kPair) {
    largest = at_least(load<Words>(weight.values + at) & 0x7FFF, largest);
  }
  return largest;
}

template <Moments M, class G>
void step_blocks(const Adam& job, int index, int64_t begin, int64_t end) {
  const AdamTensor& tensor = job.tensors[index];
  const int64_t per_row = tensor.blocks_per_row.value();
  Words largest = {};
  for (int64_t block = begin, blocks; block < end; block += blocks) {
    const int64_t row = tensor.blocks_per_row.quotient(block), first = block - row * per_row;
    blocks = at_most(at_most(end - block, per_row - first), kBatchBlocks);
    const int count = at_most(tensor.columns - first * kAdamBlock, blocks * kAdamBlock);
    largest = at_least(step_batch<M, G>(tensor, job.settings, job.scales[index], block,
                                        row * tensor.columns + first * kAdamBlock, count),
                       largest);
  }
  int32_t bits = 0;
  for (int i = 0; i < kPair; ++i) bits = at_least(int32_t{largest[i]}, bits);
  raise_to(tensor.amax, real_amax(bits, job.scales[index]));
}

}  // namespace

void run(const Adam& job, Stream) {
  int64_t first_run[Adam::kMaxTensors + 1] = {};
  for (int i = 0; i < job.count; ++i) {
    first_run[i + 1] = first_run[i] + ceil_div(job.tensors[i].blocks(), kBlocksPerRun);
  }
  constexpr int64_t kCost = 2 * kBlocksPerRun * kAdamBlock;
  parallel_for(first_run[job.count], kCost, [&](int64_t begin, int64_t end) {
    for (int i = 0; i < job.count; ++i) {
      const int64_t from = at_least(begin - first_run[i], 0) * kBlocksPerRun;
      const int64_t to = at_most((end - first_run[i]) * kBlocksPerRun, job.tensors[i].blocks());
      if (from >= to) continue;
      with_adam_formats(job, [&](auto moments, auto gradient) {
        step_blocks<decltype(moments)::value, Storage<decltype(gradient)::value>>(job, i, from, to);
      });
    }
  });
}

}  // namespace te_overlay
