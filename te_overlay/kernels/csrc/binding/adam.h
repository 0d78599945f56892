// The optimizer's operator.
#pragma once

#include <vector>

#include "arguments.h"

namespace te_overlay {

// `three` is a ScalingTensor: its values, its scale_inv and its amax.
inline ScaledBuffer scaled_buffer(const Call& call, const Tensor* three, Name name, Format format,
                                  at::IntArrayRef shape) {
  call.check_input(three[0], name, format);
  TORCH_CHECK_VALUE(three[0].sizes() == shape && three[0].is_contiguous(), name,
                    " must be contiguous and of shape ", shape, ", not ", three[0].sizes());
  return {three[0].mutable_data_ptr(), call.mutable_scalar(three[1], "scale_inv"),
          call.mutable_scalar(three[2], "amax")};
}

inline AdamSettings adam_settings(int64_t step, double lr, double beta1, double beta2, double eps,
                                  double weight_decay, bool decoupled, bool maximize) {
  TORCH_CHECK_VALUE(
      step > 0 && lr >= 0 && eps >= 0 && beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1,
      "Adam's step, lr, eps or betas are out of range");
  const double first = 1 - std::pow(beta1, step);
  const double second = std::sqrt(1 - std::pow(beta2, step));
  // By Cauchy and Schwarz. The sum diverges for unusual betas, and then only a loose bound holds.
  const double ratio = beta1 == 0 ? 0 : beta1 * beta1 / beta2;
  const double largest = ratio < 1 ? (1 - beta1) / std::sqrt((1 - beta2) * (1 - ratio)) : 1e4;
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {narrow(beta1),
          narrow(beta2),
          narrow(1 - beta1),
          narrow(1 - beta2),
          narrow(eps * second),
          narrow(lr * second / first),
          narrow(decoupled ? 1 - lr * weight_decay : 1),
          narrow(decoupled ? 0 : weight_decay),
          maximize ? -1.0f : 1.0f,
          narrow(largest)};
}

inline uint64_t mixed_seed(uint64_t seed) {
  return uint64_t{noise_at(uint32_t{1}, seed)} << 32 | noise_at(uint32_t{0xDEADBEEF}, seed * 3);
}

inline void adam_step(at::TensorList states, at::TensorList gradients, at::IntArrayRef seeds,
                      int64_t step, double lr, double beta1, double beta2, double eps,
                      double weight_decay, bool decoupled, bool maximize) {
  const int64_t count = seeds.size();
  TORCH_CHECK_VALUE(
      count > 0 && states.size() == 9 * seeds.size() && gradients.size() == 3 * seeds.size(),
      "each seed needs nine tensors of state and three of gradient");
  Call call(states[0]);
  Adam job{adam_settings(step, lr, beta1, beta2, eps, weight_decay, decoupled, maximize)};
  job.low_bit_states = states[3].element_size() == 1;
  job.gradient_format = gradients[0].element_size() == 1 ? Format::kE4M3 : Format::kFloat32;
  const Format momentum = job.low_bit_states ? kMomentumFormat<true> : kMomentumFormat<false>;
  const Format variance = job.low_bit_states ? kVarianceFormat<true> : kVarianceFormat<false>;

  std::vector<AdamTensor> tensors(count);
  for (int64_t i = 0; i < count; ++i) {
    const Tensor* own = &states[9 * i];
    const auto shape = own[0].sizes();
    tensors[i] = {{scaled_buffer(call, own, "a weight", Format::kFloat16, shape),
                   scaled_buffer(call, own + 3, "a first moment", momentum, shape),
                   scaled_buffer(call, own + 6, "a second moment", variance, shape)},
                  scaled_buffer(call, &gradients[3 * i], "a gradient", job.gradient_format, shape),
                  own[0].numel(),
                  mixed_seed(seeds[i])};
  }
  job.scales = call.scratch<AdamScales[Adam::kMaxTensors]>()[0];
  for (int64_t first = 0; first < count; first += Adam::kMaxTensors) {
    job.count = at_most(count - first, Adam::kMaxTensors);
    std::copy_n(&tensors[first], job.count, job.tensors);
    run_each(AdamScalesTask{job}, job.count, call.stream());
    run(job, call.stream());
  }
}

}  // namespace te_overlay
