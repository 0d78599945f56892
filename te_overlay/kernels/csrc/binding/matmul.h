// The product of a matrix and a quantized one, or a stack of them.
#pragma once

#include "casts.h"
#include "mx.h"

namespace te_overlay {

// A matrix, or a stack of them, contiguous and aligned, with zeros after each row up to `length`.
inline Tensor dense_rows(const Call& call, const Tensor& tensor, int64_t length) {
  const int64_t own = tensor.size(-1);
  if (own == length && tensor.is_contiguous()) return aligned(tensor);
  at::DimVector shape(tensor.sizes());
  shape.back() = length;
  const Tensor result = call.empty(shape, tensor.scalar_type());
  const Tensor filled = own == length ? result : result.narrow(-1, 0, own);
  tensor.element_size() == 1 ? copy_bytes(tensor, filled, {}, {}) : void(filled.copy_(tensor));
  if (own < length) result.narrow(-1, own, length - own).zero_();
  return result;
}

inline Tensor input_for(Matmul& job, const Call& call, const Tensor& input, Name source,
                        bool fits_bfloat16) {
  const MatmulInputs takes = matmul_inputs();
  job.is_bfloat16 = fits_bfloat16 && takes.bfloat16;
  job.input_length = takes.short_rows ? input.size(1) : job.length;
  const at::ScalarType dtype = job.is_bfloat16 ? at::kBFloat16 : at::kFloat;
  const Tensor rows = dense_rows(call, input, job.input_length);
  return rows.scalar_type() == dtype ? rows : dequantize(rows, source, {}, dtype, 0);
}

inline Tensor decoding_matmul(const OptionalTensor& input, Name source, const Tensor& codes,
                              Name element, const OptionalTensor& input_multiplier,
                              const OptionalTensor& multiplier, const OptionalTensor& bias,
                              at::ScalarType dtype, bool fits_bfloat16,
                              const OptionalTensor& scales, Name scale, int64_t block, Name layout,
                              int64_t height, const OptionalTensor& offsets) {
  Call call(codes);
  Matmul job{{}, block_format(call, element, scale, block, height, std::nullopt, "amax")};
  call.check_input(codes, "the tensor of codes", Format::kNone);
  TORCH_CHECK_VALUE(codes.dim() == (offsets ? 3 : 2),
                    "the codes must be a matrix, or with offsets a stack of them");
  const bool has_bytes = is_fp8(job.format.element);
  if (input) call.check_input(*input, "the input", tensor_format(source));
  TORCH_CHECK_VALUE(input ? input->dim() == 2 : has_bytes && !offsets,
                    "the input must be a matrix, and only one of FP8 can do without it");
  job.rows = input ? input->size(0) : 1, job.columns = codes.size(-2);
  job.groups = offsets ? codes.size(0) : 1;
  job.target = wide_format(dtype);
  job.length = round_up(codes.size(-1) * 8 / minifloat(job.format.element).bits(), block);
  TORCH_CHECK_VALUE(job.format.is_tuned() && job.length < 1 << 30, "rows of ", job.length,
                    " in blocks of ", block, " are not supported");
  TORCH_CHECK_VALUE(!input || input->size(1) <= job.length,
                    "the input's rows are longer than the matrix's");
  job.matrix = blocks_of({job.groups, job.columns, job.length}, job.format, layout);
  TORCH_CHECK_VALUE(scales || (job.matrix.has_float32_scales && has_bytes), "scales are missing");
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
  const Tensor output = call.empty({job.rows, job.columns}, dtype);
  if (offsets || job.length == 0) output.zero_();
  if (output.numel() == 0 || codes.numel() == 0)
    return bias ? output.add_(bias->flatten()) : output;

  const Tensor dense_input = input ? input_for(job, call, *input, source, fits_bfloat16) : Tensor();
  const Tensor dense_codes = dense_rows(call, codes, job.matrix.row_bytes);
  const Tensor dense_scales = scales ? scales->contiguous() : Tensor();
  const bool is_bias_ready = bias && bias->scalar_type() == at::kFloat;
  const Tensor dense_bias =
      bias ? (is_bias_ready ? *bias : bias->to(at::kFloat)).contiguous() : Tensor();
  const Tensor dense_offsets = offsets ? offsets->contiguous() : Tensor();
  job.input = input ? dense_input.const_data_ptr() : nullptr;
  job.matrix.codes = input_bytes(dense_codes);
  job.matrix.scales = scales ? input_bytes(dense_scales) : nullptr;
  job.bias = bias ? dense_bias.const_data_ptr<float>() : nullptr;
  job.offsets = offsets ? dense_offsets.const_data_ptr<int32_t>() : nullptr;
  job.output = output_data(output);
  run(job, call.stream());
  return output;
}

}  // namespace te_overlay
