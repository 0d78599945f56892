// The fused Adam step.
#include "../kernels.h"
#include "group.h"
#include "parallel.h"

namespace te_overlay {
namespace {

constexpr int64_t kRun = 1 << 13;
constexpr int64_t kBatch = 256;    // As floats, these stay in the first-level cache.
constexpr int kPair = 2 * kLanes;  // Two vectors of floats fill one of 16-bit words.

template <class T>
HOST_DEVICE void load_pair(const T* from, Floats* two) {
  if constexpr (sizeof(T) == 1) {
    widen_halves(embed_in_half<Format::kE4M3>(load_bytes_as_words(from)), two);
  } else {
    for (int i = 0; i < 2; ++i) {
      const T* at = from + i * kLanes;
      two[i] = sizeof(T) == 2 ? widen_half(load<HalfWords>(at)) : load<Floats>(at);
    }
  }
}

// The largest magnitude that was stored: in `words` as float16, or in `floats`.
struct Largest {
  Words words = {};
  Ints floats = {};

  int32_t bits() const {
    int32_t largest = largest_lane(floats);
    for (int i = 0; i < kPair; ++i) largest = at_least(int32_t{words[i]}, largest);
    return largest;
  }
};

template <class T>
HOST_DEVICE void store_pair(T* to, const Floats* two, Words noise, Largest& largest) {
  if constexpr (sizeof(T) == 4) {
    for (int i = 0; i < 2; ++i) {
      store(to + i * kLanes, two[i]);
      largest.floats = at_least(magnitude_bits(two[i]), largest.floats);
    }
  } else {
    const Words halves = narrow_to_halves(two[0], two[1]);
    const Words magnitudes = sizeof(T) == 1 ? round_embedded_e4m3(halves, noise) : halves & 0x7FFF;
    largest.words = at_least(magnitudes, largest.words);
    if constexpr (sizeof(T) == 1) store_words_as_bytes(to, e4m3_from_half(magnitudes, halves));
    if constexpr (sizeof(T) == 2) store(to, halves);
  }
}

template <class M, class V, class G>
__attribute__((noinline)) void step_pairs(uint16_t* weight, M* momentum, V* variance,
                                          const G* gradient, int64_t first, int64_t count,
                                          uint64_t seed, const AdamScales scales, Largest* amax) {
  UnsignedLike<Floats> noise;
  Words word_noise;
  for (int i = 0; i < kLanes; ++i) noise[i] = first_noise(seed, first + i);
  for (int i = 0; i < kPair; ++i) word_noise[i] = first_word_noise(seed, first + i);
  Largest of_weight = amax[kWeight], of_momentum = amax[kMomentum], of_variance = amax[kVariance];
  for (int64_t start = 0; start < count; start += kBatch) {
    const int64_t parts = round_up(at_most(count - start, kBatch), kPair) / kLanes;
    Floats w[kBatch / kLanes], m[kBatch / kLanes], v[kBatch / kLanes], below[kBatch / kLanes];
    for (int64_t part = 0, at = start; part < parts; part += 2, at += kPair) {
      Floats g[2];
      load_pair(weight + at, w + part), load_pair(momentum + at, m + part);
      load_pair(variance + at, v + part), load_pair(gradient + at, g);
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        below[part + i] = update_moments(m[part + i], v[part + i], w[part + i], g[i], scales);
      }
    }
    for (int64_t i = 0; i < parts; ++i, noise += kLanes * kNoiseStep) {
      w[i] = updated_weight(w[i], m[i] / below[i], noise, scales);
      if constexpr (sizeof(M) == 1) v[i] = low_bit_variance(v[i], noise, scales);
    }
    for (int64_t part = 0, at = start; part < parts; part += 2, at += kPair) {
      store_pair(weight + at, w + part, word_noise, of_weight);
      store_pair(momentum + at, m + part, word_noise, of_momentum);
      store_pair(variance + at, v + part, word_noise, of_variance);
      word_noise += static_cast<uint16_t>(kPair * kWordNoiseStep);
    }
  }
  amax[kWeight] = of_weight, amax[kMomentum] = of_momentum, amax[kVariance] = of_variance;
}

// The end of a tensor, completed with zeros.
template <class T>
struct Tail {
  Tail(T* real, int64_t count) : real(real), count(count) {
    memcpy(padded, real, count * sizeof(T));
  }

  // Measures again, because the padding may not have stayed zero.
  int32_t write_back() const {
    memcpy(real, padded, count * sizeof(T));
    int32_t largest = 0;
    for (int i = 0; i < count; ++i) {
      const int32_t magnitude = padded[i] & ((1u << (8 * sizeof(T) - 1)) - 1);
      largest =
          at_least(sizeof(T) == 1 ? embed_in_half<Format::kE4M3>(magnitude) : magnitude, largest);
    }
    return largest;
  }

  T* real;
  int64_t count;
  T padded[kPair] = {};
};

template <bool LowBit, Format Gradient>
void step_range(const AdamTensor& tensor, const AdamScales& scales, int64_t begin, int64_t end) {
  auto* weight = static_cast<uint16_t*>(tensor.parts[kWeight].data);
  auto* momentum = static_cast<Storage<kMomentumFormat<LowBit>>*>(tensor.parts[kMomentum].data);
  auto* variance = static_cast<Storage<kVarianceFormat<LowBit>>*>(tensor.parts[kVariance].data);
  auto* gradient = static_cast<Storage<Gradient>*>(tensor.gradient.data);
  const int64_t left = (end - begin) % kPair, last = end - left;

  Largest amax[kAdamParts], unused[kAdamParts];
  step_pairs(weight + begin, momentum + begin, variance + begin, gradient + begin, begin,
             last - begin, tensor.seed, scales, amax);
  Tail w(weight + last, left);
  Tail m(momentum + last, left);
  Tail v(variance + last, left);
  const Tail g(gradient + last, left);
  step_pairs(w.padded, m.padded, v.padded, g.padded, last, left, tensor.seed, scales, unused);

  const int32_t of_tail[] = {w.write_back(), m.write_back(), v.write_back()};
  for (int part = 0; part < kAdamParts; ++part) {
    const int32_t bits = at_least(amax[part].bits(), of_tail[part]);
    raise_to(tensor.parts[part].amax,
             real_amax(bits, LowBit || part == kWeight, scales.to_real[part]));
  }
}

}  // namespace

void run(const Adam& job, Stream) {
  int64_t first_run[Adam::kMaxTensors + 1] = {};
  for (int i = 0; i < job.count; ++i) {
    first_run[i + 1] = first_run[i] + ceil_div(job.tensors[i].count, kRun);
  }
  parallel_for(first_run[job.count], 2 * kRun, [&](int64_t begin, int64_t end) {
    for (int i = 0; i < job.count; ++i) {
      const int64_t from = at_least(begin - first_run[i], 0) * kRun;
      const int64_t to = at_most((end - first_run[i]) * kRun, job.tensors[i].count);
      if (from >= to) continue;
      with_adam_formats(job, [&](auto low_bit, auto gradient) {
        step_range<decltype(low_bit)::value, decltype(gradient)::value>(job.tensors[i],
                                                                        job.scales[i], from, to);
      });
    }
  });
}

}  // namespace te_overlay
