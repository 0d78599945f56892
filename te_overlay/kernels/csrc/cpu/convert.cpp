// Casts with one scale per tensor: to FP8, back, and transposed.
#include <algorithm>

#include "../kernels.h"
#include "byte_tile.h"
#include "parallel.h"

namespace te_overlay {
namespace {

// What one thread has measured.
struct Measurement {
  bool is_wanted, skips_infinities;
  Amax<Floats> amax;
};

// Finds the largest magnitudes without decoding, because codes have the order of their values.
template <Format Source>
struct Largest {
  using In = Storage<Source>;
  static constexpr int kStep = std::min<int>(kGroup, sizeof(Ints) / sizeof(In));
  typedef In Codes __attribute__((vector_size(kStep * sizeof(In))));

  static HOST_DEVICE Codes of_group(const In* group) {
    constexpr In kMagnitude = In(-1) >> 1;
    Codes largest = {};
    UNROLLED for (int at = 0; at < kGroup; at += kStep) {
      largest = at_least(load<Codes>(group + at) & kMagnitude, largest);
    }
    return largest;
  }

  // A NaN or an infinity may hide a number that counts, so `values` are then read again.
  __attribute__((noinline)) static void report(Codes largest, const In* values, int64_t count,
                                               Measurement& to) {
    In codes[kGroup];
    UNROLLED for (int at = 0; at < kGroup; at += kStep) store(codes + at, largest);
    const Group group = load_group<Source>(codes);
    Floats zero_or_nan = {};
    FOR_EACH_PART(part) zero_or_nan += group.parts[part] * 0.0f;
    if (!has_nan(zero_or_nan, zero_or_nan)) {
      FOR_EACH_PART(part) to.amax.add(group.parts[part]);
      return;
    }
    for (int64_t i = 0; i < count; i += kGroup) {
      for (Floats part : load_group<Source>(values + i).parts) {
        to.amax.add(to.skips_infinities ? finite_or_zero(part) : part);
      }
    }
  }
};

// Converts `count` elements of one row.
using RowKernel = void (*)(const void* in, int64_t in_stride, void* out, int64_t out_stride,
                           int64_t count, float scale, Measurement&);

template <Format Source, Format Target>
void convert_row(const void* in, int64_t in_stride, void* out, int64_t out_stride, int64_t count,
                 float scale, Measurement& measurement) {
  using In = Storage<Source>;
  using Out = Storage<Target>;
  in_whole_groups(static_cast<const In*>(in), in_stride, static_cast<Out*>(out), out_stride, count,
                  [&measurement, scale](const In* from, Out* to, int64_t padded) {
                    typename Largest<Source>::Codes largest = {};
                    for (int64_t i = 0; i < padded; i += kGroup) {
                      largest = at_least(Largest<Source>::of_group(from + i), largest);
                      if constexpr (Target != Format::kNone) {
                        Group group = load_group<Source>(from + i);
                        FOR_EACH_PART(part) group.parts[part] *= scale;
                        store_group<Target>(to + i, group);
                      }
                    }
                    if (measurement.is_wanted)
                      Largest<Source>::report(largest, from, padded, measurement);
                  });
}

void copy_bytes(const void* in, int64_t in_stride, void* out, int64_t out_stride, int64_t count,
                float, Measurement&) {
  copy_strided(static_cast<uint8_t*>(out), out_stride, static_cast<const uint8_t*>(in), in_stride,
               count);
}

RowKernel row_kernel(const Convert& job) {
  if (job.copies) return copy_bytes;
  RowKernel kernel = nullptr;
  with_tensor_format(job.source, [&](auto source) {
    constexpr Format kSource = decltype(source)::value;
    kernel = convert_row<kSource, Format::kNone>;
    with_tensor_format(
        job.target, [&](auto target) { kernel = convert_row<kSource, decltype(target)::value>; });
  });
  return kernel;
}

char* address(const Matrix& matrix, Format format, int64_t row, int64_t column) {
  const int64_t index = row * matrix.row_stride + column * matrix.column_stride;
  return matrix.data ? static_cast<char*>(matrix.data) + index * storage_bytes(format) : nullptr;
}

// Converts the pieces that one thread is given.
class Converter {
 public:
  static constexpr int64_t kRun = 1 << 13;
  static constexpr int kTileRows = 128, kTileColumns = 256;

  explicit Converter(const Convert& job)
      : job_(job),
        kernel_(row_kernel(job)),
        scale_(job.scale ? *job.scale : 1.0f),
        measurement_{job.amax != nullptr, job.amax_of == AmaxOf::kFiniteNumbers, {}} {}

  void convert_runs(int64_t begin, int64_t end) {
    const int64_t runs_per_row = ceil_div(job_.columns, kRun);
    for (int64_t run = begin; run < end; ++run) {
      const int64_t row = run / runs_per_row, column = run % runs_per_row * kRun;
      kernel_(address(job_.input, job_.source, row, column), job_.input.column_stride,
              address(job_.output, job_.target, row, column), job_.output.column_stride,
              at_most(job_.columns - column, kRun), scale_, measurement_);
    }
  }

  void convert_tiles(int64_t begin, int64_t end) {
    const int64_t tiles_per_row = ceil_div(job_.columns, kTileColumns);
    for (int64_t tile = begin; tile < end; ++tile) {
      convert_tile(tile / tiles_per_row * kTileRows, tile % tiles_per_row * kTileColumns);
    }
  }

  void report(bool first) const {
    if (job_.amax) raise_to(job_.amax, largest_lane(measurement_.amax.result(job_.amax_of)));
    if (job_.scale_inv && first) *job_.scale_inv = 1.0f / scale_;
  }

 private:
  HOST_DEVICE void prefetch_row(int64_t row, int64_t left) const {
    const int64_t columns = at_most(job_.columns - left, kTileColumns);
    prefetch(address(job_.input, job_.source, row, left), columns * storage_bytes(job_.source));
    if (job_.output.data) prefetch<true>(job_.output.at<uint8_t>(row, left), columns);
  }

  void convert_tile(int64_t top, int64_t left) {
    constexpr int kRowsAhead = 8;
    const int64_t rows = at_most(job_.rows - top, kTileRows);
    const int64_t columns = at_most(job_.columns - left, kTileColumns);
    ByteTile<kTileRows, kTileColumns> tile;
    for (int64_t row = 0; row < rows; ++row) {
      // The rows of a tile are too short for the hardware's prefetcher.
      const int64_t ahead = row + kRowsAhead;
      ahead < rows ? prefetch_row(top + ahead, left)
                   : prefetch_row(top + ahead - rows, left + columns);
      kernel_(address(job_.input, job_.source, top + row, left), job_.input.column_stride,
              tile.bytes[row], 1, columns, scale_, measurement_);
      if (job_.output.data) {
        copy_row<kTileColumns>(job_.output.at<uint8_t>(top + row, left), job_.output.column_stride,
                               tile.bytes[row], 1, columns);
      }
    }
    const Matrix to = job_.transposed;
    tile.for_each_column(rows, columns, [=](int column, const uint8_t* codes) {
      prefetch<true>(to.at<uint8_t>(left + column + 16, top), rows);
      copy_row<kTileRows>(to.at<uint8_t>(left + column, top), to.column_stride, codes, 1, rows);
    });
  }

  const Convert& job_;
  const RowKernel kernel_;
  const float scale_;
  Measurement measurement_;
};

struct Pieces {
  const Convert& job;
  const bool are_tiles = job.transposed.data != nullptr;
  const int64_t count = are_tiles ? ceil_div(job.rows, Converter::kTileRows) *
                                        ceil_div(job.columns, Converter::kTileColumns)
                                  : job.rows * ceil_div(job.columns, Converter::kRun);
  const int64_t elements_each = ceil_div(job.rows * job.columns, count);

  void operator()(int64_t begin, int64_t end) const {
    Converter converter(job);
    are_tiles ? converter.convert_tiles(begin, end) : converter.convert_runs(begin, end);
    converter.report(begin == 0);
  }
};

}  // namespace

void run(const Convert& job, Stream) {
  if (!is_set(job.skip)) parallel_for(Pieces{job});
}

void run(const Convert& common, const Parts<ConvertPart>& parts, Stream) {
  if (!is_set(common.skip)) parallel_for<Pieces>(common, parts);
}

}  // namespace te_overlay
