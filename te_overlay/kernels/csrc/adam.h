// Adam on scaled, low-bit weights and states. F is a scalar or a SIMD vector.
//
// A tensor's new scale must be known before its new values are, so it comes from a bound on them.
// The pass measures the real amax, which keeps the bounds from compounding. The scales are folded
// into Adam's constants, so the arithmetic runs on stored values. E4M3 travels inside float16.
#pragma once

#include "tensor_scale.h"

namespace te_overlay {

struct AdamSettings {
  float beta1, beta2, one_minus_beta1, one_minus_beta2;
  float epsilon;  // These two hold the bias corrections.
  float step_size;
  float weight_factor;  // AdamW's decay,
  float l2;             // or Adam's.
  float gradient_sign;
  float largest_update;  // Exact arithmetic keeps |m| / sqrt(v) below this.
};

// Real values are stored * scale_inv. The amax is a real value too.
struct ScaledBuffer {
  void* data;
  float *scale_inv, *amax;
};

enum AdamPart { kWeight, kMomentum, kVariance, kAdamParts };

// One tensor's step, in the units of its stored values. See `update_moments`.
struct AdamScales {
  float gradient, l2;
  float keep_momentum, add_momentum, keep_variance, add_variance;
  float epsilon, largest_update, keep_weight, step;
  float least_variance;
  float to_real[kAdamParts];
};

// The weight is float16. The states are E4M3 and float16, or both float32.
struct AdamTensor {
  ScaledBuffer parts[kAdamParts];
  ScaledBuffer gradient;
  int64_t count;
  uint64_t seed;
};

template <bool LowBit>
constexpr Format kMomentumFormat = LowBit ? Format::kE4M3 : Format::kFloat32;
template <bool LowBit>
constexpr Format kVarianceFormat = LowBit ? Format::kFloat16 : Format::kFloat32;

struct Adam {
  static constexpr int kMaxTensors = 28;  // As many as fit a kernel's 4 KB of arguments.

  AdamSettings settings;
  bool low_bit_states;
  Format gradient_format;  // E4M3 or float32
  int count;
  AdamScales* scales;  // One for each tensor, on the device.
  AdamTensor tensors[kMaxTensors];
};

static_assert(sizeof(Adam) + 8 <= 4096);

template <class Body>
void with_adam_formats(const Adam& job, Body body) {
  with_constant<false, true>(job.low_bit_states, [&](auto low_bit) {
    with_constant<Format::kE4M3, Format::kFloat32>(job.gradient_format,
                                                   [&](auto gradient) { body(low_bit, gradient); });
  });
}

// Runs before the pass: chooses a tensor's new scales, and clears its amaxes.
struct AdamScalesTask {
  Adam job;

  HOST_DEVICE void operator()(int64_t index) const {
    const AdamSettings& s = job.settings;
    const AdamTensor& tensor = job.tensors[index];
    const float recorded = *tensor.gradient.amax, weight = *tensor.parts[kWeight].amax;
    const float gradient = recorded * 1.125f + fabsf(s.l2) * weight;  // FP8 may have rounded up.
    const float bounds[] = {
        weight * fabsf(s.weight_factor) + s.step_size * s.largest_update,
        s.beta1 * *tensor.parts[kMomentum].amax + s.one_minus_beta1 * gradient,
        s.beta2 * *tensor.parts[kVariance].amax + s.one_minus_beta2 * gradient * gradient};

    AdamScales& k = job.scales[index];
    float from_old[kAdamParts], to_new[kAdamParts];
    for (int part = 0; part < kAdamParts; ++part) {
      const ScaledBuffer& buffer = tensor.parts[part];
      // Half of float16's range is left free, for what a bound misses by rounding.
      const float limit = part == kMomentum ? 448.0f : 32768.0f;
      const bool is_scaled = part == kWeight || job.low_bit_states;
      const float scale = is_scaled ? power_of_two_scale(bounds[part], limit, 0, 1.0f) : 1.0f;
      const float unit = unit_of(part == kMomentum && job.low_bit_states);
      from_old[part] = *buffer.scale_inv * unit, to_new[part] = scale / unit;
      k.to_real[part] = 1.0f / to_new[part];
      *buffer.scale_inv = 1.0f / scale, *buffer.amax = 0.0f;
    }

    // FP8 saturates, so only the amax remembers an infinity. It must reach the weights as NaN.
    k.gradient =
        *tensor.gradient.scale_inv * unit_of(is_fp8(job.gradient_format)) * s.gradient_sign;
    k.gradient = is_finite(recorded) ? k.gradient : as_float(kQuietNaN);
    k.l2 = from_old[kWeight] * s.l2;
    k.keep_momentum = from_old[kMomentum] * to_new[kMomentum] * s.beta1;
    k.add_momentum = to_new[kMomentum] * s.one_minus_beta1;
    k.keep_variance = from_old[kVariance] * to_new[kVariance] * s.beta2;
    k.add_variance = to_new[kVariance] * s.one_minus_beta2;
    const float root = sqrtf(to_new[kVariance]), update_to_real = root / to_new[kMomentum];
    k.epsilon = s.epsilon * root;
    k.largest_update = s.largest_update / update_to_real;
    k.keep_weight = from_old[kWeight] * to_new[kWeight] * s.weight_factor;
    k.step = -s.step_size * to_new[kWeight] * update_to_real;
    k.least_variance = bounds[kVariance] > 0.0f ? power_of_two(-24) : 0.0f;
  }

 private:
  static constexpr int32_t kQuietNaN = 0x7FC00000;

  static HOST_DEVICE float unit_of(bool is_e4m3) {
    return is_e4m3 ? half_to_element<Format::kE4M3>() : 1.0f;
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

// To float16's precision, by the low bits of `noise`.
template <class F>
HOST_DEVICE F round_to_half(F value, UnsignedLike<F> noise) {
  constexpr int32_t kDropped = (1 << minifloat(Format::kFloat16).dropped_bits()) - 1;
  const auto dithered = bit_cast<IntLike<F>>(bit_cast<UnsignedLike<F>>(value) + (noise & kDropped));
  // The maximum keeps the noise from carrying a GPU's NaN, all ones, into the sign.
  return as_float(at_least(dithered, as_int(value)) & ~kDropped);
}

// A step has three parts, so that a CPU can run each as a loop with a short chain of dependencies.
// This one returns the update's denominator.
template <class F>
HOST_DEVICE F update_moments(F& momentum, F& variance, F weight, F gradient, const AdamScales& k) {
  const F g = multiply_add(weight, k.l2, gradient * k.gradient);
  momentum = multiply_add(momentum, k.keep_momentum, g * k.add_momentum);
  variance = multiply_add(g * k.add_variance, g, variance * k.keep_variance);
  return Lanes<sizeof(F)>::sqrt(variance) + k.epsilon;
}

// The result is a value that float16 holds.
template <class F>
HOST_DEVICE F updated_weight(F weight, F quotient, UnsignedLike<F> noise, const AdamScales& k) {
  // The states' rounding errors are independent, so the quotient is held to Adam's own bound.
  // The order of the operands keeps NaN.
  const F update =
      at_least(splat<F>(-k.largest_update), at_most(splat<F>(k.largest_update), quotient));
  return round_to_half(multiply_add(update, k.step, weight * k.keep_weight), noise);
}

template <class F>
HOST_DEVICE F low_bit_variance(F variance, UnsignedLike<F> noise, const AdamScales& k) {
  constexpr Minifloat kHalf = minifloat(Format::kFloat16);
  // A variance that became zero would forget how large its gradients were.
  const F floored = at_least(splat<F>(k.least_variance), variance);
  // Subnormals have the steps of the first binade, so they are rounded there.
  const F lift =
      floored < as_float(kHalf.min_normal()) ? splat<F>(as_float(kHalf.min_normal())) : F{};
  return round_to_half(floored + lift, noise >> (32 - kHalf.dropped_bits())) - lift;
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

// From the largest stored magnitude, as the bits of a float16 or else of a float32.
HOST_DEVICE int32_t real_amax(int32_t bits, bool is_half, float to_real) {
  const float largest = is_half ? decode<Format::kFloat16>(at_most(bits, 0x7FFF)) : as_float(bits);
  return magnitude_bits(largest * to_real);
}

}  // namespace te_overlay
