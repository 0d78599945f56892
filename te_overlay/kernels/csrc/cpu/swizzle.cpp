// Scale layouts, one panel of 128 x 64 scales at a time.
//
// Inside a panel, each layout is a number of small transposes: a few 16-byte pieces of the plain
// matrix, interleaved. Which pieces belong together is read off layouts.h at compile time.
#include <array>

#include "../kernels.h"
#include "byte_tile.h"
#include "parallel.h"

namespace te_overlay {
namespace {

constexpr int kPanelRows = 128, kPanelColumns = 64;

struct Position {
  int row, column;
};

template <Layout L>
constexpr Position position_of(int offset) {
  for (int row = 0; row < tile_of(L).rows; ++row) {
    for (int column = 0; column < tile_of(L).columns; ++column) {
      if (scale_offset(L, row, column, tile_of(L).columns) == offset) return {row, column};
    }
  }
  return {};
}

// `Ways` plain vectors, running along rows or down columns, whose units alternate in the layout.
template <Layout L, bool AlongRows, int Ways, int Unit>
struct Weave {
  static constexpr int kUnitsPerVector = 16 / Unit;

  static constexpr std::array<Position, Ways> origins() {
    std::array<Position, Ways> all{};
    for (int i = 0; i < Ways; ++i) all[i] = position_of<L>(i * Unit);
    return all;
  }

  // Moves the weave whose first scale is at `plain` and at `swizzled`.
  template <bool Inverse>
  static HOST_DEVICE void move(uint8_t* plain, int64_t stride, uint8_t* swizzled) {
    constexpr auto kOrigins = origins();
    const auto plain_at = [&](int i) {
      const Position at = kOrigins[i];
      return plain + (AlongRows ? at.row * stride + at.column : at.column * stride + at.row);
    };
    const auto swizzled_at = [&](int i) {
      const int step = i * 16 / Ways;
      return swizzled + (AlongRows ? column_offset(L, step) : row_offset(L, step, 0));
    };
    Bytes vectors[Ways];
    UNROLLED for (int i = 0; i < Ways; ++i) vectors[i] =
        load<Bytes>(Inverse ? swizzled_at(i) : plain_at(i));
    transpose<Inverse ? kUnitsPerVector : Ways, Unit>(vectors);
    UNROLLED for (int i = 0; i < Ways; ++i)
        store(Inverse ? plain_at(i) : swizzled_at(i), vectors[i]);
  }
};

// The padded extent of a panel, and where its scales go.
struct Panel {
  int64_t rows, columns;
  uint8_t* swizzled;
  int64_t padded_columns;

  uint8_t* at(Layout layout, int64_t row, int64_t column) const {
    return swizzled + scale_offset(layout, row, column, padded_columns);
  }
};

// For plain scales whose rows are contiguous. Only NVIDIA's layout keeps pieces of a row together.
template <bool Inverse>
void move_by_rows(const Panel& panel, uint8_t* plain, int64_t stride) {
  constexpr Layout L = Layout::kNvidia;
  // Four rows at a time fill whole cache lines of the layout.
  for (int64_t first = 0; first < 32; first += 4) {
    int64_t column = 0;
    for (; column + 16 <= panel.columns; column += 16) {
      uint8_t *from = plain + first * stride + column, *to = panel.at(L, first, column);
      UNROLLED for (int row = 0; row < 4; ++row) {
        // 128 streams are too many for the hardware, so each step fetches a line of what is next.
        const int64_t step = first * 4 + column / 4 + row;
        prefetch(plain + step * stride + 2 * kPanelColumns, 1);
        prefetch(panel.swizzled + kPanelRows * kPanelColumns + step * kCacheLine, 1);
        Weave<L, true, 4, 4>::move<Inverse>(from + row * stride, stride,
                                            to + row_offset(L, row, 0));
      }
    }
  }
  for (int64_t column = panel.columns / 16 * 16; column < panel.columns; column += 4) {
    for (int64_t row = 0; row < panel.rows; ++row) {
      uint8_t *from = plain + row * stride + column, *to = panel.at(L, row, column);
      memcpy(Inverse ? from : to, Inverse ? to : from, 4);
    }
  }
}

// For plain scales whose columns are contiguous.
template <Layout L, bool Inverse>
void move_by_columns(const Panel& panel, uint8_t* plain, int64_t stride) {
  for (int64_t column = 0; column < panel.columns; column += tile_of(L).columns) {
    uint8_t* from = plain + column * stride;
    if constexpr (L == Layout::kNvidia) {
      for (int64_t row : {0, 16}) {
        Weave<L, false, 16, 1>::template move<Inverse>(from + row, stride,
                                                       panel.at(L, row, column));
      }
    } else {
      for (int64_t row = 0; row < panel.rows; row += tile_of(L).rows) {
        uint8_t* tile = panel.at(L, row, column);
        UNROLLED for (int i = 0; i < 4; ++i) {
          Weave<L, false, 4, 1>::template move<Inverse>(from + i * stride + row, stride,
                                                        tile + column_offset(L, i));
        }
      }
    }
  }
}

// gfx950's layout, for contiguous rows: by columns, through a transposed copy.
template <bool Inverse>
void move_transposed(const Panel& panel, uint8_t* plain, int64_t stride) {
  ByteTile<kPanelColumns, kPanelRows> turned;
  if (Inverse) move_by_columns<Layout::kGfx950, true>(panel, turned.bytes[0], kPanelRows);
  for (int64_t row = 0; row < panel.rows; row += 16) {
    for (int64_t column = 0; column < panel.columns; column += 16) {
      uint8_t *from = plain + row * stride + column, *to = &turned.bytes[column][row];
      Inverse ? transpose_strip<Bytes>(to, kPanelRows, from, stride)
              : transpose_strip<Bytes>(from, stride, to, kPanelRows);
    }
  }
  if (!Inverse) move_by_columns<Layout::kGfx950, false>(panel, turned.bytes[0], kPanelRows);
}

template <bool Inverse>
void move(const Panel& panel, Layout layout, bool by_rows, uint8_t* plain, int64_t stride) {
  if (layout == Layout::kNvidia) {
    by_rows ? move_by_rows<Inverse>(panel, plain, stride)
            : move_by_columns<Layout::kNvidia, Inverse>(panel, plain, stride);
  } else {
    by_rows ? move_transposed<Inverse>(panel, plain, stride)
            : move_by_columns<Layout::kGfx950, Inverse>(panel, plain, stride);
  }
}

template <bool Inverse>
void move_panel(const Swizzle& job, bool by_rows, int64_t top, int64_t left) {
  const int64_t padded_columns = job.padded_columns();
  const Panel panel{
      at_most(job.padded_rows() - top, kPanelRows), at_most(padded_columns - left, kPanelColumns),
      job.swizzled + scale_offset(job.layout, top, left, padded_columns), padded_columns};
  const int64_t rows = at_most(job.rows - top, kPanelRows);
  const int64_t columns = at_most(job.columns - left, kPanelColumns);

  // A line is a row or a column, whichever is closer together in memory.
  const Matrix lines = by_rows ? job.plain : job.plain.t();
  uint8_t* corner = job.plain.at<uint8_t>(top, left);
  const int step = by_rows && job.layout == Layout::kGfx950 ? 16 : tile_of(job.layout).columns;
  if (rows == kPanelRows && columns % step == 0 && lines.column_stride == 1) {
    return move<Inverse>(panel, job.layout, by_rows, corner, lines.row_stride);
  }

  // Edges and strided scales go through a zero-padded copy.
  alignas(kCacheLine) uint8_t padded[kPanelRows * kPanelColumns] = {};
  const int64_t stride = by_rows ? kPanelColumns : kPanelRows;
  if (Inverse) move<true>(panel, job.layout, by_rows, padded, stride);
  for (int64_t line = 0; line < (by_rows ? rows : columns); ++line) {
    uint8_t *real = corner + line * lines.row_stride, *copy = padded + line * stride;
    const int64_t length = by_rows ? columns : rows;
    Inverse ? copy_strided(real, lines.column_stride, copy, 1, length)
            : copy_strided(copy, 1, real, lines.column_stride, length);
  }
  if (!Inverse) move<false>(panel, job.layout, by_rows, padded, stride);
}

}  // namespace

void run(const Swizzle& job, Stream) {
  const bool by_rows = job.by_rows();
  const int64_t across = ceil_div(job.columns, kPanelColumns),
                down = ceil_div(job.rows, kPanelRows);
  // Moving a byte costs a fraction of converting an element.
  parallel_for(across * down, kPanelRows * kPanelColumns / 4, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      // Successive panels continue the same lines of the plain matrix.
      const int64_t top = (by_rows ? index / across : index % down) * kPanelRows;
      const int64_t left = (by_rows ? index % across : index / down) * kPanelColumns;
      job.inverse ? move_panel<true>(job, by_rows, top, left)
                  : move_panel<false>(job, by_rows, top, left);
    }
  });
}

}  // namespace te_overlay
