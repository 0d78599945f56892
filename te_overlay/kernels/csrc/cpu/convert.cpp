// Casts with one scale per tensor: to FP8, back, and transposed.
#include "../kernels.h"
#include "byte_tile.h"
#include "parallel.h"

namespace te_overlay {
namespace {

// Converts `count` elements of one row.
using RowKernel = void (*)(const void* in, int64_t in_stride, void* out, int64_t out_stride,
                           int64_t count, float scale, Amax<Floats>& amax);

template <Format Source, Format Target, bool FiniteOnly = false>
void convert_row(const void* in, int64_t in_stride, void* out, int64_t out_stride, int64_t count,
                 float scale, Amax<Floats>& shared_amax) {
  using In = Storage<Source>;
  using Out = Storage<Target>;
  in_whole_groups(
      static_cast<const In*>(in), in_stride, static_cast<Out*>(out), out_stride, count,
      [&shared_amax, scale](const In* from, Out* to, int64_t padded) {
        Amax<Floats> amax = shared_amax;
        for (int64_t i = 0; i < padded; i += kGroup) {
          Group group = load_group<Source>(from + i);
          FOR_EACH_PART(part) {
            amax.add(FiniteOnly ? finite_or_zero(group.parts[part]) : group.parts[part]);
            group.parts[part] *= scale;
          }
          if constexpr (Target != Format::kNone) store_group<Target>(to + i, group);
        }
        shared_amax = amax;
      });
}

void copy_bytes(const void* in, int64_t in_stride, void* out, int64_t out_stride, int64_t count,
                float, Amax<Floats>&) {
  copy_strided(static_cast<uint8_t*>(out), out_stride, static_cast<const uint8_t*>(in), in_stride,
               count);
}

RowKernel row_kernel(const Convert& job) {
  if (job.copies) return copy_bytes;
  RowKernel kernel = nullptr;
  with_tensor_format(job.source, [&](auto source) {
    constexpr Format kSource = decltype(source)::value;
    kernel = job.amax_of == AmaxOf::kFiniteNumbers ? convert_row<kSource, Format::kNone, true>
                                                   : convert_row<kSource, Format::kNone>;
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
      : job_(job), kernel_(row_kernel(job)), scale_(job.scale ? *job.scale : 1.0f) {}

  void convert_runs(int64_t begin, int64_t end) {
    const int64_t runs_per_row = ceil_div(job_.columns, kRun);
    for (int64_t run = begin; run < end; ++run) {
      const int64_t row = run / runs_per_row, column = run % runs_per_row * kRun;
      kernel_(address(job_.input, job_.source, row, column), job_.input.column_stride,
              address(job_.output, job_.target, row, column), job_.output.column_stride,
              at_most(job_.columns - column, kRun), scale_, amax_);
    }
  }

  void convert_tiles(int64_t begin, int64_t end) {
    const int64_t tiles_per_row = ceil_div(job_.columns, kTileColumns);
    for (int64_t tile = begin; tile < end; ++tile) {
      convert_tile(tile / tiles_per_row * kTileRows, tile % tiles_per_row * kTileColumns);
    }
  }

  void report(bool first) const {
    if (job_.amax) raise_to(job_.amax, largest_lane(amax_.result(job_.amax_of)));
    if (job_.scale_inv && first) *job_.scale_inv = 1.0f / scale_;
  }

 private:
  void convert_tile(int64_t top, int64_t left) {
    constexpr int kRowsAhead = 8;
    const int64_t rows = at_most(job_.rows - top, kTileRows);
    const int64_t columns = at_most(job_.columns - left, kTileColumns);
    ByteTile<kTileRows, kTileColumns> tile;
    for (int64_t row = 0; row < rows; ++row) {
      // The rows of a tile are too short for the hardware's prefetcher.
      if (row + kRowsAhead < rows) {
        prefetch(address(job_.input, job_.source, top + row + kRowsAhead, left),
                 columns * storage_bytes(job_.source));
        if (job_.output.data) {
          prefetch<true>(job_.output.at<uint8_t>(top + row + kRowsAhead, left), columns);
        }
      }
      kernel_(address(job_.input, job_.source, top + row, left), job_.input.column_stride,
              tile.bytes[row], 1, columns, scale_, amax_);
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
  Amax<Floats> amax_;
};

}  // namespace

void run(const Convert& job, Stream) {
  if (is_set(job.skip)) return;
  const bool tiled = job.transposed.data != nullptr;
  const int64_t pieces = tiled ? ceil_div(job.rows, Converter::kTileRows) *
                                     ceil_div(job.columns, Converter::kTileColumns)
                               : job.rows * ceil_div(job.columns, Converter::kRun);
  parallel_for(pieces, ceil_div(job.rows * job.columns, pieces), [&](int64_t begin, int64_t end) {
    Converter converter(job);
    tiled ? converter.convert_tiles(begin, end) : converter.convert_runs(begin, end);
    converter.report(begin == 0);
  });
}

}  // namespace te_overlay
