// How the threads of a kernel share out a matrix: in spans of a row, or in tiles.
#pragma once

#include "launch.cuh"

// `python -m benchmarks.variants` times other values.
#ifndef TE_OVERLAY_LOADS
#define TE_OVERLAY_LOADS 4
#endif
#ifndef TE_OVERLAY_TEAM
#define TE_OVERLAY_TEAM 8
#endif

namespace te_overlay {

constexpr int kLoads = TE_OVERLAY_LOADS;  // What each thread has in flight.
constexpr int kTeam = TE_OVERLAY_TEAM;    // Eight accesses of 16 bytes fill a cache line.

// A team of threads takes a span of one row, in `Steps` steps of `Count` elements a thread.
template <class Job, int Count, int Steps>
struct Spans {
  static constexpr int kCount = Count, kSteps = Steps, kStep = kTeam * Count;

  Job job;
  Divisor per_row;
  int64_t count;

  Spans(const Job& job, int64_t rows, int64_t columns)
      : job(job), per_row(ceil_div(columns, Steps * kStep)), count(rows * per_row.value()) {}

  int64_t blocks() const { return ceil_div(count * kTeam, kThreads); }

  // Calls visit(row, column) with the thread's first element. A block's threads all make the same
  // number of calls, so either index may lie outside the matrix.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    constexpr int64_t kTeams = kThreads / kTeam;
    for (int64_t first = blockIdx.x * kTeams; first < count; first += gridDim.x * kTeams) {
      const int64_t span = first + threadIdx.x / kTeam, row = per_row.quotient(span);
      visit(row, (span - row * per_row.value()) * Steps * kStep + threadIdx.x % kTeam * Count);
    }
  }
};

// A stack of matrices, in tiles of `Rows` x `Columns`. A block takes one tile at a time.
template <class Job, int Rows, int Columns>
struct Tiles {
  Job job;
  Divisor down, across;
  int64_t count;

  Tiles(const Job& job, int64_t batches, int64_t rows, int64_t columns)
      : job(job),
        down(ceil_div(rows, Rows)),
        across(ceil_div(columns, Columns)),
        count(batches * down.value() * across.value()) {}

  int64_t blocks() const { return count; }

  // Calls visit(batch, top, left).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for (int64_t tile = blockIdx.x; tile < count; tile += gridDim.x) {
      const int64_t band = across.quotient(tile), batch = down.quotient(band);
      visit(batch, (band - batch * down.value()) * Rows, (tile - band * across.value()) * Columns);
    }
  }
};

template <class Shares>
void launch(void (*kernel)(Shares), const Shares& shares, Stream stream) {
  launch(kernel, shares.blocks(), shares, stream);
}

}  // namespace te_overlay
