// MX blocks of a shape that has no tuned kernel. Each element gets a copy of its block's factor.
#include <algorithm>
#include <array>
#include <vector>

#include "../kernels.h"
#include "encoding.h"
#include "packed_rows.h"
#include "parallel.h"

namespace te_overlay {
namespace {

constexpr int kRun = 2048;  // The elements of a row that are in the first-level cache at once.

// Calls visit(block, from, to) for each block's share of the `count` elements after `first`.
template <class Visit>
HOST_DEVICE void for_each_share(int64_t first, int count, int64_t block, Visit visit) {
  int64_t index = first / block, end = (index + 1) * block - first;
  for (int from = 0; from < count; from = at_most(end, count), end += block) {
    visit(index++, from, static_cast<int>(at_most(end, count)));
  }
}

// It writes whole vectors, so each share overwrites what the one before it has spilt.
void spread(float* each, const float* of_blocks, int64_t first, int count, int64_t block) {
  for_each_share(first, count, block, [&](int64_t index, int from, int to) {
    for (int i = from; i < to; i += kLanes) store(each + i, splat<Floats>(of_blocks[index]));
  });
}

// For an input whose rows run across memory: a band of neighbouring rows, read together.
class Band {
 public:
  // The real values of `width` elements from `left` on.
  const float* row(const Stack& input, int64_t batch, int64_t row, int64_t left, int64_t width) {
    const int64_t stride = round_up(width, kLanes) + kLanes, top = row / kGroup * kGroup;
    if (const std::array wanted{batch, top, left}; wanted != place_) {
      place_ = wanted;
      values_.resize(kGroup * stride);
      with_tensor_format(input.format, [&](auto source) {
        fill<decltype(source)::value>(input.t(), width, stride);
      });
    }
    return &values_[(row - top) * stride];
  }

 private:
  template <Format Source>
  void fill(const Stack& lines, int64_t width, int64_t stride) {
    const auto [batch, top, left] = place_;
    float read[kLanes][kGroup] = {};
    for (int64_t at = 0; at < width; at += kLanes) {
      for (int i = 0; i < at_most(width - at, kLanes); ++i) {
        prefetch(lines.at<Storage<Source>>(batch, left + at + i + 2 * kLanes, top), 1);
        widen_run<Source>(read[i], lines, batch, left + at + i, top,
                          at_most(lines.columns - top, kGroup));
      }
      for (int first = 0; first < kGroup; first += kLanes) {
        Ints square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load<Ints>(read[i] + first);
        transpose<kLanes, 4>(square);
        UNROLLED for (int i = 0; i < kLanes; ++i)
            store(&values_[(first + i) * stride + at], square[i]);
      }
    }
  }

  std::array<int64_t, 3> place_{-1};
  std::vector<float> values_;
};

// A piece is one block high, and as many blocks wide as make whole bytes and about one run.
class Quantizer {
 public:
  explicit Quantizer(const Quantize& job)
      : job_(job),
        rule_(job.format),
        scales_(blocks_across(job) + kLanes),
        factors_(scales_.size()) {}

  static int64_t blocks_across(const Quantize& job) {
    return at_least(kRun / job.format.block / 4, 1) * 4;
  }

  void quantize(int64_t batch, int64_t top, int64_t first_block) {
    const Blocks& output = job_.along_rows;
    const int64_t block = job_.format.block, left = first_block * block;
    const int64_t blocks = at_most(output.per_row - first_block, blocks_across(job_));
    const int64_t bottom = at_most(top + job_.format.height, job_.input.rows);
    const auto for_each_run = [&](auto visit) {
      for (int64_t row = top; row < bottom; ++row) {
        for (int64_t at = 0; at < blocks * block; at += kRun) {
          visit(row, at, static_cast<int>(at_most(blocks * block - at, kRun)));
        }
      }
    };

    std::fill(scales_.begin(), scales_.end(), 0);
    for_each_run([&](int64_t row, int64_t at, int count) {
      widen(batch, row, left, at, count);
      measure(at, count);
    });
    for (int64_t i = 0; i < blocks; i += kLanes) {
      const Ints codes = rule_.code(load<Ints>(&scales_[i]));
      store(&scales_[i], rule_.stored(codes)), store(&factors_[i], rule_.factor(codes));
    }
    const int64_t first_row = batch * job_.input.rows;
    for (int64_t row = first_row + top; row < first_row + bottom; row += output.height.value()) {
      const int64_t start = output.scale_index(row, 0);
      for (int64_t i = 0; i < blocks; ++i) {
        output.set_scale(start + column_offset(output.layout, first_block + i), scales_[i]);
      }
    }
    const bool is_one_run = bottom - top == 1 && blocks * block <= kRun;
    for_each_run([&](int64_t row, int64_t at, int count) {
      if (!is_one_run) widen(batch, row, left, at, count);
      spread(each_, factors_.data(), at, count, block);
      encode(first_row + row, left + at, count);
    });
  }

 private:
  // With zeros after the end of the row.
  void widen(int64_t batch, int64_t row, int64_t left, int64_t at, int count) {
    const Stack& input = job_.input;
    const int real = at_least(at_most(input.columns - left - at, count), 0);
    if (real > 0 && input.rows >= kLanes && input.matrix.runs_down()) {
      const int64_t width = at_most(input.columns - left, blocks_across(job_) * job_.format.block);
      std::copy_n(band_.row(input, batch, row, left, width) + at, real, values_);
    } else {
      with_tensor_format(input.format, [&](auto source) {
        widen_run<decltype(source)::value>(values_, input, batch, row, left + at, real);
      });
    }
    std::fill(values_ + real, values_ + count + kGroup, 0.0f);
  }

  void measure(int64_t first, int count) {
    Ints largest[kLanes] = {};
    int64_t first_index = first / job_.format.block;
    int waiting = 0;
    const auto settle = [&] {
      const Ints found = lane_numbers() < waiting ? largest_of_each(largest) : Ints{};
      store(&scales_[first_index], at_least(found, load<Ints>(&scales_[first_index])));
      first_index += waiting, waiting = 0;
    };
    for_each_share(first, count, job_.format.block, [&](int64_t, int from, int to) {
      Ints own = {};
      for (int i = from; i < to; i += kLanes) {
        const Ints inside = lane_numbers() < to - i;
        own = at_least(magnitude_bits(load<Floats>(values_ + i)) & inside, own);
      }
      largest[waiting++] = own;
      if (waiting == kLanes) settle();
    });
    settle();
  }

  void encode(int64_t row, int64_t left, int count) {
    const Blocks& output = job_.along_rows;
    uint8_t codes[kRun], packed[kRun];
    std::fill_n(each_ + count, kGroup, 1.0f);  // The bits after the last block are zero.
    with_element_format(job_.format.element, [&](auto element) {
      constexpr int kBits = minifloat(element).bits();
      encode_run<element>(
          codes, values_, count, [&](int at) { return load<Floats>(each_ + at); },
          {rule_.divides(), output.seed}, output.noise_position(row, left), 1);
      pack_row<kBits>(packed, codes, round_up(count, 4));
      memcpy(output.codes_at(row, left, kBits), packed, packed_bytes(count, kBits));
    });
  }

  const Quantize& job_;
  const ScaleRule rule_;
  std::vector<int32_t> scales_;
  std::vector<float> factors_;
  Band band_;
  float values_[kRun + kGroup], each_[kRun + kGroup];
};

void dequantize_run(const Dequantize& job, const ScaleRule& rule, int64_t row, int64_t left) {
  const Blocks& input = job.input;
  const int64_t block = job.format.block, first = left / block, start = input.scale_index(row, 0);
  const int count = at_most(input.length - left, kRun),
            blocks = (left + count - 1) / block - first + 1;
  int32_t scales[kRun];
  float factors[kRun], values[kRun + kGroup];
  for (int i = 0; i < blocks; ++i)
    scales[i] = input.scale(start + column_offset(input.layout, first + i));
  for (int i = 0; i < blocks; i += kLanes) store(factors + i, rule.value(load<Ints>(scales + i)));
  spread(values, factors, left - first * block, count, block);

  with_element_format(job.format.element, [&](auto element) {
    constexpr int kBits = minifloat(element).bits();
    uint8_t packed[kRun], codes[kRun];
    memcpy(packed, input.codes_at(row, left, kBits), packed_bytes(count, kBits));
    unpack_row<kBits>(codes, packed, round_up(count, kGroup));
    for (int i = 0; i < count; i += kGroup) {
      const Group group = load_group<element>(codes + i);
      FOR_EACH_PART(part) {
        float* at = values + i + part * kLanes;
        store(at, group.parts[part] * load<Floats>(at));
      }
    }
  });
  with_wide_format(job.target, [&](auto target) {
    Storage<target> encoded[kRun];
    for (int i = 0; i < count; i += kGroup)
      store_group<target>(encoded + i, load<Group>(values + i));
    memcpy(static_cast<Storage<target>*>(job.output) + row * input.length + left, encoded,
           count * sizeof *encoded);
  });
}

}  // namespace

void run_any_block(const Quantize& job, Stream) {
  if (is_set(job.skip)) return;
  const int64_t height = job.format.height, width = Quantizer::blocks_across(job);
  const int64_t down = ceil_div(job.input.rows, height),
                across = ceil_div(job.along_rows.per_row, width);
  const int64_t cost = at_most(height, job.input.rows) * ceil_div(job.input.columns, across);
  parallel_for(job.input.batches * down * across, cost, [&](int64_t begin, int64_t end) {
    Quantizer quantizer(job);
    for (int64_t piece = begin; piece < end; ++piece) {
      // Successive pieces are neighbours in memory.
      const int64_t within = piece % (down * across), by_columns = job.input.matrix.runs_down();
      quantizer.quantize(piece / across / down,
                         (by_columns ? within % down : within / across) * height,
                         (by_columns ? within / down : within % across) * width);
    }
  });
}

void run_any_block(const Dequantize& job, Stream) {
  const int64_t across = ceil_div(job.input.length, kRun);
  parallel_for(job.input.rows * across, at_most(job.input.length, kRun),
               [&](int64_t begin, int64_t end) {
                 const ScaleRule rule(job.format);
                 for (int64_t piece = begin; piece < end; ++piece) {
                   dequantize_run(job, rule, piece / across, piece % across * kRun);
                 }
               });
}

}  // namespace te_overlay
