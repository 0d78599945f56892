// Loading and storing 32 elements at a time, in any format, from any stride.
#pragma once

#include "../codec.h"
#include "simd.h"

namespace te_overlay {

constexpr int kGroup = 32;
constexpr int kParts = kGroup / kLanes;
constexpr int kCacheLine = 64;

#define FOR_EACH_PART(part) _Pragma("GCC unroll 8") for (int part = 0; part < kParts; ++part)

struct Group {
  Floats parts[kParts];
};

inline Floats widen_half(HalfWords half) {
#ifdef TE_OVERLAY_HARDWARE_HALF
  return half_to_float(half);
#else
  return decode<Format::kFloat16>(widen(half));
#endif
}

inline void widen_halves(Words halves, Floats* two) {
  HalfWords low, high;
  split(halves, low, high);
  two[0] = widen_half(low), two[1] = widen_half(high);
}

// Rounds to nearest. A NaN keeps part of its payload.
inline Words narrow_to_halves(Floats low, Floats high) {
#ifdef TE_OVERLAY_HARDWARE_HALF
  return join(float_to_half(low), float_to_half(high));
#else
  return narrow(encode<Format::kFloat16>(low), encode<Format::kFloat16>(high));
#endif
}

// Formats of 8 bits and fewer come one code to a byte.
template <Format Source>
HOST_DEVICE Group load_group(const Storage<Source>* from) {
  Group group;
  FOR_EACH_PART(part) {
    const auto* at = from + part * kLanes;
    if constexpr (Source == Format::kFloat32) {
      group.parts[part] = load<Floats>(at);
    } else if constexpr (Source == Format::kBFloat16) {
      group.parts[part] = decode<Source>(widen(load<HalfWords>(at)));
    } else if constexpr (Source == Format::kFloat16) {
      group.parts[part] = widen_half(load<HalfWords>(at));
    } else if (part % 2 == 0) {
      widen_halves(embed_in_half<Source>(load_sign_extended(at)), group.parts + part);
      group.parts[part] *= half_to_element<Source>();
      group.parts[part + 1] *= half_to_element<Source>();
    }
  }
  return group;
}

// `encode` for two vectors, with everything after the rounding done on 16 bits. A sign is the
// word's own.
template <Format Target>
HOST_DEVICE void encode_pair(const Floats* two, Words& magnitudes, Words& signs) {
  constexpr Minifloat format = minifloat(Target);
  constexpr int kSpare = 7 - format.mantissa_bits;  // Below the exponent, in a float32's high half.
  Ints sums[2];
  UNROLLED for (int i = 0; i < 2; ++i) {
    const Ints clamped = at_most(magnitude_bits(two[i]), format.max());
    sums[i] = add_halves(steps_on_grid(clamped, format), 1 << kSpare);
  }
  magnitudes = (pack(sums[0], sums[1]) - uint16_t(grid_for(0, format) >> 16)) >> kSpare;
  signs = pack(as_int(two[0]), as_int(two[1]));
  if (__builtin_expect(has_nan(two[0], two[1]), false)) {
    const Words is_nan = pack(two[0] != two[0], two[1] != two[1]);
    magnitudes = (magnitudes & ~is_nan) | (is_nan & uint16_t{format.nan_code}), signs &= ~is_nan;
  }
}

template <Format Target>
HOST_DEVICE void store_bytes(uint8_t* to, const Group& group) {
  constexpr int kPairs = kParts > 2 ? 2 : 1;  // in one store
  UNROLLED for (int part = 0; part < kParts; part += 2 * kPairs) {
    Words magnitudes[kPairs], signs[kPairs];
    UNROLLED for (int i = 0; i < kPairs; ++i) {
      encode_pair<Target>(group.parts + part + 2 * i, magnitudes[i], signs[i]);
    }
    const Words high_bits = Words(pack(signs[0], signs[kPairs - 1]) & 0x80);
    const WideBytes sign = WideBytes(high_bits >> (8 - minifloat(Target).bits()));
    store_packed(to + part * kLanes, pack(magnitudes[0], magnitudes[kPairs - 1]) | sign);
  }
}

HOST_DEVICE Words narrow_to_bfloat16(Floats low, Floats high) {
#ifdef TE_OVERLAY_BFLOAT16_PRODUCTS
  if (__builtin_expect(!has_nan_or_subnormal(low, high), true))
    return Words(to_bfloat16_pairs(low, high));
#else
  if (__builtin_expect(!has_nan(low, high), true))
    return narrow(round_to_bfloat16(low), round_to_bfloat16(high));
#endif
  return narrow(encode<Format::kBFloat16>(low), encode<Format::kBFloat16>(high));
}

template <Format Target>
HOST_DEVICE void store_group(Storage<Target>* to, const Group& group) {
  if constexpr (storage_bytes(Target) == 1) {
    store_bytes<Target>(to, group);
  } else {
    const auto with_one_nan = [](Floats value) {
      return as_float(encode<Format::kFloat32>(value));
    };
    FOR_EACH_PART(part) {
      const Floats* at = group.parts + part;
      if (Target == Format::kFloat32) {
        store(to + part * kLanes, with_one_nan(at[0]));
      } else if (part % 2 == 0) {
        store(to + part * kLanes, Target == Format::kBFloat16
                                      ? narrow_to_bfloat16(at[0], at[1])
                                      : narrow_to_halves(with_one_nan(at[0]), with_one_nan(at[1])));
      }
    }
  }
}

template <class T>
inline void copy_strided(T* to, int64_t to_stride, const T* from, int64_t from_stride,
                         int64_t count) {
  if (to_stride == 1 && from_stride == 1) return void(memcpy(to, from, count * sizeof(T)));
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

// Calls body(in, out, count) with unit strides and a count that is a multiple of kGroup.
// Whatever is strided or left over goes through a small buffer, padded with zeros.
template <class In, class Out, class Body>
HOST_DEVICE void in_whole_groups(const In* in, int64_t in_stride, Out* out, int64_t out_stride,
                                 int64_t count, Body body) {
  constexpr int64_t kBuffer = 8 * kGroup;
  In in_buffer[kBuffer];
  Out out_buffer[kBuffer];
  for (int64_t done = 0, step; done < count; done += step) {
    const int64_t left = count - done;
    const bool direct = in_stride == 1 && out_stride == 1 && left >= kGroup;
    step = direct ? left / kGroup * kGroup : at_most(left, kBuffer);
    const int64_t padded = round_up(step, kGroup);
    if (!direct) {
      memset(in_buffer + padded - kGroup, 0, kGroup * sizeof(In));
      copy_strided(in_buffer, 1, in + done * in_stride, in_stride, step);
    }
    body(direct ? in + done : in_buffer, direct && out ? out + done : out_buffer, padded);
    if (!direct && out) copy_strided(out + done * out_stride, out_stride, out_buffer, 1, step);
  }
}

// Always inlined, because g++ drops a call that does nothing but prefetch.
template <bool ForWriting = false>
HOST_DEVICE void prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at, ForWriting, 2);
  }
}

}  // namespace te_overlay
