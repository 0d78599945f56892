// Part of simd.h: vectors of 16 bytes.
#pragma once

namespace te_overlay {

#ifdef __aarch64__
#define TE_OVERLAY_HARDWARE_HALF

inline Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
inline Floats square_root(Floats value) { return Floats(vsqrtq_f32(float32x4_t(value))); }

inline Floats half_to_float(HalfWords half) { return Floats(vcvt_f32_f16(float16x4_t(half))); }
inline HalfWords float_to_half(Floats value) { return HalfWords(vcvt_f16_f32(float32x4_t(value))); }

inline WideBytes look_up(WideBytes table, WideBytes indices) {
  return WideBytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

inline Words pack(Ints a, Ints b) {
  return Words(vqmovn_high_s32(vqmovn_s32(int32x4_t(a)), int32x4_t(b)));
}
inline WideBytes pack(Words a, Words b) {
  return WideBytes(vqmovn_high_s16(vqmovn_s16(int16x8_t(a)), int16x8_t(b)));
}

inline bool has_nan(Floats a, Floats b) { return vmaxvq_u32(uint32x4_t((a != a) | (b != b))); }
#else
inline Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = fmaf(a[i], b[i], c[i]);
  return c;
}
inline Floats square_root(Floats value) { return _mm_sqrt_ps(value); }

inline WideBytes look_up(WideBytes table, WideBytes indices) {
  for (int i = 0; i < 16; ++i) indices[i] = table[indices[i]];
  return indices;
}

inline Words pack(Ints a, Ints b) { return Words(_mm_packs_epi32(__m128i(a), __m128i(b))); }
inline WideBytes pack(Words a, Words b) {
  return WideBytes(_mm_packs_epi16(__m128i(a), __m128i(b)));
}

inline bool has_nan(Floats a, Floats b) { return _mm_movemask_ps(_mm_cmpunord_ps(a, b)); }
#endif

using HalfBytes = int8_t __attribute__((vector_size(8)));

inline Ints widen(HalfWords words) { return __builtin_convertvector(words, Ints); }

inline Words narrow(Ints low, Ints high) {
  using Both = int32_t __attribute__((vector_size(32)));
  const Ints both[] = {low, high};
  Both joined;
  memcpy(&joined, both, sizeof joined);
  return __builtin_convertvector(joined, Words);
}

inline void split(Words words, HalfWords& low, HalfWords& high) {
  low = load<HalfWords>(&words);
  high = load<HalfWords>(reinterpret_cast<char*>(&words) + sizeof low);
}

inline Words join(HalfWords low, HalfWords high) {
  const HalfWords both[] = {low, high};
  return load<Words>(both);
}

inline Words load_sign_extended(const uint8_t* from) {
  return __builtin_convertvector(load<HalfBytes>(from), Words);
}

inline void store_words_as_bytes(uint8_t* to, Words words) {
  store(to, __builtin_convertvector(words, HalfBytes));
}

inline void store_packed(uint8_t* to, WideBytes bytes) { store(to, bytes); }

inline Ints add_halves(Ints pairs, int weight_of_low) {
  return (pairs >> 16) + (pairs & 0xFFFF) * weight_of_low;
}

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

template <int Unit>
inline void zip(Ints a, Ints b, Ints& low, Ints& high) {
  Bytes first, second;
  zip<Unit>(Bytes(a), Bytes(b), first, second);
  low = Ints(first), high = Ints(second);
}

inline Floats permute(Floats values, Ints order) {
  return Floats{values[order[0]], values[order[1]], values[order[2]], values[order[3]]};
}

inline Ints zip_half(WideBytes a, WideBytes b, int half) {
  Bytes low, high;
  zip<1>(a, b, low, high);
  return Ints(half ? high : low);
}

}  // namespace te_overlay
