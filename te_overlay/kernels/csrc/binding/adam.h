// The optimizer's operator.
#pragma once

#include <ATen/core/List.h>

#include <vector>

#include "arguments.h"

namespace te_overlay {

using OptionalTensors = c10::List<OptionalTensor>;

// The values and scales at `first`, for a weight whose rows `tensor` describes.
inline BlockedBuffer blocked_buffer(const Call& call, const OptionalTensors& list, size_t first,
                                    Name name, Format format, const AdamTensor& tensor) {
  const OptionalTensor values = list[first], scales = list[first + 1];
  const bool has_scales = format != Format::kFloat32;
  TORCH_CHECK_VALUE(values && scales.has_value() == has_scales, name,
                    " needs values, and scales unless they are float32");
  const auto checked = [&](const Tensor& part, Format held, int64_t count) {
    call.check_input(part, name, held);
    TORCH_CHECK_VALUE(part.numel() == count && part.is_contiguous(), name,
                      " must be contiguous and have ", count, " elements, not ", part.sizes());
    return part.mutable_data_ptr();
  };
  if (!has_scales) return {checked(*values, format, tensor.rows * tensor.columns), nullptr};
  return {checked(*values, format, tensor.blocks() * kAdamBlock),
          static_cast<uint8_t*>(checked(*scales, Format::kE8M0, tensor.blocks()))};
}

inline AdamTensor weight_of(const Call& call, const OptionalTensors& list, size_t first) {
  const OptionalTensor values = list[first], scale_inv = list[first + 1], amax = list[first + 2];
  TORCH_CHECK_VALUE(values && scale_inv && amax, "a weight needs values, scale_inv and amax");
  call.check_input(*values, "a weight", Format::kFloat16);
  TORCH_CHECK_VALUE(values->is_contiguous(), "a weight must be contiguous");
  AdamTensor tensor{static_cast<uint16_t*>(values->mutable_data_ptr()),
                    call.mutable_scalar(scale_inv, "scale_inv"), call.mutable_scalar(amax, "amax")};
  // Rows of whole blocks follow each other without a gap, and the kernels are fastest on long rows.
  const int64_t columns = values->dim() > 0 ? values->size(-1) : 1;
  tensor.columns = columns % kAdamBlock == 0 ? values->numel() : columns;
  tensor.rows = tensor.columns == 0 ? 0 : values->numel() / tensor.columns;
  tensor.blocks_per_row = Divisor(ceil_div(tensor.columns, kAdamBlock));
  return tensor;
}

inline int64_t element_size(const OptionalTensor& tensor) {
  return tensor ? tensor->element_size() : 0;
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

inline void adam_step(const OptionalTensors& states, const OptionalTensors& gradients,
                      at::IntArrayRef seeds, int64_t step, double lr, double beta1, double beta2,
                      double eps, double weight_decay, bool decoupled, bool maximize) {
  const int64_t count = seeds.size();
  TORCH_CHECK_VALUE(count > 0 && states.size() == 7 * seeds.size() &&
                        gradients.size() == 3 * seeds.size() && states.get(0),
                    "each seed needs seven tensors of state and three of gradient");
  Call call(*states.get(0));
  Adam job{adam_settings(step, lr, beta1, beta2, eps, weight_decay, decoupled, maximize)};
  const int64_t variance_bytes = element_size(states[5]);
  job.moments = variance_bytes == 1   ? Moments::kRootVariance
                : variance_bytes == 2 ? Moments::kHalfVariance
                                      : Moments::kFloat32;
  job.gradient_format = element_size(gradients[0]) == 1 ? Format::kE4M3 : Format::kFloat32;
  const Format momentum = job.moments == Moments::kFloat32 ? Format::kFloat32 : Format::kE4M3;
  const Format variance = job.moments == Moments::kHalfVariance ? Format::kFloat16 : momentum;

  std::vector<AdamTensor> tensors(count);
  for (int64_t i = 0; i < count; ++i) {
    AdamTensor& tensor = tensors[i] = weight_of(call, states, 7 * i);
    tensor.momentum = blocked_buffer(call, states, 7 * i + 3, "a first moment", momentum, tensor);
    tensor.variance = blocked_buffer(call, states, 7 * i + 5, "a second moment", variance, tensor);
    tensor.gradient =
        blocked_buffer(call, gradients, 3 * i, "a gradient", job.gradient_format, tensor);
    tensor.gradient_multiplier = call.scalar(gradients[3 * i + 2], "a gradient's multiplier");
    tensor.seed = mixed_seed(seeds[i]);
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
