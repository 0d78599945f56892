// Adam on scaled, low-bit weights and states. F is a scalar or a SIMD vector.
//
// A weight has one scale, which must be known before its new values are, so it comes from a bound
// on them. The pass measures the real amax, which keeps the bounds from compounding. Gradients and
// moments have an E8M0 scale for each block of a row, so no row is lost beside a larger one. E4M3
// travels inside float16.
#pragma once

#include "block_scale.h"
#include "stochastic.h"
#include "tensor_scale.h"

namespace te_overlay {

constexpr int kAdamBlock = 32;

struct AdamSettings {
  float beta1, beta2, one_minus_beta1, one_minus_beta2;
  float epsilon;  // These two hold the bias corrections.
  float step_size;
  float weight_factor;  // AdamW's decay,
  float l2;             // or Adam's.
  float gradient_sign;
  float largest_update;  // Exact arithmetic keeps |m| / sqrt(v) below this.
};

// How the moments are stored: both as float32, or E4M3 and float16, or E4M3 and the second one's
// square root in E4M3.
enum class Moments { kFloat32, kHalfVariance, kRootVariance };

template <Moments M>
using MomentumStorage = std::conditional_t<M == Moments::kFloat32, uint32_t, uint8_t>;
template <Moments M>
using VarianceStorage =
    std::conditional_t<M == Moments::kHalfVariance, uint16_t, MomentumStorage<M>>;

// Float32 values have no scales. Any others are in rows that are padded to whole blocks.
struct BlockedBuffer {
  void* data;
  uint8_t* scales;
};

// One tensor's step. The weight's values are stored ones, and all others are real.
struct AdamScales {
  float gradient, l2, keep_weight, step, weight_to_real;
};

struct AdamTensor {
  uint16_t* weight;  // float16
  float *scale_inv, *amax;
  BlockedBuffer momentum, variance, gradient;
  const float* gradient_multiplier;
  int64_t rows, columns;
  Divisor blocks_per_row;
  uint64_t seed;

  HOST_DEVICE int64_t blocks() const { return columns == 0 ? 0 : rows * blocks_per_row.value(); }
};

struct Adam {
  static constexpr int kMaxTensors = 30;  // As many as fit a kernel's 4 KB of arguments.

  AdamSettings settings;
  Moments moments;
  Format gradient_format;  // E4M3 or float32
  int count;
  AdamScales* scales;  // One for each tensor, on the device.
  AdamTensor tensors[kMaxTensors];
};

static_assert(sizeof(Adam) + 8 <= 4096);

template <class Body>
void with_adam_formats(const Adam& job, Body body) {
  with_constant<Moments::kFloat32, Moments::kHalfVariance, Moments::kRootVariance>(
      job.moments, [&](auto moments) {
        with_constant<Format::kE4M3, Format::kFloat32>(
            job.gradient_format, [&](auto gradient) { body(moments, gradient); });
      });
}

// Runs before the pass: chooses a weight's new scale, and clears its amax.
struct AdamScalesTask {
  Adam job;

  HOST_DEVICE void operator()(int64_t index) const {
    const AdamSettings& s = job.settings;
    const AdamTensor& tensor = job.tensors[index];
    const float bound = *tensor.amax * fabsf(s.weight_factor) + s.step_size * s.largest_update;
    const float from_old = *tensor.scale_inv;
    // Half of float16's range is left free, for what the bound misses by rounding.
    const float scale = power_of_two_scale(bound, 32768.0f, 0, 1.0f / from_old);
    const float multiplier = tensor.gradient_multiplier ? *tensor.gradient_multiplier : 1.0f;
    job.scales[index] = {multiplier * s.gradient_sign, from_old * s.l2,
                         from_old * scale * s.weight_factor, -s.step_size * scale, 1.0f / scale};
    *tensor.scale_inv = 1.0f / scale, *tensor.amax = 0.0f;
  }
};

// The scales of a buffer of T. They leave float16 the headroom that E5M2 has.
template <class T>
struct AdamScaleRule {
  ScaleRule rule{{sizeof(T) == 1 ? Format::kE4M3 : Format::kE5M2, Format::kE8M0, kAdamBlock}};

  static HOST_DEVICE float unit() { return sizeof(T) == 1 ? half_to_element<Format::kE4M3>() : 1; }

  // Between real values and the float16 that holds a stored one.
  template <class I>
  HOST_DEVICE FloatLike<I> from_half(I code) const {
    return rule.value(code) * unit();
  }
  template <class I>
  HOST_DEVICE FloatLike<I> to_half(I code) const {
    return rule.factor(code) * (1 / unit());
  }
};

// Rounding is stochastic, or updates below half a step of a format would vanish. Each step has a
// well-mixed seed, so an element's noise is uniform, and independent between steps. Between
// elements, adding the golden ratio spreads it, at a tenth of a hash's cost.
constexpr uint32_t kNoiseStep = 0x9E3779B1;
constexpr uint16_t kWordNoiseStep = 0x9E37;

HOST_DEVICE uint32_t first_noise(uint64_t seed, int64_t position) {
  return static_cast<uint32_t>(seed) + static_cast<uint32_t>(position) * kNoiseStep;
}

HOST_DEVICE uint16_t first_word_noise(uint64_t seed, int64_t position) {
  return static_cast<uint16_t>((seed >> 32) + position * kWordNoiseStep);
}

// Clears the `Dropped` low bits, and rounds by the low bits of `noise`.
template <int Dropped, class F>
HOST_DEVICE F round_by_noise(F value, UnsignedLike<F> noise) {
  constexpr int32_t kMask = (1 << Dropped) - 1;
  const auto dithered = bit_cast<IntLike<F>>(bit_cast<UnsignedLike<F>>(value) + (noise & kMask));
  // The maximum keeps the noise from carrying a GPU's NaN, all ones, into the sign.
  return as_float(at_least(dithered, as_int(value)) & ~kMask);
}

// A step has three parts, so that a CPU can run each in a loop with short chains of dependencies.
// `variance` is as M stores it.
template <Moments M, class F>
HOST_DEVICE void update_moments(F& momentum, F& variance, F weight, F gradient,
                                const AdamSettings& s, const AdamScales& k) {
  const F g = multiply_add(weight, k.l2, gradient);
  const F old = M == Moments::kRootVariance ? variance * variance : variance;
  momentum = multiply_add(momentum, s.beta1, g * s.one_minus_beta1);
  variance = multiply_add(g * s.one_minus_beta2, g, old * s.beta2);
  if constexpr (M == Moments::kRootVariance) variance = Lanes<sizeof(F)>::sqrt(variance);
}

template <Moments M, class F>
HOST_DEVICE F quotient_of(F momentum, F variance, const AdamSettings& s) {
  const F root = M == Moments::kRootVariance ? variance : Lanes<sizeof(F)>::sqrt(variance);
  return momentum / (root + s.epsilon);
}

// The result is a value that float16 holds.
template <class F>
HOST_DEVICE F updated_weight(F weight, F quotient, UnsignedLike<F> noise, const AdamSettings& s,
                             const AdamScales& k) {
  // The states' rounding errors are independent, so the quotient is held to Adam's own bound.
  // The order of the operands keeps NaN.
  const F update =
      at_least(splat<F>(-s.largest_update), at_most(splat<F>(s.largest_update), quotient));
  return round_by_noise<minifloat(Format::kFloat16).dropped_bits()>(
      multiply_add(update, k.step, weight * k.keep_weight), noise);
}

// From a scaled second moment to a float16 that T holds. It changes by so little in a step that it
// must be rounded straight from float32.
template <class T, class F>
HOST_DEVICE F low_bit_variance(F variance, UnsignedLike<F> noise) {
  constexpr int kDropped =
      minifloat(sizeof(T) == 1 ? Format::kE4M3 : Format::kFloat16).dropped_bits();
  const float min_normal = as_float(minifloat(Format::kFloat16).min_normal());
  // A variance that became zero would forget how large its gradients were.
  const F least = variance > 0.0f ? splat<F>(min_normal * power_of_two(kDropped - 23)) : F{};
  const F floored = at_least(least, variance);
  // Subnormals have the steps of the first binade, so they are rounded there.
  const F lift = floored < min_normal ? splat<F>(min_normal) : F{};
  return round_by_noise<kDropped>(floored + lift, noise >> (32 - kDropped)) - lift;
}

// For E4M3 inside float16: rounds the magnitude at random, and clears what E4M3 lacks.
template <class Word>
HOST_DEVICE Word round_embedded_e4m3(Word half, Word noise) {
  return ((half & 0x7FFF) + (noise >> 9)) & 0xFF80;
}

// The inverse of `embed_in_half`. Only NaN exceeds E4M3's range.
template <class Word>
HOST_DEVICE Word e4m3_from_half(Word magnitude, Word signed_half) {
  return at_most(static_cast<Word>(magnitude >> 7), uint16_t{0x7F}) | (signed_half >> 8 & 0x80);
}

// From the largest stored magnitude, as the bits of a float16.
HOST_DEVICE int32_t real_amax(int32_t bits, const AdamScales& k) {
  return magnitude_bits(decode<Format::kFloat16>(at_most(bits, 0x7FFF)) * k.weight_to_real);
}

}  // namespace te_overlay
