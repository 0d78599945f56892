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

// The blocks of a grid that work on one job.
struct Crew {
  unsigned first, size;

  __device__ __forceinline__ int64_t rank() const { return blockIdx.x - first; }
};

// A team of threads takes a span of one row, in `Steps` steps of `Count` elements a thread.
template <class Job, int Count, int Steps>
struct Spans {
  static constexpr int kCount = Count, kSteps = Steps, kStep = kTeam * Count;

  Job job;
  Divisor per_row;
  int64_t count;
  Crew crew = {};

  Spans(const Job& job, int64_t rows, int64_t columns)
      : job(job), per_row(ceil_div(columns, Steps * kStep)), count(rows * per_row.value()) {}

  HOST_DEVICE void narrow_to(int64_t rows, int64_t columns) {
    count = (rows - 1) * per_row.value() + ceil_div(columns, Steps * kStep);
  }

  int64_t blocks() const { return ceil_div(count * kTeam, kThreads); }
  __device__ __forceinline__ const Spans& of_this_block() const { return *this; }

  // Calls visit(row, column) with the thread's first element. A block's threads all make the same
  // number of calls, so either index may lie outside the matrix.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    constexpr int64_t kTeams = kThreads / kTeam;
    for (int64_t first = crew.rank() * kTeams; first < count; first += crew.size * kTeams) {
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
  Crew crew = {};

  Tiles(const Job& job, int64_t batches, int64_t rows, int64_t columns)
      : job(job),
        down(ceil_div(rows, Rows)),
        across(ceil_div(columns, Columns)),
        count(batches * down.value() * across.value()) {}

  HOST_DEVICE void narrow_to(int64_t rows, int64_t columns) {
    count = (ceil_div(rows, Rows) - 1) * across.value() + ceil_div(columns, Columns);
  }

  int64_t blocks() const { return count; }
  __device__ __forceinline__ const Tiles& of_this_block() const { return *this; }

  // Calls visit(batch, top, left). In a narrowed job, `left` may lie outside the matrix.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for (int64_t tile = crew.rank(); tile < count; tile += crew.size) {
      const int64_t band = across.quotient(tile), batch = down.quotient(band);
      visit(batch, (band - batch * down.value()) * Rows, (tile - band * across.value()) * Columns);
    }
  }
};

// One launch for several jobs. Each has a crew in proportion to its size.
template <class Shares, class Part>
class Together {
 public:
  Together(const Shares& common, const Parts<Part>& parts) : common_(common), parts_(parts) {
    int64_t total = 0;
    for (int i = 0; i < parts.count; ++i) total += part(i).blocks();
    const int64_t rounds = ceil_div(total, grid_for(total));
    for (int i = 0; i < Parts<Part>::kMost; ++i) {
      starts_[i + 1] = starts_[i] + (i < parts.count ? ceil_div(part(i).blocks(), rounds) : 0);
    }
  }

  int grid() const { return starts_[parts_.count]; }

  __device__ __forceinline__ Shares of_this_block() const {
    int index = 0;
    for (int step = Parts<Part>::kMost / 2; step > 0; step /= 2) {
      if (starts_[index + step] <= blockIdx.x) index += step;
    }
    Shares own = part(index);
    own.crew = {starts_[index], starts_[index + 1] - starts_[index]};
    return own;
  }

 private:
  HOST_DEVICE Shares part(int index) const {
    Shares own = common_;
    const Part& part = parts_.at[index];
    part.narrow(own.job);
    own.narrow_to(part.rows, part.columns);
    return own;
  }

  Shares common_;
  Parts<Part> parts_;
  unsigned starts_[Parts<Part>::kMost + 1] = {};
};

template <class Shares>
void launch(void (*kernel)(Shares), Shares shares, Stream stream) {
  shares.crew.size = grid_for(shares.blocks());
  launch(kernel, shares.crew.size, shares, stream);
}

template <class Shares, class Part>
void launch(void (*kernel)(Together<Shares, Part>), Together<Shares, Part> work, Stream stream) {
  launch(kernel, work.grid(), work, stream);
}

// What a kernel is given: `shares` alone, or with parts.
template <class Shares>
Shares work_of(const Shares& shares) {
  return shares;
}

template <class Shares, class Part>
Together<Shares, Part> work_of(const Shares& shares, const Parts<Part>& parts) {
  return {shares, parts};
}

}  // namespace te_overlay
