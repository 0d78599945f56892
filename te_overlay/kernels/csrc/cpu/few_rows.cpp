// A few rows by a quantized matrix, which is decoded in registers.
#include <vector>

#include "../kernels.h"
#include "group.h"
#include "packed_rows.h"
#include "parallel.h"

namespace te_overlay {
namespace {

constexpr int kMaxRows = 4;  // whose sums fit in registers
// Four-bit codes are taken one vector at a time, and others one group.
constexpr int kNibbles = 8 * kLanes;

inline Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(__FMA__) || defined(__aarch64__)
  return Lanes<sizeof(Floats)>::fma(a, b, sum);
#else
  return sum + a * b;
#endif
}

// One row of the matrix, with a factor for each `1 << shift` elements, and the rows it multiplies.
struct Operands {
  const uint8_t* codes;
  const float *factors, *input;
  int64_t length;  // of each input row, padded to whole steps
  int shift;
};

// Each half of a step is summed by itself, and then scaled.
template <int Rows, class Step>
HOST_DEVICE void sum_steps(const Operands& row, Step step, float* sums) {
  constexpr int kVectors = Step::kElements / kLanes / 2, kChains = Rows <= 2 ? 2 : 1;
  Floats totals[Rows][kChains] = {};
  for (int64_t at = 0; at < row.length; at += Step::kElements) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Floats weights[kVectors];
      const Floats factor = step.decode(row, at, half, weights);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        const float* x = row.input + r * row.length + at + half * kVectors * kLanes;
        Floats part = weights[0] * load<Floats>(x);
#pragma GCC unroll 4
        for (int i = 1; i < kVectors; ++i) {
          part = add_product(part, weights[i], load<Floats>(x + i * kLanes));
        }
        totals[r][half % kChains] = add_product(totals[r][half % kChains], part, factor);
      }
    }
  }
  for (int r = 0; r < Rows; ++r) {
    const Floats total = kChains == 2 ? totals[r][0] + totals[r][kChains - 1] : totals[r][0];
    sums[r] = 0;
    for (int lane = 0; lane < kLanes; ++lane) sums[r] += total[lane];
    sums[r] *= step.unit();
  }
}

// For codes that come one to a byte.
template <Format Element>
struct ByteStep {
  static constexpr int kElements = 32;

  float unit() const { return half_to_element<Element>(); }

  HOST_DEVICE Floats decode(const Operands& row, int64_t at, int half, Floats* weights) const {
    at += half * kElements / 2;
    for (int i = 0; i < kElements / 2 / kLanes; i += 2) {
      const Words codes = load_bytes_as_words(row.codes + at + i * kLanes);
      widen_halves(embed_in_half<Element>(codes), weights + i);
    }
    return splat<Floats>(row.factors[at >> row.shift]);
  }
};

// Looks up the two bytes of each code's bfloat16. That leaves the elements in another order.
struct NibbleStep {
  static constexpr int kElements = kNibbles;
  WideBytes low_bytes, high_bytes;

  NibbleStep() {
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int32_t bits = as_int(te_overlay::decode<Format::kE2M1>(int32_t{i % 16}));
      low_bytes[i] = bits >> 16, high_bytes[i] = bits >> 24;
    }
  }

  // The element of a step that comes at a place in the order of `decode`.
  static int element_at(int place) {
    const int lane = place % kLanes, vector = place / kLanes % 4, half = place / kLanes / 4;
    return lane / 4 * 32 + half * 16 + lane % 4 * 4 + vector % 2 * 2 + vector / 2;
  }

  float unit() const { return 1; }

  HOST_DEVICE Floats decode(const Operands& row, int64_t at, int half, Floats* weights) const {
    const Words packed = load<Words>(row.codes + at / 2);
    for (int nibble = 0; nibble < 2; ++nibble) {
      const WideBytes codes = WideBytes((packed >> 4 * nibble) & 0x0F0F);
      const Ints pairs = zip_half(look_up(low_bytes, codes), look_up(high_bytes, codes), half);
      weights[2 * nibble] = as_float(pairs << 16),
                  weights[2 * nibble + 1] = as_float(pairs & -65536);
    }
    const float* factors = row.factors;
    at += half * 16;
    return splat_by_fours(factors[at >> row.shift], factors[(at + kElements - 32) >> row.shift]);
  }
};

using RowKernel = void (*)(const Operands&, float* sums);

template <Format Element, int Rows>
void sum_row(const Operands& row, float* sums) {
  if constexpr (Element == Format::kE2M1) {
    static const NibbleStep step;
    sum_steps<Rows>(row, step, sums);
  } else {
    sum_steps<Rows>(row, ByteStep<Element>{}, sums);
  }
}

template <Format Element>
void sum_squares(const Operands& row, float* sum) {
  const ByteStep<Element> step;
  constexpr int kVectors = 16 / kLanes;
  Floats total = {};
  for (int64_t at = 0; at < row.length; at += 32) {
    Floats parts[2] = {}, values[kVectors];
    for (int half = 0; half < 2; ++half) {
      const Floats factor = step.decode(row, at, half, values);
      for (Floats value : values) {
        value = value * step.unit() * factor;
        parts[half] = add_product(parts[half], value, value);
      }
    }
    total += parts[0] + parts[1];
  }
  *sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) *sum += total[lane];
}

// The input, padded with zeros to whole steps, in the order in which they meet it.
std::vector<float> arranged_input(const FewRows& job, int64_t length) {
  std::vector<float> arranged(job.rows * length);
  int order[kNibbles];
  for (int i = 0; i < kNibbles; ++i) {
    order[i] = job.format.element == Format::kE2M1 ? NibbleStep::element_at(i) : i;
  }
  for (int64_t row = 0; row < job.rows && job.input; ++row) {
    for (int64_t i = 0; i < length; ++i) {
      const int64_t from = i - i % kNibbles + order[i % kNibbles];
      if (from < job.length) arranged[row * length + i] = job.input[row * job.length + from];
    }
  }
  return arranged;
}

}  // namespace

void run(const FewRows& job, Stream) {
  const Blocks& matrix = job.matrix;
  const int bits = minifloat(job.format.element).bits(), shift = __builtin_ctz(job.format.block);
  const int64_t length = round_up(job.length, bits == 4 ? kNibbles : 32);
  const std::vector<float> input = arranged_input(job, length);
  RowKernel kernels[kMaxRows];
  with_element_format(job.format.element, [&](auto element) {
    constexpr Format kElement = decltype(element)::value;
    kernels[0] = sum_row<kElement, 1>, kernels[1] = sum_row<kElement, 2>;
    kernels[2] = sum_row<kElement, 3>, kernels[3] = sum_row<kElement, 4>;
    if constexpr (is_fp8(kElement)) {
      if (!job.input) kernels[0] = sum_squares<kElement>;
    }
  });
  std::vector<int64_t> scale_offsets(matrix.per_row);
  for (int64_t i = 0; i < matrix.per_row; ++i) scale_offsets[i] = column_offset(matrix.layout, i);

  // Groups differ in size, so each is shared out by itself.
  for (int64_t group = 0; group < job.groups; ++group) {
    const auto [first, last] = job.rows_of(group);
    parallel_for(first < last ? job.columns : 0, length,
                 [&, first = first, last = last](int64_t begin, int64_t end) {
                   const ScaleRule rule(job.format);
                   float by_byte[256];
                   for (int byte = 0; byte < 256 && !matrix.has_float32_scales; ++byte)
                     by_byte[byte] = rule.value(byte);
                   std::vector<float> factors(ceil_div(length, job.format.block), 1.0f);
                   std::vector<uint8_t> copied(length);
                   for (int64_t column = begin; column < end; ++column) {
                     const int64_t row = group * job.columns + column,
                                   start = matrix.scale_index(row, 0);
                     if (matrix.scales && matrix.has_float32_scales) {
                       memcpy(factors.data(), matrix.scales + 4 * start, 4 * matrix.per_row);
                     } else if (matrix.scales) {
                       const uint8_t* scales = matrix.scales + start;
                       for (int64_t i = 0; i < matrix.per_row; ++i)
                         factors[i] = by_byte[scales[scale_offsets[i]]];
                     }
                     const uint8_t* codes = matrix.codes_at(row, 0, bits);
                     if (bits == 6) unpack_row<6>(copied.data(), codes, job.length);
                     if (bits == 4 && length > job.length)
                       memcpy(copied.data(), codes, job.length / 2);
                     if (bits == 6 || length > job.length) codes = copied.data();
                     for (int64_t top = first; top < last; top += kMaxRows) {
                       const int count = at_most(last - top, kMaxRows);
                       float sums[kMaxRows];
                       kernels[count - 1](
                           {codes, factors.data(), &input[top * length], length, shift}, sums);
                       for (int r = 0; r < count; ++r)
                         job.output[(top + r) * job.columns + column] = sums[r];
                     }
                   }
                 });
  }
}

}  // namespace te_overlay
