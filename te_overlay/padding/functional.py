"""torch's products on padded operands. Results and gradients are those of the unpadded call.

int8 operands give exact int32 results. With dtype="int4" they take int4's tiles.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from te_overlay.padding.plans import Sizes, plan

Pair = int | Sequence[int]


def padded(tensor: Tensor, *extra: int) -> Tensor:
    """`tensor` with zeros appended to its last axes. Itself, if there are none to append."""
    if all(count == 0 for count in extra):
        return tensor
    return functional.pad(tensor, [side for count in reversed(extra) for side in (0, count)])


def compute_dtype(x: Tensor) -> torch.dtype:
    if not torch._C._is_any_autocast_enabled():
        return x.dtype
    device = x.device.type
    is_cast = (
        x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    )
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def _is_integer(*operands: Tensor) -> bool:
    dtypes = [each.dtype for each in operands]
    if all(dtype.is_floating_point for dtype in dtypes):
        return False
    if any(dtype != torch.int8 for dtype in dtypes):
        raise TypeError(f"integer operands must both be int8, not {dtypes}")
    return True


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, dtype: str | torch.dtype | None = None
) -> Tensor:
    """`F.linear` on operands that are padded to tensor-core tiles.

    Args:
        x: Of shape `[..., K]`.
        weight: Of shape `[N, K]`.
        bias: Of shape `[N]`.
        dtype: The type whose tiles to pad to, by default that of the operands. "int4" is held in
            int8.

    Returns:
        torch's result for the unpadded operands. For int8 it is exact, and int32.

    Raises:
        ValueError: The shapes disagree.
        TypeError: Integer operands are not both int8.
    """
    shape, is_integer = (x.shape[:-1].numel(), x.shape[-1]), _is_integer(x, weight)
    pad = plan("dense", shape, weight.shape, dtype or compute_dtype(x), int_mm=is_integer).pad
    return linear_with(pad, x, weight, bias)


def linear_with(pad: Sizes, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    m, k, n = pad
    rows, outputs = x.shape[:-1].numel(), weight.shape[0]
    data, weight = padded(x.reshape(rows, x.shape[-1]), m, k), padded(weight, n, k)
    bias = None if bias is None else padded(bias.expand(outputs), n)
    if x.is_floating_point():
        product = functional.linear(data, weight, bias)
    else:
        if weight.numel() == 0:
            product = data.new_zeros(data.shape[0], weight.shape[0], dtype=torch.int32)
        else:
            product = torch._int_mm(data.contiguous(), weight.contiguous().t())
        product = product if bias is None else product + bias
    return product[:rows, :outputs].contiguous().view(*x.shape[:-1], outputs)


def bmm(a: Tensor, b: Tensor, *, dtype: str | torch.dtype | None = None) -> Tensor:
    """`torch.bmm` on operands that are padded to tensor-core tiles.

    Args:
        a: Of shape `[B, M, K]`.
        b: Of shape `[B, K, N]`.
        dtype: The type whose tiles to pad to, by default that of the operands. "int4" is held in
            int8.

    Returns:
        torch's result for the unpadded operands. For int8 it is exact, and int32.

    Raises:
        ValueError: The shapes disagree.
        TypeError: Integer operands are not both int8.
    """
    m, k, n = plan("batch_matmul", a.shape, b.shape, dtype or compute_dtype(a), "BMK_BKN").pad
    if not _is_integer(a, b):
        product = torch.bmm(padded(a, m, k), padded(b, k, n))
        return product[:, : a.shape[1], : b.shape[2]].contiguous()
    product = a.new_empty(a.shape[0], a.shape[1], b.shape[2], dtype=torch.int32)
    for out, left, right in zip(product, a, b, strict=True):  # torch has no integer bmm on a GPU.
        out.copy_(linear(left, right.t(), dtype=dtype))
    return product


_TO_NCHW = {  # How to permute the data, the weight, and the result back.
    "NCHW": ((0, 1, 2, 3), (0, 1, 2, 3), (0, 1, 2, 3)),
    "NHWC": ((0, 3, 1, 2), (3, 2, 0, 1), (0, 2, 3, 1)),
    "HWNC": ((2, 3, 0, 1), (2, 3, 0, 1), (2, 3, 0, 1)),
}


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
    dtype: str | torch.dtype | None = None,
) -> Tensor:
    """`F.conv2d` with its batch and channels padded to tensor-core tiles.

    Args:
        x: The images, in `layout`.
        weight: OIHW for NCHW, HWIO for NHWC, and HWOI for HWNC.
        bias: One for each output channel.
        stride: As in torch.
        padding: Of the images, as in torch.
        dilation: As in torch. A dilated convolution is not padded.
        groups: As in torch. A grouped convolution is not padded.
        layout: "NCHW", "NHWC" or "HWNC".
        dtype: The type whose tiles to pad to, by default that of the operands. "int4" is held in
            int8.

    Returns:
        torch's result for the unpadded operands. For int8 it is exact, and int32.

    Raises:
        ValueError: The shapes disagree, or the layout is unknown.
        TypeError: Integer operands are not both int8.
    """
    if layout not in _TO_NCHW:
        raise ValueError(f"conv2d has no layout {layout!r}; it has {', '.join(_TO_NCHW)}")
    is_integer, pad = _is_integer(x, weight), (0, 0, 0)
    if x.ndim == 3 and layout == "NCHW":
        return conv2d(x[None], weight, bias, stride, padding, dilation, groups, dtype=dtype)[0]
    if groups == 1 and dilation in (1, (1, 1), [1, 1]):
        pad = plan("conv2d", x.shape, weight.shape, dtype or compute_dtype(x), layout).pad
    data_axes, weight_axes, result_axes = _TO_NCHW[layout]
    x, weight = x.permute(data_axes), weight.permute(weight_axes)
    if not is_integer:
        result = conv2d_with(pad, x, weight, bias, stride, padding, dilation, groups)
    else:
        # torch has no integer convolution on a GPU. float64 holds these sums exactly.
        sums = conv2d_with(
            pad, x.double(), weight.double(), None, stride, padding, dilation, groups
        )
        result = sums.round().int() if bias is None else sums.round().int() + bias[:, None, None]
    return result if layout == "NCHW" else result.permute(result_axes).contiguous()


def conv2d_with(
    pad: Sizes, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Pair | str
) -> Tensor:
    batch, inputs, outputs = pad
    result = functional.conv2d(
        padded(x, batch, inputs, 0, 0),
        padded(weight, outputs, inputs, 0, 0),
        None if bias is None else padded(bias, outputs),
        *options,  # type: ignore[arg-type]
    )
    memory_format = torch.contiguous_format if result.is_contiguous() else torch.channels_last
    return result[: x.shape[0], : weight.shape[0]].contiguous(memory_format=memory_format)
