"""The one quantized tensor: its spec, its buffers, its operators and its saved form."""

from te_overlay.tensor import operators
from te_overlay.tensor.packed import Packed
from te_overlay.tensor.spec import Spec
from te_overlay.tensor.subclass import QuantizedTensor, dequantized, is_plain, packed_of

__all__ = ["Packed", "QuantizedTensor", "Spec", "dequantized", "is_plain", "operators", "packed_of"]
