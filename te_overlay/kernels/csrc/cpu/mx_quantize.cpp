// MX quantization. A patch of the input is widened to float32 once, into the first-level cache,
// and either axis is quantized from there.
#include <algorithm>

#include "../kernels.h"
#include "byte_tile.h"
#include "encoding.h"
#include "packed_rows.h"
#include "parallel.h"

namespace te_overlay {
namespace {

constexpr int kTile = 128;  // A side of the square that is transposed at once; the largest block.
constexpr int kPatchElements = 32 * kTile, kMinBlock = 16;

// A rectangle of real values, row after row, padded with zeros to `width`.
struct Patch {
  int64_t batch, top, left;
  int rows, columns, width;
  const void* next;  // Where the input of the following patch starts.
  alignas(kCacheLine) float values[kTile * kTile];

  template <Format Source>
  void widen(const Stack& input) {
    using In = Storage<Source>;
    constexpr int kRowsAhead = 16;
    next = columns == input.columns ? input.at<In>(batch, top + rows, left)
                                    : input.at<In>(batch, top, left + columns);
    for (int row = 0; row < rows; ++row) {
      if (width == kTile)
        prefetch(input.at<In>(batch, top + row + kRowsAhead, left), sizeof(In[kTile]));
      widen_run<Source>(values + row * width, input, batch, top + row, left, columns);
      // A negative or infinite `unscale` has spoilt the zeros.
      if (columns < width)
        memset(values + row * width + columns, 0, (width - columns) * sizeof(float));
    }
  }
};

// The largest magnitude in each of `count` blocks.
template <int Block>
void measure_blocks(int32_t* amax, const float* values, int count) {
  for (int first = 0; first < count; first += kLanes) {
    Ints largest[kLanes];
    UNROLLED for (int block = 0; block < kLanes; ++block) {
      const float* from = values + at_most(first + block, count - 1) * Block;
      largest[block] = magnitude_bits(load<Floats>(from));
      for (int i = kLanes; i < Block; i += kLanes) {
        largest[block] = at_least(magnitude_bits(load<Floats>(from + i)), largest[block]);
      }
    }
    store(amax + first, largest_of_each(largest));
  }
}

// One thread's work. Only the encoding loops depend on the element format.
class Quantizer {
 public:
  explicit Quantizer(const Quantize& job)
      : job_(job), rule_(job.format), block_(job.format.block), shift_(__builtin_ctz(block_)) {}

  // For blocks along rows alone, a piece is one patch, as wide as possible.
  void quantize_strip(int64_t batch, int64_t top, int64_t left, int rows, int width) {
    load_patch(batch, top, left, rows, width);
    along_rows(nullptr);
  }

  // Otherwise a piece is a tile, and each of its patches is one block high.
  void quantize_tile(int64_t batch, int64_t top, int64_t left) {
    const Blocks& output = job_.along_columns;
    const int blocks = ceil_div(at_most(job_.input.rows - top, kTile), block_);
    const int columns = at_most(job_.input.columns - left, kTile);
    const int64_t first_row = batch * job_.input.columns + left;
    int32_t scales[kTile / kMinBlock][kTile] = {};
    for (int block = 0; block < blocks; ++block) {
      load_patch(batch, top + block * block_, left, block_, kTile);
      measure_columns(scales[block]);
      if (job_.along_rows.scales) along_rows(job_.format.height > 1 ? scales[block] : nullptr);
      if (output.scales) along_columns(scales[block], block * block_, first_row);
    }
    if (!output.scales) return;
    for_each_scale<kTile / kMinBlock, true>(
        output, first_row, top >> shift_, columns, blocks,
        [&](int i, int j, auto& scale) { scale = scales[j][i]; });
    with_constant<8, 6, 4>(minifloat(job_.format.element).bits(), [&](auto bits) {
      const int length = at_most(output.stored_length - top, kTile);
      tile_.for_each_column(length, columns, [&](int column, const uint8_t* codes) {
        prefetch<true>(output.codes_at(first_row + column + 16, top, bits), kTile * bits / 8);
        pack_row<bits>(output.codes_at(first_row + column, top, bits), codes, length);
      });
    });
  }

 private:
  void load_patch(int64_t batch, int64_t top, int64_t left, int rows, int width) {
    patch_.batch = batch, patch_.top = top, patch_.left = left, patch_.width = width;
    patch_.rows = at_most(job_.input.rows - top, rows);
    patch_.columns = at_most(job_.input.columns - left, width);
    with_tensor_format(job_.input.format,
                       [&](auto source) { patch_.widen<decltype(source)::value>(job_.input); });
  }

  // `scales` comes in holding amaxes.
  void choose_factors(int32_t* scales, int count) {
    const ScaleRule rule = rule_;  // A copy, which the stores cannot alias.
    for (int i = 0; i < count; i += kLanes) {
      const Ints codes = rule.code(load<Ints>(scales + i));
      store(scales + i, rule.stored(codes));
      store(factors_ + i, rule.factor(codes));
    }
  }

  // `of_squares` has, for each column, the amax of its square.
  void along_rows(const int32_t* of_squares) {
    const Blocks& output = job_.along_rows;
    const int per_row = patch_.width >> shift_, count = patch_.rows * per_row;
    const int used = ceil_div(patch_.columns, block_);
    const int64_t first_row = patch_.batch * job_.input.rows + patch_.top;
    int32_t scales[kMaxBlocks];
    if (of_squares) {
      for (int i = 0; i < count; ++i) scales[i] = of_squares[(i << shift_) % kTile];
    } else {
      with_constant<16, 32, 64, 128>(
          block_, [&](auto block) { measure_blocks<block>(scales, patch_.values, count); });
    }
    choose_factors(scales, count);
    for_each_scale<kMaxBlocks, true>(
        output, first_row, patch_.left >> shift_, patch_.rows, used,
        [&, per_row](int i, int j, auto& scale) { scale = scales[i * per_row + j]; });
    with_element_format(job_.format.element, [&](auto element) {
      encode_rows<decltype(element)::value>(first_row, used * block_);
    });
  }

  template <Format Element>
  __attribute__((noinline)) void encode_rows(int64_t first_row, int length) {
    constexpr int kBits = minifloat(Element).bits();
    const Blocks& output = job_.along_rows;
    const int shift = shift_, width = patch_.width, input_bytes = storage_bytes(job_.input.format);
    const bool in_place = kBits == 8 && length % kGroup == 0;
    uint8_t unpacked[kPatchElements];
    for (int row = 0; row < patch_.rows; ++row) {
      uint8_t* to = output.codes_at(first_row + row, patch_.left, kBits);
      if (width == kTile) prefetch<true>(to + 16 * output.row_bytes, kTile * kBits / 8);
      const float* factors = factors_ + (row * width >> shift);
      const char* next =
          static_cast<const char*>(patch_.next) + row * job_.input.matrix.row_stride * input_bytes;
      const auto factor_at = [=](int at) {
        // Memory would otherwise rest while the patch is encoded.
        if (at % kMinBlock == 0) prefetch(next + at * input_bytes, 1);
        return splat<Floats>(factors[(at & -kMinBlock) >> shift]);
      };
      encode_run<Element>(in_place ? to : unpacked, patch_.values + row * width, length, factor_at,
                          {rule_.divides(), output.seed},
                          output.noise_position(first_row + row, patch_.left), 1);
      if (!in_place) pack_row<kBits>(to, unpacked, length);
    }
  }

  void measure_columns(int32_t* amax) {
    for (int column = 0; column < patch_.columns; column += kGroup) {
      Ints largest[kParts] = {};
      for (int row = 0; row < patch_.rows; ++row) {
        const float* from = patch_.values + row * kTile + column;
        FOR_EACH_PART(part) {
          largest[part] =
              at_least(magnitude_bits(load<Floats>(from + part * kLanes)), largest[part]);
        }
      }
      FOR_EACH_PART(part) store(amax + column + part * kLanes, largest[part]);
    }
    for (int first = 0; job_.format.height > 1 && first < kTile; first += block_) {
      std::fill_n(amax + first, block_, *std::max_element(amax + first, amax + first + block_));
    }
  }

  void along_columns(int32_t* scales, int row_in_tile, int64_t first_row) {
    const int rows = at_most(job_.along_columns.stored_length - patch_.top, block_);
    memset(patch_.values + patch_.rows * kTile, 0, (rows - patch_.rows) * sizeof(float[kTile]));
    choose_factors(scales, kTile);
    with_element_format(job_.format.element, [&](auto element) {
      encode_columns<decltype(element)::value>(rows, row_in_tile, first_row);
    });
  }

  template <Format Element>
  __attribute__((noinline)) void encode_columns(int rows, int row_in_tile, int64_t first_row) {
    const Blocks& output = job_.along_columns;
    const float* factors = factors_;
    for (int row = 0; row < rows; ++row) {
      encode_run<Element>(
          tile_.bytes[row_in_tile + row], patch_.values + row * kTile, patch_.columns,
          [=](int at) { return load<Floats>(factors + at); }, {rule_.divides(), output.seed},
          output.noise_position(first_row, patch_.top + row), output.length);
    }
  }

  static constexpr int kMaxBlocks = kPatchElements / kMinBlock;

  const Quantize& job_;
  const ScaleRule rule_;
  const int block_, shift_;
  Patch patch_;
  ByteTile<kTile, kTile> tile_;
  float factors_[kMaxBlocks];
};

struct Pieces {
  const Quantize& job;
  const bool are_tiles = job.along_columns.scales || job.format.height > 1;
  const int64_t padded = round_up(job.input.columns, at_least(job.format.block, kGroup));
  const int64_t width = are_tiles ? kTile : at_most(padded, kPatchElements);
  const int64_t height = are_tiles ? kTile : kPatchElements / width;
  const int64_t across = ceil_div(job.input.columns, width);
  const int64_t down = ceil_div(job.input.rows, height);
  const int64_t count = job.input.batches * down * across, elements_each = width * height;

  void operator()(int64_t begin, int64_t end) const {
    Quantizer quantizer(job);
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t batch = piece / across / down, top = piece / across % down * height;
      const int64_t left = piece % across * width;
      if (are_tiles) {
        quantizer.quantize_tile(batch, top, left);
      } else {
        // The last piece of a row may be narrow.
        quantizer.quantize_strip(batch, top, left, height, at_most(padded - left, width));
      }
    }
  }
};

}  // namespace

void run(const Quantize& job, Stream) {
  if (!is_set(job.skip)) parallel_for(Pieces{job});
}

void run(const Quantize& common, const Parts<RowGroup>& groups, Stream) {
  if (!is_set(common.skip)) parallel_for<Pieces>(common, groups);
}

}  // namespace te_overlay
