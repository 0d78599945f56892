#include "launch.cuh"

namespace te_overlay {
namespace {

template <class Task>
struct Counted {
  Task task;
  int64_t count;
};

template <class Task>
__global__ void __launch_bounds__(kThreads) each(const __grid_constant__ Counted<Task> job) {
  for (int64_t index = thread_in_grid(); index < job.count; index += threads_in_grid()) {
    job.task(index);
  }
}

}  // namespace

template <class Task>
void run_each(const Task& task, int64_t count, Stream stream) {
  if (count > 0) launch(each<Task>, ceil_div(count, kThreads), Counted<Task>{task, count}, stream);
}

TE_OVERLAY_INSTANTIATE_TASKS

}  // namespace te_overlay
