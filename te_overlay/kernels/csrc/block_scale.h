// How a block's scale is chosen, applied and read back. F and I are scalars or SIMD vectors.
#pragma once

#include "codec.h"

namespace te_overlay {

// Float32 scales are rounded up to a power of two by kCeil. With two levels, kNearestQuotient
// divides the amax before it multiplies, as TE did before 2.14.
enum class Rounding { kCeil, kFloor, kNearest, kNearestQuotient };

// What the one number for a whole tensor means, in a format with two levels.
enum class Overall { kAmax, kMultiplier, kDivisor };

struct BlockFormat {
  Format element, scale;
  int64_t block;
  int64_t height = 1;  // The rows that a block spans.
  Rounding rounding = Rounding::kCeil;
  const float* overall = nullptr;  // Gives a second scale, as in NVFP4. Only an amax quantizes.
  Overall overall_is = Overall::kAmax;
  bool zero_is_zero = false;             // AMD's reading of E8M0's byte 0.
  float largest_factor = kLargestFloat;  // TE stops a float32 scale at its input type's limit.
  float least_amax = 0.0f;               // Of a block with a float32 scale.

  HOST_DEVICE bool is_tuned() const {
    return (block == 16 || block == 32 || block == 64 || block == 128) &&
           (height == 1 || height == block);
  }
};

template <class Body>
HOST_DEVICE void with_element_format(Format format, Body&& body) {
  with_constant<Format::kE4M3, Format::kE5M2, Format::kE2M3, Format::kE3M2, Format::kE2M1>(format,
                                                                                           body);
}

// A block's amax gives a code, which gives both the factor for its values and the stored scale.
class ScaleRule {
 public:
  HOST_DEVICE explicit ScaleRule(const BlockFormat& format)
      : scale_(minifloat(format.scale)),
        rounding_(format.rounding),
        is_power_of_two_(format.scale == Format::kE8M0),
        is_float32_(format.scale == Format::kFloat32),
        two_level_(format.overall != nullptr),
        zero_is_zero_(format.zero_is_zero),
        max_(as_float(minifloat(format.element).max())),
        largest_factor_(format.largest_factor),
        least_amax_(format.least_amax) {
    // Floor compares with the element's largest power of two, and the others with its largest
    // value.
    to_scale_ =
        1.0f / (rounding_ == Rounding::kFloor ? as_float(as_int(max_) & kInfinityBits) : max_);
    if (!two_level_) return;
    if (format.overall_is == Overall::kAmax) add_tensor_scale(*format.overall);
    if (format.overall_is == Overall::kMultiplier) multiplier_ = *format.overall;
    if (format.overall_is == Overall::kDivisor) divisor_ = *format.overall;
  }

  // A reciprocal of these scales would be rounded, and the element with it, twice.
  HOST_DEVICE bool divides() const { return !is_power_of_two_ && !is_float32_ && !two_level_; }

  // From the bits of the block's largest magnitude. Infinity and NaN give the NaN code.
  template <class I>
  HOST_DEVICE I code(I amax) const {
    const I finite = is_power_of_two_ ? exponent_code(amax)
                     : is_float32_    ? float32_code(amax)
                                      : minifloat_code(amax);
    return amax >= kInfinityBits ? splat<I>(nan_code()) : finite;
  }

  // What a value is multiplied by, or divided by, to become an element.
  template <class I>
  HOST_DEVICE FloatLike<I> factor(I code) const {
    using F = FloatLike<I>;
    if (is_float32_) return as_float(code);
    F factor;
    if (is_power_of_two_) {
      factor = exponent_value(254 - code);
    } else if (two_level_) {
      factor = at_most(1.0f / (decode_magnitude(code, scale_) * from_tensor_), kLargestFloat);
    } else {
      factor = code == 0 ? splat<F>(1.0f) : decode_magnitude(code, scale_);
    }
    return code == nan_code() ? splat<F>(as_float(kNaNBits)) : factor;
  }

  template <class I>
  HOST_DEVICE I stored(I code) const {
    return is_float32_ ? encode<Format::kFloat32>(1.0f / as_float(code)) : code;
  }

  // What an element is multiplied by to become a value again.
  template <class I>
  HOST_DEVICE FloatLike<I> value(I stored) const {
    using F = FloatLike<I>;
    F value = as_float(stored);
    if (!is_float32_) {
      const I code = stored & nan_code();  // E4M3 scales ignore their sign bit.
      value = !is_power_of_two_ ? decode_magnitude(code, scale_)
              : zero_is_zero_   ? as_float(code << 23)
                                : exponent_value(code);
      value = code == nan_code() ? splat<F>(as_float(kNaNBits)) : value;
    }
    if (!two_level_) return value;
    return divisor_ == 1.0f ? value * multiplier_ * per_range_ : value / divisor_;
  }

 private:
  HOST_DEVICE int32_t nan_code() const {
    return is_power_of_two_ ? 255 : is_float32_ ? kNaNBits : scale_.nan_code;
  }

  // The bits of the factor itself, which its stored reciprocal would not give back.
  template <class I>
  HOST_DEVICE I float32_code(I amax) const {
    amax = at_least(amax, as_int(least_amax_));
    const I ratio = as_int(max_ / as_float(amax));
    const I finite = ratio == kInfinityBits ? splat<I>(as_int(largest_factor_)) : ratio;
    const I code = rounding_ == Rounding::kCeil ? finite & kInfinityBits : finite;
    return amax == 0 ? splat<I>(as_int(1.0f)) : code;
  }

  // 2^(code - 127). The least of them is subnormal in float32.
  template <class I>
  static HOST_DEVICE FloatLike<I> exponent_value(I code) {
    return as_float(at_least(code << 23, 1 << 22));
  }

  template <class I>
  HOST_DEVICE I exponent_code(I amax) const {
    if (rounding_ == Rounding::kFloor)
      return at_least((amax >> 23) - (as_int(max_) >> 23) + 127, 0);
    // TE multiplies by the reciprocal, which decides the last bit at a boundary.
    const I ratio = as_int(as_float(at_most(amax, kInfinityBits)) * to_scale_);
    return ratio <= 1 << 22 ? I{} : (ratio + kMantissaBits) >> 23;
  }

  template <class I>
  HOST_DEVICE I minifloat_code(I amax) const {
    const bool multiplies =
        two_level_ ? rounding_ != Rounding::kNearestQuotient : rounding_ == Rounding::kFloor;
    const auto wanted =
        multiplies ? as_float(amax) * to_scale_ : as_float(amax) / max_ * to_tensor_;
    I code = encode_magnitude(magnitude_bits(wanted), scale_);
    const auto got = decode_magnitude(code, scale_);
    if (rounding_ == Rounding::kCeil)
      code = at_most(got < wanted ? code + 1 : code, scale_.max_code);
    if (rounding_ == Rounding::kFloor) code = got > wanted ? code - 1 : code;
    // TE lets a faint block's scale round to zero. Elsewhere only zeros get that scale.
    const bool may_vanish = two_level_ && rounding_ >= Rounding::kNearest;
    return may_vanish ? code : at_least(code, at_most(amax, 1));
  }

  // TE's operations in TE's order, kept clear of overflow at both ends of float32.
  HOST_DEVICE void add_tensor_scale(float amax) {
    const float range = max_ * as_float(scale_.max()), least = range * power_of_two(-108);
    amax = amax < least ? least : amax;
    const float shrink = amax > 1.0f ? power_of_two(-20) : 1.0f;
    to_tensor_ = range / amax;
    to_scale_ = to_tensor_ * to_scale_;
    from_tensor_ = 1.0f / to_tensor_;
    multiplier_ = amax * shrink;
    per_range_ = 1.0f / range / shrink;
  }

  Minifloat scale_;
  Rounding rounding_;
  bool is_power_of_two_, is_float32_, two_level_, zero_is_zero_;
  float max_, largest_factor_, least_amax_, to_scale_;
  float to_tensor_ = 1.0f, from_tensor_ = 1.0f, multiplier_ = 1.0f, per_range_ = 1.0f,
        divisor_ = 1.0f;
};

}  // namespace te_overlay
