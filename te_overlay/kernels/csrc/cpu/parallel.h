// Work on torch's threads.
#pragma once

#include <cfenv>

#include "../kernels.h"

// Part of torch's stable C interface. Calling it spares us an OpenMP runtime of our own.
extern "C" int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain,
                                      void (*body)(int64_t, int64_t, void*), void* context);

namespace te_overlay {

// A thread must have about this many elements to be worth waking.
constexpr int64_t kElementsPerThread = 1 << 15;

// Calls body(begin, end) on parts of [0, count), whose items each cost `elements_per_item`.
template <class Body>
void parallel_for(int64_t count, int64_t elements_per_item, Body body) {
  const auto call = [](int64_t begin, int64_t end, void* context) {
    // The caller may have turned on flush-to-zero, which would change bytes.
    femode_t callers;
    fegetmode(&callers);
    fesetmode(FE_DFL_MODE);
    (*static_cast<Body*>(context))(begin, end);
    fesetmode(&callers);
  };
  torch_parallel_for(0, count, ceil_div(kElementsPerThread, elements_per_item), call, &body);
}

// A job in `count` pieces, of about `elements_each`. pieces(begin, end) works on some of them.
template <class Pieces>
void parallel_for(const Pieces& pieces) {
  parallel_for(pieces.count, pieces.elements_each, pieces);
}

// The same for several jobs, laid end to end, so that each thread gets as many elements.
template <class Pieces, class Job, class Part>
void parallel_for(const Job& common, const Parts<Part>& parts) {
  const auto work_between = [&](int64_t begin, int64_t end) {
    int64_t passed = 0;
    for (int i = 0; i < parts.count; ++i) {
      Job job = common;
      parts.at[i].narrow(job);
      const Pieces pieces{job};
      const auto piece_at = [&](int64_t element) {
        return at_most(ceil_div(at_least(element - passed, 0), pieces.elements_each), pieces.count);
      };
      if (piece_at(begin) < piece_at(end)) pieces(piece_at(begin), piece_at(end));
      passed += pieces.count * pieces.elements_each;
    }
    return passed;
  };
  parallel_for(work_between(0, 0), 1, work_between);
}

// Floats are compared as bit patterns, which puts a negative number below zero and NaN on top.
inline void raise_to(float* shared, int32_t bits) {
  auto* slot = reinterpret_cast<int32_t*>(shared);
  int32_t seen = __atomic_load_n(slot, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(slot, &seen, bits, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
}

}  // namespace te_overlay
