// A thread's codes, packed.
#pragma once

#include "../packing.h"
#include "chunk.cuh"

namespace te_overlay {

template <int Bits>
using PackedChunk = Chunk<uint8_t, kChunk * Bits / 8>;

template <int Bits>
__device__ __forceinline__ void store_packed(uint8_t* to, const ByteChunk& codes) {
  PackedChunk<Bits> packed = {};
  UNROLLED for (int i = 0; i < ByteChunk::kWords; ++i) {
    const int bit = i * 4 * Bits;
    const uint64_t placed = uint64_t{pack_four<Bits>(codes.words[i])} << bit % 32;
    packed.words[bit / 32] |= static_cast<uint32_t>(placed);
    if (bit % 32 + 4 * Bits > 32) packed.words[bit / 32 + 1] |= static_cast<uint32_t>(placed >> 32);
  }
  packed.store(to, 1, kChunk);
}

// Four or eight codes, from a row that starts at a multiple of four bytes, or of eight for FP8.
template <int Bits, int Count>
struct PackedPiece {
  static constexpr int kBytes = Count * Bits / 8, kUnit = kBytes & -kBytes;
  using Unit = std::conditional_t<
      kUnit == 8, uint64_t,
      std::conditional_t<kUnit == 4, uint32_t, std::conditional_t<kUnit == 2, uint16_t, uint8_t>>>;

  Unit units[kBytes / kUnit];

  __device__ __forceinline__ void load(const uint8_t* from) {
    UNROLLED for (int i = 0; i < kBytes / kUnit; ++i) {
      units[i] = reinterpret_cast<const Unit*>(from)[i];
    }
  }

  __device__ __forceinline__ Chunk<uint8_t, Count> unpacked() const {
    uint64_t packed = 0;
    UNROLLED for (int i = 0; i < kBytes / kUnit; ++i) packed |= uint64_t{units[i]} << 8 * kUnit * i;
    Chunk<uint8_t, Count> codes;
    UNROLLED for (int i = 0; i < Count / 4; ++i) {
      codes.words[i] = unpack_four<Bits>(static_cast<uint32_t>(packed >> 4 * Bits * i));
    }
    return codes;
  }
};

}  // namespace te_overlay
