// From a run of one row's values to its codes, one to a byte.
#pragma once

#include "../matrix.h"
#include "../stochastic.h"
#include "group.h"

namespace te_overlay {

// The real values. It writes whole groups, whatever `count` is.
template <Format Source>
HOST_DEVICE void widen_run(float* to, const Stack& input, int64_t batch, int64_t row, int64_t left,
                           int count) {
  using In = Storage<Source>;
  in_whole_groups(input.at<In>(batch, row, left), input.matrix.column_stride,
                  static_cast<char*>(nullptr), 1, count,
                  [&to, unscale = input.unscale()](const In* from, char*, int64_t padded) {
                    float* at = to;
                    for (int64_t i = 0; i < padded; i += kGroup, at += kGroup) {
                      const Group group = load_group<Source>(from + i);
                      FOR_EACH_PART(part) store(at + part * kLanes, group.parts[part] * unscale);
                    }
                    to = at;
                  });
}

// How scaled values become codes.
struct Encoding {
  bool divides;
  const uint64_t* seed;
};

// Encodes `count` values. Lane i of the vector at `at` has the noise position
// first + (at + i) * step, and factor_at(at) gives its factors.
template <Format Element, bool IsUsual, class FactorAt>
HOST_DEVICE void encode_run(uint8_t* codes, const float* values, int count, FactorAt factor_at,
                            Encoding how, uint32_t first, uint32_t step) {
  UnsignedLike<Floats> lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = first + i * step;
  for (int i = 0; i < count; i += kGroup) {
    Group group;
    FOR_EACH_PART(part) {
      const int at = i + part * kLanes;
      const Floats value = load<Floats>(values + at), factor = factor_at(at);
      group.parts[part] = !IsUsual && how.divides ? value / factor : value * factor;
      if (!IsUsual && how.seed) {
        const auto noise = noise_at(lanes + at * step, *how.seed);
        group.parts[part] = round_stochastically(group.parts[part], noise, minifloat(Element));
      }
    }
    store_group<Element>(codes + i, group);
  }
}

template <Format Element, class FactorAt>
HOST_DEVICE void encode_run(uint8_t* codes, const float* values, int count, FactorAt factor_at,
                            Encoding how, uint32_t first, uint32_t step) {
  how.divides || how.seed
      ? encode_run<Element, false>(codes, values, count, factor_at, how, first, step)
      : encode_run<Element, true>(codes, values, count, factor_at, how, first, step);
}

}  // namespace te_overlay
