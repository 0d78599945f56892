// The MX operators. They always block the last axis; Python moves the wanted axis there.
#pragma once

#include <ATen/TensorUtils.h>

#include "arguments.h"

namespace te_overlay {

inline BlockFormat block_format(const Call& call, Name element, Name scale, int64_t block,
                                int64_t height, const OptionalTensor& overall, Name overall_is) {
  for (int64_t side : {block, height}) {
    TORCH_CHECK_VALUE(side > 0 && side < int64_t{1} << 31,
                      "the block size is out of range: ", side);
  }
  BlockFormat format{
      format_named(element,
                   {Format::kE4M3, Format::kE5M2, Format::kE2M3, Format::kE3M2, Format::kE2M1}),
      format_named(scale, {Format::kE8M0, Format::kE4M3, Format::kE5M3, Format::kFloat32}), block,
      height};
  format.overall = call.scalar(overall, "the tensor's own scale");
  if (overall_is == "amax") {
    TORCH_CHECK_VALUE(!overall || format.scale == Format::kE4M3 || format.scale == Format::kE5M3,
                      scale, " scales take no amax as a second scale");
  } else {
    TORCH_CHECK_VALUE(overall_is == "multiplier" || overall_is == "divisor",
                      "a second scale is an amax, a multiplier or a divisor, not ", overall_is);
    format.overall_is = overall_is == "divisor" ? Overall::kDivisor : Overall::kMultiplier;
  }
  return format;
}

inline Rounding rounding_named(Name name, Format scale) {
  if (name == "rceil") return Rounding::kCeil;
  if (name == "floor" && scale != Format::kFloat32) return Rounding::kFloor;
  if (name == "nearest_quotient" && scale != Format::kE8M0) return Rounding::kNearestQuotient;
  TORCH_CHECK_VALUE(name == "nearest" && scale != Format::kE8M0, "these scales have no rounding '",
                    name, "'");
  return Rounding::kNearest;
}

// For a tensor of `shape`, blocked along its last axis.
inline Blocks blocks_of(at::IntArrayRef shape, const BlockFormat& format, Name layout) {
  const size_t leading = std::max<size_t>(shape.size(), 2) - 2;
  const Blocks blocks(c10::multiply_integers(shape.slice(0, leading)),
                      shape.size() > 1 ? shape[leading] : 1, shape.back(), format,
                      layout_named(layout));
  TORCH_CHECK_VALUE(!blocks.has_float32_scales || blocks.layout == Layout::kPlain,
                    "float32 scales have only the plain layout");
  return blocks;
}

// Rows of whole blocks follow each other without a gap, and the kernels are fastest on long rows.
inline bool merge_rows(Blocks& blocks, const BlockFormat& format) {
  if (blocks.layout != Layout::kPlain || format.height > 1 || !format.is_tuned() ||
      blocks.length % format.block != 0) {
    return false;
  }
  Blocks row(1, 1, blocks.rows * blocks.length, format, Layout::kPlain);
  row.codes = blocks.codes, row.scales = blocks.scales, row.seed = blocks.seed;
  blocks = row;
  return true;
}

// A GPU reads up to 16 bytes at once.
inline Tensor aligned(const Tensor& tensor) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  return is_aligned ? tensor.contiguous() : tensor.clone(at::MemoryFormat::Contiguous);
}

inline Format scale_storage(const Blocks& blocks) {
  return blocks.has_float32_scales ? Format::kFloat32 : Format::kNone;
}

inline void check_sizes(const Blocks& blocks, const Tensor& codes, const Tensor& scales) {
  const int64_t scale_count = blocks.padded_rows() * blocks.padded_columns;
  TORCH_CHECK_VALUE(scales.numel() == scale_count, blocks.rows, " rows of ", blocks.length,
                    " elements take ", scale_count, " scales, not ", scales.numel());
  TORCH_CHECK_VALUE(codes.numel() == blocks.rows * blocks.row_bytes, blocks.rows, " rows of ",
                    blocks.length, " elements take ", blocks.rows * blocks.row_bytes,
                    " bytes of codes, not ", codes.numel());
}

inline Blocks output_blocks(Call& call, Blocks blocks, const OptionalTensor& codes,
                            const OptionalTensor& scales) {
  TORCH_CHECK_VALUE(scales.has_value() == codes.has_value(), "codes and scales come together");
  if (!scales) return {};
  check_sizes(blocks, *codes, *scales);
  const auto checked = [&](const Tensor& output, Name name, Format format) {
    TORCH_CHECK_VALUE(output.is_contiguous(), name, " must be contiguous");
    call.check_output(output, name, format, output.sizes());
    return static_cast<uint8_t*>(output_data(output));
  };
  blocks.scales = checked(*scales, "the buffer of scales", scale_storage(blocks));
  blocks.codes = checked(*codes, "the buffer of codes", Format::kNone);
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
  const ChooseScalesTask choose{input, job.format, output, job.skip};
  run_each(choose, choose.count(), stream);
  const EncodeElementsTask encode{input, job.format, output, job.skip};
  run_each(encode, output.rows * encode.fours_per_row(), stream);
  if (output.has_float32_scales) {
    run_each(StoreScalesTask{job.format, output, job.skip}, choose.count(), stream);
  }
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
                        const OptionalTensor& skip, int64_t height, double least_amax) {
  Call call(input);
  Quantize job{{}, block_format(call, element, scale, block, height, tensor_amax, "amax")};
  job.format.rounding = rounding_named(rounding, job.format.scale);
  job.format.least_amax = float(least_amax);
  if (input.scalar_type() == at::kBFloat16) job.format.largest_factor = as_float(0x7F7F0000);
  job.skip = call.flag(skip);
  call.check_input(input, "the input", tensor_format(source));
  const bool has_columns = codes_t || scales_t;
  TORCH_CHECK_VALUE(input.dim() > has_columns, "the input has too few axes: ", input.sizes());
  TORCH_CHECK_VALUE(!has_columns || height == 1 || height == block,
                    "both axes at once need blocks that are one row high, or square");

  job.along_rows = output_blocks(call, blocks_of(input.sizes(), job.format, layout), codes, scales);
  if (has_columns) {
    at::DimVector turned(input.sizes());
    std::swap(turned.back(), turned[turned.size() - 2]);
    job.along_columns =
        output_blocks(call, blocks_of(turned, job.format, layout), codes_t, scales_t);
  }
  if (seeds) {
    job.along_rows.seed = call.seeds(*seeds, 2);
    job.along_columns.seed = job.along_rows.seed + 1;
  }
  if (input.numel() == 0 || !(scales || scales_t)) return;

  const Tensor stack = as_stack(call.apart_from_outputs(input), has_columns || height > 1);
  job.input = {stack.size(0),
               stack.size(1),
               stack.size(2),
               tensor_format(source),
               input_matrix(stack),
               stack.stride(0),
               call.scalar(source_scale_inv, "scale_inv")};
  if (!has_columns && stack.is_contiguous() && merge_rows(job.along_rows, job.format)) {
    job.input.batches = job.input.rows = job.input.matrix.column_stride = 1;
    job.input.columns = stack.numel();
  }
  launch_quantize(job, call.stream());
}

inline Tensor mx_dequantize(const Tensor& codes, const Tensor& scales, Name element, Name scale,
                            int64_t block, Name layout, int64_t length, at::ScalarType dtype,
                            const OptionalTensor& overall, bool zero_is_zero, int64_t height,
                            Name overall_is) {
  Call call(codes);
  Dequantize job{{},
                 block_format(call, element, scale, block, height, overall, overall_is),
                 wide_format(dtype)};
  job.format.zero_is_zero = zero_is_zero;
  TORCH_CHECK_VALUE(codes.dim() > 0, "the codes need an axis");
  TORCH_CHECK_VALUE(is_plausible_size(length), "the length is out of range: ", length);
  at::DimVector shape(codes.sizes());
  shape.back() = length;
  job.input = blocks_of(shape, job.format, layout);
  call.check_input(codes, "the tensor of codes", Format::kNone);
  call.check_input(scales, "the tensor of scales", scale_storage(job.input));
  check_sizes(job.input, codes, scales);
  const Tensor output = codes.new_empty(shape, dtype);
  if (output.numel() == 0) return output;

  const Tensor dense_codes = aligned(codes);
  const Tensor dense_scales = scales.contiguous();
  job.input.codes = input_bytes(dense_codes);
  job.input.scales = input_bytes(dense_scales);
  job.output = output_data(output);
  merge_rows(job.input, job.format);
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
  BlockFormat format = block_format(call, "e4m3", scale, 1, 1, {}, "amax");
  TORCH_CHECK_VALUE(format.scale != Format::kFloat32, "float32 scales need no decoding");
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
