// Part of simd.h: vectors of 64 bytes.
#pragma once

#define TE_OVERLAY_HARDWARE_HALF

namespace te_overlay {

inline Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats square_root(Floats value) { return _mm512_sqrt_ps(value); }

inline Floats half_to_float(HalfWords half) { return _mm512_cvtph_ps(__m256i(half)); }
inline HalfWords float_to_half(Floats value) {
  return HalfWords(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints widen(HalfWords words) { return Ints(_mm512_cvtepu16_epi32(__m256i(words))); }

inline Words narrow(Ints low, Ints high) {
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return Words(_mm512_permutexvar_epi64(order, _mm512_packus_epi32(__m512i(low), __m512i(high))));
}

inline void split(Words words, HalfWords& low, HalfWords& high) {
  low = HalfWords(_mm512_castsi512_si256(__m512i(words)));
  high = HalfWords(_mm512_extracti64x4_epi64(__m512i(words), 1));
}

inline Words join(HalfWords low, HalfWords high) {
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(__m256i(low)), __m256i(high), 1));
}

inline Words load_sign_extended(const uint8_t* from) {
  return Words(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

inline void load_pieces(WideBytes& vector, const uint8_t* from, int64_t stride) {
  __m512i pieces = _mm512_castsi128_si512(load<__m128i>(from));
  pieces = _mm512_inserti32x4(pieces, load<__m128i>(from + stride), 1);
  pieces = _mm512_inserti32x4(pieces, load<__m128i>(from + 2 * stride), 2);
  vector = WideBytes(_mm512_inserti32x4(pieces, load<__m128i>(from + 3 * stride), 3));
}

inline void store_words_as_bytes(uint8_t* to, Words words) {
  store(to, _mm512_cvtepi16_epi8(__m512i(words)));
}

inline Words pack(Ints a, Ints b) { return Words(_mm512_packs_epi32(__m512i(a), __m512i(b))); }
inline WideBytes pack(Words a, Words b) {
  return WideBytes(_mm512_packs_epi16(__m512i(a), __m512i(b)));
}

inline void store_packed(uint8_t* to, WideBytes bytes) {
  const __m512i order = __m512i(Ints{0, 4, 8, 12, 1, 5, 9, 13});
  store(to, _mm512_castsi512_si256(_mm512_permutexvar_epi32(order, __m512i(bytes))));
}

inline Ints add_halves(Ints pairs, int weight_of_low) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi32(1 << 16 | weight_of_low)));
}

inline bool has_nan(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }

template <int Count>
inline void store_low_bytes(uint8_t* to, Ints lanes) {
  if constexpr (Count == 2) {
    store(to, _mm512_cvtepi32_epi16(__m512i(lanes)));
  } else if constexpr (Count == 3) {
    const __m128i order = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    const __m512i quarters = _mm512_shuffle_epi8(__m512i(lanes), _mm512_broadcast_i32x4(order));
    const __m512i used = __m512i(Ints{0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14});
    _mm512_mask_storeu_epi32(to, 0xFFF, _mm512_permutexvar_epi32(used, quarters));
  } else {
    store(to, lanes);
  }
}

template <int Count>
inline Ints load_low_bytes(const uint8_t* from) {
  if constexpr (Count == 1) return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)));
  if constexpr (Count == 2) return widen(load<HalfWords>(from));
  if constexpr (Count == 4) return load<Ints>(from);
  const __m128i order = _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1);
  const __m512i spread = __m512i(Ints{0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0});
  const __m512i quarters = _mm512_permutexvar_epi32(spread, _mm512_maskz_loadu_epi32(0xFFF, from));
  return Ints(_mm512_shuffle_epi8(quarters, _mm512_broadcast_i32x4(order)));
}

template <int Unit>
inline void zip(Ints a, Ints b, Ints& low, Ints& high) {
  const Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
  high = Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(order + 8), __m512i(b)));
}

inline Floats permute(Floats values, Ints order) {
  return _mm512_permutexvar_ps(__m512i(order), values);
}

inline WideBytes look_up(WideBytes table, WideBytes indices) {
  return WideBytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

inline Ints zip_half(WideBytes a, WideBytes b, int half) {
  const __m512i x = __m512i(a), y = __m512i(b);
  return Ints(half ? _mm512_unpackhi_epi8(x, y) : _mm512_unpacklo_epi8(x, y));
}

#ifdef __AVX512BF16__
#define TE_OVERLAY_BFLOAT16_PRODUCTS

inline bool has_nan_or_subnormal(Floats a, Floats b) {
  constexpr int kClasses = 0xA1;
  return !_kortestz_mask16_u8(_mm512_fpclass_ps_mask(a, kClasses),
                              _mm512_fpclass_ps_mask(b, kClasses));
}

// Both of these take subnormal numbers for zero.
inline Ints to_bfloat16_pairs(Floats low, Floats high) {
  return Ints(_mm512_cvtne2ps_pbh(high, low));
}

inline Floats add_products_of_pairs(Floats sum, Ints a, Ints b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

}  // namespace te_overlay
