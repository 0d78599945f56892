// Where each block scale lives. `row` runs along M or N, and `column` counts blocks along K.
#pragma once

#include "portable.h"

namespace te_overlay {

enum class Layout { kPlain, kNvidia, kGfx950 };

// A layout is a row-major grid of tiles, with its own order of bytes inside a tile.
struct Tile {
  int rows, columns;
  HOST_DEVICE constexpr int bytes() const { return rows * columns; }
};

HOST_DEVICE constexpr Tile tile_of(Layout layout) {
  if (layout == Layout::kNvidia) return {128, 4};
  return layout == Layout::kGfx950 ? Tile{32, 8} : Tile{1, 1};
}

// Every offset is the sum of a part that the row decides and a part that the column decides.
HOST_DEVICE constexpr int64_t row_offset(Layout layout, uint64_t row, int64_t padded_columns) {
  if (layout == Layout::kNvidia) {
    return row / 128 * 128 * padded_columns + row % 32 * 16 + row % 128 / 32 * 4;
  }
  if (layout == Layout::kGfx950) {
    return row / 32 * 32 * padded_columns + row % 16 * 4 + row % 32 / 16;
  }
  return row * padded_columns;
}

HOST_DEVICE constexpr int64_t column_offset(Layout layout, uint64_t column) {
  if (layout == Layout::kNvidia) return column / 4 * 512 + column % 4;
  if (layout == Layout::kGfx950) return column / 8 * 256 + column % 4 * 64 + column % 8 / 4 * 2;
  return column;
}

HOST_DEVICE constexpr int64_t scale_offset(Layout layout, int64_t row, int64_t column,
                                           int64_t padded_columns) {
  return row_offset(layout, row, padded_columns) + column_offset(layout, column);
}

}  // namespace te_overlay
