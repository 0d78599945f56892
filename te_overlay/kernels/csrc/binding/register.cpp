// The only file that compiles torch's headers, which take most of the build's time.
// The schemas are in ops.py, so that they exist before anything is built.
#include <torch/library.h>

#include "adam.h"
#include "casts.h"
#include "groups.h"
#include "matmul.h"
#include "mx_quantize.h"
#include "swizzle.h"

namespace te_overlay {

static void register_operators(torch::Library& library) {
  library.impl("cast", TORCH_FN(cast));
  library.impl("cast_dynamic", TORCH_FN(cast_dynamic));
  library.impl("to_fp8", TORCH_FN(to_fp8));
  library.impl("cast_many", TORCH_FN(cast_many));
  library.impl("measure_many", TORCH_FN(measure_many));
  library.impl("current_scale", TORCH_FN(current_scale));
  library.impl("dequantize", TORCH_FN(dequantize));
  library.impl("copy_bytes", TORCH_FN(copy_bytes));
  library.impl("update_scale", TORCH_FN(update_scale));
  library.impl("round_at_random", TORCH_FN(round_at_random));
  library.impl("measure", TORCH_FN(measure));
  library.impl("mx_quantize", TORCH_FN(mx_quantize));
  library.impl("mx_quantize_into", TORCH_FN(mx_quantize_into));
  library.impl("mx_quantize_groups", TORCH_FN(mx_quantize_groups));
  library.impl("mx_dequantize", TORCH_FN(mx_dequantize));
  library.impl("mx_decode_scales", TORCH_FN(mx_decode_scales));
  library.impl("mx_repack", TORCH_FN(mx_repack));
  library.impl("decoding_matmul", TORCH_FN(decoding_matmul));
  library.impl("adam_step", TORCH_FN(adam_step));
  library.impl("swizzle", TORCH_FN(swizzle));
  library.impl("unswizzle", TORCH_FN(unswizzle));
}

#ifdef TE_OVERLAY_CUDA
TORCH_LIBRARY_IMPL(te_overlay, CUDA, library) { register_operators(library); }
#else
TORCH_LIBRARY_IMPL(te_overlay, CPU, library) { register_operators(library); }
#endif

}  // namespace te_overlay
