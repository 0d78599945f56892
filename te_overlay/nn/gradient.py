"""The gradient of a converted weight."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from te_overlay import scaling
from te_overlay.scaling import QType, ScalingTensor
from te_overlay.scaling.dtypes import QTYPE_BY_FORMAT, format_of
from te_overlay.tensor import (
    Packed,
    QuantizedTensor,
    Spec,
    dequantized,
    is_plain,
    packed_of,
    quantizing,
    views,
)
from te_overlay.tensor.subclass import HiddenFromCompilers, Storage, has_other_holders

# The multiplier lets clipping and unscaling leave the codes as they are.
SPEC = Spec("e4m3", 32, scale="e8m0", rounding="rceil", overall="multiplier")


@dataclasses.dataclass(eq=False)
class GradientStorage(Storage):
    is_zeroed: bool = False

    def replace(self, packed: Packed, is_zeroed: bool = False) -> None:
        self.packed, self.is_zeroed = packed, is_zeroed


class LowBitGradient(HiddenFromCompilers, QuantizedTensor):
    """MXFP8 at first. Once something is added or written to it, float32 until it is zeroed.

    torch.compile would expect its buffers to have the ranks of its weight's.
    """

    STORAGE = GradientStorage
    KEEPS_COPIES_QUANTIZED = False
    _storage: GradientStorage

    @classmethod
    def of(cls, values: Tensor) -> "LowBitGradient":
        return cls.wrap(quantizing.quantize(packed_of(values), SPEC), values.dtype)

    def widen(self) -> None:
        storage = self._storage
        with torch.inference_mode(self.is_inference()):
            is_wide = not storage.packed.spec.block
            storage.replace(storage.packed if is_wide else Packed.unquantized(storage.decoded()))

    def writable(self) -> tuple[Tensor, Callable[[], None]]:
        self.widen()
        memory = views.replay(self._steps, self._storage.packed.codes)
        values = memory.float()

        def store() -> None:
            if values is not memory:
                memory.copy_(values)

        return values, store

    def assign(self, source: Tensor) -> None:
        packed = self._storage.packed
        if self._steps or not packed.spec.block:
            return super().assign(source)
        self._storage.replace(packed)
        values = dequantized(source.detach(), torch.float32).to(self.device).expand(self.shape)
        quantizing.quantize_into(packed_of(values), [packed])

    def clear(self) -> None:
        packed = self._storage.packed
        # Memory that was assigned to `.data` stays in use, for whoever else holds it.
        if self._steps or (not packed.spec.block and has_other_holders(packed.codes)):
            return super().clear()
        if packed.spec != SPEC:
            with torch.inference_mode(self.is_inference()):
                packed = quantizing.empty(self.shape, SPEC, self.device)
        self._storage.replace(packed, is_zeroed=True)
        for part, value in zip(packed.buffers(), (0, 0, 1), strict=True):
            part.fill_(value)

    def is_zeroed(self) -> bool:
        return self._storage.is_zeroed and not self._steps

    def rescale(self, apply: Callable[[Tensor], object]) -> bool:
        multiplier = self._storage.packed.overall
        if self._steps or multiplier is None:
            return False
        apply(multiplier)
        return True

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, LowBitGradient):
            values = new.detach() if is_plain(new) else dequantized(new.detach(), new.dtype)
            values = values.float() if values.dtype == torch.float64 else values
            new = self.wrap(Packed.unquantized(values), new.dtype)
        self._become(new)

    # MS-AMP's face

    @property
    def qtype(self) -> QType:
        return QTYPE_BY_FORMAT[self._storage.packed.spec.element]

    def cast(self, qtype: QType) -> ScalingTensor:
        return scaling.cast(self, qtype)

    def cast_(self, qtype: QType) -> "LowBitGradient":
        """Stores the whole gradient in an FP8 type, or else as float32. Its views follow."""
        if qtype != self.qtype:
            stored, values = format_of(qtype), self._storage.decoded()
            if stored.bits > 8:
                self._storage.replace(Packed.unquantized(values))
            else:
                spec = SPEC._replace(element=stored.name)
                self._storage.replace(quantizing.quantize(packed_of(values), spec))
        return self

    def has_inf_or_nan(self) -> bool:
        return not bool(self.isfinite().all())
