// The compiler's vector types, and the few moves between lanes that it does not find by itself.
//
// Each file in isa/ has the same functions. `narrow` keeps the order of lanes, and needs values
// that fit the narrower type. `pack` saturates signed values, and leaves the order to
// `store_packed`, which stores at most 32 bytes that were packed twice. `look_up` and `zip_half`
// work within each 16 bytes of a vector.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "te_overlay's CPU kernels need x86-64 or 64-bit Arm"
#endif

#include "../portable.h"

namespace te_overlay {

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Unsigneds = uint32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));
using WideBytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(16)));

template <class Vector>
inline Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

// Alternates units of 1 or 4 bytes from `a` and `b`.
template <int Unit>
inline void zip(Bytes a, Bytes b, Bytes& low, Bytes& high) {
#ifdef __SSE2__
  const __m128i x = __m128i(a), y = __m128i(b);
  low = Bytes(Unit == 1 ? _mm_unpacklo_epi8(x, y) : _mm_unpacklo_epi32(x, y));
  high = Bytes(Unit == 1 ? _mm_unpackhi_epi8(x, y) : _mm_unpackhi_epi32(x, y));
#else
  const uint32x4_t x = uint32x4_t(a), y = uint32x4_t(b);
  low = Unit == 1 ? Bytes(vzip1q_u8(uint8x16_t(a), uint8x16_t(b))) : Bytes(vzip1q_u32(x, y));
  high = Unit == 1 ? Bytes(vzip2q_u8(uint8x16_t(a), uint8x16_t(b))) : Bytes(vzip2q_u32(x, y));
#endif
}

// Each 16 bytes of the vector come from `stride` further on.
inline void load_pieces(Bytes& vector, const uint8_t* from, int64_t) { vector = load<Bytes>(from); }

}  // namespace te_overlay

#if defined(__AVX512BW__)
#include "isa/avx512.h"
#elif defined(__AVX2__)
#include "isa/avx2.h"
#else
#include "isa/sse2_and_neon.h"
#endif

namespace te_overlay {

template <>
struct Lanes<4 * kLanes> {
  using Float = Floats;
  using Int = Ints;
  using Unsigned = Unsigneds;

  static Floats fma(Floats a, Floats b, Floats c) { return fused_multiply_add(a, b, c); }
  static Floats sqrt(Floats value) { return square_root(value); }
};

#ifdef __AVX2__
// Within each 16 bytes.
template <int Unit>
inline void zip(WideBytes a, WideBytes b, WideBytes& low, WideBytes& high) {
  static_assert(Unit == 1);
  low = WideBytes(zip_half(a, b, 0)), high = WideBytes(zip_half(a, b, 1));
}
#endif

#define UNROLLED _Pragma("GCC unroll 16")

// Reads the vectors as a row-major matrix of units with `Rows` rows, and transposes it.
template <int Rows, int Unit, class Vector, int Count>
HOST_DEVICE void transpose(Vector (&vectors)[Count]) {
  if constexpr (Rows > 1) {
    Vector zipped[Count];
    UNROLLED for (int i = 0; i < Count / 2; ++i) {
      zip<Unit>(vectors[i], vectors[i + Count / 2], zipped[2 * i], zipped[2 * i + 1]);
    }
    UNROLLED for (int i = 0; i < Count; ++i) vectors[i] = zipped[i];
    transpose<Rows / 2, Unit>(vectors);
  }
}

// Lane i of the result is the largest lane of vector i.
template <int Count = kLanes>
HOST_DEVICE Ints largest_of_each(const Ints* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    Ints merged[Count / 2], low, high;
    UNROLLED for (int i = 0; i < Count / 2; ++i) {
      zip<4>(vectors[i], vectors[i + Count / 2], low, high);
      merged[i] = at_least(low, high);
    }
    return largest_of_each<Count / 2>(merged);
  }
}

inline int32_t largest_lane(Ints lanes) {
  int32_t largest = lanes[0];
  for (int i = 1; i < kLanes; ++i) largest = at_least(lanes[i], largest);
  return largest;
}

inline float sum_of_lanes(Floats lanes) {
  UNROLLED for (int width = kLanes; width > 1; width /= 2) {
    Ints low, high;
    zip<4>(as_int(lanes), as_int(lanes), low, high);
    lanes = as_float(low) + as_float(high);
  }
  return lanes[0];
}

// 0, 1, 2 and so on.
inline Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

}  // namespace te_overlay
