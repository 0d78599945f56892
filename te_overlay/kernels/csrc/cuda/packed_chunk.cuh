// A thread's sixteen codes, packed: 16, 12 or 8 bytes.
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

template <int Bits>
__device__ __forceinline__ ByteChunk load_packed(const uint8_t* from) {
  const auto packed = PackedChunk<Bits>::load(from, 1, kChunk);
  ByteChunk codes;
  UNROLLED for (int i = 0; i < ByteChunk::kWords; ++i) {
    const int bit = i * 4 * Bits;
    uint64_t placed = packed.words[bit / 32];
    if (bit % 32 + 4 * Bits > 32) placed |= uint64_t{packed.words[bit / 32 + 1]} << 32;
    codes.words[i] = unpack_four<Bits>(static_cast<uint32_t>(placed >> bit % 32));
  }
  return codes;
}

}  // namespace te_overlay
