"""One rank's part of a converted weight, in a DTensor, and what FSDP2 gathers from the parts."""

import math
from typing import TYPE_CHECKING, NoReturn, TypeGuard

import torch
from torch import Tensor, nn

from te_overlay.nn.layers import FindsItsGemms
from te_overlay.nn.parameter import ScalingParameter
from te_overlay.nn.weight_storage import WeightStorage
from te_overlay.padding.functional import padded
from te_overlay.scaling import ScalingTensor
from te_overlay.tensor import Packed, QuantizedTensor, Spec, quantizing

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.distributed.tensor import DTensor

# Every FP8 recipe scales by powers of two, so it rounds these values as it would the weight's own.
_WIRE = Spec("e4m3", 32, scale="e8m0", rounding="rceil")


def is_distributed(x: object) -> TypeGuard["DTensor"]:
    """Importing DTensor takes longer than importing all of te_overlay."""
    return hasattr(x, "_local_tensor")


def local_of(x: Tensor) -> Tensor:
    return x._local_tensor if is_distributed(x) else x


class WeightShard(ScalingParameter):
    """It has a scale of its own, so a step needs no communication."""

    MOVES_QUANTIZED = True

    def untyped_storage(self) -> torch.UntypedStorage:
        """FSDP2 reads its address, and torch.distributed.checkpoint its size."""
        return torch.UntypedStorage(self.nbytes, device="meta")

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """As its DTensor counts them."""
        return self.numel() * self.itemsize

    def data_ptr(self) -> int:  # type: ignore[override]
        """As for its DTensor, 0 tells `async_save` to copy its attributes into `new_empty`."""
        return 0

    def new_empty(self, *size: object, **options: object) -> Tensor:
        if size != (self.shape,) or options != {"device": "cpu"}:
            return super().new_empty(*size, **options)  # type: ignore[call-overload]
        blank = self.packed.mapped(lambda part: torch.ones_like(part, device="cpu"))
        return shard_of(WeightStorage(blank), self.dtype)

    def __reduce_ex__(self, protocol: object) -> str | tuple:
        """In its own 16 bits, without FSDP2's padding."""
        own = ScalingTensor(self.value.clone() if self._steps else self.value, self.meta)
        return ScalingParameter, (own, False, self.dtype)

    def fsdp_pre_all_gather(
        self,
        mesh: "DeviceMesh",
        shape: torch.Size,
        strides: tuple[int, ...],
        module: nn.Module,
        policy: "MixedPrecisionPolicy",
    ) -> tuple[tuple[Tensor, ...], torch.Size]:
        ranks = mesh.size()
        is_by_rows = self.shape[1:] == shape[1:] or self.numel() == 0
        # Beside an uneven shard, or on a single rank, FSDP2 lets no scales travel.
        is_even = is_by_rows and self.ndim > 1 and ranks > 1 and shape[0] % ranks == 0
        if self._storage.is_only_multiplied and is_even:
            return tuple(quantizing.quantize(self.packed, _WIRE).buffers()), shape
        values = self.real_values(policy.param_dtype or self.dtype)
        if is_by_rows:
            values = values.view(len(values), *shape[1:])
            values = padded(values, -(-shape[0] // ranks) - len(values), *[0] * (len(shape) - 1))
        return (values,), shape

    def fsdp_post_all_gather(
        self,
        gathered: tuple[Tensor, ...],
        shape: torch.Size,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        if out is not None:  # It is a view of what was gathered.
            return None
        if len(gathered) == 2:
            packed = Packed.from_buffers(gathered, _WIRE, shape)
        else:
            packed = Packed.unquantized(gathered[0].view(-1)[: math.prod(shape)].view(shape))
        weight = (_GatheredGemmWeight if self._storage.recipe else GatheredWeight).wrap(
            packed, dtype
        )
        weight._storage.recipe = self._storage.recipe
        return weight, ()


class GatheredWeight(QuantizedTensor):
    """FSDP2 frees its buffers after the forward pass, and fills them again for the backward one."""

    STORAGE = WeightStorage
    KEEPS_COPIES_QUANTIZED = False
    IS_GATHERED_AGAIN = True
    _storage: WeightStorage

    def writable(self) -> NoReturn:
        raise RuntimeError("this weight is FSDP2's gathered copy; call model.reshard() first")


class _GatheredGemmWeight(FindsItsGemms, GatheredWeight):
    pass


def shard_of(storage: WeightStorage, dtype: torch.dtype) -> WeightShard:
    return WeightShard.viewing(storage, (), storage.packed.codes, dtype)
