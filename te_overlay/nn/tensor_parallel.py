"""The quantized linear on DTensors: each rank multiplies its own parts."""

from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional

from te_overlay.nn.linear import linear

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def parallel_linear(x: Tensor, weight: "DTensor", bias: Tensor | None, recipe: str) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, features = weight.device_mesh, Shard(x.ndim - 1)
    if not isinstance(x, DTensor) or mesh.ndim != 1:
        return functional.linear(x, weight, bias)  # DTensor's own rules, or its own error.
    # The placements of the input, of its gradient and of the result.
    if weight.placements[0].is_shard(0):
        taken, of_gradient, given = Replicate(), Partial(), features
    elif weight.placements[0].is_shard(1):
        taken, of_gradient, given = features, features, Partial()  # type: ignore[assignment]
    else:
        taken = of_gradient = given = Replicate()  # type: ignore[assignment]
    own = x.redistribute(placements=[taken]).to_local(grad_placements=[of_gradient])
    local, shape = linear(own, weight.to_local(), None, recipe), (*x.shape[:-1], len(weight))
    strides = local.new_empty(shape, device="meta").stride()
    result = DTensor.from_local(local, mesh, [given], shape=shape, stride=strides)  # type: ignore[arg-type]
    return result if bias is None else result + bias.to(result.dtype)
