// For tests only: runs the CUDA kernels' own source on the host, to find indexing faults without a
// GPU. It is no GPU run. Each thread of a block is a fiber, which runs until it must wait.
// The number conversions are the host halves of NVIDIA's own headers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <ucontext.h>
#include <vector_functions.h>

#include <cfenv>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <mutex>

#undef __shared__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

#define TE_OVERLAY_MAX_BLOCKS 3  // So that small tensors, too, make the kernels stride.

inline uint3 threadIdx, blockIdx;
inline dim3 gridDim;

namespace host_grid {

constexpr unsigned kMaxThreads = 256;

struct Fiber {
  void* registers[5];
  bool finished;
  alignas(16) char stack[1 << 16];
};

inline Fiber fibers[kMaxThreads];
inline void* scheduler[5];
inline std::function<void()> body;
inline unsigned block_size;
inline uint64_t progress;

// swapcontext makes a system call each time, so it only starts the fibers.
[[gnu::noinline, gnu::no_sanitize_address]] inline void jump(void** to) {
  __builtin_longjmp(to, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] inline void switch_to(void** to, void** from) {
  if (!__builtin_setjmp(from)) jump(to);
}

inline void yield() { switch_to(scheduler, fibers[threadIdx.x].registers); }

inline void fiber_main() {
  for (;;) {
    yield();
    body();
    fibers[threadIdx.x].finished = true;
    ++progress;
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] inline void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

struct Barrier {
  unsigned arrived, round;

  void wait(unsigned count) {
    const unsigned mine = round;
    ++progress;
    if (++arrived == count) arrived = 0, ++round;
    do yield();
    while (__atomic_load_n(&round, __ATOMIC_RELAXED) == mine);
  }
};

inline void run_block() {
  // Both orders get their turn, so that a missing barrier shows whoever writes first.
  static bool backwards;
  backwards = !backwards;
  for (Fiber& fiber : fibers) fiber.finished = false;
  for (bool running = true; running;) {
    const uint64_t before = progress;
    running = false;
    for (unsigned i = 0; i < block_size; ++i) {
      threadIdx.x = backwards ? block_size - 1 - i : i;
      if (fibers[threadIdx.x].finished) continue;
      running = true;
      switch_to(fibers[threadIdx.x].registers, scheduler);
    }
    if (running && progress == before)
      fputs("not every thread reaches a barrier\n", stderr), abort();
  }
}

inline void run_grid(dim3 grid, dim3 block, std::function<void()> kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  for (threadIdx.x = 0; block_size == 0 && threadIdx.x < kMaxThreads; ++threadIdx.x) {
    start(fibers[threadIdx.x]);
  }
  body = kernel, gridDim = grid, block_size = block.x;
  std::fenv_t hosts;  // A GPU does not share the host's flush-to-zero mode.
  std::fegetenv(&hosts), std::fesetenv(FE_DFL_ENV);
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
  std::fesetenv(&hosts);
}

}  // namespace host_grid

inline void __syncthreads() {
  static host_grid::Barrier barrier;
  barrier.wait(host_grid::block_size);
}

inline int __shfl_xor_sync(unsigned, int value, int distance) {
  static host_grid::Barrier barriers[host_grid::kMaxThreads / 32];
  static int values[2][host_grid::kMaxThreads];
  const unsigned thread = threadIdx.x, half = barriers[thread / 32].round % 2;
  values[half][thread] = value;
  barriers[thread / 32].wait(32);
  return values[half][thread ^ distance];
}

inline void __syncwarp() { __shfl_xor_sync(0, 0, 0); }

inline int __ffs(int value) { return __builtin_ffs(value); }

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

inline void atomicMax(int* address, int value) { *address = *address > value ? *address : value; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

extern "C" {
[[gnu::visibility("default"), gnu::used]] inline int64_t host_grid_launches;  // Tests read it.
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job), Job job) {
  if (config->gridDim.x == 0 || config->blockDim.x > host_grid::kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  ++host_grid_launches;
  host_grid::run_grid(config->gridDim, config->blockDim, [&] { kernel(job); });
  return cudaSuccess;
}
