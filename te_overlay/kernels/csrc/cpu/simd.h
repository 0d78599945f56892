// The compiler's vector types, and the few moves between lanes that it does not find by itself.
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

#ifdef __AVX2__
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using FourInts = int32_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

template <>
struct Lanes<4 * kLanes> {
  using Float = Floats;
  using Int = Ints;
  using Unsigned = uint32_t __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX2__)
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats sqrt(Floats value) { return _mm256_sqrt_ps(value); }
#elif defined(__SSE2__)
  static Floats fma(Floats a, Floats b, Floats c) {
    for (int i = 0; i < kLanes; ++i) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
  }
  static Floats sqrt(Floats value) { return _mm_sqrt_ps(value); }
#else
  static Floats fma(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
  }
  static Floats sqrt(Floats value) { return Floats(vsqrtq_f32(float32x4_t(value))); }
#endif
};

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

// `narrow` keeps the order of lanes, and needs values that fit the narrower type.
#ifdef __AVX2__

inline Ints widen(HalfWords words) { return Ints(_mm256_cvtepu16_epi32(__m128i(words))); }

inline void split(Words words, HalfWords& low, HalfWords& high) {
  low = HalfWords(_mm256_castsi256_si128(__m256i(words)));
  high = HalfWords(_mm256_extracti128_si256(__m256i(words), 1));
}

inline Words load_bytes_as_words(const uint8_t* from) {
  return Words(_mm256_cvtepu8_epi16(load<__m128i>(from)));
}

inline void store_words_as_bytes(uint8_t* to, Words words) {
  store(to, _mm_packus_epi16(_mm256_castsi256_si128(__m256i(words)),
                             _mm256_extracti128_si256(__m256i(words), 1)));
}

inline Words join(HalfWords low, HalfWords high) {
  return Words(_mm256_set_m128i(__m128i(high), __m128i(low)));
}

inline Words narrow(Ints low, Ints high) {
  return Words(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(low), __m256i(high)), 0xD8));
}

inline void store_as_bytes(uint8_t* to, const Ints* four) {
  const __m256i low = _mm256_packus_epi32(__m256i(four[0]), __m256i(four[1]));
  const __m256i high = _mm256_packus_epi32(__m256i(four[2]), __m256i(four[3]));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  store(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
}

inline FourInts larger_half(Ints lanes) {
  return at_least(FourInts(_mm256_castsi256_si128(__m256i(lanes))),
                  FourInts(_mm256_extracti128_si256(__m256i(lanes), 1)));
}

// Between lanes, and the low `Count` bytes of each lying side by side in memory.
template <int Count>
inline void store_low_bytes(uint8_t* to, Ints lanes) {
  if constexpr (Count == 2) {
    store(to, _mm256_castsi256_si128(__m256i(narrow(lanes, lanes))));
  } else if constexpr (Count == 3) {
    const __m128i order = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    const __m256i halves = _mm256_shuffle_epi8(__m256i(lanes), _mm256_set_m128i(order, order));
    const __m256i dense = _mm256_permutevar8x32_epi32(halves, __m256i(Ints{0, 1, 2, 4, 5, 6}));
    store(to, _mm256_castsi256_si128(dense));
    store(to + 16, dense[2]);
  } else {
    store(to, lanes);
  }
}

template <int Count>
inline Ints load_low_bytes(const uint8_t* from) {
  if constexpr (Count == 2) return widen(load<HalfWords>(from));
  if constexpr (Count == 4) return load<Ints>(from);
  const __m128i order = _mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0);
  const __m256i halves = _mm256_set_m128i(load<__m128i>(from + 8), load<__m128i>(from));
  const __m256i orders = _mm256_set_m128i(_mm_add_epi8(order, _mm_set1_epi8(4)), order);
  return Ints(_mm256_shuffle_epi8(halves, orders)) & 0xFFFFFF;
}

#else

using HalfBytes = uint8_t __attribute__((vector_size(8)));

inline Ints widen(HalfWords words) { return __builtin_convertvector(words, Ints); }

inline void split(Words words, HalfWords& low, HalfWords& high) {
  low = load<HalfWords>(&words);
  high = load<HalfWords>(reinterpret_cast<char*>(&words) + sizeof low);
}

inline Words load_bytes_as_words(const uint8_t* from) {
  return __builtin_convertvector(load<HalfBytes>(from), Words);
}

inline Words narrow(Ints low, Ints high) {
  using Both = int32_t __attribute__((vector_size(32)));
  const Ints both[] = {low, high};
  Both joined;
  memcpy(&joined, both, sizeof joined);
  return __builtin_convertvector(joined, Words);
}

inline Words join(HalfWords low, HalfWords high) {
  const HalfWords both[] = {low, high};
  return load<Words>(both);
}

inline void store_words_as_bytes(uint8_t* to, Words words) {
  store(to, __builtin_convertvector(words, HalfBytes));
}

inline void store_as_bytes(uint8_t* to, const Ints* four) {
  store_words_as_bytes(to, narrow(four[0], four[1]));
  store_words_as_bytes(to + 8, narrow(four[2], four[3]));
}

inline FourInts larger_half(Ints lanes) { return lanes; }

template <int Count>
inline void store_low_bytes(uint8_t* to, Ints lanes) {
  for (int i = 0; i < kLanes; ++i) {
    const int32_t lane = lanes[i];
    memcpy(to + i * Count, &lane, Count);
  }
}

template <int Count>
inline Ints load_low_bytes(const uint8_t* from) {
  int32_t lanes[kLanes] = {};
  for (int i = 0; i < kLanes; ++i) memcpy(&lanes[i], from + i * Count, Count);
  return load<Ints>(lanes);
}

#endif

#if defined(__F16C__) && defined(__AVX2__)
#define TE_OVERLAY_HARDWARE_HALF
inline Floats half_to_float(HalfWords half) { return _mm256_cvtph_ps(__m128i(half)); }
inline HalfWords float_to_half(Floats value) {
  return HalfWords(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
#define TE_OVERLAY_HARDWARE_HALF
inline Floats half_to_float(HalfWords half) { return Floats(vcvt_f32_f16(float16x4_t(half))); }
inline HalfWords float_to_half(Floats value) { return HalfWords(vcvt_f16_f32(float32x4_t(value))); }
#endif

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

using WideBytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// These work within each 16 bytes of a vector.
#ifdef __AVX2__
inline WideBytes look_up(WideBytes table, WideBytes indices) {
  return WideBytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
inline Ints zip_half(WideBytes a, WideBytes b, int half) {
  const __m256i x = __m256i(a), y = __m256i(b);
  return Ints(half ? _mm256_unpackhi_epi8(x, y) : _mm256_unpacklo_epi8(x, y));
}
inline Floats splat_by_fours(float first, float second) {
  return _mm256_blend_ps(_mm256_set1_ps(first), _mm256_set1_ps(second), 0xF0);
}
#else
inline WideBytes look_up(WideBytes table, WideBytes indices) {
#ifdef __aarch64__
  return WideBytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  for (int i = 0; i < 16; ++i) indices[i] = table[indices[i]];
  return indices;
#endif
}
inline Ints zip_half(WideBytes a, WideBytes b, int half) {
  Bytes low, high;
  zip<1>(a, b, low, high);
  return Ints(half ? high : low);
}
inline Floats splat_by_fours(float first, float) { return splat<Floats>(first); }
#endif

// Reads the vectors as a row-major matrix of units with `Rows` rows, and transposes it.
template <int Rows, int Unit, int Count>
HOST_DEVICE void transpose(Bytes (&vectors)[Count]) {
  if constexpr (Rows > 1) {
    Bytes zipped[Count];
#pragma GCC unroll 8
    for (int i = 0; i < Count / 2; ++i) {
      zip<Unit>(vectors[i], vectors[i + Count / 2], zipped[2 * i], zipped[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) vectors[i] = zipped[i];
    transpose<Rows / 2, Unit>(vectors);
  }
}

// The largest lane of each of four vectors.
HOST_DEVICE FourInts largest_of_four(const Ints* vectors) {
  Bytes four[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) four[i] = Bytes(larger_half(vectors[i]));
  transpose<4, 4>(four);
  return at_least(at_least(FourInts(four[0]), FourInts(four[1])),
                  at_least(FourInts(four[2]), FourInts(four[3])));
}

inline int32_t largest_lane(Ints lanes) {
  int32_t largest = lanes[0];
  for (int i = 1; i < kLanes; ++i) largest = at_least(lanes[i], largest);
  return largest;
}

}  // namespace te_overlay
