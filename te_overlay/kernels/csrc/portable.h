// The vocabulary that lets one function serve a CUDA thread, a CPU scalar and a SIMD vector.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define HOST_DEVICE inline __attribute__((always_inline))
#define CALLS_EITHER_SIDE
#endif

namespace te_overlay {

// The 32-bit types that fill `Bytes` bytes. cpu/simd.h adds the vector case.
template <int Bytes>
struct Lanes;

template <>
struct Lanes<4> {
  using Float = float;
  using Int = int32_t;
  using Unsigned = uint32_t;

  static HOST_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static HOST_DEVICE float sqrt(float value) { return sqrtf(value); }
};

template <class T>
using FloatLike = typename Lanes<sizeof(T)>::Float;
template <class T>
using IntLike = typename Lanes<sizeof(T)>::Int;
template <class T>
using UnsignedLike = typename Lanes<sizeof(T)>::Unsigned;

template <class To, class From>
HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class F>
HOST_DEVICE IntLike<F> as_int(F value) {
  return bit_cast<IntLike<F>>(value);
}

template <class I>
HOST_DEVICE FloatLike<I> as_float(I bits) {
  return bit_cast<FloatLike<I>>(bits);
}

// `value` in every lane of T.
template <class T, class Scalar>
HOST_DEVICE T splat(Scalar value) {
  return value - T{};
}

// a * b + c, rounded once on every device.
template <class F, class Factor>
HOST_DEVICE F multiply_add(F a, Factor b, F c) {
  return Lanes<sizeof(F)>::fma(a, splat<F>(b), c);
}

// Both return `limit` when `value` is NaN.
template <class T, class Limit>
HOST_DEVICE T at_most(T value, Limit limit) {
  const T bound = splat<T>(limit);
  return value < bound ? value : bound;
}

template <class T, class Limit>
HOST_DEVICE T at_least(T value, Limit limit) {
  const T bound = splat<T>(limit);
  return value > bound ? value : bound;
}

HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t step) {
  return (value + step - 1) / step;
}

HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_div(value, step) * step;
}

// Divides non-negative numbers by one multiplication. A GPU has no 64-bit division.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(at_least(value, 1)) {
    while (int64_t{1} << shift_ < value_) ++shift_;
    multiplier_ = (Wide((int64_t{1} << shift_) - value_) << 64) / value_ + 1;
  }

  HOST_DEVICE int64_t value() const { return value_; }

  HOST_DEVICE int64_t quotient(uint64_t dividend) const {
    return (static_cast<uint64_t>(Wide(dividend) * multiplier_ >> 64) + dividend) >> shift_;
  }

 private:
  using Wide = unsigned __int128;

  int64_t value_ = 1;
  uint64_t multiplier_ = 1;
  int shift_ = 0;
};

// Turns a run-time value into a compile-time one: calls `body(constant)` for the option that
// matches.
CALLS_EITHER_SIDE
template <auto... Options, class Value, class Body>
HOST_DEVICE void with_constant(Value value, Body&& body) {
  (void)((value == Options && (body(std::integral_constant<Value, Options>{}), true)) || ...);
}

}  // namespace te_overlay
