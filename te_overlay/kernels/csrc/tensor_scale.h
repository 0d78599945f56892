// Choosing one scale for a whole tensor, on the device, so that the host never waits.
#pragma once

#include <cmath>

#include "codec.h"

namespace te_overlay {

HOST_DEVICE bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

HOST_DEVICE bool is_set(const float* flag) { return flag != nullptr && *flag == 1.0f; }

// 2^(floor(log2(limit / amax)) - margin), such that it and its reciprocal are both normal numbers.
HOST_DEVICE float power_of_two_scale(float amax, float limit, int margin, float fallback) {
  if (!(amax > 0.0f && is_finite(amax))) return fallback;
  int amax_exponent, limit_exponent;
  const bool borrow = frexpf(amax, &amax_exponent) > frexpf(limit, &limit_exponent);
  return power_of_two(
      at_least(at_most(limit_exponent - amax_exponent - borrow - margin, 126), -126));
}

// A task is a small job that a back end runs once for each index below a count.
struct ScalingFactorTask {
  const float* amax;
  float* scale;
  float limit;
  int margin;

  HOST_DEVICE void operator()(int64_t index) const {
    scale[index] = power_of_two_scale(amax[index], limit, margin, scale[index]);
  }
};

// TE's current scaling. Saturation would hide an infinity, so it makes the scale NaN.
struct CurrentScaleTask {
  const float* amax;
  float* scale;
  float limit;
  bool is_power_of_two;

  HOST_DEVICE void operator()(int64_t index) const {
    const float largest = amax[index];
    const int32_t ratio = as_int(largest == 0.0f ? 1.0f : at_most(limit / largest, kLargestFloat));
    const int32_t rounded = is_power_of_two ? ratio & kInfinityBits : ratio;
    scale[index] = as_float(is_finite(largest) ? rounded : kNaNBits);
  }
};

// What ScaleTask and the conversions around it tell each other.
struct ScaleScratch {
  float measured;    // The amax of the stored values.
  float multiplier;  // From stored values to the target's.
  float skip;
};

// Runs before and after a first pass over the data. If the source recorded its amax, that pass
// converts with the scale that the record implies, and a second one runs only if the record was
// stale. Otherwise the first pass only measures.
struct ScaleTask {
  Format target;
  bool copies;  // The codes are copied as they are, and keep their scale.
  const float* source_scale_inv;
  const float* recorded_amax;
  const float* skip;
  ScaleScratch* scratch;
  float* scale;  // Read too: it stays when the amax is zero or not finite.
  float* amax;
  float* scale_inv;
  bool accumulate_amax;
  bool after_pass;

  HOST_DEVICE void operator()(int64_t) const {
    if (is_set(skip)) {
      scratch->skip = 1.0f;
    } else if (after_pass) {
      settle();
    } else {
      *scratch = {0.0f, scale_for(recorded()) * unscale(), 0.0f};
    }
  }

 private:
  HOST_DEVICE float unscale() const { return source_scale_inv ? *source_scale_inv : 1.0f; }
  HOST_DEVICE float recorded() const { return recorded_amax ? *recorded_amax : 0.0f; }

  HOST_DEVICE float scale_for(float largest) const {
    if (target == Format::kFloat32 || target == Format::kBFloat16) return 1.0f;
    const float limit = target == Format::kFloat16 ? 65504.0f : as_float(minifloat(target).max());
    // The floor keeps the multiplier, scale times unscale, finite.
    const float floor = largest > 0.0f ? limit * power_of_two(-126) * fabsf(unscale()) : 0.0f;
    return power_of_two_scale(largest < floor ? floor : largest, limit, 0, scale ? *scale : 1.0f);
  }

  HOST_DEVICE void settle() const {
    const float measured = scratch->measured * fabsf(unscale());
    // Storing the values may have rounded their amax down by half a bfloat16 step.
    const bool record_holds = recorded() >= measured && recorded() <= measured * (1 + 1.0f / 256);
    const float largest = record_holds ? recorded() : measured;
    const float chosen = scale_for(largest);
    const bool converted = recorded_amax && chosen * unscale() == scratch->multiplier;
    scratch->skip = converted && !copies;
    scratch->multiplier = chosen * unscale();

    // FP8 stores an infinity as its largest number, so only the record remembers it.
    const float reported = is_finite(recorded()) ? largest : recorded();
    const int32_t bits = reported == reported ? magnitude_bits(reported) : kNaNBits;
    const float inverse = copies ? unscale() : 1.0f / chosen;
    if (scale) *scale = chosen;
    if (amax) *amax = as_float(accumulate_amax ? at_least(bits, as_int(*amax)) : bits);
    *scale_inv = !amax && bits == kInfinityBits ? as_float(kNaNBits) : inverse;
  }
};

}  // namespace te_overlay
