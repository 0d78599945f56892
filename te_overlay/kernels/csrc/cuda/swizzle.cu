// Scale layouts. A block rearranges 128 x 128 scales in shared memory, so that both sides of the
// copy move 16 bytes a thread.
#include "chunk.cuh"
#include "shares.cuh"

namespace te_overlay {
namespace {

constexpr int kPanel = 128, kChunksPerPanel = kPanel * kPanel / kChunk;
constexpr int kChunksPerThread = kChunksPerPanel / kThreads;

template <Layout L, bool ByRows>
class PanelMover {
 public:
  static constexpr int kTileBytes = tile_of(L).bytes();
  // A gap after each tile spreads the tiles over the banks.
  static constexpr int kSharedBytes = kPanel * kPanel / kTileBytes * (kTileBytes + kChunk);

  __device__ PanelMover(const Swizzle& job, uint8_t* shared, int64_t top, int64_t left)
      : job_(job), shared_(shared), top_(top), left_(left) {}

  __device__ __forceinline__ void swizzle() const {
    ByteChunk chunks[kChunksPerThread];
    UNROLLED for (int i = 0; i < kChunksPerThread; ++i) {
      const Piece piece = plain_piece(i);
      chunks[i] = ByteChunk::load(piece.global, stride(), piece.length);
    }
    UNROLLED for (int i = 0; i < kChunksPerThread; ++i) {
      uint8_t* start = plain_piece(i).shared;
      UNROLLED for (int j = 0; j < kChunk; j += sizeof(Unit)) {
        *unit(start, j) = static_cast<Unit>(chunks[i].words[j / 4] >> (j % 4 * 8));
      }
    }
    __syncthreads();
    UNROLLED for (int i = 0; i < kChunksPerThread; ++i) {
      const Piece piece = swizzled_piece(i);
      chunks[i].template copy_in<uint4>(piece.shared);
      chunks[i].store(piece.global, 1, piece.length);
    }
  }

  __device__ __forceinline__ void unswizzle() const {
    UNROLLED for (int i = 0; i < kChunksPerThread; ++i) {
      const Piece piece = swizzled_piece(i);
      ByteChunk::load(piece.global, 1, piece.length).template copy_out<uint4>(piece.shared);
    }
    __syncthreads();
    UNROLLED for (int i = 0; i < kChunksPerThread; ++i) {
      const Piece piece = plain_piece(i);
      ByteChunk chunk = {};
      UNROLLED for (int j = 0; j < kChunk; j += sizeof(Unit)) chunk.set(j, *unit(piece.shared, j));
      chunk.store(piece.global, stride(), piece.length);
    }
  }

 private:
  // Neighbours in the plain matrix that stay neighbours.
  using Unit = std::conditional_t<L == Layout::kNvidia && ByRows, uint32_t, uint8_t>;

  struct Piece {
    uint8_t *global, *shared;
    int64_t length;
  };

  static __device__ __forceinline__ int with_gaps(int offset) {
    return offset + offset / kTileBytes * kChunk;
  }

  // The scale `step` places along the chunk that begins at `start`.
  static __device__ __forceinline__ Unit* unit(uint8_t* start, int step) {
    return reinterpret_cast<Unit*>(
        start + with_gaps(ByRows ? column_offset(L, step) : row_offset(L, step, kPanel)));
  }

  __device__ __forceinline__ int64_t stride() const {
    return ByRows ? job_.plain.column_stride : job_.plain.row_stride;
  }

  __device__ __forceinline__ Piece plain_piece(int i) const {
    const int start = (i * kThreads + threadIdx.x) * kChunk;
    const int row = ByRows ? start / kPanel : start % kPanel;
    const int column = ByRows ? start % kPanel : start / kPanel;
    const int64_t rows = job_.rows - top_ - row, columns = job_.columns - left_ - column;
    return {job_.plain.at<uint8_t>(top_ + row, left_ + column),
            shared_ + with_gaps(scale_offset(L, row, column, kPanel)),
            at_most(rows, columns) <= 0 ? 0 : (ByRows ? columns : rows)};
  }

  __device__ __forceinline__ Piece swizzled_piece(int i) const {
    constexpr Tile kTile = tile_of(L);
    const int start = (i * kThreads + threadIdx.x) * kChunk, tile = start / kTileBytes;
    const int64_t row = top_ + tile / (kPanel / kTile.columns) * kTile.rows;
    const int64_t column = left_ + tile % (kPanel / kTile.columns) * kTile.columns;
    const int64_t offset = scale_offset(L, row, column, round_up(job_.columns, kTile.columns));
    return {job_.swizzled + offset + start % kTileBytes, shared_ + with_gaps(start),
            row < job_.rows && column < job_.columns ? kChunk : 0};
  }

  const Swizzle& job_;
  uint8_t* const shared_;
  const int64_t top_, left_;
};

using Panels = Tiles<Swizzle, kPanel, kPanel>;

template <Layout L, bool ByRows>
__global__ void __launch_bounds__(kThreads) move_panels(const __grid_constant__ Panels panels) {
  using Mover = PanelMover<L, ByRows>;
  __shared__ __align__(16) uint8_t shared[Mover::kSharedBytes];
  panels.for_each([&](int64_t, int64_t top, int64_t left) {
    const Mover mover(panels.job, shared, top, left);
    panels.job.inverse ? mover.unswizzle() : mover.swizzle();
    __syncthreads();
  });
}

}  // namespace

void run(const Swizzle& job, Stream stream) {
  const Panels panels(job, 1, job.rows, job.columns);
  with_constant<Layout::kNvidia, Layout::kGfx950>(job.layout, [&](auto layout) {
    constexpr Layout L = decltype(layout)::value;
    launch(job.by_rows() ? move_panels<L, true> : move_panels<L, false>, panels, stream);
  });
}

}  // namespace te_overlay
