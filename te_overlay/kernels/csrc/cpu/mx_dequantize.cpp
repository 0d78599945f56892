// MX dequantization, a run of one row, or of a few short ones, at a time.
#include "../kernels.h"
#include "packed_rows.h"
#include "parallel.h"

namespace te_overlay {
namespace {

constexpr int kRun = 4096, kMinBlock = 16, kMaxBlocks = kRun / kMinBlock;

// Block `i >> shift` of `factors` scales element i.
using RowKernel = void (*)(void* output, const uint8_t* packed, int count, const float* factors,
                           int shift);

template <Format Element, Format Target>
void decode_row(void* output, const uint8_t* packed, int count, const float* factors, int shift) {
  constexpr int kBits = minifloat(Element).bits();
  using Out = Storage<Target>;
  uint8_t unpacked[kRun];
  if (kBits < 8) unpack_row<kBits>(unpacked, packed, round_up(count, kMinBlock));
  int done = 0;
  in_whole_groups(kBits < 8 ? unpacked : packed, 1, static_cast<Out*>(output), 1, count,
                  [&done, factors, shift](const uint8_t* from, Out* to, int padded) {
                    const int first = done;
                    for (int i = 0; i < padded; i += kGroup) {
                      Group group = load_group<Element>(from + i);
                      FOR_EACH_PART(part) {
                        group.parts[part] *=
                            factors[(first + i + (part * kLanes & -kMinBlock)) >> shift];
                      }
                      store_group<Target>(to + i, group);
                    }
                    done += padded;
                  });
}

RowKernel row_kernel(const Dequantize& job) {
  RowKernel kernel = nullptr;
  with_element_format(job.format.element, [&](auto element) {
    with_wide_format(job.target, [&](auto target) {
      kernel = decode_row<decltype(element)::value, decltype(target)::value>;
    });
  });
  return kernel;
}

}  // namespace

void run(const Dequantize& job, Stream) {
  const Blocks& input = job.input;
  const RowKernel kernel = row_kernel(job);
  const int bits = minifloat(job.format.element).bits(), shift = __builtin_ctz(job.format.block);
  const int width = at_most(input.per_row << shift, kRun), height = kRun / width;
  const int64_t across = ceil_div(input.length, width);
  parallel_for(ceil_div(input.rows, height) * across, kRun, [&](int64_t begin, int64_t end) {
    const ScaleRule rule(job.format);
    int32_t scales[kMaxBlocks];
    float factors[kMaxBlocks + 1];  // A row of 16 is decoded as a group of 32.
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t top = piece / across * height, left = piece % across * width;
      const int rows = at_most(input.rows - top, height);
      const int columns = at_most(input.length - left, width);
      const int blocks = ceil_div(columns, job.format.block);
      for_each_scale<kMaxBlocks, false>(
          input, top, left >> shift, rows, blocks,
          [&](int i, int j, int32_t scale) { scales[i * blocks + j] = scale; });
      for (int i = 0; i < rows * blocks; i += kLanes) {
        store(factors + i, rule.value(load<Ints>(scales + i)));
      }
      for (int row = 0; row < rows; ++row) {
        const int64_t index = (top + row) * input.length + left;
        kernel(static_cast<char*>(job.output) + index * storage_bytes(job.target),
               input.codes_at(top + row, left, bits), columns, factors + row * blocks, shift);
      }
    }
  });
}

}  // namespace te_overlay
