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

}  // namespace te_overlay
