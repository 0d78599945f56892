// Starting kernels, and what the threads of a block do together.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../kernels.h"

namespace te_overlay {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

// Kernels stride over their work. This many blocks fill any GPU several times, and still leave
// quickly when the skip flag is set.
#ifndef TE_OVERLAY_MAX_BLOCKS
#define TE_OVERLAY_MAX_BLOCKS 8192
#endif

inline int grid_for(int64_t blocks) { return at_most(blocks, TE_OVERLAY_MAX_BLOCKS); }

template <class Job>
void launch(void (*kernel)(Job), int grid, const Job& job, Stream stream) {
  static_assert(sizeof(Job) <= 4096);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid);
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream);
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, job);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("te_overlay could not launch a CUDA kernel: ") +
                             cudaGetErrorString(error));
  }
}

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

__device__ __forceinline__ int64_t threads_in_grid() { return int64_t{gridDim.x} * kThreads; }

// The largest value of those that lie `stride` apart among each `lanes` neighbouring threads. Both
// are powers of two, up to a warp.
__device__ __forceinline__ int32_t largest_among(int32_t value, int lanes, int stride = 1) {
  for (int distance = stride; distance < lanes; distance *= 2) {
    value = at_least(__shfl_xor_sync(kWholeWarp, value, distance), value);
  }
  return value;
}

// Raises `*shared` to the block's largest bit pattern, with one atomic. Every thread must call it.
__device__ __forceinline__ void raise_to(float* shared, int32_t bits) {
  __shared__ int32_t of_warp[kThreads / kWarp];
  bits = largest_among(bits, kWarp);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = bits;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int32_t other : of_warp) bits = at_least(other, bits);
    // Most blocks have nothing to add, and atomics on one address wait for each other.
    int* slot = reinterpret_cast<int*>(shared);
    if (bits > *static_cast<volatile int*>(slot)) atomicMax(slot, bits);
  }
  __syncthreads();
}

}  // namespace te_overlay
