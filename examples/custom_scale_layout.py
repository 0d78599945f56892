"""Adds a scale layout of your own, backed by your own compiled kernel.

This one keeps four blocks of a row together, and lists all rows before the next four: the order
that AMD's gfx1250 reads.
"""

import torch
from torch.utils.cpp_extension import load_inline

from te_overlay import mx

SOURCE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

static at::Tensor regroup(const at::Tensor& input, bool inverse) {
  at::Tensor output = input.new_empty(input.sizes());
  const int64_t rows = input.size(0), groups = input.size(1) / 4;
  const uint8_t* from = input.const_data_ptr<uint8_t>();
  uint8_t* to = output.mutable_data_ptr<uint8_t>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t plain = 4 * (row * groups + group), regrouped = 4 * (group * rows + row);
      memcpy(to + (inverse ? plain : regrouped), from + (inverse ? regrouped : plain), 4);
    }
  }
  return output;
}

TORCH_LIBRARY(my_layouts, library) { library.def("regroup(Tensor input, bool inverse) -> Tensor"); }
TORCH_LIBRARY_IMPL(my_layouts, CPU, library) { library.impl("regroup", regroup); }
"""

load_inline(
    "my_layouts", SOURCE, extra_cflags=["-O2"], is_python_module=False, no_implicit_headers=True
)
mx.register_layout(
    "gfx1250",
    tile=(1, 4),
    swizzle=lambda scales: torch.ops.my_layouts.regroup(scales, False),
    unswizzle=lambda scales: torch.ops.my_layouts.regroup(scales, True),
)

x = torch.randn(3, 256) * 2.0 ** torch.arange(8).repeat_interleave(32)
plain, custom = mx.quantize(x, "e2m1"), mx.quantize(x, "e2m1", layout="gfx1250")
assert torch.equal(custom.scales.flatten(), plain.scales.view(3, 2, 4).transpose(0, 1).flatten())
assert torch.equal(custom.dequantize(), plain.dequantize())
print(f"plain scales:\n{plain.scales}\nin the gfx1250 layout:\n{custom.scales.view(2, 3, 4)}")
