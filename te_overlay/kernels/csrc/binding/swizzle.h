// The operators that rearrange block scales.
#pragma once

#include "arguments.h"

namespace te_overlay {

inline Swizzle plan_swizzle(at::IntArrayRef shape, Name layout, bool columnwise) {
  TORCH_CHECK_VALUE(shape.size() == 2 && is_plausible_size(shape[0]) && is_plausible_size(shape[1]),
                    "scales must be a 2-D matrix, not of shape ", shape);
  const Swizzle job{shape[columnwise], shape[!columnwise], layout_named(layout)};
  TORCH_CHECK_VALUE(job.layout != Layout::kPlain, "the plain layout needs no swizzle");
  return job;
}

inline Tensor swizzle(const Tensor& plain, Name layout, bool columnwise) {
  Call call(plain);
  Swizzle job = plan_swizzle(plain.sizes(), layout, columnwise);
  call.check_input(plain, "the tensor of scales", Format::kNone);
  const int64_t padded[] = {job.padded_rows(), job.padded_columns()};
  const Tensor swizzled = empty_bytes(plain, {padded[columnwise], padded[!columnwise]});
  if (plain.numel() == 0) return swizzled;
  job.plain = columnwise ? input_matrix(plain).t() : input_matrix(plain);
  job.swizzled = static_cast<uint8_t*>(output_data(swizzled));
  run(job, call.stream());
  return swizzled;
}

inline Tensor unswizzle(const Tensor& swizzled, at::IntArrayRef shape, Name layout,
                        bool columnwise) {
  Call call(swizzled);
  Swizzle job = plan_swizzle(shape, layout, columnwise);
  call.check_input(swizzled, "the tensor of scales", Format::kNone);
  const double bytes = static_cast<double>(job.padded_rows()) * job.padded_columns();
  TORCH_CHECK_VALUE(swizzled.numel() == bytes, shape, " scales take ", job.padded_rows(), " x ",
                    job.padded_columns(), " bytes in the ", layout, " layout, not ",
                    swizzled.numel());
  const Tensor plain = empty_bytes(swizzled, shape);
  if (bytes == 0) return plain;
  const Tensor input = swizzled.contiguous();
  job.plain = columnwise ? output_matrix(plain).t() : output_matrix(plain);
  job.swizzled = input_bytes(input);
  job.inverse = true;
  run(job, call.stream());
  return plain;
}

}  // namespace te_overlay
