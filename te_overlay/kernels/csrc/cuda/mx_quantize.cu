// MX quantization. A thread holds 16 elements of a block, and its neighbours hold the rest.
#include "launch.cuh"
#include "packed_chunk.cuh"

namespace te_overlay {
namespace {

// Zero outside the input.
template <Format Source>
__device__ __forceinline__ Chunk<Storage<Source>> load(const Stack& input, int64_t batch,
                                                       int64_t row, int64_t column) {
  const bool inside = batch < input.batches && row < input.rows;
  return Chunk<Storage<Source>>::load(input.at<Storage<Source>>(batch, row, column),
                                      input.matrix.column_stride,
                                      inside ? input.columns - column : 0);
}

template <Format Source>
__device__ __forceinline__ Values widen(const Chunk<Storage<Source>>& chunk, const Stack& input,
                                        int64_t row, int64_t column) {
  Values values = decode_chunk<Source>(chunk);
  if (input.scale_inv) {
    const float unscale = *input.scale_inv;
    const int count = row < input.rows ? at_most(input.columns - column, kChunk) : 0;
    UNROLLED for (int i = 0; i < kChunk; ++i) values.at[i] *= i < count ? unscale : 1.0f;
  }
  return values;
}

// Every thread of a warp must call this, even those whose `row` does not exist.
__device__ __forceinline__ void quantize_chunk(Values values, const Quantize& job,
                                               const ScaleRule& rule, const Blocks& output,
                                               bool row_exists, int64_t row, int64_t position) {
  const int block_size = static_cast<int>(job.format.block);
  int32_t amax = 0;
  UNROLLED for (float value : values.at) amax = at_least(magnitude_bits(value), amax);
  amax = largest_among(amax, block_size / kChunk);

  const int64_t block = position >> (__ffs(block_size) - 1);
  if (!row_exists || block >= output.per_row) return;
  uint8_t& scale = output.scale(row, block);
  const int32_t code = job.scales_given ? scale : rule.code(amax);
  if (!job.scales_given && (position & (block_size - 1)) == 0) scale = code;
  if (!output.codes) return;

  const float factor = rule.factor(code);
  if (rule.divides()) {
    UNROLLED for (float& value : values.at) value /= factor;
  } else {
    UNROLLED for (float& value : values.at) value *= factor;
  }
  if (output.seed) {
    const Minifloat element = minifloat(job.format.element);
    const uint64_t seed = *output.seed;
    UNROLLED for (int i = 0; i < kChunk; ++i) {
      const uint32_t noise = noise_at(output.noise_position(row, position + i), seed);
      values.at[i] = round_stochastically(values.at[i], noise, element);
    }
  }
  with_element_format(job.format.element, [&](auto element) {
    constexpr Format kElement = decltype(element)::value;
    constexpr int kBits = minifloat(kElement).bits();
    store_packed<kBits>(output.codes_at(row, position, kBits), encode_chunk<kElement>(values));
  });
}

HOST_DEVICE int64_t chunks_per_row(const Quantize& job) {
  return job.along_rows.per_row * job.format.block / kChunk;
}

template <Format Source>
__global__ void __launch_bounds__(kThreads) quantize_rows(const __grid_constant__ Quantize job) {
  if (is_set(job.skip)) return;
  const ScaleRule rule(job.format);
  const Stack& input = job.input;
  const int64_t per_row = chunks_per_row(job), chunks = job.along_rows.rows * per_row;
  for (int64_t chunk = thread_in_grid(); chunk - threadIdx.x < chunks; chunk += threads_in_grid()) {
    const int64_t line = chunk / per_row, column = (chunk - line * per_row) * kChunk;
    const int64_t batch = input.batches == 1 ? 0 : line / input.rows;
    const int64_t row = line - batch * input.rows;
    const Values values =
        widen<Source>(load<Source>(input, batch, row, column), input, row, column);
    quantize_chunk(values, job, rule, job.along_rows, chunk < chunks, line, column);
  }
}

constexpr int kTileRows = 128, kTileColumns = 64;
constexpr int kAcross = kTileColumns / kChunk, kDown = kTileRows / kChunk;

// Groups of four floats are permuted, so that neither row writes nor column reads share a bank.
__device__ __forceinline__ int column_in_row(int row, int column) {
  return column ^ (row / kChunk * 4) ^ (row % 2 * 4) ^ (column / 32 * 8);
}

template <Format Source>
__global__ void __launch_bounds__(kThreads, 3)
    quantize_tiles(const __grid_constant__ Quantize job) {
  __shared__ __align__(16) float staged[kTileRows][kTileColumns];
  if (is_set(job.skip)) return;
  const ScaleRule rule(job.format);
  const Stack& input = job.input;
  const int64_t across = ceil_div(input.columns, kTileColumns);
  const int64_t down = ceil_div(input.rows, kTileRows);

  for (int64_t tile = blockIdx.x; tile < input.batches * down * across; tile += gridDim.x) {
    const int64_t batch = tile / across / down, top = tile / across % down * kTileRows;
    const int64_t left = tile % across * kTileColumns;
    const int column = threadIdx.x % kAcross * kChunk;

    // The next chunk is on its way while this one is worked on.
    auto next = load<Source>(input, batch, top + threadIdx.x / kAcross, left + column);
#pragma unroll 1
    for (int row = threadIdx.x / kAcross; row < kTileRows; row += kThreads / kAcross) {
      const auto current = next;
      const int following = row + kThreads / kAcross;
      if (following < kTileRows) next = load<Source>(input, batch, top + following, left + column);
      const Values values = widen<Source>(current, input, top + row, left + column);
      UNROLLED for (int i = 0; i < kChunk; i += 4) {
        *reinterpret_cast<float4*>(&staged[row][column_in_row(row, column + i)]) =
            make_float4(values.at[i], values.at[i + 1], values.at[i + 2], values.at[i + 3]);
      }
      if (job.along_rows.scales) {
        quantize_chunk(values, job, rule, job.along_rows, top + row < input.rows,
                       batch * input.rows + top + row, left + column);
      }
    }
    __syncthreads();

    const int first = threadIdx.x % kDown * kChunk;
#pragma unroll 1
    for (int line = threadIdx.x / kDown; line < kTileColumns; line += kThreads / kDown) {
      Values values;
      UNROLLED for (int i = 0; i < kChunk; ++i) {
        values.at[i] = staged[first + i][column_in_row(first + i, line)];
      }
      quantize_chunk(values, job, rule, job.along_columns, left + line < input.columns,
                     batch * input.columns + left + line, top + first);
    }
    __syncthreads();
  }
}

}  // namespace

void run(const Quantize& job, Stream stream) {
  with_tensor_format(job.input.format, [&](auto source) {
    constexpr Format kSource = decltype(source)::value;
    const Stack& input = job.input;
    Quantize tiled = job;
    // A block that is wider than a tile needs a pass of its own.
    if (job.along_rows.scales && (!job.along_columns.scales || job.format.block > kTileColumns)) {
      const int64_t chunks = job.along_rows.rows * chunks_per_row(job);
      // Where that still fills the GPU, a thread takes four chunks, to pay for its set-up.
      const int chunks_per_thread = chunks >= 1 << 20 ? 4 : 1;
      launch(quantize_rows<kSource>, ceil_div(chunks, chunks_per_thread * kThreads), job, stream);
      tiled.along_rows = {};
    }
    if (!job.along_columns.scales) return;
    const int64_t tiles = ceil_div(input.rows, kTileRows) * ceil_div(input.columns, kTileColumns);
    launch(quantize_tiles<kSource>, input.batches * tiles, tiled, stream);
  });
}

}  // namespace te_overlay
