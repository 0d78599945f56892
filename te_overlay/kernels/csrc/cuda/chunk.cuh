// A few elements in one thread's registers. Indices are all constants, or they would spill.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include "../codec.h"

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

namespace te_overlay {

constexpr int kChunk = 16;

// The elements that fill 16 bytes of the wider type. With more, each store would half-fill sectors.
template <class In, class Out>
constexpr int kPerAccess = 16 / (sizeof(In) > sizeof(Out) ? sizeof(In) : sizeof(Out));

__device__ __forceinline__ bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// `Count` elements of the unsigned type T, as they lie in memory.
template <class T, int Count = kChunk>
struct Chunk {
  static constexpr int kPerWord = 4 / sizeof(T), kWords = Count / kPerWord;
  uint32_t words[kWords];

  __device__ __forceinline__ T get(int i) const {
    return static_cast<T>(words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T)));
  }

  // The element must still be zero.
  __device__ __forceinline__ void set(int i, uint32_t value) {
    words[i / kPerWord] |= value << (i % kPerWord * 8 * sizeof(T));
  }

  // Reads the first `count` elements, with the widest loads allowed. The others are zero.
  static __device__ __forceinline__ Chunk load(const T* from, int64_t stride, int64_t count) {
    Chunk chunk = {};
    const bool whole = stride == 1 && count >= Count;
    if (whole && kWords % 4 == 0 && is_aligned(from, 16)) {
      chunk.template copy_in<uint4>(from);
    } else if (whole && kWords == 2 && is_aligned(from, 8)) {
      chunk.template copy_in<uint2>(from);
    } else if (whole && is_aligned(from, 4)) {
      chunk.template copy_in<uint32_t>(from);
    } else {
      UNROLLED for (int i = 0; i < Count; ++i) {
        if (i < count) chunk.set(i, from[i * stride]);
      }
    }
    return chunk;
  }

  // Chunks that are `step` elements apart. In the usual case, all their loads are in flight at
  // once.
  template <int Loads>
  static __device__ __forceinline__ void load(Chunk (&chunks)[Loads], int step, const T* from,
                                              int64_t stride, int64_t count) {
    using Access =
        std::conditional_t<kWords == 1, uint32_t, std::conditional_t<kWords == 2, uint2, uint4>>;
    if (stride == 1 && count >= (Loads - 1) * step + Count && is_aligned(from, sizeof(Access))) {
      UNROLLED for (int i = 0; i < Loads; ++i) chunks[i].template copy_in<Access>(from + i * step);
    } else {
      UNROLLED for (int i = 0; i < Loads; ++i) {
        chunks[i] = load(from + i * step * stride, stride, count - i * step);
      }
    }
  }

  // To global memory.
  __device__ __forceinline__ void store(T* to, int64_t stride, int64_t count) const {
    const bool whole = stride == 1 && count >= Count;
    if (whole && kWords % 4 == 0 && is_aligned(to, 16)) {
      // The compiler would merge plain stores with the narrower ones below, and keep those.
      UNROLLED for (int i = 0; i < kWords / 4; ++i) {
        const uint32_t* four = &words[4 * i];
        __stwb(reinterpret_cast<uint4*>(to) + i, uint4{four[0], four[1], four[2], four[3]});
      }
    } else if (whole && kWords == 2 && is_aligned(to, 8)) {
      __stwb(reinterpret_cast<uint2*>(to), uint2{words[0], words[kWords - 1]});
    } else if (whole && is_aligned(to, 4)) {
      copy_out<uint32_t>(to);
    } else {
      UNROLLED for (int i = 0; i < Count; ++i) {
        if (i < count) to[i * stride] = get(i);
      }
    }
  }

  // Both need an address that is aligned to Access.
  template <class Access>
  __device__ __forceinline__ void copy_in(const void* from) {
    constexpr int kStep = sizeof(Access) / 4;
    UNROLLED for (int i = 0; i < kWords / kStep; ++i) {
      const Access piece = static_cast<const Access*>(from)[i];
      memcpy(&words[i * kStep], &piece, sizeof piece);
    }
  }

  template <class Access>
  __device__ __forceinline__ void copy_out(void* to) const {
    constexpr int kStep = sizeof(Access) / 4;
    UNROLLED for (int i = 0; i < kWords / kStep; ++i) {
      Access piece;
      memcpy(&piece, &words[i * kStep], sizeof piece);
      static_cast<Access*>(to)[i] = piece;
    }
  }
};

using ByteChunk = Chunk<uint8_t>;

template <int Count = kChunk>
struct Values {
  float at[Count];
};

// Moves each item one place down, so that a loop need not be unrolled to reach them all.
template <class T, int Count>
__device__ __forceinline__ T take_first(T (&items)[Count]) {
  const T first = items[0];
  UNROLLED for (int i = 1; i < Count; ++i) items[i - 1] = items[i];
  return items[Count - 1] = first;
}

// Ada brought FP8 conversion instructions. Before it, CUDA's stand-in is slower than our codec.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
constexpr bool kHardwareFp8 = false;
#else
constexpr bool kHardwareFp8 = true;
#endif

template <Format F>
constexpr __nv_fp8_interpretation_t kInterpretation = F == Format::kE4M3 ? __NV_E4M3 : __NV_E5M2;

__device__ __forceinline__ float widen_half(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

// Formats of 8 bits and fewer come one code to a byte.
template <Format Source, int Count>
__device__ __forceinline__ Values<Count> decode_chunk(const Chunk<Storage<Source>, Count>& chunk) {
  Values<Count> values;
  UNROLLED for (int i = 0; i < Count; ++i) {
    const int32_t code = chunk.get(i);
    if constexpr (Source == Format::kFloat32 || Source == Format::kBFloat16) {
      values.at[i] = decode<Source>(code);
    } else if constexpr (Source == Format::kFloat16) {
      values.at[i] = widen_half(code);
    } else if constexpr (is_fp8(Source) && kHardwareFp8) {
      if (i % 2 == 1) continue;
      const auto pair = static_cast<__nv_fp8x2_storage_t>(chunk.words[i / 4] >> (i % 4 * 8));
      const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(pair, kInterpretation<Source>);
      values.at[i] = widen_half(halves.x);
      values.at[i + 1] = widen_half(halves.y);
    } else {
      values.at[i] =
          widen_half(embed_in_half<Source>(sign_extended(code))) * half_to_element<Source>();
    }
  }
  return values;
}

template <Format Target, int Count>
__device__ __forceinline__ Chunk<Storage<Target>, Count> encode_chunk(const Values<Count>& values) {
  Chunk<Storage<Target>, Count> chunk = {};
  UNROLLED for (int i = 0; i < Count; i += 2) {
    const float2 pair = make_float2(values.at[i], values.at[i + 1]);
    if constexpr (is_fp8(Target) && kHardwareFp8) {
      chunk.set(i, __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kInterpretation<Target>));
    } else if constexpr (Target == Format::kFloat16) {
      const __half2_raw halves = __float22half2_rn(pair);
      chunk.set(i, halves.x | uint32_t{halves.y} << 16);
    } else if constexpr (Target == Format::kBFloat16) {
      const __nv_bfloat162_raw halves = __float22bfloat162_rn(pair);
      chunk.set(i, halves.x | uint32_t{halves.y} << 16);
    } else {
      chunk.set(i, encode<Target>(pair.x));
      chunk.set(i + 1, encode<Target>(pair.y));
    }
  }
  return chunk;
}

}  // namespace te_overlay
