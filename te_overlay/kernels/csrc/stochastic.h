// Stochastic rounding. The noise depends on a seed and a position alone, so devices agree.
#pragma once

#include "codec.h"

namespace te_overlay {

// 32 well-mixed bits for each position.
template <class U>
HOST_DEVICE U noise_at(U position, uint64_t seed) {
  U x = (position ^ static_cast<uint32_t>(seed)) * 0x9E3779B1u;
  x = ((x ^ x >> 16) + static_cast<uint32_t>(seed >> 32)) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// One of the two neighbours that `format` holds, the nearer one more often. Overflow and NaN are
// left to `encode`.
template <class F>
HOST_DEVICE F round_stochastically(F value, UnsignedLike<F> noise, Minifloat format) {
  using I = IntLike<F>;
  const I magnitude = magnitude_bits(value);
  // Subnormals have the steps of the first binade, so they are rounded there.
  const F lift = as_float(magnitude < format.min_normal() ? splat<I>(format.min_normal()) : I{});
  const I lifted = as_int(as_float(at_most(magnitude, kInfinityBits)) + lift);
  const I dither = bit_cast<I>(noise >> (32 - format.dropped_bits()));
  const F rounded = as_float((lifted + dither) & -(1 << format.dropped_bits())) - lift;
  return value != value ? value : as_float(as_int(rounded) | (as_int(value) ^ magnitude));
}

// Scales values in place, and rounds them so that a cast is exact. A value's own bits go into its
// noise, so that a seed which repeats still rounds different values differently.
struct RoundAtRandomTask {
  static constexpr int64_t kRun = 32;  // One call's share.

  float* values;
  int64_t count;
  Format format;
  const float* scale;
  const uint64_t* seed;
  const float* skip;  // Leaves the rounding to the cast.

  HOST_DEVICE void operator()(int64_t index) const {
    const bool rounds = !skip || *skip != 1.0f;
    const float factor = *scale;
    const uint64_t mixed = noise_at(uint32_t{1}, *seed) * uint64_t{0x9E3779B97F4A7C15};
    const Minifloat target = minifloat(format);
    for (int64_t i = index * kRun, end = at_most(i + kRun, count); i < end; ++i) {
      const float value = values[i] * factor;
      const uint32_t position = static_cast<uint32_t>(i) * 0x85EBCA6Bu + as_int(value);
      values[i] = rounds ? round_stochastically(value, noise_at(position, mixed), target) : value;
    }
  }
};

}  // namespace te_overlay
