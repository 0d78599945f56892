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
#endif

using HalfBytes = uint8_t __attribute__((vector_size(8)));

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

inline Words load_bytes_as_words(const uint8_t* from) {
  return __builtin_convertvector(load<HalfBytes>(from), Words);
}

inline void store_words_as_bytes(uint8_t* to, Words words) {
  store(to, __builtin_convertvector(words, HalfBytes));
}

inline void store_32_as_bytes(uint8_t* to, const Ints* eight) {
  for (int i = 0; i < 8; i += 2) store_words_as_bytes(to + 4 * i, narrow(eight[i], eight[i + 1]));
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
