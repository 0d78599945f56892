// The rows of a quantized matrix, decoded two vectors at a time for a product.
#pragma once

#include <vector>

#include "../kernels.h"
#include "packed_rows.h"

namespace te_overlay {

// Element i is its code's value times factors[i >> shift]. It is padded to whole steps.
struct CodedRow {
  const uint8_t* codes;
  const float* factors;
};

// For codes that come one to a byte.
template <Format Element>
class ByteDecoder {
 public:
  static constexpr int kStep = 32;

  explicit ByteDecoder(int shift) : shift_(shift) {}

  // What the factors must include.
  static float unit() { return half_to_element<Element>(); }

  // Vectors `index` and `index + 1` of the step that starts at `at`.
  HOST_DEVICE void decode(CodedRow row, int64_t at, int index, Floats* two) const {
    at += index * kLanes;
    widen_halves(embed_in_half<Element>(load_sign_extended(row.codes + at)), two);
    two[0] *= row.factors[at >> shift_];
    two[1] *= row.factors[(at + (kLanes & 16)) >> shift_];
  }

 private:
  const int shift_;
};

// Looks up the two bytes of each code's bfloat16. That leaves a step's elements in another order.
class NibbleDecoder {
 public:
  static constexpr int kStep = 8 * kLanes;

  explicit NibbleDecoder(int shift) : shift_(shift) {
    static const Tables tables;
    tables_ = tables;
    for (int half = 0; half < 2; ++half)
      blocks_[half] = (lane_numbers() / 4 * 32 + half * 16) >> shift;
  }

  static float unit() { return 1; }

  static constexpr int element_at(int place) {
    const int lane = place % kLanes, vector = place / kLanes % 4, half = place / kLanes / 4;
    return lane / 4 * 32 + half * 16 + lane % 4 * 4 + vector % 2 * 2 + vector / 2;
  }

  HOST_DEVICE void decode(CodedRow row, int64_t at, int index, Floats* two) const {
    const Floats shared = factors(row, at, index);
    decode_unscaled(row, at, index, two);
    two[0] *= shared, two[1] *= shared;
  }

  // Each four vectors share theirs.
  HOST_DEVICE Floats factors(CodedRow row, int64_t at, int index) const {
    return permute(load<Floats>(row.factors + (at >> shift_)), blocks_[index / 4]);
  }

  HOST_DEVICE void decode_unscaled(CodedRow row, int64_t at, int index, Floats* two) const {
    const int half = index / 4, nibble = index / 2 % 2;
    const WideBytes codes = WideBytes((load<Words>(row.codes + at / 2) >> 4 * nibble) & 0x0F0F);
    const Ints pairs = zip_half(look_up(tables_.low, codes), look_up(tables_.high, codes), half);
    two[0] = as_float(pairs << 16), two[1] = as_float(pairs & -65536);
  }

 private:
  struct Tables {
    WideBytes low, high;

    Tables() {
      for (int i = 0; i < 4 * kLanes; ++i) {
        const int32_t bits = as_int(te_overlay::decode<Format::kE2M1>(int32_t{i % 16}));
        low[i] = bits >> 16, high[i] = bits >> 24;
      }
    }
  };

  Tables tables_;
  Ints blocks_[2];
  const int shift_;
};

template <Format Element>
using Decoder = std::conditional_t<Element == Format::kE2M1, NibbleDecoder, ByteDecoder<Element>>;

// The length of a row, padded to whole steps.
inline int64_t stepped_length(const Matmul& job) {
  return round_up(job.length, job.format.element == Format::kE2M1 ? NibbleDecoder::kStep : 32);
}

// Prepares rows for their decoder. A row stays valid until its slot is used again.
class MatrixRows {
 public:
  static constexpr int kSlots = 2;

  explicit MatrixRows(const Matmul& job)
      : matrix_(job.matrix),
        rule_(job.format),
        bits_(minifloat(job.format.element).bits()),
        length_(stepped_length(job)),
        blocks_(ceil_div(length_, job.format.block) + kLanes),
        copies_(bits_ == 6 || length_ > job.length ? kSlots * length_ : 0) {
    with_element_format(job.format.element,
                        [&](auto element) { unit_ = Decoder<decltype(element)::value>::unit(); });
    factors_.assign(kSlots * blocks_, unit_);
  }

  CodedRow operator()(int64_t row, int slot) {
    float* factors = &factors_[slot * blocks_];
    if (matrix_.scales) read_factors(row, factors);
    const uint8_t* codes = matrix_.codes_at(row, 0, bits_);
    if (copies_.empty()) return {codes, factors};
    uint8_t* copy = &copies_[slot * length_];
    bits_ == 6 ? unpack_row<6>(copy, codes, matrix_.length)
               : void(memcpy(copy, codes, matrix_.row_bytes));
    return {copy, factors};
  }

 private:
  void read_factors(int64_t row, float* factors) const {
    constexpr int kRun = 256;
    const ScaleRule rule = rule_;  // A copy, which the stores cannot alias.
    int32_t scales[kRun];
    for (int64_t left = 0; left < matrix_.per_row; left += kRun) {
      const int count = at_most(matrix_.per_row - left, kRun);
      store(scales + (count - 1) / kLanes * kLanes, Ints{});  // The padding's factors are finite.
      for_each_scale<kRun, false>(matrix_, row, left, 1, count,
                                  [&](int, int j, int32_t scale) { scales[j] = scale; });
      for (int i = 0; i < count; i += kLanes) {
        store(factors + left + i, rule.value(load<Ints>(scales + i)) * unit_);
      }
    }
  }

  const Blocks& matrix_;
  const ScaleRule rule_;
  const int bits_;
  const int64_t length_, blocks_;
  float unit_;
  std::vector<float> factors_;
  std::vector<uint8_t> copies_;
};

}  // namespace te_overlay
