"""The values of a converted weight, and how writes reach them."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from te_overlay import formats
from te_overlay.kernels import ops
from te_overlay.nn.quantizers import Quantized
from te_overlay.tensor import Packed, views
from te_overlay.tensor.subclass import Storage, has_other_holders
from te_overlay.tensor.views import Step

# A copy that changes the values by more than this share of their size replaces them, as loading a
# checkpoint does, and is rounded to nearest.
_REPLACING_CHANGE = 1 / 128
_ODD = 0x9E3779B1  # Keeps the seeds of near checksums apart.


@dataclasses.dataclass(eq=False)
class Reuse:
    """How a weight's GEMMs have used it since it last changed."""

    uses: int = 0
    had_several: bool = False  # before that change
    kept: tuple[object, Quantized] | None = None  # with all that it depends on
    is_trained: bool = True

    def count(self, is_trained: bool) -> None:
        """An evaluation must not raise the memory of the training step that follows it."""
        if is_trained != self.is_trained:
            self.uses, self.kept, self.is_trained = 0, None, is_trained
        self.uses += 1

    def forget(self) -> None:
        self.had_several = self.uses > 1 if self.uses else self.had_several
        self.uses, self.kept = 0, None


@dataclasses.dataclass(eq=False)
class WeightStorage(Storage):
    """One scale for the tensor. Its buffers never move.

    Writes are rounded at random, so that small ones add up. The noise comes from the values that
    are written, so equal replicas stay equal, whatever each of them did before.
    """

    # Rounded writes since the whole weight last changed. Repeating one must not repeat its noise.
    attempts: Tensor | None = None
    # A plain tensor that stands for this memory: a state_dict's, or one that was assigned to
    # `.data`. The two are kept equal for as long as anyone else holds it.
    mirror: Tensor | None = None
    recipe: str | None = None  # For a weight that finds its own GEMMs.
    is_only_multiplied: bool = False  # By quantized GEMMs, so FSDP2 can gather it as FP8.
    gradients_begun: int = 0
    is_first_contribution: bool = False
    expects_own_values: bool = False
    exchanged_at: tuple[int, int] | None = None
    reuse: Reuse | None = None  # None once a write could go unseen.

    @classmethod
    def of(cls, values: Tensor, element: str) -> "WeightStorage":
        """Rounded to nearest."""
        with torch.inference_mode(False):
            codes = values.new_empty(values.shape, dtype=formats.BY_NAME[element].storage)
            scale_inv, amax = (values.new_ones(size, dtype=torch.float32) for size in ((), (1,)))
            storage = cls(Packed.per_tensor(codes, element, scale_inv, amax), reuse=Reuse())
        if not values.is_meta:
            storage._store_whole(values.detach(), to_nearest=scale_inv.clone())
        return storage

    def used_as(self, other: "WeightStorage") -> "WeightStorage":
        self.recipe, self.is_only_multiplied = other.recipe, other.is_only_multiplied
        return self

    def exposed(self) -> None:
        self.reuse = None

    def checked_reuse(self) -> Reuse | None:
        """A CUDA graph runs its kernels again without us, be they reads or writes."""
        if self.packed.codes.is_cuda and torch.cuda.is_current_stream_capturing():
            self.reuse = None
        return self.reuse

    def replace(self, packed: Packed) -> None:
        self.packed = packed
        self._forget_copy()

    def _forget_copy(self) -> None:
        if (reuse := self.checked_reuse()) is not None:
            reuse.forget()

    # Reading

    def current(self) -> Packed:
        mirror = self.mirror
        if mirror is None or (mirror.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self.packed
        is_released = not has_other_holders(mirror)
        with torch.no_grad():
            if not torch.equal(self.packed.dequantize(mirror.dtype), mirror):
                # While it is held, the same values keep being rounded the same way.
                (self._write_whole if is_released else self._store_whole)(self.read(()))
        if is_released:
            self.mirror = None
        return self.packed

    def read(self, steps: Sequence[Step]) -> Tensor:
        """A view's values in float32, at the cost of that view alone."""
        values = self._part(steps).dequantize()
        if self.mirror is None:
            return values
        shown = views.replay(steps, self.mirror.contiguous())
        return torch.where(values.to(shown.dtype) == shown, values, shown.float())

    def lend(self) -> Tensor:
        """The values as a plain tensor, to which writes land."""
        with torch.inference_mode(False):
            packed = self.current()
            if self.mirror is None:
                self.mirror = packed.dequantize()
            elif not torch.equal(packed.dequantize(self.mirror.dtype), self.mirror):
                self._refresh_mirror(())  # Its values were not rounded, so would load as others.
            return self.mirror.detach()

    # Writing

    def write(self, steps: Sequence[Step], values: Tensor, is_copy: bool = False) -> None:
        self.check_writable()
        codes = self._part(steps).codes
        if values.numel() == 0 or codes.is_meta:
            return
        if any(
            size > 1 and not stride
            for size, stride in zip(codes.shape, codes.stride(), strict=True)
        ):
            raise RuntimeError("cannot write to a view whose elements share memory")
        to_nearest = None
        if is_copy:
            change = (values - self.read(steps)).abs().mean()
            to_nearest = (~(change <= values.abs().mean() * _REPLACING_CHANGE)).float()
        if steps:
            self._write_part(steps, values, to_nearest)
        else:
            self._write_whole(values, to_nearest)

    def twin(self) -> "WeightStorage":
        attempts = self.attempts if self.attempts is None else self.attempts.clone()
        packed = self.current().mapped(torch.clone)
        return dataclasses.replace(
            self, packed=packed, attempts=attempts, mirror=None, reuse=Reuse()
        )

    def ignores_copy(self, values: Tensor, shown: torch.dtype) -> bool:
        """Whether this is an expected broadcast, which would only drop the bits not shown."""
        is_expected, self.expects_own_values = self.expects_own_values, False
        return is_expected and torch.equal(self.packed.dequantize(shown).float(), values)

    def changed(self) -> None:
        """Call after a kernel has written the buffers."""
        torch.autograd.graph.increment_version(self.packed.buffers())
        self._forget_copy()
        if self.attempts is not None:
            self.attempts.zero_()
        self._refresh_mirror(())

    def _part(self, steps: Sequence[Step]) -> Packed:
        return views.follow(steps, self.packed) or self.packed

    def _attempts(self) -> Tensor:
        if self.attempts is None:
            with torch.inference_mode(False):
                self.attempts = self.packed.codes.new_zeros((), dtype=torch.int64)
        return self.attempts

    def _refresh_mirror(self, steps: Sequence[Step]) -> None:
        if self.mirror is not None:
            with torch.inference_mode(self.mirror.is_inference()), torch.no_grad():
                dense = self.mirror.contiguous()
                views.replay(steps, dense).copy_(self._part(steps).dequantize(dense.dtype))
                if dense is not self.mirror:
                    self.mirror.copy_(dense)

    def _write_whole(self, values: Tensor, to_nearest: Tensor | None = None) -> None:
        before = _checksum(self.packed.codes)
        inexact = self._store_whole(values, to_nearest)
        self._attempts().add_(inexact).mul_(_checksum(self.packed.codes) == before)
        self._refresh_mirror(())

    def _scale_for(self, amax: Tensor) -> Tensor:
        scale, stored = amax.new_ones(1), formats.BY_NAME[self.packed.spec.element]
        if stored.max < formats.BFLOAT16.max:
            ops.update_scale(amax, scale, stored.max, 0)
        return scale

    def _store_whole(self, values: Tensor, to_nearest: Tensor | None = None) -> Tensor:
        """Returns whether any value was rounded."""
        codes, scale_inv, amax, spec, _ = self.packed
        assert scale_inv is not None and amax is not None
        values = values if values.dtype in formats.WIDE else values.float()
        scale = self._scale_for(_amax(values, finite_only=True))
        inexact = self._encode(values, codes, scale, to_nearest)
        # The amax of what was stored, so that it depends on the stored values alone.
        largest = _amax(values)
        amax.copy_(torch.where(largest.isfinite(), _amax(codes, spec.element) / scale, largest))
        # FP8 saturates, so only the scale can show an infinity.
        scale_inv.copy_((1 / scale + (largest * 0 if spec.bits == 8 else 0)).view_as(scale_inv))
        return inexact

    def _write_part(self, steps: Sequence[Step], values: Tensor, to_nearest: Tensor | None) -> None:
        codes, scale_inv, amax, spec, _ = self._part(steps)
        assert scale_inv is not None and amax is not None
        largest = torch.maximum(amax, _amax(values))
        scale = self._scale_for(largest)
        if not (largest.isfinite() & (scale * scale_inv == 1)).item():
            whole = self.read(()).contiguous()
            views.replay(steps, whole).copy_(values)
            return self._write_whole(whole, to_nearest)
        self._attempts().add_(self._encode(values, codes, scale, to_nearest))
        amax.copy_(torch.maximum(amax, _amax(codes, spec.element) / scale))
        self._refresh_mirror(steps)

    def _encode(
        self, values: Tensor, codes: Tensor, scale: Tensor, to_nearest: Tensor | None
    ) -> Tensor:
        element = self.packed.spec.element
        scaled = values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if element != "float32":
            seed = _checksum(scaled) * _ODD + self._attempts()
            ops.round_at_random(scaled, element, scale, seed, to_nearest)
        ops.cast(scaled, element, codes, None, None, None, None)
        torch.autograd.graph.increment_version(codes)
        self._forget_copy()
        return (ops.dequantize(codes, element, 1 / scale, torch.float32) != values).any()


def _checksum(values: Tensor) -> Tensor:
    return values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[values.itemsize]).sum()


def _amax(values: Tensor, element: str | None = None, finite_only: bool = False) -> Tensor:
    amax = values.new_zeros(1, dtype=torch.float32)
    ops.measure(values, element or formats.of_dtype(values.dtype).name, amax, finite_only)
    return amax
