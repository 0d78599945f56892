// MX blocks of a shape that has no tuned kernel.
#pragma once

#include "../kernels.h"

namespace te_overlay {

// Zero beyond the end of the row.
HOST_DEVICE float value_at(const Stack& input, int64_t row, int64_t column) {
  float value = 0.0f;
  if (column >= input.columns) return value;
  with_tensor_format(input.format, [&](auto source) {
    constexpr Format kSource = decltype(source)::value;
    const auto* stored = input.at<Storage<kSource>>(row / input.rows, row % input.rows, column);
    value = decode<kSource>(static_cast<int32_t>(*stored));
  });
  return value * input.unscale();
}

// One call for each block. It leaves codes in place of the scales, for the next two tasks.
struct ChooseScalesTask {
  Stack input;
  BlockFormat format;
  Blocks output;
  const float* skip;

  HOST_DEVICE int64_t down() const { return ceil_div(input.rows, format.height); }
  int64_t count() const { return input.batches * down() * output.per_row; }

  HOST_DEVICE void operator()(int64_t index) const {
    if (is_set(skip)) return;
    const int64_t band = index / output.per_row, block = index % output.per_row;
    const int64_t matrix_top = band / down() * input.rows;
    const int64_t top = matrix_top + band % down() * format.height;
    const int64_t bottom = at_most(top + format.height, matrix_top + input.rows);
    const int64_t end = at_most((block + 1) * format.block, input.columns);
    int32_t amax = 0;
    for (int64_t row = top; row < bottom; ++row) {
      for (int64_t column = block * format.block; column < end; ++column) {
        amax = at_least(magnitude_bits(value_at(input, row, column)), amax);
      }
    }
    const int32_t code = ScaleRule(format).code(amax);
    for (int64_t row = top; row < bottom; row += output.height.value()) {
      output.set_scale(output.scale_index(row, block), code);
    }
  }
};

// One call for each four elements, which may lie in different blocks.
struct EncodeElementsTask {
  Stack input;
  BlockFormat format;
  Blocks output;
  const float* skip;

  HOST_DEVICE int64_t fours_per_row() const { return ceil_div(output.per_row * format.block, 4); }

  HOST_DEVICE void operator()(int64_t index) const {
    if (is_set(skip)) return;
    const int64_t row = index / fours_per_row(), first = index % fours_per_row() * 4;
    const Minifloat element = minifloat(format.element);
    const ScaleRule rule(format);
    uint32_t codes = 0;
    for (int i = 0; i < 4 && first + i < output.per_row * format.block; ++i) {
      const float factor =
          rule.factor(output.scale(output.scale_index(row, (first + i) / format.block)));
      float value = value_at(input, row, first + i);
      value = rule.divides() ? value / factor : value * factor;
      if (output.seed) {
        const uint32_t noise = noise_at(output.noise_position(row, first + i), *output.seed);
        value = round_stochastically(value, noise, element);
      }
      codes |= static_cast<uint32_t>(encode_minifloat(value, element)) << 8 * i;
    }
    const int bits = element.bits();
    write_four(output.codes_at(row, first, bits), output.row_bytes - first * bits / 8, bits, codes);
  }
};

// One call for each plain scale. Only float32 scales differ from their codes.
struct StoreScalesTask {
  BlockFormat format;
  Blocks output;
  const float* skip;

  HOST_DEVICE void operator()(int64_t index) const {
    if (!is_set(skip)) output.set_scale(index, ScaleRule(format).stored(output.scale(index)));
  }
};

// One call for each element.
struct DecodeElementsTask {
  Blocks input;
  BlockFormat format;
  Format target;
  void* output;

  HOST_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / input.length, position = index % input.length;
    const int64_t first = position / 4 * 4;
    const int bits = minifloat(format.element).bits();
    const int32_t four =
        read_four(input.codes_at(row, first, bits), input.row_bytes - first * bits / 8, bits);
    float value =
        ScaleRule(format).value(input.scale(input.scale_index(row, position / format.block)));
    with_element_format(format.element, [&](auto element) {
      value *= decode<decltype(element)::value>(four >> position % 4 * 8 & 0xFF);
    });
    with_wide_format(target, [&](auto wide) {
      constexpr Format kTarget = decltype(wide)::value;
      static_cast<Storage<kTarget>*>(output)[index] = encode<kTarget>(value);
    });
  }
};

}  // namespace te_overlay
