"""Pads GPT-2's output layer, whose 50257 columns keep cuBLAS off its fastest kernels."""

import copy
import time

import torch
from weights import matrices, parser_for

from te_overlay import padding


def seconds_per_step(head, hidden):
    times = []
    for _ in range(4):
        torch.get_device_module(hidden.device).synchronize()
        start = time.perf_counter()
        head(hidden).sum().backward()
        torch.get_device_module(hidden.device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


arguments = parser_for(__doc__).parse_args()
on_gpu = arguments.device != "cpu"
name, embedding = max(matrices(arguments.model, arguments.device), key=lambda item: len(item[1]))
plain = torch.nn.Linear(*embedding.shape[::-1], bias=False, device="meta")
plain.weight = torch.nn.Parameter(embedding.half() if on_gpu else embedding.float())
model = torch.nn.ModuleDict({"lm_head": copy.deepcopy(plain)})
print(f"The head is {name}. A CPU gains nothing from padding, so there it must be forced.")
print(padding.legalize(model, force=not on_gpu))

hidden = torch.randn(8192 if on_gpu else 64, plain.in_features).to(plain.weight).requires_grad_()
torch.testing.assert_close(
    model.lm_head(hidden), plain(hidden), atol=2e-2 if on_gpu else 1e-4, rtol=1e-2
)
print(f"The logits agree, and the weight is still {tuple(model.lm_head.weight.shape)}.")
for label, head in (("unpadded", plain), ("padded", model.lm_head)):
    print(f"{label:9} {seconds_per_step(head, hidden) * 1e3:8.2f} ms, forward and backward")
