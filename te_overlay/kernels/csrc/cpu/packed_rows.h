// Between codes held one to a byte and their packed form, for counts that are multiples of 16.
#pragma once

#include "../packing.h"
#include "group.h"

namespace te_overlay {

template <int Bits>
inline void pack_row(uint8_t* to, const uint8_t* codes, int64_t count) {
  constexpr int kStep = 4 * kLanes;
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep, to += kStep * Bits / 8) {
    store_low_bytes<Bits / 2>(to, pack_four<Bits>(load<Ints>(codes + i)));
  }
  for (; i < count; i += 4, to += Bits / 2) {
    const int32_t packed = pack_four<Bits>(load<int32_t>(codes + i));
    memcpy(to, &packed, Bits / 2);
  }
}

template <int Bits>
inline void unpack_row(uint8_t* codes, const uint8_t* from, int64_t count) {
  constexpr int kStep = 4 * kLanes;
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep, from += kStep * Bits / 8) {
    store(codes + i, unpack_four<Bits>(load_low_bytes<Bits / 2>(from)));
  }
  for (; i < count; i += 4, from += Bits / 2) {
    int32_t packed = 0;
    memcpy(&packed, from, Bits / 2);
    store(codes + i, unpack_four<Bits>(packed));
  }
}

// Calls visit(i, j, scale) for a rectangle of scales.
template <int MaxColumns, bool Writes, class Visit>
HOST_DEVICE void for_each_scale(const Blocks blocks, int64_t top, int64_t left, int rows,
                                int columns, Visit visit) {
  const auto walk = [&](auto layout, auto* scales) {
    // Runs of scales that lie side by side are moved together.
    constexpr Layout kLayout = decltype(layout)::value;
    constexpr int kRun = kLayout == Layout::kNvidia ? tile_of(kLayout).columns : 1;
    constexpr bool kHasTable = kLayout == Layout::kGfx950;
    int64_t offsets[MaxColumns];
    for (int j = 0; kHasTable && j < columns; ++j) offsets[j] = column_offset(layout, left + j);
    for (int i = 0; i < rows; ++i) {
      if (Writes && !blocks.writes_scales(top + i)) continue;
      auto* row = scales + row_offset(layout, blocks.scale_row(top + i), blocks.padded_columns);
      int j = 0;
      for (; kRun > 1 && left % kRun == 0 && j + kRun <= columns; j += kRun) {
        std::remove_reference_t<decltype(*row)> run[kRun],
            *at = row + column_offset(layout, left + j);
        if (!Writes) memcpy(run, at, sizeof run);
        for (int k = 0; k < kRun; ++k) visit(i, j + k, run[k]);
        if (Writes) memcpy(at, run, sizeof run);
      }
      for (; j < columns; ++j)
        visit(i, j, row[kHasTable ? offsets[j] : column_offset(layout, left + j)]);
    }
  };
  if (blocks.has_float32_scales) {
    return walk(std::integral_constant<Layout, Layout::kPlain>{},
                reinterpret_cast<int32_t*>(blocks.scales));
  }
  with_constant<Layout::kPlain, Layout::kNvidia, Layout::kGfx950>(
      blocks.layout, [&](auto layout) { walk(layout, blocks.scales); });
}

}  // namespace te_overlay
