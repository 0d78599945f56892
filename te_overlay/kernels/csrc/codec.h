// Conversions between float32 and the narrow formats. F and I are scalars or SIMD vectors.
#pragma once

#include "portable.h"

namespace te_overlay {

enum class Format {
  kFloat32,
  kBFloat16,
  kFloat16,
  kE4M3,
  kE5M2,
  kE2M3,
  kE3M2,
  kE2M1,
  kE8M0,
  kE5M3,
  kNone
};

constexpr int32_t kMagnitudeBits = 0x7FFFFFFF;
constexpr int32_t kInfinityBits = 0x7F800000;
constexpr int32_t kNaNBits = 0x7FFFFFFF;  // The only NaN that a GPU computes.
constexpr int32_t kMantissaBits = 0x007FFFFF;
constexpr float kLargestFloat = 3.402823466e38f;

struct Minifloat {
  int exponent_bits, mantissa_bits;
  int max_code;  // The largest magnitude that encoding a number yields.
  int nan_code;  // Zero where the format has no NaN.

  HOST_DEVICE constexpr int bits() const { return 1 + exponent_bits + mantissa_bits; }
  HOST_DEVICE constexpr int sign() const { return 1 << (bits() - 1); }
  HOST_DEVICE constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  HOST_DEVICE constexpr int dropped_bits() const { return 23 - mantissa_bits; }

  // These two are float32 bit patterns.
  HOST_DEVICE constexpr int32_t min_normal() const { return (128 - bias()) << 23; }
  HOST_DEVICE constexpr int32_t max() const {
    return (max_code << dropped_bits()) + ((127 - bias()) << 23);
  }
};

HOST_DEVICE constexpr Minifloat minifloat(Format format) {
  switch (format) {
    case Format::kE4M3:
      return {4, 3, 0x7E, 0x7F};
    case Format::kE5M2:
      return {5, 2, 0x7B, 0x7F};
    case Format::kE2M3:
      return {2, 3, 0x1F, 0};
    case Format::kE3M2:
      return {3, 2, 0x1F, 0};
    case Format::kE2M1:
      return {2, 1, 0x07, 0};
    case Format::kE5M3:
      return {5, 3, 0xFE, 0xFF};
    case Format::kBFloat16:
      return {8, 7, 0x7F80, 0x7FFF};
    default:  // float16 overflows to infinity, where the others saturate.
      return {5, 10, 0x7C00, 0x7FFF};
  }
}

HOST_DEVICE constexpr bool is_fp8(Format format) {
  return format == Format::kE4M3 || format == Format::kE5M2;
}

HOST_DEVICE constexpr int storage_bytes(Format format) {
  if (format == Format::kFloat32) return 4;
  return format == Format::kBFloat16 || format == Format::kFloat16 ? 2 : 1;
}

template <Format F>
using Storage = std::conditional_t<storage_bytes(F) == 4, uint32_t,
                                   std::conditional_t<storage_bytes(F) == 2, uint16_t, uint8_t>>;

// The formats that a tensor with one scale, or none, can have.
template <class Body>
HOST_DEVICE void with_tensor_format(Format format, Body&& body) {
  with_constant<Format::kFloat32, Format::kBFloat16, Format::kFloat16, Format::kE4M3,
                Format::kE5M2>(format, body);
}

template <class Body>
HOST_DEVICE void with_wide_format(Format format, Body&& body) {
  with_constant<Format::kFloat32, Format::kBFloat16, Format::kFloat16>(format, body);
}

HOST_DEVICE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

template <class F>
HOST_DEVICE IntLike<F> magnitude_bits(F value) {
  return as_int(value) & kMagnitudeBits;
}

// The bits of a float32 whose last place is one step of the format, in a magnitude's binade.
template <class I>
HOST_DEVICE I grid_for(I magnitude, Minifloat format) {
  return at_least(magnitude & kInfinityBits, format.min_normal()) + (format.dropped_bits() << 23);
}

// Those bits, plus the nearest number of steps, ties to even. The adder does the rounding.
template <class I>
HOST_DEVICE I steps_on_grid(I magnitude, Minifloat format) {
  return as_int(as_float(magnitude) + as_float(grid_for(magnitude, format)));
}

// The nearest code of a non-negative float32 bit pattern. Saturates.
template <class I>
HOST_DEVICE I encode_magnitude(I magnitude, Minifloat format) {
  const I clamped = at_most(magnitude, format.max()), grid = grid_for(clamped, format);
  const I binades = (grid - grid_for(0, format)) >> format.dropped_bits();
  return steps_on_grid(clamped, format) - grid + binades;
}

template <class F>
HOST_DEVICE IntLike<F> encode_minifloat(F value, Minifloat format) {
  using I = IntLike<F>;
  const I magnitude = magnitude_bits(value), sign = (as_int(value) >> 31) & format.sign();
  const I code = encode_magnitude(magnitude, format) | sign;
  return magnitude > kInfinityBits ? splat<I>(format.nan_code) : code;
}

// For any value but NaN.
template <class F>
HOST_DEVICE IntLike<F> round_to_bfloat16(F value) {
  const auto bits = bit_cast<UnsignedLike<F>>(value);
  return bit_cast<IntLike<F>>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

// The code of `value` in the low bits of each lane.
template <Format Target, class F>
HOST_DEVICE IntLike<F> encode(F value) {
  using I = IntLike<F>;
  if constexpr (Target == Format::kFloat32) {
    return value != value ? splat<I>(kNaNBits) : as_int(value);
  } else if constexpr (Target == Format::kBFloat16) {
    return value != value ? splat<I>(kNaNBits >> 16) : round_to_bfloat16(value);
  } else {
    return encode_minifloat(value, minifloat(Target));
  }
}

// The value of a finite code without its sign.
template <class I>
HOST_DEVICE FloatLike<I> decode_magnitude(I code, Minifloat format) {
  const auto if_normal = as_float((code << format.dropped_bits()) + ((127 - format.bias()) << 23));
  // Below the least normal value the second term is the smaller one, and it is exact.
  return at_most(if_normal, if_normal + if_normal - as_float(format.min_normal()));
}

// Every element format fits inside float16, which hardware widens in one instruction. The code's
// byte comes sign-extended. The result stands for its value divided by `half_to_element<Source>()`.
template <Format Source, class Word>
HOST_DEVICE Word embed_in_half(Word code) {
  constexpr Minifloat format = minifloat(Source);
  constexpr uint16_t kSign = format.sign();
  if constexpr (Source == Format::kE5M2) return code << 8;
  if constexpr (Source == Format::kE4M3) {
    // This clears the sign's copy in the exponent's fifth bit, into which only NaN carries.
    const Word half = code << 7;
    return half ^ ((half + 0x80) & 0x4000);
  }
  const Word magnitude = code & (kSign - 1);
  return magnitude << (10 - format.mantissa_bits) | (code & kSign) << (16 - format.bits());
}

HOST_DEVICE int32_t sign_extended(int32_t byte) { return static_cast<int8_t>(byte) & 0xFFFF; }

template <Format Source>
HOST_DEVICE float half_to_element() {
  return power_of_two(15 - minifloat(Source).bias());
}

template <Format Source, class I>
HOST_DEVICE FloatLike<I> decode(I code) {
  if constexpr (Source == Format::kFloat32) {
    return as_float(code);
  } else if constexpr (Source == Format::kBFloat16) {
    return as_float(code << 16);
  } else if constexpr (Source == Format::kFloat16) {
    const I magnitude = code & 0x7FFF;
    const I finite = as_int(decode_magnitude(magnitude, minifloat(Source)));
    const I bits = magnitude >= 0x7C00 ? (magnitude << 13) | kInfinityBits : finite;
    return as_float(bits | (code & 0x8000) << 16);
  } else {
    return decode<Format::kFloat16>(embed_in_half<Source>(sign_extended(code))) *
           half_to_element<Source>();
  }
}

// Which values count toward an amax. Only a pass that converts nothing can leave out infinities.
enum class AmaxOf { kNumbers, kEverything, kFiniteNumbers };

template <class F>
HOST_DEVICE F finite_or_zero(F value) {
  return magnitude_bits(value) < kInfinityBits ? value : F{};
}

// The largest magnitude seen, both ways: passing over NaN, and sticking to it.
template <class F>
struct Amax {
  F ordered{};
  IntLike<F> bits{};

  HOST_DEVICE void add(F value) {
    const IntLike<F> magnitude = magnitude_bits(value);
    ordered = at_least(as_float(magnitude), ordered);
    bits = at_least(magnitude, bits);
  }

  // As a bit pattern, which orders the same way as the value does.
  HOST_DEVICE IntLike<F> result(AmaxOf which) const {
    if (which != AmaxOf::kEverything) return as_int(ordered);
    return bits > kInfinityBits ? splat<IntLike<F>>(kNaNBits) : bits;
  }
};

}  // namespace te_overlay
