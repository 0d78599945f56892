// The fused Adam step.
#include "../kernels.h"
#include "group.h"
#include "parallel.h"

namespace te_overlay {
namespace {

constexpr int64_t kRun = 1 << 13;

template <bool LowBit, Format Gradient>
class Stepper {
 public:
  Stepper(const Adam& job, int index)
      : tensor_(job.tensors[index]), settings_(job.settings), scales_(job.scales[index]) {}

  void step(int64_t begin, int64_t end) {
    auto* weight = static_cast<uint16_t*>(tensor_.parts[kWeight].data);
    auto* momentum = static_cast<Storage<kMomentumFormat<LowBit>>*>(tensor_.parts[kMomentum].data);
    auto* variance = static_cast<Storage<kVarianceFormat<LowBit>>*>(tensor_.parts[kVariance].data);
    auto* gradient = static_cast<Storage<Gradient>*>(tensor_.gradient.data);
    const int64_t whole = (end - begin) / kGroup * kGroup, tail = begin + whole;
    step_groups(weight + begin, momentum + begin, variance + begin, gradient + begin, begin, whole);
    if (tail < end) {
      Tail w(weight + tail, end - tail);
      Tail m(momentum + tail, end - tail);
      Tail v(variance + tail, end - tail);
      Tail g(gradient + tail, end - tail);
      step_groups(w.padded, m.padded, v.padded, g.padded, tail, kGroup, end - tail);
      w.write_back(), m.write_back(), v.write_back();
    }
    for (int part = 0; part < kAdamParts; ++part) {
      const float largest = as_float(largest_lane(amax_[part])) / scales_.encode[part];
      raise_to(tensor_.parts[part].amax, as_int(largest));
    }
  }

 private:
  template <class T>
  struct Tail {
    Tail(T* real, int64_t count) : real(real), count(count) {
      memcpy(padded, real, count * sizeof(T));
    }
    void write_back() const { memcpy(real, padded, count * sizeof(T)); }
    T* real;
    int64_t count;
    T padded[kGroup] = {};
  };

  template <class M, class V, class G>
  __attribute__((noinline)) void step_groups(uint16_t* weight, M* momentum, V* variance,
                                             const G* gradient, int64_t first, int64_t count,
                                             int real = kGroup) {
    const AdamSettings settings = settings_;
    const AdamScales scales = scales_;
    const uint64_t seed = tensor_.seed;
    UnsignedLike<Floats> positions;
    for (int i = 0; i < kLanes; ++i) positions[i] = first + i;
    Ints amax[kAdamParts] = {amax_[0], amax_[1], amax_[2]};
    for (int64_t i = 0; i < count; i += kGroup) {
      Group w = load_group<Format::kFloat16>(weight + i), g = load_group<Gradient>(gradient + i);
      Group m = load_group<kMomentumFormat<LowBit>>(momentum + i);
      Group v = load_group<kVarianceFormat<LowBit>>(variance + i);
      FOR_EACH_PART(part) {
        adam_update<LowBit>(w.parts[part], m.parts[part], v.parts[part], g.parts[part],
                            noise_at(positions, seed), settings, scales,
                            [](Floats x) { return square_root(x); });
        positions += kLanes;
      }
      store_group<Format::kFloat16>(weight + i, w);
      store_group<kMomentumFormat<LowBit>>(momentum + i, m);
      store_group<kVarianceFormat<LowBit>>(variance + i, v);
      // With an epsilon of zero, the padding's weights have become NaN.
      if (real < kGroup)
        memset(reinterpret_cast<float*>(&w) + real, 0, (kGroup - real) * sizeof(float));
      FOR_EACH_PART(part) {
        amax[kWeight] = at_least(magnitude_bits(w.parts[part]), amax[kWeight]);
        amax[kMomentum] = at_least(magnitude_bits(m.parts[part]), amax[kMomentum]);
        amax[kVariance] = at_least(magnitude_bits(v.parts[part]), amax[kVariance]);
      }
    }
    for (int part = 0; part < kAdamParts; ++part) amax_[part] = amax[part];
  }

  const AdamTensor& tensor_;
  const AdamSettings& settings_;
  const AdamScales& scales_;
  Ints amax_[kAdamParts] = {};
};

}  // namespace

void run(const Adam& job, Stream) {
  int64_t first_run[Adam::kMaxTensors + 1] = {};
  for (int i = 0; i < job.count; ++i)
    first_run[i + 1] = first_run[i] + ceil_div(job.tensors[i].count, kRun);
  parallel_for(first_run[job.count], 4 * kRun, [&](int64_t begin, int64_t end) {
    for (int i = 0; i < job.count; ++i) {
      const int64_t from = at_least(begin - first_run[i], 0) * kRun;
      const int64_t to = at_most((end - first_run[i]) * kRun, job.tensors[i].count);
      if (from >= to) continue;
      with_adam_formats(job, [&](auto low_bit, auto gradient) {
        Stepper<decltype(low_bit)::value, decltype(gradient)::value>(job, i).step(from, to);
      });
    }
  });
}

}  // namespace te_overlay
