// MX quantization. A thread holds 16 elements of a block, and its neighbours hold the rest.
#include "byte_tile.cuh"
#include "packed_chunk.cuh"
#include "shares.cuh"

namespace te_overlay {
namespace {

// Zero outside the input.
template <class T, int Loads>
__device__ __forceinline__ void load(Chunk<T> (&chunks)[Loads], int step, const Stack& input,
                                     int64_t batch, int64_t row, int64_t column) {
  const bool inside = batch < input.batches && row < input.rows;
  Chunk<T>::load(chunks, step, input.at<T>(batch, row, column), input.matrix.column_stride,
                 inside ? input.columns - column : 0);
}

template <class T>
__device__ __forceinline__ void load(Chunk<T>& chunk, const Stack& input, int64_t batch,
                                     int64_t row, int64_t column) {
  Chunk<T> one[1];
  load(one, 0, input, batch, row, column);
  chunk = one[0];
}

template <Format Source>
__device__ __forceinline__ Values<> widen(const Chunk<Storage<Source>>& chunk, const Stack& input,
                                          int64_t row, int64_t column) {
  Values<> values = decode_chunk<Source>(chunk);
  if (input.scale_inv) {
    const float unscale = *input.scale_inv;
    const int count = row < input.rows ? at_most(input.columns - column, kChunk) : 0;
    UNROLLED for (int i = 0; i < kChunk; ++i) values.at[i] *= i < count ? unscale : 1.0f;
  }
  return values;
}

__device__ __forceinline__ int32_t largest_magnitude(const Values<>& values, int32_t amax = 0) {
  UNROLLED for (float value : values.at) amax = at_least(magnitude_bits(value), amax);
  return amax;
}

// Turns values into an output's codes and scales.
class Encoder {
 public:
  __device__ explicit Encoder(const BlockFormat& format)
      : rule_(format), element_(format.element), block_(static_cast<int>(format.block)) {}

  __device__ __forceinline__ int chunks_per_block() const { return block_ / kChunk; }
  __device__ __forceinline__ int32_t code(int32_t amax) const { return rule_.code(amax); }

  // Value i has the noise position first + i * step.
  __device__ __forceinline__ ByteChunk encode(Values<> values, int32_t code, const uint64_t* seed,
                                              uint32_t first, uint32_t step) const {
    const float factor = rule_.factor(code);
    if (rule_.divides()) {
      UNROLLED for (float& value : values.at) value /= factor;
    } else {
      UNROLLED for (float& value : values.at) value *= factor;
    }
    if (seed) {
      const Minifloat element = minifloat(element_);
      const uint64_t bits = *seed;
      UNROLLED for (int i = 0; i < kChunk; ++i) {
        values.at[i] =
            round_stochastically(values.at[i], noise_at(first + i * step, bits), element);
      }
    }
    ByteChunk codes;
    with_element_format(
        element_, [&](auto element) { codes = encode_chunk<decltype(element)::value>(values); });
    return codes;
  }

  // Stores nothing past the row's end.
  __device__ __forceinline__ void store(const ByteChunk& codes, int32_t code, const Blocks& output,
                                        int64_t row, int64_t position) const {
    if (position >= output.stored_length) return;
    const int64_t block = position >> (__ffs(block_) - 1);
    if ((position & (block_ - 1)) == 0 && output.writes_scales(row)) {
      output.set_scale(output.scale_index(row, block), rule_.stored(code));
    }
    with_constant<8, 6, 4>(minifloat(element_).bits(), [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      store_packed<kBits>(output.codes_at(row, position, kBits), codes);
    });
  }

  // For blocks of one row. Every thread of a warp must call this, even if its `row` does not exist.
  __device__ __forceinline__ void quantize(const Values<>& values, const Blocks& output,
                                           bool row_exists, int64_t row, int64_t position) const {
    const int32_t chosen = code(largest_among(largest_magnitude(values), chunks_per_block()));
    if (!row_exists) return;
    const uint32_t first = output.noise_position(row, position);
    store(encode(values, chosen, output.seed, first, 1), chosen, output, row, position);
  }

 private:
  const ScaleRule rule_;
  const Format element_;
  const int block_;
};

struct RowJob : Quantize {
  Divisor matrix_rows;
};

// A chunk of a 16-bit type already takes two loads.
using Rows = Spans<RowJob, kChunk, (kLoads + 1) / 2>;

template <Format Source, class Work>
__global__ void __launch_bounds__(kThreads) quantize_rows(const __grid_constant__ Work work) {
  const Rows& spans = work.of_this_block();
  const RowJob& job = spans.job;
  if (is_set(job.skip)) return;
  const Encoder encoder(job.format);
  spans.for_each([&](int64_t line, int64_t column) {
    const int64_t batch = job.matrix_rows.quotient(line), row = line - batch * job.input.rows;
    Chunk<Storage<Source>> chunks[Rows::kSteps];
    load(chunks, Rows::kStep, job.input, batch, row, column);
    ROLLED for (int i = 0; i < Rows::kSteps; ++i, column += Rows::kStep) {
      encoder.quantize(widen<Source>(take_first(chunks), job.input, row, column), job.along_rows,
                       line < job.along_rows.rows, line, column);
    }
  });
}

constexpr int kTileRows = 128, kTileColumns = 64;
constexpr int kAcross = kTileColumns / kChunk, kDown = kTileRows / kChunk;

using Strips = Tiles<Quantize, kTileRows, kTileColumns>;

// Groups of four floats are permuted, so that neither row writes nor column reads share a bank.
__device__ __forceinline__ int column_in_row(int row, int column) {
  return column ^ (row / kChunk * 4) ^ (row % 2 * 4) ^ (column / 32 * 8);
}

template <Format Source, class Work>
__global__ void __launch_bounds__(kThreads, Source == Format::kFloat32 ? 2 : 3)
    quantize_tiles(const __grid_constant__ Work work) {
  constexpr int kRowsPerStep = kThreads / kAcross, kSteps = kTileRows / kRowsPerStep;
  __shared__ __align__(16) float staged[kTileRows][kTileColumns];
  const Strips& tiles = work.of_this_block();
  const Quantize& job = tiles.job;
  if (is_set(job.skip)) return;
  const Encoder encoder(job.format);
  const Stack& input = job.input;
  tiles.for_each([&](int64_t batch, int64_t top, int64_t left) {
    const int column = threadIdx.x % kAcross * kChunk;
    Chunk<Storage<Source>> chunks[kSteps];
    UNROLLED for (int i = 0; i < kSteps; ++i) {
      load(chunks[i], input, batch, top + threadIdx.x / kAcross + i * kRowsPerStep, left + column);
    }
    ROLLED for (int row = threadIdx.x / kAcross; row < kTileRows; row += kRowsPerStep) {
      const Values<> values = widen<Source>(take_first(chunks), input, top + row, left + column);
      UNROLLED for (int i = 0; i < kChunk; i += 4) {
        *reinterpret_cast<float4*>(&staged[row][column_in_row(row, column + i)]) =
            make_float4(values.at[i], values.at[i + 1], values.at[i + 2], values.at[i + 3]);
      }
      if (job.along_rows.scales) {
        encoder.quantize(values, job.along_rows, top + row < input.rows,
                         batch * input.rows + top + row, left + column);
      }
    }
    __syncthreads();

    const int first = threadIdx.x % kDown * kChunk;
    ROLLED for (int line = threadIdx.x / kDown; line < kTileColumns; line += kThreads / kDown) {
      Values<> values;
      UNROLLED for (int i = 0; i < kChunk; ++i) {
        values.at[i] = staged[first + i][column_in_row(first + i, line)];
      }
      encoder.quantize(values, job.along_columns, left + line < input.columns,
                       batch * input.columns + left + line, top + first);
    }
    __syncthreads();
  });
}

using Squares = Tiles<Quantize, ByteTile::kSide, ByteTile::kSide>;

// The input stays in registers between measuring and encoding, so it is read once.
template <Format Source>
__global__ void __launch_bounds__(kThreads)
    quantize_squares(const __grid_constant__ Squares tiles) {
  constexpr int kRows = ByteTile::kRowsPerThread, kCells = ByteTile::kAcross;
  __shared__ ByteTile tile;
  __shared__ int32_t amaxes[kCells][kCells];  // Of cells of 16 x 16. A warp holds a row of them.
  const Quantize& job = tiles.job;
  if (is_set(job.skip)) return;
  const Encoder encoder(job.format);
  const Stack& input = job.input;
  const Blocks &by_rows = job.along_rows, &by_columns = job.along_columns;
  const auto code_at = [&](int row, int column) {
    const int cells = encoder.chunks_per_block(), first = row / kChunk & -cells;
    int32_t amax = 0;
    for (int i = 0; i < cells; ++i) amax = at_least(amaxes[first + i][column / kChunk], amax);
    return encoder.code(amax);
  };

  tiles.for_each([&](int64_t batch, int64_t top, int64_t left) {
    const int64_t row = top + ByteTile::row(), column = left + ByteTile::column();
    Chunk<Storage<Source>> chunks[kRows];
    UNROLLED for (int i = 0; i < kRows; ++i) load(chunks[i], input, batch, row + i, column);
    int32_t amax = 0;
    UNROLLED for (int i = 0; i < kRows; ++i) {
      amax = largest_magnitude(widen<Source>(chunks[i], input, row + i, column), amax);
    }
    amax = largest_among(largest_among(amax, encoder.chunks_per_block()), kWarp, kCells);
    if (threadIdx.x % kWarp < kCells) amaxes[threadIdx.x / kWarp][threadIdx.x % kCells] = amax;
    __syncthreads();

    const int32_t code = code_at(ByteTile::row(), ByteTile::column());
    ByteChunk codes[kRows] = {};
    // Both outputs have the same codes, unless each rounds with noise of its own.
    const int passes = by_rows.scales && by_columns.seed ? 2 : 1;
    ROLLED for (int i = 0; i < passes * kRows; ++i) {
      const bool for_rows = by_rows.scales && i < kRows;
      const int64_t at = row + i % kRows, line = batch * input.rows + at;
      const uint32_t first = for_rows
                                 ? by_rows.noise_position(line, column)
                                 : by_columns.noise_position(batch * input.columns + column, at);
      codes[0] = encoder.encode(widen<Source>(take_first(chunks), input, at, column), code,
                                for_rows ? by_rows.seed : by_columns.seed, first,
                                for_rows ? 1 : by_columns.length);
      const ByteChunk encoded = take_first(codes);
      if (for_rows && at < input.rows) encoder.store(encoded, code, by_rows, line, column);
    }
    if (!by_columns.scales) return __syncthreads();
    tile.transpose(codes, [&](int line, int start, const ByteChunk& chunk) {
      if (left + line >= input.columns) return;
      encoder.store(chunk, code_at(start, line), by_columns, batch * input.columns + left + line,
                    top + start);
    });
  });
}

// For blocks of one row.
template <Format Source, class... AnyGroups>
void launch_quantize(Quantize job, Stream stream, const AnyGroups&... groups) {
  const Stack& input = job.input;
  // A block that is wider than a tile needs a pass of its own.
  if (job.along_rows.scales && (!job.along_columns.scales || job.format.block > kTileColumns)) {
    const RowJob rows{job, Divisor(input.rows)};
    auto spans = work_of(Rows(rows, job.along_rows.rows, input.columns), groups...);
    launch(quantize_rows<Source, decltype(spans)>, spans, stream);
    job.along_rows = {};
  }
  if (!job.along_columns.scales) return;
  auto strips = work_of(Strips(job, input.batches, input.rows, input.columns), groups...);
  launch(quantize_tiles<Source, decltype(strips)>, strips, stream);
}

}  // namespace

void run(const Quantize& job, Stream stream) {
  const Stack& input = job.input;
  with_tensor_format(input.format, [&](auto source) {
    constexpr Format kSource = decltype(source)::value;
    if (job.format.height == 1) return launch_quantize<kSource>(job, stream);
    launch(quantize_squares<kSource>, Squares(job, input.batches, input.rows, input.columns),
           stream);
  });
}

void run(const Quantize& common, const Parts<RowGroup>& groups, Stream stream) {
  with_wide_format(common.input.format, [&](auto source) {
    launch_quantize<decltype(source)::value>(common, stream, groups);
  });
}

}  // namespace te_overlay
