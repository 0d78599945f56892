// From torch's tensors to the kernels' pointers. Every check comes before the first write.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#ifdef TE_OVERLAY_CUDA
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include <sys/mman.h>

#include <optional>
#include <string_view>

#include "../kernels.h"

namespace te_overlay {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Name = std::string_view;

inline Format format_named(Name name, std::initializer_list<Format> allowed) {
  constexpr Name kNames[] = {"float32", "bfloat16", "float16", "e4m3", "e5m2",
                             "e2m3",    "e3m2",     "e2m1",    "e8m0", "e5m3"};
  for (Format format : allowed) {
    if (kNames[static_cast<int>(format)] == name) return format;
  }
  std::string names;
  for (Format format : allowed) names.append(" ").append(kNames[static_cast<int>(format)]);
  TORCH_CHECK_VALUE(false, "unsupported format '", name, "'; the supported ones are:", names);
}

inline Format tensor_format(Name name) {
  return format_named(
      name, {Format::kE4M3, Format::kE5M2, Format::kBFloat16, Format::kFloat16, Format::kFloat32});
}

inline Format wide_format(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return Format::kBFloat16;
  if (dtype == at::kHalf) return Format::kFloat16;
  TORCH_CHECK_TYPE(dtype == at::kFloat, "expected float32, float16 or bfloat16, not ", dtype);
  return Format::kFloat32;
}

inline Layout layout_named(Name name) {
  if (name == "plain") return Layout::kPlain;
  if (name == "nvidia") return Layout::kNvidia;
  TORCH_CHECK_VALUE(name == "gfx950", "unknown scale layout '", name,
                    "'; the built-in ones are plain, nvidia and gfx950");
  return Layout::kGfx950;
}

// Codes may be held as integers, or in torch's own type for them.
inline bool holds(at::ScalarType dtype, Format format) {
  if (format == Format::kFloat32) return dtype == at::kFloat;
  if (format == Format::kBFloat16) return dtype == at::kBFloat16;
  if (format == Format::kFloat16) return dtype == at::kHalf;
  if (dtype == at::kFloat8_e4m3fn) return format == Format::kE4M3 || format == Format::kNone;
  if (dtype == at::kFloat8_e5m2) return format == Format::kE5M2 || format == Format::kNone;
  if (dtype == at::kFloat8_e8m0fnu) return format == Format::kE8M0 || format == Format::kNone;
  return dtype == at::kByte || dtype == at::kChar;
}

// Larger than any memory, and small enough to pad and to count in bits without overflow.
inline bool is_plausible_size(int64_t size) { return size >= 0 && size < int64_t{1} << 48; }

// The bytes from a tensor's first element to the end of its last.
inline int64_t span(const Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return (last + 1) * tensor.element_size();
}

inline bool spans_meet(const Tensor& a, const Tensor& b) {
  const auto *first = static_cast<const char*>(a.const_data_ptr()),
             *second = static_cast<const char*>(b.const_data_ptr());
  return first < second + span(b) && second < first + span(a);
}

// For tensors of bytes. Slices of one wide buffer interleave, so only marking them can tell.
inline bool share_bytes(const Tensor& a, const Tensor& b) {
  if (!spans_meet(a, b)) return false;
  if (a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense()) return true;
  const int64_t gap =
      static_cast<const char*>(b.const_data_ptr()) - static_cast<const char*>(a.const_data_ptr());
  if (gap < 0) return share_bytes(b, a);
  const auto options = at::TensorOptions(at::kCPU).dtype(at::kBool);
  const Tensor marks = a.new_zeros(std::max(span(a), gap + span(b)), options);
  marks.as_strided(a.sizes(), a.strides(), 0).fill_(true);
  return marks.as_strided(b.sizes(), b.strides(), gap).any().item<bool>();
}

// One operator call: makes its device current, and checks each argument against it.
class Call {
 public:
  explicit Call(const Tensor& first) : device_(first.device()), guard_(device_) {}

  Stream stream() const {
#ifdef TE_OVERLAY_CUDA
    return c10::cuda::getCurrentCUDAStream(device_.index()).stream();
#else
    return nullptr;
#endif
  }

  // Uninitialised memory on the device. torch's allocator keeps it valid for work on our stream.
  template <class T>
  T* scratch() {
#ifdef TE_OVERLAY_CUDA
    scratch_ = c10::cuda::CUDACachingAllocator::get()->allocate(sizeof(T));
#else
    scratch_ = c10::GetCPUAllocator()->allocate(sizeof(T));
#endif
    return static_cast<T*>(scratch_.get());
  }

  // Not through the dispatcher, which would take longer than a small kernel.
  Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) const {
#ifdef TE_OVERLAY_CUDA
    const Tensor tensor = at::detail::empty_cuda(shape, dtype, device_, std::nullopt);
#else
    const Tensor tensor = at::detail::empty_cpu(shape, dtype);
#endif
    // As torch.empty does in deterministic mode, so that a byte that is never written shows.
    const at::Context& context = at::globalContext();
    if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory()) {
      tensor.fill_(at::isFloatingType(dtype) ? NAN : 255.0);
    }
    return tensor;
  }

  void check_input(const Tensor& tensor, Name name, Format format) const {
    TORCH_CHECK_VALUE(tensor.device() == device_, name, " is on ", tensor.device(),
                      ", but the call runs on ", device_);
    TORCH_CHECK_TYPE(holds(tensor.scalar_type(), format), name, " has dtype ", tensor.scalar_type(),
                     ", which does not hold its format");
    check_storage(tensor, name);
  }

  static void check_storage(const Tensor& tensor, Name name) {
    if (tensor.numel() == 0) return;
    const int64_t needed = tensor.storage_offset() * tensor.element_size() + span(tensor);
    TORCH_CHECK_VALUE(needed <= static_cast<int64_t>(tensor.storage().nbytes()), name,
                      " reaches past its storage, which was freed or resized");
    TORCH_CHECK_VALUE(
        reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % tensor.element_size() == 0, name,
        " is not aligned to its own element size; clone it");
  }

  void check_output(const Tensor& tensor, Name name, Format format, at::IntArrayRef shape) {
    check_input(tensor, name, format);
    TORCH_CHECK_VALUE(tensor.sizes() == shape, name, " has shape ", tensor.sizes(), ", but needs ",
                      shape);
    if (tensor.numel() == 0) return;
    TORCH_CHECK_VALUE(!overlaps_itself(tensor), name, " has elements that share memory");
    for (const Tensor* other : outputs_) {
      TORCH_CHECK_VALUE(!share_bytes(tensor, *other), name, " shares memory with another output");
    }
    outputs_.push_back(&tensor);
  }

  // `input`, or a copy of it if writing the outputs checked so far could change it.
  Tensor apart_from_outputs(const Tensor& input) const {
    for (const Tensor* output : outputs_) {
      if (spans_meet(input, *output)) return input.clone();
    }
    return input;
  }

  // Element `index`, in row-major order, of a float32 tensor. Null if there is no tensor.
  const float* scalar(const OptionalTensor& tensor, Name name, int64_t index = 0) const {
    if (!tensor) return nullptr;
    TORCH_CHECK_TYPE(tensor->scalar_type() == at::kFloat, name, " must be float32, not ",
                     tensor->scalar_type());
    check_input(*tensor, name, Format::kFloat32);
    TORCH_CHECK_INDEX(index >= 0 && index < tensor->numel(), name, " has ", tensor->numel(),
                      " elements, so it has no element ", index);
    int64_t offset = 0;
    for (int64_t d = tensor->dim() - 1; d >= 0; index /= tensor->size(d--)) {
      offset += index % tensor->size(d) * tensor->stride(d);
    }
    return static_cast<const float*>(tensor->const_data_ptr()) + offset;
  }

  float* mutable_scalar(const OptionalTensor& tensor, Name name, int64_t index = 0) const {
    if (tensor) tensor->mutable_data_ptr();  // Gives a copy-on-write tensor memory of its own.
    return const_cast<float*>(scalar(tensor, name, index));
  }

  const uint64_t* seeds(const Tensor& tensor, int64_t count) const {
    TORCH_CHECK_VALUE(tensor.scalar_type() == at::kLong && tensor.numel() == count &&
                          tensor.is_contiguous() && tensor.device() == device_,
                      "the seeds must be ", count, " int64 on ", device_);
    check_storage(tensor, "the tensor of seeds");
    return static_cast<const uint64_t*>(tensor.const_data_ptr());
  }

  // An empty flag means "run".
  const float* flag(const OptionalTensor& tensor) const {
    if (!tensor || tensor->numel() == 0) return nullptr;
    TORCH_CHECK_VALUE(tensor->numel() == 1, "the no-op flag must have one element, not ",
                      tensor->numel());
    return scalar(tensor, "the no-op flag");
  }

 private:
  // False if each axis steps over everything that the axes with smaller strides cover.
  static bool overlaps_itself(const Tensor& tensor) {
    if (tensor.is_non_overlapping_and_dense()) return false;
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      int64_t covered = 0;
      for (int64_t e = 0; e < tensor.dim(); ++e) {
        if (e != d && tensor.stride(e) <= tensor.stride(d)) {
          covered += (tensor.size(e) - 1) * tensor.stride(e);
        }
      }
      if (tensor.size(d) > 1 && tensor.stride(d) <= covered) return true;
    }
    return false;
  }

  const at::Device device_;
  const c10::DeviceGuard guard_;
  at::DataPtr scratch_;
  c10::SmallVector<const Tensor*, 4> outputs_;
};

// The first touch of fresh memory costs more than any of our kernels, unless its pages are huge.
inline void* output_data(const Tensor& tensor) {
  void* data = tensor.mutable_data_ptr();
#if defined(__linux__) && !defined(TE_OVERLAY_CUDA)
  constexpr int64_t kHugePage = 1 << 21;
  const int64_t bytes = tensor.nbytes(), start = reinterpret_cast<intptr_t>(data);
  if (bytes >= 2 * kHugePage && tensor.is_non_overlapping_and_dense()) {
    const int64_t first = round_up(start, kHugePage),
                  last = (start + bytes) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
  return data;
}

// The kernels share one struct between reading and writing, so this drops the const.
inline uint8_t* input_bytes(const Tensor& tensor) {
  return static_cast<uint8_t*>(const_cast<void*>(tensor.const_data_ptr()));
}

// The last two axes of a tensor.
inline Matrix input_matrix(const Tensor& tensor) {
  return {input_bytes(tensor), tensor.stride(-2), tensor.stride(-1)};
}

inline Matrix output_matrix(const Tensor& tensor) {
  return {output_data(tensor), tensor.stride(-2), tensor.stride(-1)};
}

inline Tensor empty_bytes(const Tensor& like, at::IntArrayRef shape) {
  return like.new_empty(shape, at::kByte);
}

}  // namespace te_overlay
