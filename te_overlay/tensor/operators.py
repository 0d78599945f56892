"""The table of operators: what torch's operators do with a QuantizedTensor."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree

from te_overlay.kernels import ops
from te_overlay.tensor import views
from te_overlay.tensor.packed import Packed
from te_overlay.tensor.subclass import Operator, QuantizedTensor, is_plain

aten = torch.ops.aten

_FEW_ROWS = 256  # Below one in this many, rows are written faster one by one.


def implements(*operators: OpOverload | None) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        QuantizedTensor.OPERATORS.update(dict.fromkeys(operators, function))
        return function

    return register


@implements(None)
def _first_call(func: OpOverload, args: tuple, kwargs: dict) -> object:
    """Enters an operator in the table, by what its schema says."""
    is_receive = func.name().startswith("c10d::recv")  # It would have to wait before it returns.
    if torch.Tag.inplace_view in func.tags or func is aten.view.dtype or is_receive:
        kind = _refuse
    elif func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        kind = _decompose  # Autograd has already done so, except in inference mode.
    else:
        kind = _view if func.is_view else on_real_values
    return implements(func)(kind)(func, args, kwargs)


@implements(aten.set_.source_Tensor, aten.resize_.default, aten.resize_as_.default)
def _refuse(func: OpOverload, args: tuple, kwargs: dict) -> object:
    raise RuntimeError(
        f"{func} needs a tensor's own memory, which a quantized tensor does not have; "
        "use copy_(), or work on its dequantize()"
    )


def _refuse_as_plain_data(target: Tensor, source: Tensor) -> bool:
    """`plain.data = quantized` asks this alone, and would leave `plain` with a null pointer."""
    if isinstance(source, QuantizedTensor) and not isinstance(target, QuantizedTensor):
        raise TypeError(
            f"a {type(source).__name__} cannot be a plain tensor's data; replace the parameter "
            "with nn.Parameter(it), or assign its dequantize()"
        )
    return aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# Only Python subclasses have this key, and it comes before autograd's, which would answer yes.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _refuse_as_plain_data, "PythonTLSSnapshot")


def _decompose(func: OpOverload, args: tuple, kwargs: dict) -> object:
    return func.decompose(*args, **kwargs)


# Views


@implements(aten.detach.default, aten.alias.default)
def _alias(func: OpOverload, args: tuple, kwargs: dict) -> object:
    (x,) = args
    with torch.inference_mode(x.is_inference()):
        return x.viewing(x._storage, x._steps, x, x.dtype)


@implements(aten.t.default)
def _turn(func: OpOverload, args: tuple, kwargs: dict) -> object:
    (x,) = args
    is_back = x._steps is views.TURN
    is_usual = x.ndim == 2 and x.is_inference() == torch.is_inference_mode_enabled()
    if not is_usual or (x._steps and not is_back):
        return _view(func, args, kwargs)
    steps = () if is_back else views.TURN
    return x.class_of_view(steps).viewing(x._storage, steps, x, x.dtype, is_turned=True)


@implements(aten._unsafe_view.default)
def _view(func: OpOverload, args: tuple, kwargs: dict) -> object:
    x, arguments = args[0], args[1:]
    if not isinstance(x, QuantizedTensor) or func.name().startswith("aten::_nested"):
        return on_real_values(func, args, kwargs)
    if func is aten.as_strided.default and x._steps and arguments[2:] not in ((), (None,)):
        raise RuntimeError("a view of a quantized tensor shows no offset, so as_strided takes none")
    is_whole = not x._steps and x.is_contiguous() and not any(arguments[2:])
    if (
        func is aten.as_strided.default
        and is_whole
        and arguments[:2] == ([*x.shape], [*x.stride()])
    ):
        return _alias(func, (x,), {})
    # torch checks the arguments, and works out the strides, on a tensor without data.
    with torch.utils._python_dispatch._disable_current_modes():
        blank = torch.empty(x._storage.extent(), device="meta")
        result = func(blank.as_strided(x.shape, x.stride()), *arguments, **kwargs)
    blanks = [result] if isinstance(result, Tensor) else result
    outputs = []
    with torch.inference_mode(x.is_inference()):
        for like, step in zip(
            blanks, views.steps_of(func, x.shape, arguments, blanks), strict=True
        ):
            steps = (*x._steps, step)
            outputs.append(x.class_of_view(steps).viewing(x._storage, steps, like, x.dtype))
    return outputs[0] if isinstance(result, Tensor) else outputs


# Copies


@implements(aten.clone.default, aten._to_copy.default)
def _copy(func: OpOverload, args: tuple, kwargs: dict) -> object:
    (x,) = args
    dtype, device = kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device
    is_floating = dtype.is_floating_point and dtype.itemsize > 1
    is_move = x.MOVES_QUANTIZED and dtype == x.dtype and device != x.device
    packed = x.whole_blocks() if (x.KEEPS_COPIES_QUANTIZED or is_move) and is_floating else None
    if packed is None:
        return func(x.real_values(dtype if is_floating else x.dtype), **kwargs)
    non_blocking = kwargs.get("non_blocking", False)
    return x.with_buffers(
        packed.mapped(lambda part: part.to(device, None, non_blocking, True)), dtype
    )


@implements(aten._pin_memory.default)
def _pin(func: OpOverload, args: tuple, kwargs: dict) -> object:
    x = args[0]
    return x.with_buffers(x.packed.mapped(Tensor.pin_memory), x.dtype)


@implements(aten.is_pinned.default)
def _is_pinned(func: OpOverload, args: tuple, kwargs: dict) -> object:
    return args[0].packed.codes.is_pinned()


@implements(aten.record_stream.default)
def _record_stream(func: OpOverload, args: tuple, kwargs: dict) -> object:
    for part in args[0]._storage.packed.buffers():
        part.record_stream(args[1])
    return None


# Reads that need not decode everything


@implements(
    *(getattr(aten, f"{kind}_like").default for kind in ("empty", "zeros", "ones", "full")),
    *(getattr(aten, f"new_{kind}").default for kind in ("empty", "zeros", "ones", "full")),
    aten.new_empty_strided.default,
)
def _without_values(func: OpOverload, args: tuple, kwargs: dict) -> object:
    x, device = args[0], kwargs.get("device")
    is_kept = x.is_meta or x.MOVES_QUANTIZED
    if func is aten.empty_like.default and is_kept and device and device.type != "meta":
        # This is Module.to_empty, after which it must be what it was.
        zeros = x.packed.mapped(lambda part: torch.zeros_like(part, device=device))
        return x.with_buffers(zeros, kwargs.get("dtype") or x.dtype)
    blank = x._storage.packed.codes.new_empty((), dtype=x.dtype)
    if func.name().endswith("_like"):
        blank = blank.new_empty_strided(x.shape, x.stride())
    return func(blank, *args[1:], **kwargs)


@implements(aten.linalg_vector_norm.default)
def _norm(func: OpOverload, args: tuple, kwargs: dict) -> object:
    """Gradient clipping asks for the 2-norm of a whole MXFP8 tensor."""
    packed = args[0].whole_blocks() if args[1:] in ((), (2,)) and not kwargs else None
    if (
        packed is None
        or packed.spec[:6] != ("e4m3", 32, 1, "e8m0", "plain", -1)
        or not args[0].numel()
    ):
        return on_real_values(func, args, kwargs)
    codes, scales = (
        part.reshape(-1, part.shape[-1]) for part in (packed.codes, packed.block_scales)
    )
    squares = ops.decoding_matmul(
        None, "", codes, "e4m3", None, None, None, torch.float32, False, scales, "e8m0", 32
    )
    norm, multiplier = squares.sum().sqrt(), packed.second_scale()
    return (norm if multiplier is None else norm * multiplier.abs()).to(args[0].dtype)


@implements(aten._foreach_norm.Scalar)
def _norms(func: OpOverload, args: tuple, kwargs: dict) -> object:
    return [torch.linalg.vector_norm(x, *args[1:], **kwargs) for x in args[0]]


@implements(aten.embedding.default, aten.index_select.default, aten.index.Tensor)
def _gather(func: OpOverload, args: tuple, kwargs: dict) -> object:
    x, rest = args[0], args[1:]
    indices = [each for each in _pytree.tree_leaves(rest) if isinstance(each, Tensor)]
    is_usual = all(is_plain(each) and not each.is_nested for each in indices)
    packed = x.whole_blocks() if isinstance(x, QuantizedTensor) and is_usual else None
    if packed is not None and not packed.spec.block:
        codes = func(packed.codes, *rest, **kwargs)
        return packed._replace(codes=codes, shape=codes.shape).dequantize(x.dtype)
    if packed is None or not _takes_whole_blocks(func, rest, packed):
        return on_real_values(func, args, kwargs)
    packed = packed.with_layout("plain")
    codes, scales = (func(part, *rest, **kwargs) for part in packed[:2])
    shape = [*codes.shape]
    shape[packed.spec.axis] = x.shape[packed.spec.axis]
    overall = packed.overall if packed.overall is None else packed.overall.clone()
    rows = Packed(codes, scales, overall, packed.spec, shape)
    return rows.dequantize(x.dtype) if func is aten.embedding.default else x.copied(rows)


def _takes_whole_blocks(func: OpOverload, arguments: tuple, packed: Packed) -> bool:
    """Whether it gathers along the first axis alone, and no block extends along that."""
    rank, first = len(packed.shape), arguments[0]
    if rank <= max(-packed.spec.axis, 2 if packed.spec.height > 1 else 1):
        return False
    if func is aten.index.Tensor:
        return len(first) == 1 and (first[0].dtype != torch.bool or first[0].ndim == 1)
    return func is aten.embedding.default or first % rank == 0


# Writes


@implements(aten.copy_.default)
def _assign(func: OpOverload, args: tuple, kwargs: dict) -> object:
    target, source = args[:2]
    if not isinstance(target, QuantizedTensor):
        return func(target, source.real_values(torch.float32), *args[2:], **kwargs)
    if torch.broadcast_shapes(source.shape, target.shape) != target.shape:
        raise RuntimeError(f"cannot copy shape {tuple(source.shape)} into {tuple(target.shape)}")
    target.assign(source)
    return target


@implements(aten.zero_.default)
def _zero(func: OpOverload, args: tuple, kwargs: dict) -> object:
    args[0].clear()
    return args[0]


@implements(aten.fill_.Scalar, aten.fill_.Tensor)
def _fill(func: OpOverload, args: tuple, kwargs: dict) -> object:
    x, value = args
    if not isinstance(x, QuantizedTensor):
        return on_real_values(func, args, kwargs)
    x.assign(x.new_empty((), dtype=torch.float32).fill_(value))
    return x


@implements(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _check_and_unscale(func: OpOverload, args: tuple, kwargs: dict) -> object:
    tensors, found_inf, inv_scale = args
    plain: list[Tensor] = []
    for x in tensors:
        if not isinstance(x, QuantizedTensor):
            plain.append(x)
        elif x.spec.scale == "e8m0" and x.rescale(plain.append):
            # A block that holds NaN or an infinity has the NaN scale.
            plain.append(ops.mx_decode_scales(x.scales, "e8m0", False))
        else:
            on_real_values(func, ([x], found_inf, inv_scale), kwargs)
    return func(plain, found_inf, inv_scale) if plain else None


@implements(aten._foreach_zero_.default)
def _zero_each(func: OpOverload, args: tuple, kwargs: dict) -> object:
    for x in args[0]:
        x.zero_()
    return None


@implements(aten.add_.Tensor)
def _add(func: OpOverload, args: tuple, kwargs: dict) -> object:
    x, other = args
    if (
        isinstance(x, QuantizedTensor)
        and x.is_zeroed()
        and isinstance(other, Tensor)
        and not kwargs
    ):
        return _assign(aten.copy_.default, args, kwargs)
    return on_real_values(func, args, kwargs)


@implements(aten.index_put_.default, aten.index_copy_.default, aten.index_fill_.int_Scalar)
def _write_rows(func: OpOverload, args: tuple, kwargs: dict) -> object:
    """A write to a few rows, which become views."""
    x = args[0]
    if func is aten.index_put_.default:
        is_by_rows = len(args[1]) == 1 and len(args) == 3 and not kwargs
        rows, values = args[1][0], args[2]
    else:
        is_by_rows, rows, values = args[1] in (0, -x.ndim), args[2], args[3]
    is_few = is_by_rows and rows.dtype == torch.int64 and rows.ndim == 1 and x.ndim > 1
    if not (is_few and isinstance(x, QuantizedTensor) and rows.numel() * _FEW_ROWS <= len(x)):
        return on_real_values(func, args, kwargs)
    targets = [x[row] for row in rows.tolist()]
    sources = torch.as_tensor(values, device=x.device).expand(len(rows), *x.shape[1:])
    for target, source in zip(targets, sources.clone(), strict=True):
        target.copy_(source)
    return x


@implements(aten.mul_.Tensor, aten.div_.Tensor, aten.mul_.Scalar, aten.div_.Scalar)
def _rescale(func: OpOverload, args: tuple, kwargs: dict) -> object:
    x, factor = args
    is_number = isinstance(factor, int | float) or (type(factor) is Tensor and factor.numel() == 1)
    if isinstance(x, QuantizedTensor) and is_number:
        factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
        if x.rescale(lambda scale: func(scale, factor)):
            return x
    return on_real_values(func, args, kwargs)


def on_real_values(func: OpOverload, args: tuple, kwargs: dict) -> object:
    """Runs an operator on decoded tensors, and stores those that it has written."""
    if not (kwargs or _written_places(func) or any(isinstance(x, list | tuple) for x in args)):
        return func(
            *[x.real_values(x.dtype) if isinstance(x, QuantizedTensor) else x for x in args]
        )
    targets = _written(func, args, kwargs)
    opened = {id(x): x.writable() for x in targets if isinstance(x, QuantizedTensor)}
    # A write happens in float32, which holds more than the dtype that a tensor shows.
    narrow = {x.dtype for x in targets if id(x) in opened}
    plain_targets = {id(x) for x in targets} - opened.keys()

    def plain(x: Tensor) -> Tensor:
        if id(x) in opened:
            return opened[id(x)][0]
        dtype = torch.float32 if x.dtype in narrow and id(x) not in plain_targets else x.dtype
        if isinstance(x, QuantizedTensor):
            return x.real_values(dtype)
        return x if dtype == x.dtype else x.to(dtype)

    plain_args, plain_kwargs = _pytree.tree_map_only(Tensor, plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if not opened:
        return result
    if func.namespace == "c10d":
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    originals = {id(opened[id(x)][0]): x for x in targets if id(x) in opened}
    for x in originals.values():
        if opened[id(x)][0].shape != x.shape:
            raise RuntimeError(f"{func} would resize {x}, which a quantized tensor cannot be")
    for _, store in opened.values():
        store()
    return _pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def _written(func: OpOverload, args: tuple, kwargs: dict) -> list[Tensor]:
    places = _written_places(func)
    given = [args[index] if index < len(args) else kwargs.get(name) for index, name in places]
    return [x for x in _pytree.tree_leaves(given) if isinstance(x, Tensor)] if places else []


@functools.cache
def _written_places(func: OpOverload) -> list[tuple[int, str]]:
    # A collective writes to its first argument, though its schema does not say so.
    is_collective = func.namespace == "c10d" and func.name() != "c10d::send"
    return [
        (index, argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or (is_collective and index == 0)
    ]
