// The product of a plain matrix and a quantized one, or a stack of them.
#pragma once

#include "mx.h"

namespace te_overlay {

inline Tensor decoding_matmul(const OptionalTensor& input, const Tensor& codes,
                              const OptionalTensor& scales, Name element, Name scale, int64_t block,
                              Name layout, int64_t height, const OptionalTensor& input_multiplier,
                              const OptionalTensor& multiplier, const OptionalTensor& bias,
                              const OptionalTensor& offsets) {
  Call call(codes);
  Matmul job{{}, block_format(call, element, scale, block, height, std::nullopt, "amax")};
  call.check_input(codes, "the tensor of codes", Format::kNone);
  TORCH_CHECK_VALUE(codes.dim() == (offsets ? 3 : 2),
                    "the codes must be a matrix, or with offsets a stack of them");
  if (input) call.check_input(*input, "the input", wide_format(input->scalar_type()));
  TORCH_CHECK_VALUE(input ? input->dim() == 2 : is_fp8(job.format.element) && !offsets,
                    "the input must be a matrix, and only one of FP8 can do without it");
  job.rows = input ? input->size(0) : 1, job.length = (input ? *input : codes).size(1);
  job.columns = codes.size(-2);
  job.groups = offsets ? codes.size(0) : 1;
  TORCH_CHECK_VALUE(job.format.is_tuned() && job.length % block == 0 && job.length < 1 << 30,
                    "rows of ", job.length, " in blocks of ", block, " are not supported");
  job.matrix = blocks_of({job.groups, job.columns, job.length}, job.format, layout);
  TORCH_CHECK_VALUE(scales || job.matrix.has_float32_scales, scale, " scales are missing");
  TORCH_CHECK_VALUE(codes.numel() == job.matrix.rows * job.matrix.row_bytes,
                    "the codes are not those of rows of ", job.length);
  if (scales) {
    call.check_input(*scales, "the tensor of scales", scale_storage(job.matrix));
    check_sizes(job.matrix, codes, *scales);
  }
  TORCH_CHECK_VALUE(
      !offsets || (offsets->scalar_type() == at::kInt && offsets->dim() == 1 &&
                   offsets->numel() == job.groups && offsets->device() == codes.device()),
      "the offsets must be one int32 for each matrix, on the input's device");
  if (bias) call.check_input(*bias, "the bias", wide_format(bias->scalar_type()));
  TORCH_CHECK_VALUE(!bias || bias->numel() == job.columns, "the bias must have ", job.columns,
                    " elements");
  job.multipliers[0] = call.scalar(input_multiplier, "the input's multiplier");
  job.multipliers[1] = call.scalar(multiplier, "the matrix's multiplier");
  const Tensor output = call.empty({job.rows, job.columns}, at::kFloat);
  if (offsets || job.length == 0) output.zero_();
  if (output.numel() == 0 || codes.numel() == 0)
    return bias ? output.add_(bias->flatten()) : output;

  const auto as_float32 = [](const Tensor& x) {
    return x.scalar_type() == at::kFloat ? x : x.to(at::kFloat);
  };
  job.is_bfloat16 = input && input->scalar_type() == at::kBFloat16 && multiplies_bfloat16();
  const Tensor dense_input =
      input ? aligned(job.is_bfloat16 ? *input : as_float32(*input)) : Tensor();
  const Tensor dense_codes = aligned(codes),
               dense_scales = scales ? scales->contiguous() : Tensor();
  const Tensor dense_bias = bias ? as_float32(*bias).contiguous() : Tensor();
  const Tensor dense_offsets = offsets ? offsets->contiguous() : Tensor();
  job.input = input ? dense_input.const_data_ptr() : nullptr;
  job.matrix.codes = input_bytes(dense_codes);
  job.matrix.scales = scales ? input_bytes(dense_scales) : nullptr;
  job.bias = bias ? dense_bias.const_data_ptr<float>() : nullptr;
  job.offsets = offsets ? dense_offsets.const_data_ptr<int32_t>() : nullptr;
  job.output = static_cast<float*>(output_data(output));
  run(job, call.stream());
  return output;
}

}  // namespace te_overlay
