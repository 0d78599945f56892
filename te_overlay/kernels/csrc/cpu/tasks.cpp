#include "../kernels.h"
#include "parallel.h"

namespace te_overlay {

template <class Task>
void run_each(const Task& task, int64_t count, Stream) {
  constexpr int64_t kElementsPerCall = 32;  // Scalar code, against the vectorised kernels.
  parallel_for(count, kElementsPerCall, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(index);
  });
}

TE_OVERLAY_INSTANTIATE_TASKS

}  // namespace te_overlay
