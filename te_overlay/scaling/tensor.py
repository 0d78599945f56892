"""A tensor whose real value is `value * meta.scale_inv`."""

import builtins
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from te_overlay.kernels import casts, ops
from te_overlay.scaling import type_cast
from te_overlay.scaling.dtypes import Dtypes, QType, format_of
from te_overlay.scaling.meta import Device, ScalingMeta
from te_overlay.tensor import QuantizedTensor, saved

_SCHEMA = saved.Schema(
    "ScalingTensor", {"value": torch.Tensor, "meta": ScalingMeta, "requires_grad": bool}
)


def _of_value(name: str) -> property:
    return property(lambda self: getattr(self.value, name), doc=f"`value.{name}`")


@saved.saved_as("te_overlay")
class ScalingTensor:
    """MS-AMP's tensor with one scale, whose real values are `value * meta.scale_inv`.

    It is no torch.Tensor: its shape, dtype and device are those of `value`. `float()`, `half()` and
    `bfloat16()` decode it. `t`, `flatten`, `contiguous`, `clone`, `pad`, `abs`, `min`, `max`,
    `mul_`, `div_`, `zero_`, `copy_` and `to` mean what they do in torch.

    Args:
        value: The stored values.
        meta: Their type and scale. It moves to their device.

    Raises:
        TypeError: `value` lacks the dtype that `meta.qtype` is stored as.
    """

    grad_fn = None
    is_leaf = True

    def __init__(self, value: torch.Tensor, meta: ScalingMeta) -> None:
        expected = Dtypes.get_dtype_from_qtype(meta.qtype)
        if value.dtype != expected:
            raise TypeError(f"{meta.qtype.name} is stored as {expected}, not {value.dtype}")
        if meta.scale_inv.device != value.device and not value.is_meta:
            meta.to(value.device)
        self.value = value
        self.meta = meta
        self.grad: ScalingTensor | torch.Tensor | None = None
        self.requires_grad = False
        self._backward_post_hooks: OrderedDict[int, Callable[..., object]] = OrderedDict()

    shape = _of_value("shape")
    ndim = _of_value("ndim")
    dtype = _of_value("dtype")
    device = _of_value("device")
    is_cuda = _of_value("is_cuda")
    is_meta = _of_value("is_meta")
    is_sparse = _of_value("is_sparse")
    dim = _of_value("dim")
    size = _of_value("size")
    numel = nelement = _of_value("numel")
    data_ptr = _of_value("data_ptr")
    is_contiguous = _of_value("is_contiguous")
    is_complex = _of_value("is_complex")

    @property
    def qtype(self) -> QType:
        return self.meta.qtype

    def is_floating_point(self) -> bool:
        return False

    def type(self) -> str:
        return "msamp.common.tensor.tensor.ScalingTensor"  # Programs compare with this text.

    def __len__(self) -> int:
        return len(self.value)

    def __repr__(self) -> str:
        return f"ScalingTensor({self.float()}, meta={self.meta})"

    # Conversions

    def cast(self, qtype: QType) -> "ScalingTensor":
        """Converts the values to another type, under a new scale.

        Args:
            qtype: One of `Dtypes`.

        Returns:
            A new ScalingTensor, or `self` if it has that type.
        """
        if qtype == self.qtype:
            return self
        value = type_cast.empty_value(self.value, qtype)
        window = self.meta.window_size
        meta = ScalingMeta(qtype, amax=self.meta.amax.clone(), window_size=window)
        ops.cast_dynamic(
            self.value, format_of(self.qtype).name, format_of(qtype).name, value, None,
            self.meta.scale_inv, self.meta.amax, meta.scale, meta.amax, meta.scale_inv,
        )  # fmt: skip
        return ScalingTensor(value, meta)

    def cast_(self, qtype: QType) -> "ScalingTensor":
        """Changes this tensor alone. Views that were taken earlier keep the old values and meta."""
        if qtype != self.qtype:
            converted = self.cast(qtype)
            converted.meta.group = self.meta.group
            converted.meta.amax_counter.copy_(self.meta.amax_counter)
            self._rebind(converted.value, converted.meta)
        return self

    def float(self) -> torch.Tensor:
        return type_cast.dequantize(self.value, self.meta, torch.float32)

    def half(self) -> torch.Tensor:
        return type_cast.dequantize(self.value, self.meta, torch.float16)

    def bfloat16(self) -> torch.Tensor:
        return type_cast.dequantize(self.value, self.meta, torch.bfloat16)

    def to(self, *args: object, **kwargs: object) -> "ScalingTensor | torch.Tensor":
        """As `Tensor.to`. With a dtype the result is a plain tensor; without, a ScalingTensor."""
        args = tuple(arg for arg in args if arg is not None)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)  # type: ignore[call-overload]
        moved = self
        if device is not None:
            value = self.value.to(device, non_blocking=non_blocking)
            if value is not self.value:
                moved = ScalingTensor(value, self.meta.clone(value.device))
        return moved if dtype is None else type_cast.dequantize(moved.value, moved.meta, dtype)

    def cpu(self) -> "ScalingTensor":
        return ScalingTensor(self.value.cpu(), self.meta.clone("cpu"))

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> "ScalingTensor":
        """Moves this tensor, in place."""
        value = self.value.cuda(device, non_blocking)
        if value is not self.value:
            self._rebind(value, self.meta.clone(value.device))
        return self

    # Views share the meta, as they share the values. A copy gets its own.

    def _with_value(self, value: torch.Tensor, is_view: bool) -> "ScalingTensor":
        return ScalingTensor(value, self.meta if is_view else self.meta.clone())

    def detach(self) -> "ScalingTensor":
        return ScalingTensor(self.value, self.meta)

    def t(self) -> "ScalingTensor":
        return ScalingTensor(self.value.t(), self.meta)

    def flatten(self) -> "ScalingTensor":
        return self._with_value(self.value.flatten(), self.value.is_contiguous() or self.ndim == 1)

    def contiguous(self) -> "ScalingTensor":
        return self._with_value(self.value.contiguous(), self.value.is_contiguous())

    def clone(self) -> "ScalingTensor":
        return self._with_value(self.value.clone(), False)

    def pad(self, pad: Sequence[int]) -> "ScalingTensor":
        return self._with_value(torch.nn.functional.pad(self.value, pad), False)

    def fp8_transpose(self) -> "ScalingTensor":
        type_cast.require_fp8(self.qtype)
        return self._with_value(casts.transpose(self.value), False)

    def abs(self) -> "ScalingTensor":
        is_fp8 = Dtypes.is_fp8_qtype(self.qtype)
        result = self._with_value(self.value & 0x7F if is_fp8 else self.value.abs(), False)
        result.meta.scale_inv.abs_()
        return result

    # Questions about the values

    def min(self) -> torch.Tensor:
        return self.float().min()

    def max(self) -> torch.Tensor:
        return self.float().max()

    def isnan(self) -> torch.Tensor:
        return self.float().isnan()

    def has_inf_or_nan(self) -> bool:
        return not bool(self.meta.amax[0].isfinite())

    # Changes in place

    def mul_(self, other: "torch.Tensor | builtins.float") -> "ScalingTensor":
        return self._rescale(torch.Tensor.mul_, other)

    def div_(self, other: "torch.Tensor | builtins.float") -> "ScalingTensor":
        return self._rescale(torch.Tensor.div_, other)

    def _rescale(
        self, operation: Callable[..., object], other: "torch.Tensor | builtins.float"
    ) -> "ScalingTensor":
        if isinstance(other, torch.Tensor):
            if other.numel() != 1:
                raise ValueError(f"expected a single number, not shape {tuple(other.shape)}")
            other = other.detach().reshape(())
        operation(self.meta.amax[0], abs(other))
        operation(self.meta.scale_inv, other)
        return self

    def zero_(self) -> "ScalingTensor":
        self.value.zero_()
        self.meta.amax[0] = 0
        self.meta.scale_inv.nan_to_num_(nan=1.0, posinf=1.0, neginf=1.0)
        return self

    def copy_(self, src: "ScalingTensor") -> "ScalingTensor":
        if not isinstance(src, ScalingTensor):
            raise TypeError(f"expected a ScalingTensor, not {type(src).__name__}")
        if src.dtype != self.dtype:
            raise TypeError(f"cannot copy {src.qtype.name} values into {self.qtype.name}")
        values = src.value.expand(self.shape)  # Fails, if it must, before anything is changed.
        self.meta.copy_(src.meta)
        self.value.copy_(values)
        return self

    @property
    def data(self) -> "ScalingTensor":
        return self.detach()

    @data.setter
    def data(self, data: "ScalingTensor | torch.Tensor") -> None:
        if isinstance(data, ScalingTensor):
            self._rebind(data.value, data.meta)
        elif isinstance(data, torch.Tensor):
            if data.dtype != self.dtype:
                raise TypeError(f"{self.qtype.name} is stored as {self.dtype}, not {data.dtype}")
            self.value.data = data
        else:
            raise TypeError(f"expected a ScalingTensor or a tensor, not {type(data).__name__}")

    def _rebind(self, value: torch.Tensor, meta: ScalingMeta) -> None:
        if self.meta.locked and meta is not self.meta:
            raise ValueError("this ScalingTensor is locked, so its meta cannot be replaced")
        self.value, self.meta = value.detach(), meta

    # Gradients, which are set from outside because autograd does not know this type

    def requires_grad_(self, requires_grad: bool = True) -> "ScalingTensor":
        self.requires_grad = requires_grad
        return self

    def register_backward_post_hook(self, hook: Callable[..., object]) -> RemovableHandle:
        """`hook(None, (grad,), grad)` runs after each update, like a module's forward hook."""
        handle = RemovableHandle(self._backward_post_hooks)
        self._backward_post_hooks[handle.id] = hook
        return handle

    def backward_grad_update(self, grad: "ScalingTensor | torch.Tensor") -> None:
        self.grad = grad
        for hook in tuple(self._backward_post_hooks.values()):
            hook(None, (grad,), grad)

    # torch's protocols

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        if function in (torch.zeros_like, torch.ones_like):
            return function(args[0].value, **(kwargs or {}))
        if function is torch.Tensor.copy_:  # As load_state_dict does.
            return args[0].copy_(args[1].float(), *args[2:], **kwargs or {})
        if function is torch.is_floating_point:
            return False
        if function is torch._amp_foreach_non_finite_check_and_unscale_:
            _check_and_unscale(*args)
            return None
        return NotImplemented

    def __getstate__(self) -> saved.State:
        return _SCHEMA.write(value=self.value, meta=self.meta, requires_grad=self.requires_grad)

    def __setstate__(self, state: saved.State) -> None:
        if "_requires_grad" in state:  # MS-AMP wrote it.
            fields = {name: state[name] for name in ("value", "meta")}
            state = _SCHEMA.write(**fields, requires_grad=state["_requires_grad"])
        state = _SCHEMA.read(state)
        ScalingTensor.__init__(self, state["value"], state["meta"])
        self.requires_grad = state["requires_grad"]


def _check_and_unscale(
    grads: Sequence[ScalingTensor | torch.Tensor], found_inf: torch.Tensor, inv_scale: torch.Tensor
) -> None:
    plain: list[torch.Tensor] = []
    for grad in grads:
        if isinstance(grad, ScalingTensor):
            plain += [grad.meta.scale_inv, grad.meta.amax[:1]]
        else:
            plain.append(grad)
    torch._amp_foreach_non_finite_check_and_unscale_(plain, found_inf, inv_scale)


def _plain(x: torch.Tensor | ScalingTensor) -> torch.Tensor:
    if isinstance(x, QuantizedTensor):
        return x.real_values(torch.float32)
    return x.float() if isinstance(x, ScalingTensor) else x


def _meta_for(x: torch.Tensor, qtype: QType, meta: ScalingMeta | None) -> ScalingMeta:
    if meta is not None and meta.qtype != qtype:
        raise TypeError(f"cannot cast to {qtype} with a meta for {meta.qtype}")
    return meta or ScalingMeta(qtype, device=x.device)


def cast(
    x: torch.Tensor | ScalingTensor,
    qtype: QType,
    meta: ScalingMeta | None = None,
    sync: bool = False,
) -> ScalingTensor:
    """Quantizes a tensor with one scale.

    Args:
        x: A tensor or a ScalingTensor.
        qtype: One of `Dtypes`.
        meta: It is updated, and becomes the result's. Without one, the scale is the largest power
            of two that fits.
        sync: Makes the ranks of `meta.group` agree on one scale.

    Returns:
        A ScalingTensor.

    Raises:
        TypeError: `x` is not float32, float16 or bfloat16, or `meta` is for another type.
    """
    if isinstance(x, ScalingTensor) and meta is None and not sync:
        return x.cast(qtype)
    values = _plain(x)
    meta = _meta_for(values, qtype, meta)
    return ScalingTensor(type_cast.quantize(values, meta, sync), meta)


def fused_cast_transpose(
    x: torch.Tensor, qtype: QType, meta: ScalingMeta | None = None, sync: bool = False
) -> tuple[ScalingTensor, ScalingTensor]:
    """`cast(x, ...)` to FP8 and its contiguous transpose, which share one meta."""
    type_cast.require_fp8(qtype)
    x = _plain(x)
    meta, transposed = _meta_for(x, qtype, meta), casts.empty_transposed_codes(x)
    value = type_cast.quantize(x, meta, sync, transposed)
    return ScalingTensor(value, meta), ScalingTensor(transposed, meta)
