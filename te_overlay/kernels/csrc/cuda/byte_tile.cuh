// A block's 128 x 128 bytes, transposed in shared memory. Each thread brings 4 rows of 16.
#pragma once

#include "chunk.cuh"
#include "launch.cuh"

namespace te_overlay {

struct ByteTile {
  static constexpr int kSide = 128, kAcross = kSide / kChunk, kRowsPerThread = 4;

  __align__(16) uint32_t turned[kSide][kSide / 4];

  // Where this thread's bytes start.
  static __device__ __forceinline__ int row() { return threadIdx.x / kAcross * kRowsPerThread; }
  static __device__ __forceinline__ int column() { return threadIdx.x % kAcross * kChunk; }

  // Calls emit(column, row, the 16 bytes from there down). Every thread must call this.
  template <class Emit>
  __device__ __forceinline__ void transpose(const ByteChunk (&rows)[kRowsPerThread], Emit emit) {
    UNROLLED for (int word = 0; word < ByteChunk::kWords; ++word) {
      uint32_t square[4];
      UNROLLED for (int i = 0; i < 4; ++i) square[i] = rows[i].words[word];
      transpose_4x4(square);
      UNROLLED for (int i = 0; i < 4; ++i) word_at(column() + word * 4 + i, row() / 4) = square[i];
    }
    __syncthreads();
    for (int line = threadIdx.x / kAcross; line < kSide; line += kThreads / kAcross) {
      ByteChunk chunk;
      chunk.copy_in<uint4>(&word_at(line, column() / 4));
      emit(line, column(), chunk);
    }
    __syncthreads();
  }

 private:
  // The 16-byte pieces of a line are permuted, so that neither writers nor readers share a bank.
  __device__ __forceinline__ uint32_t& word_at(int line, int word) {
    return turned[line][word ^ (line / kChunk * 4)];
  }

  static __device__ __forceinline__ void transpose_4x4(uint32_t (&words)[4]) {
    const uint32_t low01 = __byte_perm(words[0], words[1], 0x5140);
    const uint32_t high01 = __byte_perm(words[0], words[1], 0x7362);
    const uint32_t low23 = __byte_perm(words[2], words[3], 0x5140);
    const uint32_t high23 = __byte_perm(words[2], words[3], 0x7362);
    words[0] = __byte_perm(low01, low23, 0x5410);
    words[1] = __byte_perm(low01, low23, 0x7632);
    words[2] = __byte_perm(high01, high23, 0x5410);
    words[3] = __byte_perm(high01, high23, 0x7632);
  }
};

}  // namespace te_overlay
