"""MS-AMP's smaller classes, as thin names over what we have."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import StateDict
from torch.utils.hooks import RemovableHandle

from te_overlay import hardware, mx
from te_overlay.optim.adam import LBAdam
from te_overlay.overrides.te.te1 import compiled, gemms
from te_overlay.overrides.te.types import torch_dtype_of
from te_overlay.scaling import QType, ScalingMeta, ScalingTensor, cast


class ScalingModule(nn.Module):
    """Any module can hold a ScalingParameter."""


class DSAdam(LBAdam):
    """With the arguments of DeepSpeed's FusedAdam."""

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[StateDict],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **options: torch.dtype,
    ) -> None:
        self.decoupled_weight_decay = adam_w_mode
        super().__init__(params, lr, bias_correction, betas, eps, weight_decay, amsgrad, **options)  # type: ignore[arg-type]


class HookManager:
    """Its hooks are called as a module's forward hooks are."""

    def __init__(self) -> None:
        self.identity = nn.Identity()

    def register_hook(self, fn: Callable[..., None]) -> RemovableHandle:
        return self.identity.register_forward_hook(fn)

    def __call__(self, x: Tensor) -> None:
        self.identity(x)


class Gemm:
    @staticmethod
    @torch.no_grad()
    def fp8_gemm(
        mat_a: ScalingTensor, mat_b: ScalingTensor, out_qtype: QType, bias: Tensor | None = None,
        accumulate: bool = False, out: Tensor | None = None, use_split_accumulator: bool = False,
    ) -> Tensor:  # fmt: skip
        """mat_b @ mat_a.t() + bias"""
        dtype = torch.float32 if accumulate else torch_dtype_of(out_qtype)
        is_fast = not use_split_accumulator
        result = mx.matmul(mat_b, mat_a.t(), dtype, bias=bias, fast_accumulation=is_fast)
        if out is None:
            return result.to(torch_dtype_of(out_qtype))
        return out.add_(result) if accumulate else out.copy_(result)


class TransformerEngineWrapper:
    """Our functions take QTypes as they are."""

    te_gemm = staticmethod(gemms.te_gemm)
    cast_to_fp8 = staticmethod(compiled.cast_to_fp8)
    cast_from_fp8 = staticmethod(compiled.cast_from_fp8)
    fp8_transpose = staticmethod(ScalingTensor.fp8_transpose)

    @staticmethod
    def fp8_fused_cast_transpose(
        input: Tensor, qtype: QType, meta: ScalingMeta
    ) -> tuple[Tensor, Tensor]:
        codes, transposed = (
            input.new_empty(x.shape, dtype=torch.uint8) for x in (input, input.t())
        )
        scaling = (meta.scale, meta.amax, meta.scale_inv)
        compiled.fused_cast_transpose(input, *scaling, codes, transposed, qtype)
        return codes, transposed


class Device:
    @staticmethod
    def is_fp8_supported() -> bool:
        return hardware.FP8 in hardware.gemms_of(hardware.target_named(None))


class DistUtil:
    broadcast_object_list = staticmethod(dist.broadcast_object_list)

    @staticmethod
    def get_world_size() -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    @staticmethod
    def get_rank() -> int:
        return dist.get_rank() if dist.is_initialized() else 0

    @classmethod
    def is_main_process(cls) -> bool:
        return cls.get_rank() == 0


Tensors = Tensor | ScalingTensor | Sequence[Tensor | ScalingTensor]


class TensorDist:
    """Collectives, in place, over tensors of either kind. They travel as their real values."""

    @staticmethod
    def broadcast(tensors: Tensors, src: int, group: dist.ProcessGroup | None = None) -> None:
        _exchange(tensors, lambda x: dist.broadcast(x, src, group))

    @staticmethod
    def all_reduce_sum(tensors: Tensors) -> None:
        _exchange(tensors, dist.all_reduce)

    @staticmethod
    def all_reduce_avg(tensors: Tensors) -> None:
        _exchange(tensors, lambda x: dist.all_reduce(x.div_(dist.get_world_size())))


@torch.no_grad()
def _exchange(tensors: Tensors, collective: Callable[[Tensor], object]) -> None:
    for x in tensors if isinstance(tensors, Sequence) else [tensors]:
        if DistUtil.get_world_size() > 1 and isinstance(x, Tensor):
            collective(x)
        elif DistUtil.get_world_size() > 1 and isinstance(x, ScalingTensor):
            collective(values := x.float().contiguous())
            x.copy_(cast(values, x.qtype))
