"""The torch.Tensor that holds a Packed."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.function import FunctionCtx

from te_overlay.tensor import tracing, views
from te_overlay.tensor.packed import Packed
from te_overlay.tensor.spec import Spec
from te_overlay.tensor.views import Step

if TYPE_CHECKING:
    import numpy
    from typing_extensions import Self

Operator = Callable[[OpOverload, tuple, dict], object]


@dataclasses.dataclass(eq=False)
class Storage:
    """What a tensor shares with its views."""

    packed: Packed
    strides: Sequence[int] | None = None  # That the whole tensor shows, if it is not contiguous.
    # Made from buffers alone, as a compiler does. They may belong to a part of another storage.
    is_rebuilt: bool = False

    def check_writable(self) -> None:
        """For a storage whose writes change more than the content of its buffers."""
        if self.is_rebuilt:
            # torch.compile answers this error by running the operator outside its graph.
            raise NotImplementedError(
                "a low-bit weight or gradient cannot be written inside a compiled graph, or "
                "through a view that one returned"
            )

    def exposed(self) -> None:
        """Called when someone else gets the buffers, and may write to them."""

    def current(self) -> Packed:
        return self.packed

    def extent(self) -> int:
        """The elements that a plain tensor's memory would have."""
        shape = self.packed.shape
        if self.strides is None or 0 in shape:
            return math.prod(shape)
        return 1 + sum((size - 1) * step for size, step in zip(shape, self.strides, strict=True))

    def decoded(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The whole tensor, laid out so that the steps to any view can be taken on it."""
        values = self.current().dequantize(dtype)
        if self.strides is None:
            return values.contiguous()
        restrided = values.new_empty_strided(values.shape, self.strides)
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        restrided[once] = values[once]
        return restrided


class QuantizedTensor(Tensor):
    """The base of every tensor that shows a dtype to torch, and stores codes and scales.

    Make one with `mx.quantize` or `convert`. Views share its storage. Products and views work on
    the codes, and other operators on the real values.

    Attributes:
        codes: The packed elements.
        scales: Their scales.
        overall: One more float32 for the whole tensor, or None.
        nbytes: The size of all three.
    """

    OPERATORS: ClassVar[dict[OpOverload | None, Operator]] = {}  # None's entry takes the rest.
    STORAGE: ClassVar[type[Storage]] = Storage
    KEEPS_COPIES_QUANTIZED: ClassVar[bool] = True
    MOVES_QUANTIZED: ClassVar[bool] = False  # Even if it keeps no other copy so.
    IS_GATHERED_AGAIN: ClassVar[bool] = False  # If so, a layer saves no copy of it.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _storage: Storage
    _steps: tuple[Step, ...] = ()
    # A compiler asks for a view's buffers after its trace, when the steps can no longer be taken.
    _packed_while_traced: Packed | None = None
    # The whole's buffers and this view's. A compiler's guards need the same objects each time.
    _followed: tuple[Packed, Packed] | None = None

    def __new__(cls) -> "Self":
        """A blank for pickle to fill."""
        return cls.wrap(Packed.unquantized(torch.empty(0)), torch.float32)

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    @classmethod
    def wrap(
        cls, packed: Packed, dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> "Self":
        """Without a copy, and without a check."""
        if strides is None and not packed.spec.block and not packed.codes.is_contiguous():
            strides = packed.codes.stride()
        self = Tensor._make_wrapper_subclass(
            cls, packed.shape, strides, dtype=dtype, device=packed.codes.device, storage_size=0
        )
        # Code outside torch, such as DLPack's, must never follow this tensor's null pointer.
        torch._C._set_throw_on_mutable_data_ptr(self)
        self._storage = cls.STORAGE(packed, strides)
        return self

    @classmethod
    def viewing(
        cls,
        storage: Storage,
        steps: tuple[Step, ...],
        like: Tensor,
        dtype: torch.dtype,
        is_turned: bool = False,
    ) -> "Self":
        """A view that has the shape and strides of `like`. torch.compile takes no offset."""
        order = -1 if is_turned else 1
        self = Tensor._make_wrapper_subclass(
            cls, like.shape[::order], like.stride()[::order], dtype=dtype,
            device=storage.packed.device, storage_size=0,
        )  # fmt: skip
        torch._C._set_throw_on_mutable_data_ptr(self)
        self._storage, self._steps = storage, steps
        if steps and tracing.is_functionalizing():
            self._packed_while_traced = self.packed
        return self

    def class_of_view(self, steps: tuple[Step, ...]) -> type["QuantizedTensor"]:
        return type(self)

    def with_buffers(self, packed: Packed, dtype: torch.dtype) -> "Self":
        """Another tensor of its kind."""
        return self.wrap(packed, dtype)

    def copied(self, part: Packed) -> Tensor:
        """What an operator returns that has copied some of this tensor's blocks."""
        return (
            self.wrap(part, self.dtype)
            if self.KEEPS_COPIES_QUANTIZED
            else part.dequantize(self.dtype)
        )

    # The buffers

    def whole_blocks(self) -> Packed | None:
        """Its buffers, or None for a view that cuts through blocks."""
        packed = self._storage.current()
        if not self._steps:
            return packed
        if self._followed is not None and self._followed[0] is packed:
            return self._followed[1]
        with tracing.outside_faking(packed.codes):
            part = views.follow(self._steps, packed)
        if part and not tracing.is_traced(part.codes) and part.shares_memory_with(packed):
            self._followed = (packed, part)
        return part

    @property
    def packed(self) -> Packed:
        if not self._steps:
            return self._storage.current()
        if self._packed_while_traced and not tracing.is_functionalizing():
            return self._packed_while_traced
        if (packed := self.whole_blocks()) is not None:
            return packed
        with tracing.outside_faking(self._storage.packed.codes):
            return Packed.unquantized(self.real_values(torch.float32))

    @property
    def spec(self) -> Spec:
        return self.packed.spec

    @property
    def codes(self) -> Tensor:
        self._storage.exposed()
        return self.packed.codes

    @property
    def scales(self) -> Tensor | None:
        self._storage.exposed()
        return self.packed.scales

    @property
    def overall(self) -> Tensor | None:
        self._storage.exposed()
        return self.packed.overall

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the codes and scales."""
        return sum(part.nbytes for part in self.packed.buffers())

    # The values

    def real_values(self, dtype: torch.dtype, zero_is_zero: bool = False) -> Tensor:
        """A plain copy, which autograd does not follow."""
        if self._steps is views.TURN:
            return self._storage.current().dequantize(dtype, zero_is_zero).t()
        packed = self.whole_blocks()
        if packed is None:
            return views.replay(self._steps, self._storage.decoded(dtype))
        return packed.dequantize(dtype, zero_is_zero)

    def dequantize(self, dtype: torch.dtype | None = None, *, zero_is_zero: bool = False) -> Tensor:
        """Decodes it. Gradients pass straight through.

        Args:
            dtype: Of the result, by default float32.
            zero_is_zero: Reads E8M0's byte 0 as zero, as AMD does, and not as 2^-127.

        Returns:
            A plain tensor. In its memory, a blocked axis is the innermost.
        """
        if self.requires_grad:
            return _Dequantize.apply(self, dtype or torch.float32, zero_is_zero)
        return self.real_values(dtype or torch.float32, zero_is_zero)

    def tolist(self) -> list:
        return self.real_values(torch.float32).tolist()

    def numpy(self, *, force: bool = False) -> "numpy.ndarray":
        """A read-only copy: a write to it could not reach this tensor."""
        array = self.dequantize(self.dtype).numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, {self.dtype}, {self.spec})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 else str(self)

    # Writes

    def writable(self) -> tuple[Tensor, Callable[[], None]]:
        """Its values in float32, and a function to call once they have been changed in place."""
        raise RuntimeError(
            "a block-scaled tensor cannot be changed in place, because rounding would lose small "
            "changes. Change its dequantize(), and copy_() the result into the whole tensor"
        )

    def assign(self, source: Tensor) -> None:
        """`copy_`."""
        values, store = self.writable()
        values.copy_(source)
        store()

    def clear(self) -> None:
        """`zero_`."""
        packed = self._storage.packed
        if packed.spec.block and not (self._steps or packed.spec.overall or packed.spec.bits <= 8):
            return torch._foreach_zero_(packed.buffers())
        self.assign(self._storage.packed.codes.new_zeros((), dtype=torch.float32))

    def is_zeroed(self) -> bool:
        """Whether it is known to hold zeros, so that adding to it is assigning."""
        return False

    def rescale(self, apply: Callable[[Tensor], object]) -> bool:
        """Multiplies or divides by one number, if that can leave the codes as they are."""
        return False

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, type(self)):
            raise TypeError(
                f"a {type(self).__name__}'s data must be another one, not a {type(new).__name__}; "
                "use copy_()"
            )
        self._become(new)

    def _become(self, other: "QuantizedTensor") -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._storage, self._steps, self._followed = other._storage, other._steps, None

    # It has no memory of its own.

    def data_ptr(self) -> NoReturn:
        # Libraries that look for tied weights expect this kind of RuntimeError.
        raise NotImplementedError(
            f"a {type(self).__name__} has no memory that holds {self.dtype} values; "
            "use its codes and scales, or dequantize()"
        )

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        raise BufferError(f"DLPack cannot describe a {type(self).__name__}; dequantize() it first")

    def share_memory_(self) -> "Self":
        self._storage.exposed()
        for part in self._storage.current().buffers():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._storage.packed.buffers())

    # torch's protocols

    def user_attributes(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in QuantizedTensor.__annotations__}

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        twin = self.wrap(self.packed.mapped(torch.clone), self.dtype)
        twin.requires_grad_(self.requires_grad)
        for name, value in self.user_attributes().items():
            setattr(twin, name, copy.deepcopy(value, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> str | tuple:
        """Unless a subclass has a saved form, its values are saved, which loads anywhere."""
        dtype = self.dtype if self.KEEPS_COPIES_QUANTIZED else torch.float32  # Loses no bits.
        values = self.real_values(dtype).contiguous().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        plain = torch.nn.Parameter(values, self.requires_grad) if is_parameter else values
        return plain.__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Spec, torch.dtype]]:
        packed = self.packed
        names = [
            name for name in ("codes", "scales", "overall") if getattr(packed, name) is not None
        ]
        return names, (packed.spec, self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls,
        parts: dict[str, Tensor],
        context: tuple[Spec, torch.dtype],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> "Self":
        spec, dtype = context
        packed = Packed(parts["codes"], parts.get("scales"), parts.get("overall"), spec, shape)
        self = cls.wrap(packed, dtype, strides)
        self._storage.is_rebuilt = True
        return self

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Its gradient is a plain tensor."""
        tangent = self.real_values(self.dtype)
        # The compiler goes on to ask the result for its inner tensors.
        tangent.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
        return tangent

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: tuple[type, ...], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return (cls.OPERATORS.get(func) or cls.OPERATORS[None])(func, args, kwargs or {})


class HiddenFromCompilers:
    """Withdraws the flatten protocol from a QuantizedTensor subclass."""

    @property
    def __tensor_flatten__(self) -> NoReturn:
        raise AttributeError("__tensor_flatten__")


def is_plain(x: object) -> TypeGuard[Tensor]:
    """Whether `x` is a tensor whose memory holds its values."""
    return isinstance(x, Tensor) and not isinstance(x, QuantizedTensor)


def has_other_holders(tensor: Tensor) -> bool:
    """Whether any other tensor or array uses its memory."""
    # The storage object that this asks with counts too.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def packed_of(x: Tensor) -> Packed:
    return x.packed if isinstance(x, QuantizedTensor) else Packed.unquantized(x)


def dequantized(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)` as a plain tensor, which autograd follows."""
    if isinstance(x, QuantizedTensor):
        return x.dequantize(dtype)
    return x if x.dtype == dtype else x.to(dtype)


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, x: QuantizedTensor, dtype: torch.dtype, zero_is_zero: bool
    ) -> Tensor:
        # Detached, because autograd forbids in-place operations on a view that was made here.
        return x.real_values(dtype, zero_is_zero).detach()

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0], None, None
