// Work on torch's threads.
#pragma once

#include <cfenv>

#include "../portable.h"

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

// Floats are compared as bit patterns, which puts a negative number below zero and NaN on top.
inline void raise_to(float* shared, int32_t bits) {
  auto* slot = reinterpret_cast<int32_t*>(shared);
  int32_t seen = __atomic_load_n(slot, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(slot, &seen, bits, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
}

}  // namespace te_overlay
