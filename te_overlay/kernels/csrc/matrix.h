#pragma once

#include "codec.h"

namespace te_overlay {

// Strides count elements. A null `data` means that the matrix is not wanted.
struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;

  template <class T>
  HOST_DEVICE T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }
  // Whether neighbours in memory are in one column, as in a transposed view.
  bool runs_down() const { return row_stride > 0 && row_stride < column_stride; }

  HOST_DEVICE Matrix t() const { return {data, column_stride, row_stride}; }
};

// A stack of matrices whose real values are the stored ones times `scale_inv`.
struct Stack {
  int64_t batches, rows, columns;
  Format format;
  Matrix matrix;
  int64_t batch_stride;
  const float* scale_inv = nullptr;

  template <class T>
  HOST_DEVICE const T* at(int64_t batch, int64_t row, int64_t column) const {
    return matrix.at<const T>(row, column) + batch * batch_stride;
  }
  HOST_DEVICE float unscale() const { return scale_inv ? *scale_inv : 1.0f; }
  Stack t() const { return {batches, columns, rows, format, matrix.t(), batch_stride, scale_inv}; }
};

}  // namespace te_overlay
