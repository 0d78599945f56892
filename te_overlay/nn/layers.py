"""How a converted weight's products reach the quantized linear."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from te_overlay.nn.linear import linear
from te_overlay.nn.parameter import ScalingParameter
from te_overlay.nn.tensor_parallel import parallel_linear
from te_overlay.nn.weight_storage import WeightStorage
from te_overlay.tensor import QuantizedTensor, Spec, is_plain, saved
from te_overlay.tensor.tracing import traced_whole

if TYPE_CHECKING:
    from typing_extensions import Self


class FP8Linear(nn.Linear):
    """What an nn.Linear becomes. Its GEMMs follow `recipe`."""

    recipe = "fp8"

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if hasattr(weight, "placements"):
            return parallel_linear(input, weight, self.bias, self.recipe)  # type: ignore[arg-type]
        return linear(input, weight, self.bias, self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"


class FindsItsGemms(QuantizedTensor):
    """Quantizes the GEMMs that it is in, if its storage names a recipe."""

    _storage: WeightStorage

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            operands = _operands(func, args, kwargs)
            if operands is not None and _is_quantizable(*operands[:2]):
                return _under_own_recipe(*operands)
            return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Spec, torch.dtype, str | None]]:  # type: ignore[override]
        names, context = super().__tensor_flatten__()
        return names, (*context, self._storage.recipe)

    @classmethod
    def __tensor_unflatten__(  # type: ignore[override]
        cls,
        parts: dict[str, Tensor],
        context: tuple[Spec, torch.dtype, str | None],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> "Self":
        self = super().__tensor_unflatten__(parts, context[:2], shape, strides)
        self._storage.recipe = context[2]
        return self


@saved.saved_as("te_overlay")
class GemmWeight(FindsItsGemms, ScalingParameter):  # type: ignore[misc]
    """A ScalingParameter that quantizes the products that it is in, and is made like one.

    `convert` uses it for layers that keep their own `forward`, such as GPT-2's Conv1D.
    """


def _operands(
    func: Callable[..., object], args: tuple, kwargs: dict
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, bool] | None:
    """The input, the weight, the bias, the offsets, and whether the weight is [..., in, out]."""
    if func is functional.linear and len(args) >= 2 and args[1].ndim == 2:
        return args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"), None, False
    if func is torch.addmm and len(args) == 3 and not kwargs and args[0].shape == args[2].shape[1:]:
        return args[1], args[2], args[0], None, True
    if func is torch._grouped_mm and len(args) == 2 and (args[0].ndim, args[1].ndim) == (2, 3):
        others = [value for name, value in kwargs.items() if name != "offs" and value is not None]
        if kwargs.get("offs") is not None and not others:
            return args[0], args[1], None, kwargs["offs"], True
    return None


def _is_quantizable(x: Tensor, weight: Tensor) -> bool:
    is_usual = is_plain(x) and x.dtype != torch.float64 and not hasattr(x, "placements")
    return isinstance(weight, FindsItsGemms) and is_usual


@traced_whole(
    "under_own_recipe(Tensor x, Tensor weight, Tensor? bias, Tensor? offsets, bool is_turned) "
    "-> Tensor"
)
def _under_own_recipe(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, is_turned: bool
) -> Tensor:
    assert isinstance(weight, FindsItsGemms) and weight._storage.recipe
    return linear(x, weight.mT if is_turned else weight, bias, weight._storage.recipe, offsets)
