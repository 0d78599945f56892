// MX work that need not be fast: small jobs on scales and codes.
#pragma once

#include "matrix.h"
#include "packing.h"
#include "stochastic.h"
#include "tensor_scale.h"

namespace te_overlay {

// The bytes of four codes, of which the end of a row may lack some.
HOST_DEVICE int32_t read_four(const uint8_t* from, int64_t bytes_left, int bits) {
  uint32_t packed = 0;
  for (int i = 0; i < bits / 2 && i < bytes_left; ++i) packed |= uint32_t{from[i]} << 8 * i;
  return bits == 8 ? packed : bits == 6 ? unpack_four<6>(packed) : unpack_four<4>(packed);
}

HOST_DEVICE void write_four(uint8_t* to, int64_t bytes_left, int bits, uint32_t codes) {
  const uint32_t packed = bits == 8 ? codes : bits == 6 ? pack_four<6>(codes) : pack_four<4>(codes);
  for (int i = 0; i < bits / 2 && i < bytes_left; ++i) to[i] = packed >> 8 * i;
}

// One call for each byte of a layout's padding: first to the right of the scales, then below.
struct ZeroPaddingTask {
  Blocks output;
  const float* skip;

  int64_t count() const {
    if (output.layout == Layout::kPlain) return 0;
    return output.padded_rows() * output.padded_columns - output.rows * output.per_row;
  }

  HOST_DEVICE void operator()(int64_t index) const {
    if (is_set(skip)) return;
    const int64_t extra = output.padded_columns - output.per_row,
                  below = index - output.rows * extra;
    if (below < 0) {
      output.set_scale(output.scale_index(index / extra, output.per_row + index % extra), 0);
    } else {
      const int64_t row = output.rows + below / output.padded_columns;
      output.set_scale(output.scale_index(row, below % output.padded_columns), 0);
    }
  }
};

struct DecodeScalesTask {
  const uint8_t* scales;
  BlockFormat format;
  float* output;

  HOST_DEVICE void operator()(int64_t index) const {
    output[index] = ScaleRule(format).value(int32_t{scales[index]});
  }
};

// One call for each four codes. Changes how many bits each takes, but not its value.
struct RepackTask {
  const uint8_t* input;
  uint8_t* output;
  int input_bits, output_bits;

  HOST_DEVICE void operator()(int64_t index) const {
    const uint32_t codes = read_four(input + index * input_bits / 2, 4, input_bits);
    const uint32_t mask = ((1u << output_bits) - 1) * 0x01010101u;
    write_four(output + index * output_bits / 2, 4, output_bits, codes & mask);
  }
};

}  // namespace te_overlay
