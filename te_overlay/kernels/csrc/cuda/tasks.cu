#include "any_block.cuh"
#include "launch.cuh"

namespace te_overlay {
namespace {

template <class Task>
struct Counted {
  Task task;
  int64_t count;
};

// Without a number of blocks, the compiler may spill to save a few registers.
template <class Task>
__global__ void __launch_bounds__(kThreads, 2) each(const __grid_constant__ Counted<Task> job) {
  for (int64_t index = thread_in_grid(); index < job.count; index += threads_in_grid()) {
    job.task(index);
  }
}

}  // namespace

template <class Task>
void run_each(const Task& task, int64_t count, Stream stream) {
  const int grid = grid_for(ceil_div(count, kThreads));
  if (grid > 0) launch(each<Task>, grid, Counted<Task>{task, count}, stream);
}

TE_OVERLAY_INSTANTIATE_TASKS

void run_any_block(const Quantize& job, Stream stream) {
  const Blocks& output = job.along_rows;
  const ChooseScalesTask choose{job.input, job.format, output, job.skip};
  run_each(choose, choose.count(), stream);
  const EncodeElementsTask encode{job.input, job.format, output, job.skip};
  run_each(encode, output.rows * encode.fours_per_row(), stream);
  if (output.has_float32_scales) {
    run_each(StoreScalesTask{job.format, output, job.skip}, choose.count(), stream);
  }
}

void run_any_block(const Dequantize& job, Stream stream) {
  const DecodeElementsTask task{job.input, job.format, job.target, job.output};
  run_each(task, job.input.rows * job.input.length, stream);
}

}  // namespace te_overlay
