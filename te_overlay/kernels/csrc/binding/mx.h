// The arguments of all MX operators, and those that read MX tensors. The last axis is blocked.
#pragma once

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

inline void check_sizes(const Blocks& blocks, const Tensor& codes, const Tensor& scales,
                        int64_t rows_without_codes = 0) {
  const int64_t scale_count = blocks.padded_rows() * blocks.padded_columns;
  TORCH_CHECK_VALUE(scales.numel() == scale_count, blocks.rows, " rows of ", blocks.length,
                    " elements take ", scale_count, " scales, not ", scales.numel());
  const int64_t rows = blocks.rows - rows_without_codes;
  TORCH_CHECK_VALUE(codes.numel() == rows * blocks.row_bytes, rows, " rows of ", blocks.length,
                    " elements take ", rows * blocks.row_bytes, " bytes of codes, not ",
                    codes.numel());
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
  const Tensor output = call.empty(shape, dtype);
  if (output.numel() == 0) return output;

  const Tensor dense_codes = aligned(codes);
  const Tensor dense_scales = scales.contiguous();
  job.input.codes = input_bytes(dense_codes);
  job.input.scales = input_bytes(dense_scales);
  job.output = output_data(output);
  merge_rows(job.input, job.format);
  job.format.is_tuned() ? run(job, call.stream()) : run_any_block(job, call.stream());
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
