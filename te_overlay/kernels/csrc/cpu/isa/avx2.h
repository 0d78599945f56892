// Part of simd.h: vectors of 32 bytes.
#pragma once

#define TE_OVERLAY_HARDWARE_HALF

namespace te_overlay {

inline Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats square_root(Floats value) { return _mm256_sqrt_ps(value); }

inline Floats half_to_float(HalfWords half) { return _mm256_cvtph_ps(__m128i(half)); }
inline HalfWords float_to_half(Floats value) {
  return HalfWords(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints widen(HalfWords words) { return Ints(_mm256_cvtepu16_epi32(__m128i(words))); }

inline Words narrow(Ints low, Ints high) {
  return Words(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(low), __m256i(high)), 0xD8));
}

inline void split(Words words, HalfWords& low, HalfWords& high) {
  low = HalfWords(_mm256_castsi256_si128(__m256i(words)));
  high = HalfWords(_mm256_extracti128_si256(__m256i(words), 1));
}

inline Words join(HalfWords low, HalfWords high) {
  return Words(_mm256_set_m128i(__m128i(high), __m128i(low)));
}

inline Words load_sign_extended(const uint8_t* from) {
  return Words(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

inline void load_pieces(WideBytes& vector, const uint8_t* from, int64_t stride) {
  vector = WideBytes(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}

inline void store_words_as_bytes(uint8_t* to, Words words) {
  store(to, _mm_packus_epi16(_mm256_castsi256_si128(__m256i(words)),
                             _mm256_extracti128_si256(__m256i(words), 1)));
}

inline Words pack(Ints a, Ints b) { return Words(_mm256_packs_epi32(__m256i(a), __m256i(b))); }
inline WideBytes pack(Words a, Words b) {
  return WideBytes(_mm256_packs_epi16(__m256i(a), __m256i(b)));
}

inline void store_packed(uint8_t* to, WideBytes bytes) {
  store(to, _mm256_permutevar8x32_epi32(__m256i(bytes), __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

inline Ints add_halves(Ints pairs, int weight_of_low) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi32(1 << 16 | weight_of_low)));
}

inline bool has_nan(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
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
  if constexpr (Count == 1) return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  if constexpr (Count == 2) return widen(load<HalfWords>(from));
  if constexpr (Count == 4) return load<Ints>(from);
  const __m128i order = _mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0);
  const __m256i halves = _mm256_set_m128i(load<__m128i>(from + 8), load<__m128i>(from));
  const __m256i orders = _mm256_set_m128i(_mm_add_epi8(order, _mm_set1_epi8(4)), order);
  return Ints(_mm256_shuffle_epi8(halves, orders)) & 0xFFFFFF;
}

template <int Unit>
inline void zip(Ints a, Ints b, Ints& low, Ints& high) {
  const __m256i even = _mm256_unpacklo_epi32(__m256i(a), __m256i(b));
  const __m256i odd = _mm256_unpackhi_epi32(__m256i(a), __m256i(b));
  low = Ints(_mm256_permute2x128_si256(even, odd, 0x20));
  high = Ints(_mm256_permute2x128_si256(even, odd, 0x31));
}

inline Floats permute(Floats values, Ints order) {
  return _mm256_permutevar8x32_ps(values, __m256i(order));
}

inline WideBytes look_up(WideBytes table, WideBytes indices) {
  return WideBytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

inline Ints zip_half(WideBytes a, WideBytes b, int half) {
  const __m256i x = __m256i(a), y = __m256i(b);
  return Ints(half ? _mm256_unpackhi_epi8(x, y) : _mm256_unpacklo_epi8(x, y));
}

}  // namespace te_overlay
