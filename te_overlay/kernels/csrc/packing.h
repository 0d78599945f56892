// Codes of 8, 6 or 4 bits, packed little-endian, and where the rows of an MX tensor lie.
#pragma once

#include "block_scale.h"
#include "layouts.h"

namespace te_overlay {

// From four codes, one to a byte, to the low 4 * Bits bits. I is a scalar or a SIMD vector.
template <int Bits, class I>
HOST_DEVICE I pack_four(I bytes) {
  if constexpr (Bits == 8) return bytes;
  const I pairs = (bytes & 0x00FF00FF) | ((bytes >> 8) & 0x00FF00FF) << Bits;
  return (pairs & 0xFFFF) | (pairs >> 16) << (2 * Bits);
}

template <int Bits, class I>
HOST_DEVICE I unpack_four(I packed) {
  if constexpr (Bits == 8) return packed;
  constexpr int kPair = (1 << 2 * Bits) - 1, kCodes = ((1 << Bits) - 1) * 0x10001;
  const I pairs = (packed & kPair) | ((packed >> 2 * Bits) & kPair) << 16;
  return (pairs & kCodes) | ((pairs >> Bits) & kCodes) << 8;
}

// Six-bit codes come in whole groups of four.
HOST_DEVICE constexpr int64_t packed_bytes(int64_t count, int bits) {
  return bits == 6 ? ceil_div(count, 4) * 3 : ceil_div(count * bits, 8);
}

// An MX tensor with its blocked axis last, and its other axes flattened into rows.
struct Blocks {
  uint8_t* codes = nullptr;  // Null when only the scales are wanted.
  uint8_t* scales = nullptr;
  Layout layout = Layout::kPlain;
  int64_t rows = 0, length = 0;  // The logical shape. The last block of a row is padded with zeros.
  int64_t per_row = 0, row_bytes = 0, padded_columns = 0;
  const uint64_t* seed = nullptr;  // Turns stochastic rounding on.

  Blocks() = default;
  Blocks(int64_t rows, int64_t length, const BlockFormat& format, Layout layout)
      : layout(layout),
        rows(rows),
        length(length),
        per_row(ceil_div(length, format.block)),
        row_bytes(packed_bytes(per_row * format.block, minifloat(format.element).bits())),
        padded_columns(round_up(per_row, tile_of(layout).columns)) {}

  HOST_DEVICE int64_t padded_rows() const { return round_up(rows, tile_of(layout).rows); }

  HOST_DEVICE uint8_t& scale(int64_t row, int64_t block) const {
    return scales[scale_offset(layout, row, block, padded_columns)];
  }

  // `position` must be a multiple of four.
  HOST_DEVICE uint8_t* codes_at(int64_t row, int64_t position, int bits) const {
    return codes + row * row_bytes + (position >> 2) * (bits >> 1);
  }

  HOST_DEVICE uint32_t noise_position(int64_t row, int64_t position) const {
    return static_cast<uint32_t>(row * length + position);
  }
};

}  // namespace te_overlay
