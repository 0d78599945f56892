// The operators that serve many matrices, such as the tokens of all experts, in one launch.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "casts.h"
#include "mx_quantize.h"

namespace te_overlay {

template <class Job, class Part>
void run_together(const Job& common, const std::vector<Part>& all, Stream stream) {
  Parts<Part> parts = {};
  for (size_t first = 0; first < all.size(); first += parts.kMost) {
    parts.count = at_most(all.size() - first, parts.kMost);
    std::copy_n(&all[first], parts.count, parts.at);
    run(common, parts, stream);
  }
}

// Conversions with the effect of one after the other. The usual ones share a launch.
class Conversions {
 public:
  void add(Conversion conversion) {
    if (!conversion.empty()) all_.push_back(std::move(conversion));
  }

  void run(Stream stream) const {
    const auto fits = [&](const Conversion& each) { return is_part(each.job, all_[0].job); };
    if (all_.size() > 1 && std::all_of(all_.begin(), all_.end(), fits) && are_independent()) {
      run_as_parts(stream);
    } else {
      for (const Conversion& each : all_) te_overlay::run(each.job, stream);
    }
    for (const Conversion& each : all_) each.finish();
  }

 private:
  static bool is_part(const Convert& job, const Convert& first) {
    const auto is_contiguous = [](const Matrix& matrix, int64_t rows, int64_t columns) {
      return !matrix.data || ((rows == 1 || matrix.row_stride == columns) &&
                              (columns == 1 || matrix.column_stride == 1));
    };
    return job.source == first.source && job.target == first.target &&
           (is_fp8(job.target) || job.target == Format::kNone) &&
           !job.transposed.data == !first.transposed.data &&
           std::max(job.rows, job.columns) <= std::numeric_limits<int32_t>::max() &&
           is_contiguous(job.input, job.rows, job.columns) &&
           is_contiguous(job.output, job.rows, job.columns) &&
           is_contiguous(job.transposed, job.columns, job.rows);
  }

  // Whether no byte that is written has any other use.
  bool are_independent() const {
    struct Use {
      uintptr_t begin, end;
      bool writes;
    };
    std::vector<Use> uses;
    const auto use = [&](const void* data, int64_t bytes, bool writes) {
      const auto begin = reinterpret_cast<uintptr_t>(data);
      if (data) uses.push_back({begin, begin + bytes, writes});
    };
    for (const Conversion& each : all_) {
      const Convert& job = each.job;
      const int64_t count = job.rows * job.columns;
      use(job.input.data, count * storage_bytes(job.source), false);
      use(job.scale, sizeof(float), false);
      for (void* codes : {job.output.data, job.transposed.data}) use(codes, count, true);
      for (float* scalar : {job.amax, job.scale_inv}) use(scalar, sizeof(float), true);
    }
    std::sort(uses.begin(), uses.end(), [](Use a, Use b) { return a.begin < b.begin; });
    uintptr_t used_to = 0, written_to = 0;
    for (const auto [begin, end, writes] : uses) {
      if (begin < (writes ? used_to : written_to)) return false;
      used_to = std::max(used_to, end);
      if (writes) written_to = end;
    }
    return true;
  }

  void run_as_parts(Stream stream) const {
    Convert common = all_[0].job;
    std::vector<ConvertPart> parts;
    for (const Conversion& each : all_) {
      const Convert& job = each.job;
      common.rows = std::max(common.rows, job.rows);
      common.columns = std::max(common.columns, job.columns);
      parts.push_back({int32_t(job.rows), int32_t(job.columns), job.input.data, job.output.data,
                       job.transposed.data, job.scale, job.scale_inv, job.amax});
    }
    run_together(common, parts, stream);
  }

  std::vector<Conversion> all_;
};

inline void cast_many(at::TensorList inputs, Name target, at::TensorList outputs,
                      at::TensorList transposed, at::TensorList scales, at::TensorList amaxes,
                      at::TensorList scale_invs, at::IntArrayRef indices) {
  const size_t count = inputs.size();
  TORCH_CHECK_VALUE(count > 0 && indices.size() == 3 * count, "each input needs three indices");
  for (at::TensorList list : {outputs, transposed, scales, amaxes, scale_invs}) {
    TORCH_CHECK_VALUE(list.empty() || list.size() == count, "a list lacks entries for some inputs");
  }
  const Call all(inputs[0]);
  Conversions conversions;
  for (size_t i = 0; i < count; ++i) {
    const auto own = [i](at::TensorList list) { return list.empty() ? OptionalTensor() : list[i]; };
    Call call(inputs[0]);
    conversions.add(checked_cast(call, inputs[i], target, own(outputs), own(transposed),
                                 own(scales), own(amaxes), own(scale_invs), indices.slice(3 * i, 3),
                                 {}));
  }
  conversions.run(all.stream());
}

inline void measure_many(at::TensorList inputs, const Tensor& amaxes, bool finite_only) {
  Call call(amaxes);
  Conversions conversions;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Format source = wide_format(inputs[i].scalar_type());
    conversions.add(checked_measurement(call, inputs[i], source, amaxes, i, finite_only));
  }
  conversions.run(call.stream());
}

inline void mx_quantize_groups(const Tensor& input, at::IntArrayRef sizes, Name source,
                               Name element, Name scale, int64_t block, Name rounding,
                               const OptionalTensor& codes, const OptionalTensor& scales,
                               const OptionalTensor& codes_t, const OptionalTensor& scales_t,
                               const OptionalTensor& amaxes, const OptionalTensor& seeds,
                               double least_amax) {
  const int64_t count = sizes.size();
  Quantization work(input, source, element, scale, block, rounding, true, amaxes, 1, least_amax,
                    count);
  Quantize& job = work.job;
  TORCH_CHECK_VALUE(input.dim() == 2 && !is_fp8(job.input.format) && job.format.is_tuned(),
                    "groups need a matrix of a wide type, and blocks of 16, 32, 64 or 128");
  const int64_t rows = input.size(0), columns = input.size(1);
  std::vector<RowGroup> groups;
  RowGroup group{-1, 0, columns};
  for (int64_t size : sizes) {
    TORCH_CHECK_VALUE(size >= 0 && size <= std::numeric_limits<int32_t>::max(),
                      "a group cannot have ", size, " rows");
    group = group.next(size);
    if (size > 0) groups.push_back(group);
  }
  const RowGroup end = group.next(0);
  TORCH_CHECK_VALUE(end.first_row == rows, "groups of ", sizes, " do not make up ", rows, " rows");

  const Blocks across = blocks_of({end.first_of_tiles, columns}, job.format, "plain");
  Blocks down = blocks_of({columns, end.first_of_tiles}, job.format, "plain");
  down.row_bytes = packed_bytes(end.first_position, minifloat(job.format.element).bits());
  job.along_rows = output_blocks(work.call, across, codes, scales, end.first_of_tiles - rows);
  job.along_columns = output_blocks(work.call, down, codes_t, scales_t);
  if (seeds) {
    job.along_rows.seed = work.call.seeds(*seeds, 2 * count);
    job.along_columns.seed = job.along_rows.seed + 1;
  }
  if (input.numel() == 0 || !(codes || codes_t)) return;
  const Tensor dense = work.call.apart_from_outputs(input).contiguous();
  job.input = {1, rows, columns, job.input.format, input_matrix(dense), 0};
  run_together(job, groups, work.call.stream());
}

}  // namespace te_overlay
