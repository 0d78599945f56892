// The MX operators. They always block the last axis; Python moves the wanted axis there.
#pragma once

#include <ATen/TensorUtils.h>

#include "arguments.h"

namespace te_overlay {

inline BlockFormat block_format(const Call& call, Name element, Name scale, int64_t block,
                                const OptionalTensor& tensor_amax) {
  TORCH_CHECK_VALUE(block > 0 && block < int64_t{1} << 31,
                    "the block size is out of range: ", block);
  BlockFormat format{format_named(element, {Format::kE4M3, Format::kE5M2, Format::kE2M3,
                                            Format::kE3M2, Format::kE2M1}),
                     format_named(scale, {Format::kE8M0, Format::kE4M3, Format::kE5M3}), block};
  format.tensor_amax = call.scalar(tensor_amax, "the tensor's amax");
  TORCH_CHECK_VALUE(!tensor_amax || format.scale != Format::kE8M0,
                    "E8M0 scales take no second scale");
  return format;
}

inline Rounding rounding_named(Name name, Format scale) {
  if (name == "rceil") return Rounding::kCeil;
  if (name == "floor") return Rounding::kFloor;
  TORCH_CHECK_VALUE(name == "nearest" && scale != Format::kE8M0, "these scales have no rounding '",
                    name, "'");
  return Rounding::kNearest;
}

inline int64_t rows_in(at::IntArrayRef shape) {
  return c10::multiply_integers(shape.slice(0, shape.size() - 1));
}

inline void check_sizes(const Blocks& blocks, const OptionalTensor& codes, const Tensor& scales) {
  const int64_t scale_bytes = blocks.padded_rows() * blocks.padded_columns;
  TORCH_CHECK_VALUE(scales.numel() == scale_bytes, blocks.rows, " rows of ", blocks.length,
                    " elements take ", scale_bytes, " scales, not ", scales.numel());
  TORCH_CHECK_VALUE(!codes || codes->numel() == blocks.rows * blocks.row_bytes, blocks.rows,
                    " rows of ", blocks.length, " elements take ", blocks.rows * blocks.row_bytes,
                    " bytes of codes, not ", codes->numel());
}

inline Blocks output_blocks(Call& call, Blocks blocks, const OptionalTensor& codes,
                            const OptionalTensor& scales) {
  TORCH_CHECK_VALUE(scales || !codes, "codes cannot be written without their scales");
  if (!scales) return {};
  check_sizes(blocks, codes, *scales);
  const auto checked = [&](const Tensor& output, Name name) {
    call.check_output(output, name, Format::kNone, output.sizes());
    TORCH_CHECK_VALUE(output.is_contiguous(), name, " must be contiguous");
    return static_cast<uint8_t*>(output_data(output));
  };
  blocks.scales = checked(*scales, "the buffer of scales");
  if (codes) blocks.codes = checked(*codes, "the buffer of codes");
  return blocks;
}

// A 3-D view of `input`, or else a copy. Unless the matrices matter, any split of the leading
// axes into batches and rows will do.
inline Tensor as_stack(const Tensor& input, bool keep_matrices) {
  const int64_t columns = input.size(-1), lines = input.numel() / columns;
  const int64_t last = std::max<int64_t>(input.dim() - 2, 0);
  for (int64_t split = keep_matrices ? last : 0;; ++split) {
    const int64_t batches = c10::multiply_integers(input.sizes().slice(0, split));
    const int64_t shape[] = {batches, lines / batches, columns};
    if (split == last || at::detail::computeStride(input.sizes(), input.strides(), shape)) {
      return input.reshape(shape);
    }
  }
}

inline void quantize_with_tasks(const Quantize& job, const Stack& input, const Blocks& output,
                                Stream stream) {
  if (!output.scales) return;
  if (!job.scales_given) {
    const ChooseScalesTask choose{input, job.format, output, job.skip};
    run_each(choose, output.rows * output.per_row, stream);
  }
  const EncodeElementsTask encode{input, job.format, output, job.skip};
  if (output.codes) run_each(encode, output.rows * encode.fours_per_row(), stream);
}

inline void launch_quantize(Quantize job, Stream stream) {
  for (const Blocks& output : {job.along_rows, job.along_columns}) {
    const ZeroPaddingTask padding{output, job.skip};
    if (padding.count() > 0) run_each(padding, padding.count(), stream);
  }
  if (!job.format.is_tuned()) {
    quantize_with_tasks(job, job.input, job.along_rows, stream);
    return quantize_with_tasks(job, job.input.t(), job.along_columns, stream);
  }
  // The kernels are fastest along short strides, so a transposed view swaps the roles of the axes.
  if (job.input.rows > 1 && job.input.matrix.runs_down()) {
    job.input = job.input.t();
    std::swap(job.along_rows, job.along_columns);
  }
  run(job, stream);
}

inline void mx_quantize(const Tensor& input, Name source, Name element, Name scale, int64_t block,
                        Name rounding, Name layout, const OptionalTensor& codes,
                        const OptionalTensor& scales, const OptionalTensor& codes_t,
                        const OptionalTensor& scales_t, const OptionalTensor& source_scale_inv,
                        const OptionalTensor& tensor_amax, const OptionalTensor& seeds,
                        const OptionalTensor& skip, bool scales_given) {
  Call call(input);
  Quantize job{{}, block_format(call, element, scale, block, tensor_amax)};
  job.format.rounding = rounding_named(rounding, job.format.scale);
  job.scales_given = scales_given;
  job.skip = call.flag(skip);
  call.check_input(input, "the input", tensor_format(source));
  TORCH_CHECK_VALUE(input.dim() > scales_t.has_value(),
                    "the input has too few axes: ", input.sizes());

  const Blocks by_rows(rows_in(input.sizes()), input.size(-1), job.format, layout_named(layout));
  job.along_rows = output_blocks(call, by_rows, codes, scales);
  if (codes_t || scales_t) {
    const Blocks by_columns(rows_in(input.mT().sizes()), input.size(-2), job.format,
                            by_rows.layout);
    job.along_columns = output_blocks(call, by_columns, codes_t, scales_t);
  }
  if (seeds) {
    TORCH_CHECK_VALUE(seeds->scalar_type() == at::kLong && seeds->numel() == 2 &&
                          seeds->is_contiguous() && seeds->device() == input.device(),
                      "the seeds must be two int64 values on the input's device");
    call.check_storage(*seeds, "the tensor of seeds");
    job.along_rows.seed = static_cast<const uint64_t*>(seeds->const_data_ptr());
    job.along_columns.seed = job.along_rows.seed + 1;
  }
  if (input.numel() == 0 || !(scales || scales_t)) return;

  const Tensor stack = as_stack(call.apart_from_outputs(input), scales_t.has_value());
  job.input = {stack.size(0),
               stack.size(1),
               stack.size(2),
               tensor_format(source),
               input_matrix(stack),
               stack.stride(0),
               call.scalar(source_scale_inv, "scale_inv")};
  launch_quantize(job, call.stream());
}

inline Tensor mx_dequantize(const Tensor& codes, const Tensor& scales, Name element, Name scale,
                            int64_t block, Name layout, int64_t length, at::ScalarType dtype,
                            const OptionalTensor& tensor_amax, bool zero_is_zero) {
  Call call(codes);
  Dequantize job{{}, block_format(call, element, scale, block, tensor_amax), wide_format(dtype)};
  job.format.zero_is_zero = zero_is_zero;
  call.check_input(codes, "the tensor of codes", Format::kNone);
  call.check_input(scales, "the tensor of scales", Format::kNone);
  TORCH_CHECK_VALUE(codes.dim() > 0, "the codes need an axis");
  TORCH_CHECK_VALUE(is_plausible_size(length), "the length is out of range: ", length);
  at::DimVector shape(codes.sizes());
  shape.back() = length;
  job.input = Blocks(rows_in(shape), length, job.format, layout_named(layout));
  check_sizes(job.input, codes, scales);
  const Tensor output = codes.new_empty(shape, dtype);
  if (output.numel() == 0) return output;

  const Tensor dense_codes = codes.contiguous(), dense_scales = scales.contiguous();
  job.input.codes = input_bytes(dense_codes);
  job.input.scales = input_bytes(dense_scales);
  job.output = output_data(output);
  if (job.format.is_tuned()) {
    run(job, call.stream());
  } else {
    const DecodeElementsTask task{job.input, job.format, job.target, job.output};
    run_each(task, output.numel(), call.stream());
  }
  return output;
}

inline Tensor mx_decode_scales(const Tensor& scales, Name scale, bool zero_is_zero) {
  Call call(scales);
  BlockFormat format = block_format(call, "e4m3", scale, 1, {});
  format.zero_is_zero = zero_is_zero;
  call.check_input(scales, "the tensor of scales", format.scale);
  const Tensor dense = scales.contiguous(), output = scales.new_empty(scales.sizes(), at::kFloat);
  const DecodeScalesTask task{input_bytes(dense), format, output.mutable_data_ptr<float>()};
  run_each(task, scales.numel(), call.stream());
  return output;
}

inline Tensor mx_repack(const Tensor& codes, int64_t input_bits, int64_t output_bits) {
  Call call(codes);
  call.check_input(codes, "the tensor of codes", Format::kNone);
  for (int64_t bits : {input_bits, output_bits}) {
    TORCH_CHECK_VALUE(bits == 4 || bits == 6 || bits == 8, "codes have 4, 6 or 8 bits, not ", bits);
  }
  TORCH_CHECK_VALUE(codes.dim() > 0 && codes.size(-1) % (input_bits / 2) == 0,
                    "each row must hold a multiple of four codes");
  at::DimVector shape(codes.sizes());
  shape.back() = shape.back() * output_bits / input_bits;
  const Tensor dense = codes.contiguous(), output = empty_bytes(codes, shape);
  const RepackTask task{input_bytes(dense), output.mutable_data_ptr<uint8_t>(),
                        static_cast<int>(input_bits), static_cast<int>(output_bits)};
  run_each(task, codes.numel() / (input_bits / 2), call.stream());
  return output;
}

}  // namespace te_overlay
