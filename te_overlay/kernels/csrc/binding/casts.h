// The operators with one scale per tensor.
#pragma once

#include <ATen/TensorUtils.h>
#include <ATen/ops/empty_like.h>

#include <vector>

#include "arguments.h"

namespace te_overlay {

// Checks a conversion's tensors, and presents them to the kernels as matrices.
class Conversion {
 public:
  Convert job;

  Conversion(Call& call, const Tensor& input, Format source, Format target,
             const OptionalTensor& output, const OptionalTensor& transposed) {
    call.check_input(input, "the input", source);
    if (output) call.check_output(*output, "the output", target, input.sizes());
    if (transposed) {
      TORCH_CHECK_VALUE(input.dim() == 2, "a transpose needs a 2-D input, not ", input.sizes());
      TORCH_CHECK_VALUE(storage_bytes(target) == 1, "only FP8 can be transposed");
      call.check_output(*transposed, "the transposed output", target,
                        {input.size(1), input.size(0)});
    }
    job.source = source;
    job.target = output || transposed ? target : Format::kNone;
    job.rows = job.columns = 0;
    if (input.numel() == 0) return;

    input_ = call.apart_from_outputs(input);
    if (output) output_ = *output;
    if (!transposed && is_one_run()) {
      job.rows = 1;
      job.columns = input.numel();
      job.input = {input_bytes(input_), 0, 1};
      if (output) job.output = {output_data(output_), 0, 1};
      return;
    }
    if (input.dim() != 2) flatten_to_matrices();
    job.rows = input_.size(0);
    job.columns = input_.size(1);
    job.input = input_matrix(input_);
    if (output) job.output = output_matrix(output_);
    if (transposed) job.transposed = output_matrix(*transposed);
    follow_memory_order();
  }

  bool empty() const { return job.rows == 0; }

  void finish() const {
    if (scattered_output_.defined()) scattered_output_.copy_(output_.view_as(scattered_output_));
  }

 private:
  bool is_one_run() const {
    if (!output_.defined()) return input_.is_non_overlapping_and_dense();
    if (input_.is_contiguous() && output_.is_contiguous()) return true;
    return input_.is_non_overlapping_and_dense() && input_.strides() == output_.strides();
  }

  // Copies a tensor whose leading axes do not merge into one.
  void flatten_to_matrices() {
    const int64_t columns = input_.size(-1), shape[] = {input_.numel() / columns, columns};
    input_ = input_.reshape(shape);
    if (!output_.defined()) return;
    if (!at::detail::computeStride(output_.sizes(), output_.strides(), shape)) {
      scattered_output_ = output_;
      output_ = output_.contiguous();
    }
    output_ = output_.view(shape);
  }

  // The kernels are fastest along short strides, so a transposed view swaps the roles of the axes.
  void follow_memory_order() {
    const auto by_columns = [](const Matrix& m) { return m.row_stride < m.column_stride; };
    if (job.columns == 1 || (job.rows > 1 && job.input.runs_down())) {
      std::swap(job.rows, job.columns);
      job.input = job.input.t();
      job.output = job.output.t();
      job.transposed = job.transposed.t();
    }
    const bool output_turned = !job.output.data || by_columns(job.output);
    const bool transposed_turned = !job.transposed.data || by_columns(job.transposed);
    if (storage_bytes(job.target) == 1 && job.rows > 1 && output_turned && transposed_turned) {
      const Matrix output = job.transposed.t();
      job.transposed = job.output.t();
      job.output = output;
    }
  }

  Tensor input_, output_, scattered_output_;
};

// A kernel reads some scalars while it writes others.
inline void check_distinct(std::initializer_list<const float*> scalars) {
  for (auto a = scalars.begin(); a != scalars.end(); ++a) {
    for (auto b = scalars.begin(); b != a; ++b) {
      TORCH_CHECK_VALUE(!*a || *a != *b, "scale, amax, scale_inv and the no-op flag share memory");
    }
  }
}

// A cast whose arguments are all checked, and that has not run yet.
inline Conversion checked_cast(Call& call, const Tensor& input, Name target,
                               const OptionalTensor& output, const OptionalTensor& transposed,
                               const OptionalTensor& scale, const OptionalTensor& amax,
                               const OptionalTensor& scale_inv, at::IntArrayRef indices,
                               const OptionalTensor& skip) {
  Conversion conversion(call, input, wide_format(input.scalar_type()), tensor_format(target),
                        output, transposed);
  if (conversion.empty()) return conversion;
  Convert& job = conversion.job;
  job.amax = call.mutable_scalar(amax, "amax", indices[1]);
  job.scale_inv = call.mutable_scalar(scale_inv, "scale_inv", indices[2]);
  job.scale = call.scalar(scale, "the scale", indices[0]);
  job.skip = call.flag(skip);
  check_distinct({job.scale, job.amax, job.scale_inv, job.skip});
  return conversion;
}

inline void cast(const Tensor& input, Name target, const OptionalTensor& output,
                 const OptionalTensor& transposed, const OptionalTensor& scale,
                 const OptionalTensor& amax, const OptionalTensor& scale_inv, int64_t scale_index,
                 int64_t amax_index, int64_t scale_inv_index, const OptionalTensor& skip,
                 bool amax_keeps_nan) {
  Call call(input);
  Conversion conversion = checked_cast(call, input, target, output, transposed, scale, amax,
                                       scale_inv, {scale_index, amax_index, scale_inv_index}, skip);
  if (conversion.empty()) return;
  conversion.job.amax_of = amax_keeps_nan ? AmaxOf::kEverything : AmaxOf::kNumbers;
  run(conversion.job, call.stream());
  conversion.finish();
}

inline void cast_dynamic(const Tensor& input, Name source, Name target,
                         const OptionalTensor& output, const OptionalTensor& transposed,
                         const OptionalTensor& source_scale_inv, const OptionalTensor& source_amax,
                         const OptionalTensor& scale, const OptionalTensor& amax,
                         const Tensor& scale_inv, bool accumulate_amax, int64_t amax_index,
                         int64_t scale_inv_index, const OptionalTensor& skip) {
  Call call(input);
  ScaleTask task{tensor_format(target)};
  Conversion conversion(call, input, tensor_format(source), task.target, output, transposed);
  if (conversion.empty()) return;
  Convert& job = conversion.job;
  job.copies = task.copies = is_fp8(job.source) && job.source == job.target;
  task.scale = call.mutable_scalar(scale, "the scale");
  task.amax = call.mutable_scalar(amax, "amax", amax_index);
  task.scale_inv = call.mutable_scalar(scale_inv, "scale_inv", scale_inv_index);
  task.source_scale_inv = call.scalar(source_scale_inv, "the input's scale_inv");
  task.recorded_amax = call.scalar(source_amax, "the input's amax");
  task.skip = call.flag(skip);
  task.accumulate_amax = accumulate_amax;
  check_distinct({task.scale, task.amax, task.scale_inv, task.skip});
  task.scratch = call.scratch<ScaleScratch>();
  job.scale = &task.scratch->multiplier;
  job.skip = &task.scratch->skip;

  Convert first = job;
  first.amax = &task.scratch->measured;
  first.amax_of = AmaxOf::kEverything;
  first.copies = false;
  if (task.copies || !task.recorded_amax) {
    first.target = Format::kNone;
    first.output = first.transposed = {};
  }
  run_each(task, 1, call.stream());
  run(first, call.stream());
  task.after_pass = true;
  run_each(task, 1, call.stream());
  run(job, call.stream());
  conversion.finish();
}

inline std::vector<Tensor> to_fp8(const Tensor& input, Name source, Name target,
                                  const OptionalTensor& source_scale_inv,
                                  const OptionalTensor& source_amax, bool transposes) {
  const Call call(input);
  TORCH_CHECK_VALUE(is_fp8(tensor_format(target)), target, " is no FP8 format");
  TORCH_CHECK_VALUE(!transposes || input.dim() == 2, "a transpose needs a 2-D input, not ",
                    input.sizes());
  std::vector<Tensor> results{call.empty({1}, at::kFloat), call.empty(input.sizes(), at::kByte)};
  if (transposes) results.push_back(call.empty({input.size(1), input.size(0)}, at::kByte));
  if (input.numel() == 0) results[0].fill_(1);
  cast_dynamic(input, source, target, results[1],
               transposes ? OptionalTensor(results[2]) : std::nullopt, source_scale_inv,
               source_amax, {}, {}, results[0], false, 0, 0, {});
  return results;
}

inline Conversion checked_measurement(Call& call, const Tensor& input, Format source,
                                      const Tensor& amax, int64_t index, bool finite_only) {
  Conversion conversion(call, input, source, Format::kNone, {}, {});
  if (conversion.empty()) return conversion;
  conversion.job.amax = call.mutable_scalar(amax, "amax", index);
  conversion.job.amax_of = finite_only ? AmaxOf::kFiniteNumbers : AmaxOf::kEverything;
  return conversion;
}

inline void measure(const Tensor& input, Name source, const Tensor& amax, bool finite_only) {
  Call call(input);
  const auto conversion =
      checked_measurement(call, input, tensor_format(source), amax, 0, finite_only);
  if (!conversion.empty()) run(conversion.job, call.stream());
}

inline Tensor dequantize(const Tensor& input, Name source, const OptionalTensor& scale_inv,
                         at::ScalarType dtype, int64_t scale_inv_index) {
  Call call(input);
  const OptionalTensor output =
      input.is_contiguous() ? call.empty(input.sizes(), dtype) : at::empty_like(input, dtype);
  Conversion conversion(call, input, tensor_format(source), wide_format(dtype), output, {});
  if (conversion.empty()) return *output;
  conversion.job.scale = call.scalar(scale_inv, "scale_inv", scale_inv_index);
  run(conversion.job, call.stream());
  conversion.finish();
  return *output;
}

inline void copy_bytes(const Tensor& input, const OptionalTensor& output,
                       const OptionalTensor& transposed, const OptionalTensor& skip) {
  Call call(input);
  Conversion conversion(call, input, Format::kNone, Format::kNone, output, transposed);
  if (conversion.empty() || !(output || transposed)) return;
  conversion.job.copies = true;
  conversion.job.skip = call.flag(skip);
  run(conversion.job, call.stream());
  conversion.finish();
}

inline void round_at_random(const Tensor& values, Name target, const Tensor& scale,
                            const Tensor& seed, const OptionalTensor& skip) {
  Call call(values);
  TORCH_CHECK_VALUE(values.is_contiguous(), "the values must be contiguous");
  call.check_output(values, "the tensor of values", Format::kFloat32, values.sizes());
  const RoundAtRandomTask task{
      values.mutable_data_ptr<float>(),
      values.numel(),
      format_named(target, {Format::kE4M3, Format::kE5M2, Format::kBFloat16, Format::kFloat16}),
      call.scalar(scale, "the scale"),
      call.seeds(seed, 1),
      call.flag(skip)};
  run_each(task, ceil_div(task.count, task.kRun), call.stream());
}

inline void update_scale(const Tensor& amax, const Tensor& scale, double limit, int64_t margin) {
  Call call(amax);
  call.check_input(amax, "amax", Format::kFloat32);
  call.check_output(scale, "the scale", Format::kFloat32, amax.sizes());
  TORCH_CHECK_VALUE(scale.is_contiguous(), "the scale must be contiguous");
  TORCH_CHECK_VALUE(limit > 0 && is_finite(limit), "fp_max must be a positive float32: ", limit);
  TORCH_CHECK_VALUE(margin > -256 && margin < 256, "the margin is out of range: ", margin);
  const Tensor dense = call.apart_from_outputs(amax).contiguous();
  const ScalingFactorTask task{dense.const_data_ptr<float>(), scale.mutable_data_ptr<float>(),
                               static_cast<float>(limit), static_cast<int>(margin)};
  run_each(task, amax.numel(), call.stream());
}

inline Tensor current_scale(const Tensor& amax, Name target, bool power_of_two) {
  Call call(amax);
  call.check_input(amax, "amax", Format::kFloat32);
  const Format format = format_named(target, {Format::kE4M3, Format::kE5M2});
  const Tensor dense = amax.contiguous(), scale = call.empty(amax.sizes(), at::kFloat);
  const CurrentScaleTask task{dense.const_data_ptr<float>(), scale.mutable_data_ptr<float>(),
                              as_float(minifloat(format).max()), power_of_two};
  run_each(task, amax.numel(), call.stream());
  return scale;
}

}  // namespace te_overlay
