"""A parameter that is stored in low bits, and otherwise behaves as any other."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from te_overlay import formats
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.nn.weight_storage import WeightStorage
from te_overlay.scaling import QType, ScalingMeta, ScalingTensor
from te_overlay.scaling.dtypes import QTYPE_BY_FORMAT, format_of
from te_overlay.tensor import Packed, QuantizedTensor, dequantized, is_plain, saved, tracing
from te_overlay.tensor.subclass import HiddenFromCompilers, has_other_holders

if TYPE_CHECKING:
    from typing_extensions import Self


@saved.saved_as("te_overlay")
class ScalingParameter(QuantizedTensor, ScalingTensor):  # type: ignore[misc]
    """A parameter that is stored with one scale, and whose gradient is stored as MXFP8.

    `clone()` gives a plain tensor. Writes are rounded at random, so that small ones add up.

    Args:
        tensor: The values. It shares them if they are contiguous.
        requires_grad: As for `nn.Parameter`.
        dtype: The dtype that it shows to torch.

    Attributes:
        value: The stored values, as in a ScalingTensor.
        meta: Their ScalingMeta.
        qtype: Their type.

    Raises:
        TypeError: `dtype` is not float32, float16 or bfloat16.
    """

    STORAGE = WeightStorage
    KEEPS_COPIES_QUANTIZED = False
    _storage: WeightStorage

    def __new__(
        cls, tensor: ScalingTensor, requires_grad: bool = True, dtype: torch.dtype = torch.float32
    ) -> "Self":
        formats.of_dtype(dtype)
        value, meta = tensor.value, tensor.meta
        scalars = (meta.scale_inv, meta.amax[:1])
        if not value.is_contiguous() or value.storage_offset():
            value = value.clone(memory_format=torch.contiguous_format)
            scalars = (scalars[0].clone(), scalars[1].clone())
        packed = Packed.per_tensor(value, format_of(meta.qtype).name, *scalars)
        return cls.holding(WeightStorage(packed), dtype, requires_grad)

    @classmethod
    def holding(cls, storage: WeightStorage, dtype: torch.dtype, requires_grad: bool) -> "Self":
        with torch.inference_mode(False):
            self = cls.viewing(storage, (), storage.packed.codes, dtype)
            self.requires_grad_(requires_grad)
            self._is_param = True
        return self

    @property
    def _is_param(self) -> bool:
        return self.is_parameter

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        """nn.Parameter(x) sets this, and so does any copy that is to be trained."""
        self.is_parameter = value
        if value and not self._storage.is_rebuilt:
            self.attach_hooks()

    is_parameter = False

    def attach_hooks(self) -> None:
        """Gives autograd this object's hooks, which a swap leaves behind, and our own."""
        was_required = self.requires_grad
        self.requires_grad_(True)
        for name, ours in (
            ("_backward_hooks", _before_accumulating),
            ("_post_accumulate_grad_hooks", _after_accumulating),
        ):
            hooks = getattr(self, name)
            hooks = OrderedDict() if hooks is None else hooks
            hooks[OUR_HOOK] = ours
            setattr(self, name, hooks)
        self.requires_grad_(was_required)

    def user_attributes(self) -> dict[str, object]:
        return {k: v for k, v in super().user_attributes().items() if k != "is_parameter"}

    # MS-AMP's face

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return self.codes

    @property
    def meta(self) -> ScalingMeta:  # type: ignore[override]
        self._storage.exposed()
        return self._own_meta()

    def _own_meta(self) -> ScalingMeta:
        _, scale_inv, amax, *_ = self.packed
        assert scale_inv is not None
        return ScalingMeta(self.qtype, 1 / scale_inv, scale_inv, amax)

    @property
    def qtype(self) -> QType:
        return QTYPE_BY_FORMAT[self._storage.packed.spec.element]

    def cast(self, qtype: QType) -> ScalingTensor:
        return ScalingTensor(self.value, self.meta).cast(qtype)

    def cast_(self, qtype: QType) -> "Self":
        """Changes how the whole weight is stored. Its views follow."""
        if qtype != self.qtype:
            values = self._storage.decoded()
            self._storage.replace(WeightStorage.of(values, format_of(qtype).name).packed)
        return self

    def register_backward_post_hook(self, hook: Callable[..., object]) -> RemovableHandle:
        def call(param: Tensor) -> None:
            hook(None, (param.grad,), param.grad)

        return self.register_post_accumulate_grad_hook(call)

    def backward_grad_update(self, grad: ScalingTensor | Tensor) -> None:
        self.grad = (
            grad if isinstance(grad, Tensor) else LowBitGradient.of(grad.float().to(self.dtype))
        )

    def __repr__(self) -> str:  # type: ignore[override]
        if tracing.is_traced(self._storage.packed.codes) or self.is_meta:
            return super().__repr__()
        return f"ScalingParameter({self.real_values(torch.float32)}, meta={self._own_meta()})"

    # Writes

    def writable(self) -> tuple[Tensor, Callable[[], None]]:
        self._storage.check_writable()
        values = self._storage.read(self._steps)
        return values, lambda: self._storage.write(self._steps, values)

    def assign(self, source: Tensor) -> None:
        self._storage.check_writable()
        values = dequantized(source.detach(), torch.float32).to(self.device).expand(self.shape)
        if not self._storage.ignores_copy(values, self.dtype):
            self._storage.write(self._steps, values, is_copy=True)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, new: Tensor | ScalingTensor) -> None:
        """As in torch, the two share their values from now on. `Module.to` comes through here."""
        old = self._storage
        old.check_writable()
        if not isinstance(new, Tensor):
            new = ScalingParameter(new, False, self.dtype)
        if isinstance(new, ScalingParameter) and not new._steps:
            storage = new._storage
            storage.recipe = storage.recipe or old.recipe
        elif isinstance(new, QuantizedTensor):
            raise TypeError(
                "a converted weight cannot share a part of another quantized tensor; assign a "
                "clone() or dequantize() of it"
            )
        elif not new.is_floating_point():
            raise TypeError(f"a converted weight holds real numbers, not {new.dtype}")
        else:
            storage = self._storage_mirroring(new.detach())
        with torch.inference_mode(self.is_inference()):
            self._become(self.viewing(storage, (), storage.packed.codes, new.dtype))

    def _storage_mirroring(self, new: Tensor) -> WeightStorage:
        old = self._storage
        packed, has_shape = old.current(), new.shape == self.shape and not self._steps
        if has_shape and new.device == self.device:
            storage = old.twin()  # The old one is left to its views.
            storage.write((), new.float(), is_copy=True)
        else:
            storage = WeightStorage.of(new, packed.spec.element).used_as(old)
            if has_shape and new.device != self.device and not (new.is_meta or self.is_meta):
                # A move keeps the bits that a 16-bit dtype does not show.
                moved = packed.mapped(lambda part: part.to(new.device))
                if torch.equal(moved.dequantize(new.dtype), new):
                    storage.packed = moved
        if not new.is_meta and 0 not in new.stride():
            storage.mirror = new
        return storage

    # Copies

    def with_buffers(self, packed: Packed, dtype: torch.dtype) -> "Self":
        twin = super().with_buffers(packed, dtype)
        twin._storage.used_as(self._storage)
        return twin

    def detach(self) -> Tensor:  # type: ignore[override]
        """`distribute_tensor` hands the result to a collective that does not dispatch on it."""
        if self.is_parameter and _is_called_from("torch.distributed.tensor._api"):
            return self.real_values(self.dtype)
        return super().detach()

    def new_zeros(self, *args: object, **options: object) -> Tensor:
        """FSDP2 makes a shard this way. Others want a plain tensor, as for a hidden state."""
        zeros: Tensor = super().new_zeros(*args, **options)  # type: ignore[call-overload]
        if not _is_called_from("torch.distributed.fsdp"):
            return zeros
        from te_overlay.nn.shards import shard_of

        storage = WeightStorage.of(zeros, self._storage.packed.spec.element)
        return shard_of(storage.used_as(self._storage), self.dtype)

    def __reduce_ex__(self, protocol: object) -> str | tuple:
        if not self.is_parameter:
            return super().__reduce_ex__(protocol)
        arguments = (ScalingTensor(self.value, self.meta), self.requires_grad, self.dtype)
        state = _SCHEMA.write(recipe=self._storage.recipe, attributes=self.user_attributes())
        return type(self), arguments, state

    def __setstate__(self, state: saved.State) -> None:
        state = _SCHEMA.read(state)
        self._storage.recipe = state["recipe"]
        for name, value in state["attributes"].items():
            setattr(self, name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        if not self.is_parameter:
            return self.real_values(torch.float32).to(self.dtype).requires_grad_(self.requires_grad)
        storage = self._storage.twin()
        storage.packed = self.packed.mapped(torch.clone) if self._steps else storage.packed
        twin = memo[id(self)] = self.holding(storage, self.dtype, self.requires_grad)
        for name, value in self.user_attributes().items():
            setattr(twin, name, copy.deepcopy(value, memo))
        return twin


_SCHEMA = saved.Schema("ScalingParameter", {"recipe": str | None, "attributes": dict})
OUR_HOOK = -1  # torch numbers the others from zero.


def _is_called_from(package: str) -> bool:
    """Of the method that asks."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package)


@unserializable_hook
def _before_accumulating(gradient: Tensor) -> None:
    # A hook that held its parameter would keep it alive.
    param = getattr(torch._C._current_autograd_node(), "variable", None)
    if isinstance(param, ScalingParameter):
        storage, old = param._storage, param.grad
        storage.is_first_contribution = old is None
        storage.gradients_begun += old is None or (
            isinstance(old, LowBitGradient) and old.is_zeroed()
        )


@unserializable_hook
def _after_accumulating(param: ScalingParameter) -> None:
    """A gradient that existed before is a sum, or someone else's memory, and stays as it is."""
    gradient = param.grad
    if not (param._storage.is_first_contribution and is_plain(gradient)):
        return
    is_usual = gradient.layout == torch.strided and gradient.dtype in formats.WIDE and gradient.ndim
    if is_usual and not gradient.requires_grad:
        param.grad = LowBitGradient.of(gradient)


class _Unchanged(HiddenFromCompilers, ScalingParameter):  # type: ignore[misc]
    """What a conversion that changes nothing returns to `Module.to`.

    A module swaps a parameter with any result that has the flatten protocol. That would drop its
    hooks and attributes, and fail once DistributedDataParallel or torch.compile refers to it.
    """


def _for_modules(name: str) -> Callable[..., Tensor]:
    method = getattr(QuantizedTensor, name)

    def convert(self: ScalingParameter, *args: object, **kwargs: object) -> Tensor:
        result = method(self, *args, **kwargs)
        if result is not self or torch.is_grad_enabled() or not self.is_parameter:
            return result
        if self._storage.is_rebuilt or torch.__future__.get_swap_module_params_on_conversion():
            return result
        return _Unchanged.viewing(self._storage, (), self, self.dtype)

    return convert


for _name in ("to", "cpu", "cuda", "type", "float", "double", "half", "bfloat16", "share_memory_"):
    setattr(ScalingParameter, _name, _for_modules(_name))


def convert_in_place(param: nn.Parameter, converted: ScalingParameter) -> None:
    """`param` becomes `converted`, and keeps its identity, attributes, hooks and gradient."""
    gradient, attributes = param.grad, dict(vars(param))
    # An earlier state_dict goes on standing for the weight.
    if (
        not param.is_meta
        and param.nbytes == param.untyped_storage().nbytes()
        and has_other_holders(param)
    ):
        converted._storage.mirror = param.data
        converted._storage.changed()
    torch.utils.swap_tensors(param, converted)
    assert isinstance(param, ScalingParameter)
    for name, value in attributes.items():
        setattr(param, name, value)
    param.attach_hooks()
    param.grad = gradient
