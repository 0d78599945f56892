// Casts with one scale per tensor: to FP8, back, and transposed.
#include "byte_tile.cuh"
#include "shares.cuh"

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

  template <int Count, int Loads>
  __device__ __forceinline__ void load(Chunk<In, Count> (&chunks)[Loads], int step, int64_t row,
                                       int64_t column) const {
    Chunk<In, Count>::load(chunks, step, job_.input.at<const In>(row, column),
                           job_.input.column_stride, length(row, column));
  }

  // Converts a chunk, and stores it if there is a row-wise output.
  template <int Count>
  __device__ __forceinline__ Chunk<Out, Count> convert(const Chunk<In, Count>& in, int64_t row,
                                                       int64_t column) {
    Chunk<Out, Count> out = {};
    if constexpr (Source == Format::kNone) {
      out = in;
    } else {
      auto values = decode_chunk<Source>(in);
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

  __device__ __forceinline__ void report(const Crew& crew) const {
    if (job_.amax) raise_to(job_.amax, amax_.result(job_.amax_of));
    if (job_.scale_inv && crew.rank() == 0 && threadIdx.x == 0) *job_.scale_inv = 1.0f / scale_;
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
using Rows = Spans<Convert, kPerAccess<Storage<Source>, Storage<Target>>, kLoads>;

template <Format Source, Format Target, class Work>
__global__ void __launch_bounds__(kThreads) convert_rows(const __grid_constant__ Work work) {
  using Spans = Rows<Source, Target>;
  const Spans& spans = work.of_this_block();
  if (is_set(spans.job.skip)) return;
  Converter<Source, Target> converter(spans.job);
  spans.for_each([&](int64_t row, int64_t column) {
    Chunk<Storage<Source>, Spans::kCount> in[kLoads];
    converter.load(in, Spans::kStep, row, column);
    UNROLLED for (int i = 0; i < kLoads; ++i) {
      converter.convert(in[i], row, column + i * Spans::kStep);
    }
  });
  converter.report(spans.crew);
}

using Squares = Tiles<Convert, ByteTile::kSide, ByteTile::kSide>;

template <Format Source, Format Target, class Work>
__global__ void __launch_bounds__(kThreads) convert_tiles(const __grid_constant__ Work work) {
  constexpr int kRows = ByteTile::kRowsPerThread;
  __shared__ ByteTile tile;
  const Squares& tiles = work.of_this_block();
  const Convert& job = tiles.job;
  if (is_set(job.skip)) return;
  Converter<Source, Target> converter(job);
  tiles.for_each([&](int64_t, int64_t top, int64_t left) {
    const int64_t row = top + ByteTile::row(), column = left + ByteTile::column();
    Chunk<Storage<Source>> in[kRows][1];
    ByteChunk codes[kRows];
    UNROLLED for (int i = 0; i < kRows; ++i) converter.load(in[i], 0, row + i, column);
    UNROLLED for (int i = 0; i < kRows; ++i) codes[i] =
        converter.convert(in[i][0], row + i, column);
    tile.transpose(codes, [&](int line, int start, const ByteChunk& chunk) {
      chunk.store(job.transposed.at<uint8_t>(left + line, top + start),
                  job.transposed.column_stride,
                  left + line < job.columns ? job.rows - top - start : 0);
    });
  });
  converter.report(tiles.crew);
}

template <Format Source, Format Target, class... AnyParts>
void launch_convert(const Convert& job, Stream stream, const AnyParts&... parts) {
  if constexpr (Source == Format::kNone || is_fp8(Target)) {
    if (job.transposed.data) {
      auto tiles = work_of(Squares(job, 1, job.rows, job.columns), parts...);
      return launch(convert_tiles<Source, Target, decltype(tiles)>, tiles, stream);
    }
  }
  auto spans = work_of(Rows<Source, Target>(job, job.rows, job.columns), parts...);
  launch(convert_rows<Source, Target, decltype(spans)>, spans, stream);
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

void run(const Convert& common, const Parts<ConvertPart>& parts, Stream stream) {
  with_wide_format(common.source, [&](auto source) {
    with_constant<Format::kNone, Format::kE4M3, Format::kE5M2>(common.target, [&](auto target) {
      launch_convert<decltype(source)::value, decltype(target)::value>(common, stream, parts);
    });
  });
}

}  // namespace te_overlay
