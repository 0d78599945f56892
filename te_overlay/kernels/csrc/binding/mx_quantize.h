// The operators that make MX tensors.
#pragma once

#include <ATen/TensorUtils.h>

#include <vector>

#include "mx.h"

namespace te_overlay {

inline Blocks output_blocks(Call& call, Blocks blocks, const OptionalTensor& codes,
                            const OptionalTensor& scales, int64_t rows_without_codes = 0) {
  TORCH_CHECK_VALUE(scales.has_value() == codes.has_value(), "codes and scales come together");
  if (!scales) return {};
  check_sizes(blocks, *codes, *scales, rows_without_codes);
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

inline void launch_quantize(Quantize job, Stream stream) {
  for (const Blocks& output : {job.along_rows, job.along_columns}) {
    const ZeroPaddingTask padding{output, job.skip};
    if (padding.count() > 0) run_each(padding, padding.count(), stream);
  }
  if (!job.format.is_tuned()) {
    if (job.along_rows.scales) run_any_block(job, stream);
    job.input = job.input.t(), job.along_rows = job.along_columns;
    return job.along_rows.scales ? run_any_block(job, stream) : void();
  }
  // The kernels are fastest along short strides, so a transposed view swaps the roles of the axes.
  if (job.input.rows > 1 && job.input.matrix.runs_down()) {
    job.input = job.input.t();
    std::swap(job.along_rows, job.along_columns);
  }
  run(job, stream);
}

// What the two forms of the operator share.
class Quantization {
 public:
  Call call;
  Quantize job;

  Quantization(const Tensor& input, Name source, Name element, Name scale, int64_t block,
               Name rounding, bool has_columns, const OptionalTensor& tensor_amax, int64_t height,
               double least_amax, int64_t amax_count = 1)
      : call(input),
        job{{}, block_format(call, element, scale, block, height, tensor_amax, "amax")},
        input_(input),
        has_columns_(has_columns) {
    job.format.rounding = rounding_named(rounding, job.format.scale);
    job.format.least_amax = float(least_amax);
    if (input.scalar_type() == at::kBFloat16) job.format.largest_factor = as_float(0x7F7F0000);
    call.check_input(input, "the input", job.input.format = tensor_format(source));
    TORCH_CHECK_VALUE(input.dim() > has_columns, "the input has too few axes: ", input.sizes());
    TORCH_CHECK_VALUE(!has_columns || height == 1 || height == block,
                      "both axes at once need blocks that are one row high, or square");
    TORCH_CHECK_VALUE(
        !tensor_amax || (tensor_amax->numel() == amax_count && tensor_amax->is_contiguous()),
        "the amax must be contiguous and of size ", amax_count, ", not ", tensor_amax->sizes());
  }

  at::DimVector shape(bool is_turned) const {
    at::DimVector sizes(input_.sizes());
    if (is_turned) std::swap(sizes.back(), sizes[sizes.size() - 2]);
    return sizes;
  }

  void run(const OptionalTensor& source_scale_inv, const OptionalTensor& seeds) {
    if (seeds) {
      job.along_rows.seed = call.seeds(*seeds, 2);
      job.along_columns.seed = job.along_rows.seed + 1;
    }
    const float* scale_inv = call.scalar(source_scale_inv, "scale_inv");
    if (input_.numel() == 0 || !(job.along_rows.scales || job.along_columns.scales)) return;

    const Tensor input = call.apart_from_outputs(input_);
    const Format source = job.input.format;
    const bool keeps_matrices = has_columns_ || job.format.height > 1;
    if (!keeps_matrices && input.is_contiguous() && merge_rows(job.along_rows, job.format)) {
      job.input = {1, 1, input.numel(), source, {input_bytes(input), 0, 1}, 0, scale_inv};
    } else if (input.dim() == 2) {
      job.input = {1, input.size(0), input.size(1), source, input_matrix(input), 0, scale_inv};
    } else {
      stack_ = as_stack(input, keeps_matrices);
      job.input = {stack_.size(0),       stack_.size(1),   stack_.size(2), source,
                   input_matrix(stack_), stack_.stride(0), scale_inv};
    }
    launch_quantize(job, call.stream());
  }

 private:
  const Tensor& input_;
  const bool has_columns_;
  Tensor stack_;
};

inline void mx_quantize_into(const Tensor& input, Name source, Name element, Name scale,
                             int64_t block, Name rounding, Name layout, const OptionalTensor& codes,
                             const OptionalTensor& scales, const OptionalTensor& codes_t,
                             const OptionalTensor& scales_t, const OptionalTensor& source_scale_inv,
                             const OptionalTensor& tensor_amax, const OptionalTensor& seeds,
                             const OptionalTensor& skip, int64_t height, double least_amax) {
  const bool has_columns = codes_t || scales_t;
  Quantization work(input, source, element, scale, block, rounding, has_columns, tensor_amax,
                    height, least_amax);
  Quantize& job = work.job;
  job.skip = work.call.flag(skip);
  job.along_rows =
      output_blocks(work.call, blocks_of(input.sizes(), job.format, layout), codes, scales);
  if (has_columns) {
    job.along_columns = output_blocks(work.call, blocks_of(work.shape(true), job.format, layout),
                                      codes_t, scales_t);
  }
  work.run(source_scale_inv, seeds);
}

// `tensor`, with one axis in another place. Both count from the end.
inline Tensor moved_axis(const Tensor& tensor, int64_t from, int64_t to) {
  if (from == to) return tensor;
  at::DimVector sizes(tensor.sizes()), strides(tensor.strides());
  for (at::DimVector* each : {&sizes, &strides}) {
    const int64_t moved = each->end()[from];
    each->erase(each->end() + from);
    each->insert(each->end() + to + 1, moved);
  }
  // Not a view, for autograd, which must not tie one of the results to another tensor.
  const Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, tensor.storage_offset());
  return result;
}

// Appends new codes and scales to `results`, with the last axis of `shape` at `axis`.
inline Blocks new_blocks(Quantization& work, at::DimVector shape, Name layout, int64_t axis,
                         std::vector<Tensor>& results) {
  Blocks blocks = blocks_of(shape, work.job.format, layout);
  const auto allocate = [&](at::IntArrayRef sizes, at::ScalarType dtype, int64_t last_at) {
    const Tensor tensor = work.call.empty(sizes, dtype);
    results.push_back(moved_axis(tensor, -1, last_at));
    return static_cast<uint8_t*>(output_data(tensor));
  };
  shape.back() = blocks.row_bytes;
  blocks.codes = allocate(shape, at::kByte, axis);
  shape.back() = blocks.per_row;
  if (blocks.layout != Layout::kPlain) {
    shape = {blocks.padded_rows(), blocks.padded_columns};
    if (axis != -1) std::swap(shape[0], shape[1]), axis = -1;
  } else if (work.job.format.height > 1 && shape.size() > 1) {
    shape.end()[-2] = blocks.scale_rows_per_matrix;
  }
  blocks.scales = allocate(shape, blocks.has_float32_scales ? at::kFloat : at::kByte, axis);
  return blocks;
}

inline std::vector<Tensor> mx_quantize(const Tensor& input, Name source, Name element, Name scale,
                                       int64_t block, Name rounding, Name layout, int64_t axis,
                                       bool both, int64_t height,
                                       const OptionalTensor& source_scale_inv,
                                       const OptionalTensor& tensor_amax,
                                       const OptionalTensor& seeds, double least_amax) {
  TORCH_CHECK_INDEX(axis < 0 && axis >= -input.dim() && (axis == -1 || !both),
                    "cannot make blocks along axis ", axis, " of shape ", input.sizes());
  const Tensor rows = moved_axis(input, axis, -1);
  Quantization work(rows, source, element, scale, block, rounding, both, tensor_amax, height,
                    least_amax);
  std::vector<Tensor> results;
  results.reserve(4);
  work.job.along_rows = new_blocks(work, work.shape(false), layout, axis, results);
  if (both) work.job.along_columns = new_blocks(work, work.shape(true), layout, -2, results);
  work.run(source_scale_inv, seeds);
  return results;
}

}  // namespace te_overlay
