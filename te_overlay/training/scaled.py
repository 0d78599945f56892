"""ScalingTensors as torch.Tensors, so that modules, autograd and optimizers can hold them."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from te_overlay import formats, saved
from te_overlay.kernels import ops
from te_overlay.mx.operands import plain_values
from te_overlay.scaling import Dtypes, QType, ScalingMeta, ScalingTensor, cast
from te_overlay.scaling.dtypes import format_of

aten = torch.ops.aten

GRADIENT_TYPE = Dtypes.kfloat8_e4m3


def exact_cast(values: Tensor, qtype: QType) -> ScalingTensor:
    """A cast whose amax is that of the rounded values, so that it depends on them alone."""
    result = cast(values.detach(), qtype)
    amax = torch.zeros_like(result.meta.amax)
    ops.measure(result.value, format_of(qtype).name, amax)
    is_finite = result.meta.amax.isfinite()
    result.meta.amax = torch.where(is_finite, amax * result.meta.scale_inv, result.meta.amax)
    return result


def zeros(like: Tensor, qtype: QType) -> ScalingTensor:
    values = torch.zeros(like.shape, dtype=Dtypes.get_dtype_from_qtype(qtype), device=like.device)
    return ScalingTensor(values, ScalingMeta(qtype, device=like.device))


class ScaledTensor(Tensor, ScalingTensor):  # type: ignore[misc]
    """Looks like a tensor of `dtype`. Its values are in `stored`, a contiguous ScalingTensor.

    torch's operators read the real values. Those that write, through views too, leave it stored as
    float32: rounding would lose small changes, such as a moving average's.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    stored: ScalingTensor

    def __new__(cls, stored: ScalingTensor, dtype: torch.dtype, view: Tensor | None = None) -> Any:
        view = stored.value if view is None else view
        self = Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=dtype, device=stored.device
        )
        self.stored = stored
        return self

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    # The ScalingTensor's side

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return self._view_of(self.stored.value)

    @property
    def meta(self) -> ScalingMeta:  # type: ignore[override]
        return self.stored.meta

    @property
    def qtype(self) -> QType:
        return self.stored.qtype

    def cast(self, qtype: QType) -> ScalingTensor:
        return ScalingTensor(self.value, self.meta).cast(qtype)

    def _view_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        return self._view_of(plain_values(self.stored, dtype))

    def _store(self, whole: Tensor) -> None:
        with torch.inference_mode(False):
            wide = cast(whole.detach(), Dtypes.kfloat32)
            if self.qtype == wide.qtype:  # A state_dict may share this memory.
                wide.value = self.stored.value.copy_(wide.value)
        self.stored.data = wide

    # The torch.Tensor's side

    def float(self) -> Tensor:
        return attached(self, torch.float32)

    def tolist(self) -> Any:
        return self._decoded(torch.float32).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return attached(self, self.dtype).numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self._decoded(torch.float32)}, meta={self.meta})"

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        """Module.to() comes through here."""
        is_whole = (
            isinstance(new, ScaledTensor)
            and new.numel() == new.stored.numel()
            and new.is_contiguous()
        )
        dtype = new.dtype if isinstance(new, Tensor) else self.dtype
        if is_whole and new.stored.shape == new.shape and new.qtype == self.qtype:
            stored = new.stored
        else:
            qtype = Dtypes.kfloat32 if dtype == self.dtype else self.qtype
            stored = exact_cast(plain_values(new).contiguous(), qtype)
        Tensor.data.__set__(self, ScaledTensor(stored, dtype))  # type: ignore[attr-defined]
        self.stored = stored

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded(torch.float32).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return type(self)(self.stored.clone(), self.dtype, self)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            stored: Any = [x.stored if isinstance(x, ScaledTensor) else x for x in args[0]]
            return torch._amp_foreach_non_finite_check_and_unscale_(stored, *args[1:])
        if args and isinstance(args[0], ScaledTensor):
            result = args[0]._without_decoding(func, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        return _on_real_values(func, args, kwargs)

    def _without_decoding(self, func: Any, args: Any, kwargs: Any) -> Any:
        kind = ScaledGradient if isinstance(self, ScaledGradient) else ScaledTensor
        if func.is_view and func is not aten.view.dtype:
            views = func(self._view_of(self.stored.value), *args, **kwargs)
            with torch.inference_mode(self.is_inference()):
                return _pytree.tree_map(lambda view: kind(self.stored, self.dtype, view), views)
        if func is aten._to_copy.default and kwargs.get("device", self.device) != self.device:
            moved: Any = self.stored.to(kwargs["device"])
            return kind(moved, kwargs.get("dtype", self.dtype), self)
        can_rescale = self.is_whole() and (kind is ScaledGradient or self.qtype != Dtypes.kfloat32)
        if func in (aten.mul_.Tensor, aten.div_.Tensor) and not kwargs and can_rescale:
            factor = args[0]
            if not isinstance(factor, Tensor) or (factor.numel() == 1 and type(factor) is Tensor):
                (self.stored.mul_ if func is aten.mul_.Tensor else self.stored.div_)(factor)
                return self
        return NotImplemented

    def is_whole(self) -> bool:
        return self.shape == self.stored.shape and self.is_contiguous()


class ScaledGradient(ScaledTensor):
    """FP8 until something is written to it. Its marks are on `stored`, where views see them."""

    @property
    def holds_average(self) -> bool:
        """Whether an average over all ranks has gone into it since it was zeroed."""
        return vars(self.stored).get("holds_average", False)

    @holds_average.setter
    def holds_average(self, value: bool) -> None:
        vars(self.stored)["holds_average"] = value

    @property
    def is_blank(self) -> bool:
        """Whether it was zeroed, so that the next contribution is a first one."""
        return vars(self.stored).get("is_blank", False)

    def _replace(self, stored: ScalingTensor, is_blank: bool = False) -> "ScaledGradient":
        self.stored.data = stored
        vars(self.stored)["is_blank"] = is_blank
        self.holds_average &= not is_blank
        return self

    def _store(self, whole: Tensor) -> None:
        self._replace(cast(whole, Dtypes.kfloat32))

    def _without_decoding(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.clone.default and self.is_whole():
            return ScaledGradient(self.stored.clone(), self.dtype)
        if func is aten.zero_.default and self.is_whole():
            return self._replace(zeros(self, GRADIENT_TYPE), is_blank=True)
        if func is aten.add_.Tensor and self.is_blank and self.is_whole() and not kwargs:
            (other,) = args
            if isinstance(other, ScaledGradient) and other.is_whole() and other.shape == self.shape:
                return self._replace(other.stored.clone())
        return super()._without_decoding(func, args, kwargs)


def _on_real_values(func: Any, args: Any, kwargs: Any) -> Any:
    names = [argument.name for argument in func._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    # A collective writes to its first argument, though its schema does not say so.
    is_collective = func.namespace == "c10d"
    written += names[:1] if is_collective else []
    targets = _pytree.tree_leaves([given.get(name) for name in written])
    # Writes happen in float32, which holds more than the dtype that is shown.
    wholes = {
        id(x.stored): (x, plain_values(x.stored)) for x in targets if isinstance(x, ScaledTensor)
    }
    is_copy = func is aten.copy_.default

    def decoded(x: ScaledTensor) -> Tensor:
        if id(x.stored) in wholes:
            return x._view_of(wholes[id(x.stored)][1])
        return x._decoded(torch.float32 if is_copy or wholes else x.dtype)

    plain_args, plain_kwargs = _pytree.tree_map_only(ScaledTensor, decoded, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if is_collective and wholes:
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for target, whole in wholes.values():
        target._store(whole)
    if wholes and isinstance(result, Tensor):
        return targets[0]
    return result


@saved.saved_as("te_overlay")
class ScalingParameter(ScaledTensor):
    """A parameter that is stored scaled, and whose gradient is stored in FP8."""

    _is_param = True
    home_qtype: QType

    def __new__(
        cls, tensor: ScalingTensor, requires_grad: bool = True, dtype: torch.dtype = torch.float32
    ) -> Any:
        formats.of_dtype(dtype)
        value = tensor.value
        if not value.is_contiguous() or value.storage_offset():
            value = value.clone(memory_format=torch.contiguous_format)
        stored = ScalingTensor(value, tensor.meta)
        self = super().__new__(cls, stored, dtype).requires_grad_(requires_grad)
        self.home_qtype = stored.qtype
        return self

    def widened(self) -> Tensor:
        """Its real values as plain float32, which is its storage until `narrow_`."""
        self._store(self.stored.float())
        return self.stored.value.detach()

    def narrow_(self) -> None:
        """Back to the type that it was made with, after a write."""
        if self.qtype != self.home_qtype:
            with torch.inference_mode(False):
                self.stored.data = exact_cast(self.stored.float(), self.home_qtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ScalingParameter, (self.stored, self.requires_grad, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = ScalingParameter(self.stored.clone(), self.requires_grad, self.dtype)
        extras = {name: value for name, value in vars(self).items() if name != "stored"}
        vars(twin).update(copy.deepcopy(extras, memo))
        return twin

    def keep_gradient(self, gradient: Tensor) -> Tensor:
        """What autograd should store: FP8, unless it will be added to an earlier gradient."""
        is_first = self.grad is None or getattr(self.grad, "is_blank", False)
        qtype = GRADIENT_TYPE if is_first else Dtypes.kfloat32
        return ScaledGradient(cast(gradient, qtype), self.dtype)


class _RealValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, holder: list[Any], dtype: torch.dtype) -> Tensor:
        ctx.source = holder[0]
        return plain_values(holder[0], dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, None]:
        source, gradient = ctx.source, gradients[0]
        if isinstance(source, ScalingParameter):
            return source.keep_gradient(gradient), None, None
        if isinstance(source, Tensor):
            return gradient, None, None
        total = gradient.float() if source.grad is None else source.grad.float() + gradient
        source.backward_grad_update(total)
        return None, None, None


def attached(x: Any, dtype: torch.dtype) -> Tensor:
    """The real values of a ScalingTensor or an MXTensor. Gradients reach the first one's `grad`."""
    needs_gradient = getattr(x, "requires_grad", False)
    anchor = x if isinstance(x, Tensor) else torch.empty(0, requires_grad=needs_gradient)
    return _RealValues.apply(anchor, [x], dtype)
