// A block of bytes that stays in the first-level cache while it is transposed.
#pragma once

#include "../kernels.h"
#include "group.h"

namespace te_overlay {

// Transposes 16 columns of as many rows as a Vector has bytes.
template <class Vector>
inline void transpose_strip(const uint8_t* from, int64_t from_stride, uint8_t* to,
                            int64_t to_stride) {
  Vector rows[16];
  UNROLLED for (int i = 0; i < 16; ++i)
      load_pieces(rows[i], from + i * from_stride, 16 * from_stride);
  transpose<16, 1>(rows);
  UNROLLED for (int i = 0; i < 16; ++i) store(to + i * to_stride, rows[i]);
}

// Copies at most `Full` bytes. A whole row takes a few vector moves and no call.
template <int Full>
inline void copy_row(uint8_t* to, int64_t to_stride, const uint8_t* from, int64_t from_stride,
                     int64_t count) {
  if (count == Full && to_stride == 1 && from_stride == 1) {
    UNROLLED for (int at = 0; at < Full; at += sizeof(Ints)) store(to + at, load<Ints>(from + at));
  } else {
    copy_strided(to, to_stride, from, from_stride, count);
  }
}

template <int Rows, int Columns>
struct ByteTile {
  alignas(kCacheLine) uint8_t bytes[Rows][Columns];

  // Calls emit(column, its first `rows` bytes) for the first `columns` columns.
  template <class Emit>
  void for_each_column(int rows, int columns, Emit emit) const {
    // Whole lines leave together: with a power-of-two stride, 16 partly written cache lines would
    // evict each other.
    alignas(kCacheLine) uint8_t strip[16][Rows];
    for (int column = 0; column < columns; column += 16) {
      for (int row = 0; row < rows; row += sizeof(WideBytes)) {
        transpose_strip<WideBytes>(&bytes[row][column], Columns, &strip[0][row], Rows);
      }
      for (int i = 0; i < at_most(columns - column, 16); ++i) emit(column + i, strip[i]);
    }
  }
};

}  // namespace te_overlay
