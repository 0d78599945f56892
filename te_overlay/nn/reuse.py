"""Quantizing a weight once a step, however many microbatches use it."""

import torch
from torch import Tensor

from te_overlay.nn.quantizers import Quantized, Quantizer
from te_overlay.nn.weight_storage import WeightStorage
from te_overlay.tensor import QuantizedTensor, packed_of


def quantized_weight(
    weight: Tensor, quantizer: Quantizer, columns: bool, is_trained: bool
) -> Quantized:
    """A copy is kept only once a step has used the weight twice, so others spend no memory."""
    storage = weight._storage if isinstance(weight, QuantizedTensor) else None
    # A compiler, or selective checkpointing, must see the same operators in every call.
    if not isinstance(storage, WeightStorage) or torch._C._len_torch_dispatch_stack():
        return quantizer(packed_of(weight), True, columns)
    assert isinstance(weight, QuantizedTensor)
    codes, reuse = storage.current().codes, storage.checked_reuse()
    if reuse is None:
        return quantizer(weight.packed, True, columns)

    stream = torch._C._cuda_getCurrentRawStream(codes.get_device()) if codes.is_cuda else None
    key = (quantizer, weight._steps, stream, torch.is_inference_mode_enabled())
    if torch._C._current_graph_task_id() == -1:  # Recomputing it is no new use.
        reuse.count(is_trained)
    kept = reuse.kept
    if kept is not None and kept[0] == key and (kept[1].columns or not columns):
        return kept[1]
    reuse.kept = None
    result = quantizer(weight.packed, True, columns)
    if reuse.uses > 1 or reuse.had_several:
        reuse.kept = (key, result)
    return result
