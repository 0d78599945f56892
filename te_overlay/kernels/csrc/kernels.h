// What a back end provides. cpu/ and cuda/ each implement all of it, and binding/ calls it with
// arguments that it has checked. Nothing here or in the back ends knows torch's tensors.
#pragma once

#include "codec.h"
#include "layouts.h"
#include "tensor_scale.h"

namespace te_overlay {

using Stream = void*;  // A cudaStream_t; unused on the CPU.

// Strides count elements. A null `data` means that the matrix is not wanted.
struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;

  template <class T>
  HOST_DEVICE T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }
  HOST_DEVICE Matrix t() const { return {data, column_stride, row_stride}; }
};

// output = transposed.t() = encode(decode(input) * scale).
// With `target` kNone it only measures. Only FP8 is transposed.
struct Convert {
  int64_t rows, columns;
  Format source, target;
  Matrix input, output, transposed;
  bool copies = false;  // Moves bytes as they are, instead.
  const float* scale = nullptr;
  float* scale_inv = nullptr;  // Set to 1 / scale.
  float* amax = nullptr;       // Raised to the largest decoded magnitude.
  bool amax_keeps_nan = false;
  const float* skip = nullptr;  // 1.0 leaves everything untouched.
};
void run(const Convert&, Stream);

// Moves scales from `plain` to `swizzled`, whose padding becomes zero, or back.
struct Swizzle {
  int64_t rows, columns;
  Layout layout;
  Matrix plain;
  uint8_t* swizzled;
  bool inverse;

  bool by_rows() const { return plain.column_stride <= plain.row_stride; }
  HOST_DEVICE int64_t padded_rows() const { return round_up(rows, tile_of(layout).rows); }
  HOST_DEVICE int64_t padded_columns() const { return round_up(columns, tile_of(layout).columns); }
};
void run(const Swizzle&, Stream);

// Calls task(0) ... task(count - 1), in any order.
template <class Task>
void run_each(const Task&, int64_t count, Stream);

#define TE_OVERLAY_INSTANTIATE_TASKS                                 \
  template void run_each(const ScalingFactorTask&, int64_t, Stream); \
  template void run_each(const ScaleTask&, int64_t, Stream);

}  // namespace te_overlay
