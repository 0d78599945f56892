// Casts with one scale per tensor: to FP8, back, and transposed.
#include "chunk.cuh"
#include "launch.cuh"

namespace te_overlay {
namespace {

// One thread's share of a conversion. Source kNone copies bytes.
template <Format Source, Format Target>
class Converter {
 public:
  using In = Storage<Source>;
  using Out = Storage<Target>;

  __device__ explicit Converter(const Convert& job)
      : job_(job), scale_(job.scale ? *job.scale : 1.0f) {}

  __device__ __forceinline__ Chunk<In> load(int64_t row, int64_t column) const {
    return Chunk<In>::load(job_.input.at<const In>(row, column), job_.input.column_stride,
                           length(row, column));
  }

  // Converts a chunk, and stores it if there is a row-wise output.
  __device__ __forceinline__ Chunk<Out> convert(const Chunk<In>& in, int64_t row, int64_t column) {
    Chunk<Out> out = {};
    if constexpr (Source == Format::kNone) {
      out = in;
    } else {
      Values values = decode_chunk<Source>(in);
      UNROLLED for (float& value : values.at) {
        const bool finite_only = Target == Format::kNone && job_.amax_of == AmaxOf::kFiniteNumbers;
        amax_.add(finite_only ? finite_or_zero(value) : value);
        value *= scale_;
      }
      if constexpr (Target == Format::kNone) {
        return out;
      } else {
        out = encode_chunk<Target>(values);
      }
    }
    if (job_.output.data) {
      out.store(job_.output.at<Out>(row, column), job_.output.column_stride, length(row, column));
    }
    return out;
  }

  __device__ __forceinline__ void report() const {
    if (job_.amax) raise_to(job_.amax, amax_.result(job_.amax_of));
    if (job_.scale_inv && thread_in_grid() == 0) *job_.scale_inv = 1.0f / scale_;
  }

 private:
  __device__ __forceinline__ int64_t length(int64_t row, int64_t column) const {
    return row < job_.rows ? job_.columns - column : 0;
  }

  const Convert& job_;
  const float scale_;
  Amax<float> amax_;
};

template <Format Source, Format Target>
__global__ void __launch_bounds__(kThreads) convert_rows(const __grid_constant__ Convert job) {
  if (is_set(job.skip)) return;
  Converter<Source, Target> converter(job);
  const int64_t per_row = ceil_div(job.columns, kChunk);
  for (int64_t chunk = thread_in_grid(); chunk < job.rows * per_row; chunk += threads_in_grid()) {
    // Contiguous tensors come as one row, and skip the slow 64-bit division.
    const int64_t row = job.rows == 1 ? 0 : chunk / per_row;
    const int64_t column = (chunk - row * per_row) * kChunk;
    converter.convert(converter.load(row, column), row, column);
  }
  converter.report();
}

// A block takes 128 x 128 elements, and a thread 4 rows of 16.
constexpr int kTile = 128, kChunksPerLine = kTile / kChunk, kRowsPerThread = 4;

__device__ __forceinline__ void transpose_4x4(uint32_t (&words)[4]) {
  const uint32_t low01 = __byte_perm(words[0], words[1], 0x5140);
  const uint32_t high01 = __byte_perm(words[0], words[1], 0x7362);
  const uint32_t low23 = __byte_perm(words[2], words[3], 0x5140);
  const uint32_t high23 = __byte_perm(words[2], words[3], 0x7362);
  words[0] = __byte_perm(low01, low23, 0x5410);
  words[1] = __byte_perm(low01, low23, 0x7632);
  words[2] = __byte_perm(high01, high23, 0x5410);
  words[3] = __byte_perm(high01, high23, 0x7632);
}

// The 16-byte pieces of a line are permuted, so that neither writers nor readers share a bank.
__device__ __forceinline__ int word_in_line(int line, int word) {
  return word ^ (line / kChunk * 4);
}

template <Format Source, Format Target>
__global__ void __launch_bounds__(kThreads) convert_tiles(const __grid_constant__ Convert job) {
  __shared__ __align__(16) uint32_t turned[kTile][kTile / 4];
  if (is_set(job.skip)) return;
  Converter<Source, Target> converter(job);
  const int across = threadIdx.x % kChunksPerLine, down = threadIdx.x / kChunksPerLine;
  const int64_t per_row = ceil_div(job.columns, kTile), tiles = per_row * ceil_div(job.rows, kTile);

  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t top = tile / per_row * kTile, left = tile % per_row * kTile;
    const int64_t row = top + down * kRowsPerThread, column = left + across * kChunk;

    Chunk<Storage<Source>> in[kRowsPerThread];
    ByteChunk codes[kRowsPerThread];
    UNROLLED for (int i = 0; i < kRowsPerThread; ++i) in[i] = converter.load(row + i, column);
    UNROLLED for (int i = 0; i < kRowsPerThread; ++i) {
      codes[i] = converter.convert(in[i], row + i, column);
    }

    UNROLLED for (int word = 0; word < ByteChunk::kWords; ++word) {
      uint32_t square[4];
      UNROLLED for (int i = 0; i < 4; ++i) square[i] = codes[i].words[word];
      transpose_4x4(square);
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int line = across * kChunk + word * 4 + i;
        turned[line][word_in_line(line, down)] = square[i];
      }
    }
    __syncthreads();

    for (int line = down; line < kTile && left + line < job.columns;
         line += kThreads / kChunksPerLine) {
      ByteChunk chunk;
      chunk.copy_in<uint4>(&turned[line][word_in_line(line, across * 4)]);
      const int64_t start = top + across * kChunk;
      chunk.store(job.transposed.at<uint8_t>(left + line, start), job.transposed.column_stride,
                  job.rows - start);
    }
    __syncthreads();
  }
  converter.report();
}

template <Format Source, Format Target>
void launch_convert(const Convert& job, Stream stream) {
  if constexpr (Source == Format::kNone || is_fp8(Target)) {
    if (job.transposed.data) {
      const int64_t tiles = ceil_div(job.rows, kTile) * ceil_div(job.columns, kTile);
      return launch(convert_tiles<Source, Target>, tiles, job, stream);
    }
  }
  const int64_t chunks = job.rows * ceil_div(job.columns, kChunk);
  launch(convert_rows<Source, Target>, ceil_div(chunks, kThreads), job, stream);
}

}  // namespace

void run(const Convert& job, Stream stream) {
  if (job.copies) return launch_convert<Format::kNone, Format::kNone>(job, stream);
  with_tensor_format(job.source, [&](auto source) {
    constexpr Format kSource = decltype(source)::value;
    if (job.target == Format::kNone) return launch_convert<kSource, Format::kNone>(job, stream);
    with_tensor_format(job.target, [&](auto target) {
      launch_convert<kSource, decltype(target)::value>(job, stream);
    });
  });
}

}  // namespace te_overlay
