// Adam on scaled, low-bit weights and states. F is a scalar or a SIMD vector.
//
// A tensor's new scale must be known before its new values are, so it comes from a bound on them.
// The pass measures the real amax, which keeps the bounds from compounding.
#pragma once

#include "stochastic.h"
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

struct AdamScales {
  float decode[kAdamParts], encode[kAdamParts], gradient;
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
    AdamScales& scales = job.scales[index];
    // FP8 saturates, so only the amax remembers an infinity. It must reach the weights as NaN.
    const float recorded = *tensor.gradient.amax, unscale = *tensor.gradient.scale_inv;
    scales.gradient = is_finite(recorded) ? unscale * s.gradient_sign : as_float(kNaNBits);

    const float weight = *tensor.parts[kWeight].amax;
    const float gradient = recorded * 1.125f + fabsf(s.l2) * weight;  // FP8 may have rounded up.
    rescale(kWeight, weight * fabsf(s.weight_factor) + s.step_size * s.largest_update, index);
    rescale(kMomentum, s.beta1 * *tensor.parts[kMomentum].amax + s.one_minus_beta1 * gradient,
            index);
    rescale(kVariance,
            s.beta2 * *tensor.parts[kVariance].amax + s.one_minus_beta2 * gradient * gradient,
            index);
  }

 private:
  HOST_DEVICE void rescale(AdamPart part, float bound, int64_t index) const {
    const ScaledBuffer& buffer = job.tensors[index].parts[part];
    // Half of float16's range is left free, because it overflows where E4M3 saturates.
    const float limit = part == kMomentum ? 448.0f : 32768.0f;
    const bool is_scaled = part == kWeight || job.low_bit_states;
    const float scale = is_scaled ? power_of_two_scale(bound, limit, 0, 1.0f) : 1.0f;
    job.scales[index].decode[part] = *buffer.scale_inv;
    job.scales[index].encode[part] = scale;
    *buffer.scale_inv = 1.0f / scale;
    *buffer.amax = 0.0f;
  }
};

// From stored values to the next stored values, which their formats hold exactly.
// Rounding is stochastic, or updates below half a step of the format would vanish.
template <bool LowBit, class F, class Sqrt>
HOST_DEVICE void adam_update(F& weight, F& momentum, F& variance, F gradient, UnsignedLike<F> noise,
                             const AdamSettings& s, const AdamScales& scales, Sqrt sqrt) {
  const F old_weight = weight * scales.decode[kWeight];
  const F g = gradient * scales.gradient + old_weight * s.l2;
  const F m = momentum * scales.decode[kMomentum] * s.beta1 + g * s.one_minus_beta1;
  const F v = variance * scales.decode[kVariance] * s.beta2 + g * g * s.one_minus_beta2;
  // The states' rounding errors are independent, so one can underflow before the other.
  const F root = sqrt(v) + s.epsilon;
  const F least_root = as_float(magnitude_bits(m)) * (1.0f / s.largest_update);
  const F update = m / (least_root > root ? least_root : root);
  weight = (old_weight * s.weight_factor - update * s.step_size) * scales.encode[kWeight];
  weight = round_stochastically(weight, noise, minifloat(Format::kFloat16));
  momentum = m * scales.encode[kMomentum];
  variance = v * scales.encode[kVariance];
  if constexpr (LowBit) {
    momentum = round_stochastically(momentum, noise << 13, minifloat(Format::kE4M3));
    // A variance that became zero would forget how large its gradients were.
    const F least = variance > 0.0f ? splat<F>(power_of_two(-24)) : F{};
    variance = round_stochastically(least > variance ? least : variance, noise << 19 | noise >> 13,
                                    minifloat(Format::kFloat16));
  }
}

}  // namespace te_overlay
