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
  uint8_t *codes = nullptr, *scales = nullptr;
  Layout layout = Layout::kPlain;
  bool has_float32_scales = false;
  int64_t rows = 0, length = 0;  // The logical shape. The last block of a row is padded with zeros.
  int64_t per_row = 0, stored_length = 0, row_bytes = 0, padded_columns = 0;
  // Rows that share a stored scale. Tensor cores read one for each row, so swizzled ones repeat.
  Divisor height, matrix_rows;
  int64_t scale_rows_per_matrix = 1;
  const uint64_t* seed = nullptr;  // Turns stochastic rounding on.

  Blocks() = default;
  Blocks(int64_t matrices, int64_t rows_each, int64_t length, const BlockFormat& format,
         Layout layout)
      : layout(layout),
        has_float32_scales(format.scale == Format::kFloat32),
        rows(matrices * rows_each),
        length(length),
        per_row(ceil_div(length, format.block)),
        stored_length(per_row * format.block),
        row_bytes(packed_bytes(stored_length, minifloat(format.element).bits())),
        padded_columns(round_up(per_row, tile_of(layout).columns)) {
    if (format.height == 1 || layout != Layout::kPlain) return;
    height = Divisor(format.height), matrix_rows = Divisor(rows_each);
    scale_rows_per_matrix = ceil_div(rows_each, format.height);
  }

  HOST_DEVICE int64_t scale_row(int64_t row) const {
    if (height.value() == 1) return row;
    const int64_t matrix = matrix_rows.quotient(row);
    return matrix * scale_rows_per_matrix + height.quotient(row - matrix * matrix_rows.value());
  }

  HOST_DEVICE int64_t padded_rows() const {
    return round_up(scale_row(rows), tile_of(layout).rows);
  }

  // Of the rows that share a stored scale, the first one writes it.
  HOST_DEVICE bool writes_scales(int64_t row) const {
    return height.value() == 1 || row == 0 || scale_row(row) != scale_row(row - 1);
  }

  HOST_DEVICE int64_t scale_index(int64_t row, int64_t block) const {
    return scale_offset(layout, scale_row(row), block, padded_columns);
  }

  HOST_DEVICE int scale_bytes() const { return has_float32_scales ? 4 : 1; }

  HOST_DEVICE int32_t scale(int64_t index) const {
    return has_float32_scales ? reinterpret_cast<const int32_t*>(scales)[index] : scales[index];
  }

  HOST_DEVICE void set_scale(int64_t index, int32_t bits) const {
    if (has_float32_scales) {
      reinterpret_cast<int32_t*>(scales)[index] = bits;
    } else {
      scales[index] = bits;
    }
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
