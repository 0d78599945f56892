// What a back end provides. cpu/ and cuda/ each implement all of it, and binding/ calls it with
// arguments that it has checked. Nothing here or in the back ends knows torch's tensors.
#pragma once

#include "adam.h"
#include "block_tasks.h"
#include "tensor_scale.h"

namespace te_overlay {

using Stream = void*;  // A cudaStream_t; unused on the CPU.

// Jobs that share one launch. Each is a common job, which `narrow` of its part has changed. No part
// is empty, has more rows or columns than the common job, or writes what another one uses.
template <class Part>
struct Parts {
  static constexpr int kMost = 64;  // They must fit a kernel's 4 KB of arguments.

  int count;
  Part at[kMost];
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
  AmaxOf amax_of = AmaxOf::kNumbers;
  const float* skip = nullptr;  // 1.0 leaves everything untouched.
};
void run(const Convert&, Stream);

// Contiguous matrices, which are measured or cast from a wide format to FP8.
struct ConvertPart {
  int32_t rows, columns;
  void *input, *output, *transposed;
  const float* scale;
  float *scale_inv, *amax;

  HOST_DEVICE void narrow(Convert& job) const {
    job.rows = rows, job.columns = columns;
    job.input = {input, columns, 1};
    job.output = {output, columns, 1}, job.transposed = {transposed, rows, 1};
    job.scale = scale, job.scale_inv = scale_inv, job.amax = amax;
  }
};
void run(const Convert&, const Parts<ConvertPart>&, Stream);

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

// MX data along either axis of each matrix, or both.
struct Quantize {
  Stack input;
  BlockFormat format;
  Blocks along_rows, along_columns;  // Wanted if it has scales. The second is stored transposed.
  const float* skip = nullptr;
};
void run(const Quantize&, Stream);            // For a block of a tuned shape.
void run_any_block(const Quantize&, Stream);  // Along rows alone.

// Some rows of one wide matrix, with blocks, an overall amax and seeds of their own. In the
// outputs, each group follows the last: its codes along rows at once, those along columns at a
// multiple of kStep, and its plain scales as if its rows began at a multiple of kTile.
struct RowGroup {
  static constexpr int kStep = 16, kTile = 128;

  int32_t index, rows;  // Wider ones would take more registers than the CUDA kernels have.
  int64_t columns, first_row = 0, first_position = 0, first_of_tiles = 0;

  RowGroup next(int32_t its_rows) const {
    return {index + 1,
            its_rows,
            columns,
            first_row + rows,
            first_position + round_up(rows, kStep),
            first_of_tiles + round_up(rows, kTile)};
  }

  HOST_DEVICE void narrow(Quantize& job) const {
    Stack& input = job.input;
    input.matrix.data = input.matrix.at<uint8_t>(first_row * storage_bytes(input.format), 0);
    input.rows = rows;
    if (job.format.overall) job.format.overall += index;

    Blocks &across = job.along_rows, &down = job.along_columns;
    across.rows = rows;
    if (across.scales) {
      across.codes += first_row * across.row_bytes;
      across.scales += first_of_tiles * across.per_row * across.scale_bytes();
      if (across.seed) across.seed += 2 * index;
    }
    if (down.scales) {
      down.length = rows, down.stored_length = uint32_t(round_up(rows, kStep));
      down.codes = down.codes_at(0, first_position, minifloat(job.format.element).bits());
      down.scales += first_of_tiles / kTile * (kTile / int(job.format.block)) * down.scale_bytes();
      if (down.seed) down.seed += 2 * index;
    }
  }
};
void run(const Quantize&, const Parts<RowGroup>&, Stream);  // For tuned blocks of one row.

// Into a contiguous output.
struct Dequantize {
  Blocks input;
  BlockFormat format;
  Format target;
  void* output;
};
void run(const Dequantize&, Stream);  // For a block of a tuned shape.
void run_any_block(const Dequantize&, Stream);

// output = input @ matrix.t() * multipliers + bias, summed in float32. With offsets, each group of
// the input's rows meets its own `columns` rows of the matrix. The block must have a tuned shape,
// and divide `length`.
struct Matmul {
  Blocks matrix;  // It may have no scales.
  BlockFormat format;
  int64_t rows = 0, length = 0, columns = 0, groups = 1;
  const void* input = nullptr;  // Without one, each row of FP8 codes meets itself.
  bool is_bfloat16 = false;     // Both the input and the matrix's values. Otherwise float32.
  int64_t input_length = 0;     // Zeros complete its rows to `length`.
  const int32_t* offsets = nullptr;
  const float *multipliers[2] = {}, *bias = nullptr;
  Format target = Format::kFloat32;
  void* output = nullptr;

  struct Range {
    int64_t first, last;
  };
  HOST_DEVICE Range rows_of(int64_t group) const {
    if (!offsets) return {0, rows};
    const int64_t first = group ? offsets[group - 1] : 0, last = offsets[group];
    return {at_least(first, 0), at_most(last, rows)};
  }
  // One multiplier after the other, because their product may not fit float32.
  template <class F>
  HOST_DEVICE F finished(F sum, F added) const {
    for (const float* multiplier : multipliers) sum = multiplier ? sum * *multiplier : sum;
    return sum + added;
  }
  HOST_DEVICE void store(int64_t row, int64_t column, float sum) const {
    const float value = finished(sum, bias ? bias[column] : 0.0f);
    with_wide_format(target, [&](auto wide) {
      constexpr Format kTarget = decltype(wide)::value;
      static_cast<Storage<kTarget>*>(output)[row * columns + column] = encode<kTarget>(value);
    });
  }
};
void run(const Matmul&, Stream);

// Which inputs a back end takes, besides float32 rows of the full length.
struct MatmulInputs {
  bool bfloat16, short_rows;
};
MatmulInputs matmul_inputs();

// After AdamScalesTask has run for each of its tensors.
void run(const Adam&, Stream);

// Calls task(0) ... task(count - 1), in any order.
template <class Task>
void run_each(const Task&, int64_t count, Stream);

#define TE_OVERLAY_INSTANTIATE_TASKS                                 \
  template void run_each(const ScalingFactorTask&, int64_t, Stream); \
  template void run_each(const CurrentScaleTask&, int64_t, Stream);  \
  template void run_each(const ScaleTask&, int64_t, Stream);         \
  template void run_each(const ZeroPaddingTask&, int64_t, Stream);   \
  template void run_each(const DecodeScalesTask&, int64_t, Stream);  \
  template void run_each(const RoundAtRandomTask&, int64_t, Stream); \
  template void run_each(const RepackTask&, int64_t, Stream);        \
  template void run_each(const AdamScalesTask&, int64_t, Stream);

}  // namespace te_overlay
