"""Adam for ScalingParameters, with low-bit states. Other parameters get torch's own Adam."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from te_overlay.kernels import ops
from te_overlay.scaling import Dtypes, QType, ScalingTensor, cast
from te_overlay.training import data_parallel
from te_overlay.training.scaled import (
    GRADIENT_TYPE,
    ScaledTensor,
    ScalingParameter,
    exact_cast,
    zeros,
)

MOMENTS = ("exp_avg", "exp_avg_sq")

_STATE_TYPES = {
    (torch.uint8, torch.float16): (Dtypes.kfloat8_e4m3, Dtypes.kfloat16),
    (torch.float32, torch.float32): (Dtypes.kfloat32, Dtypes.kfloat32),
}


def check_group(group: dict[str, Any]) -> None:
    for option in ("amsgrad", "capturable", "differentiable"):
        if group.get(option):
            raise ValueError(f"te_overlay's Adam does not support {option}=True")
    if not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be in [0, 1), not {group['betas']}")
    for option in ("lr", "eps", "weight_decay"):
        if not group[option] >= 0:
            raise ValueError(f"{option} must not be negative, and is {group[option]}")


class LBAdam(torch.optim.Optimizer):
    """The moments are FP8 and scaled float16, or with both dtypes torch.float32, unquantized.

    `state_dict()` gives them as float32 on the CPU, so it loads into torch's Adam, and back.
    """

    decoupled_weight_decay = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        exp_avg_dtype: torch.dtype = torch.uint8,
        exp_avg_sq_dtype: torch.dtype = torch.float16,
        tensor_scale: bool = True,
    ) -> None:
        if (exp_avg_dtype, exp_avg_sq_dtype) not in _STATE_TYPES:
            raise ValueError(
                "exp_avg_dtype and exp_avg_sq_dtype must be uint8 and float16, or both float32"
            )
        if not tensor_scale:
            raise ValueError("tensor_scale=False is not supported: each state has one scale")
        if not bias_correction:
            raise ValueError("bias_correction=False is not supported")
        self.state_types: tuple[QType, QType] = _STATE_TYPES[exp_avg_dtype, exp_avg_sq_dtype]
        decoupled = self.decoupled_weight_decay
        defaults = {"lr": lr, "betas": betas, "eps": eps, "amsgrad": amsgrad, "maximize": maximize}
        decay = weight_decay if weight_decay is not None else 1e-2 if decoupled else 0.0
        super().__init__(
            params, defaults | {"weight_decay": decay, "decoupled_weight_decay": decoupled}
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    def all_reduce_grads(self, model: torch.nn.Module) -> None:
        """Averages the FP8 gradients over all ranks, unless DistributedDataParallel already has."""
        data_parallel.average_unless_done(model)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for param in group["params"]:
                _check_parameter(param)
        first = 0
        for group in self.param_groups:
            self._step_scaled(group, first)
            self._step_plain(group)
            first += len(group["params"])
        return loss

    def _step_scaled(self, group: dict[str, Any], first_index: int) -> None:
        batches: dict[Any, tuple[list[Tensor], list[Tensor], list[int]]] = defaultdict(
            lambda: ([], [], [])
        )
        stepped = []
        for index, param in enumerate(group["params"], first_index):
            if not isinstance(param, ScalingParameter):
                continue
            param.narrow_()
            if param.grad is None:
                continue
            state, gradient = self.state[param], _stored_gradient(param.grad)
            if not state:
                state.update(
                    zip(MOMENTS, (zeros(param, qtype) for qtype in self.state_types), strict=True),
                    step=0,
                )
            step = state["step"] = state["step"] + 1
            states, gradients, seeds = batches[gradient.value.device, gradient.value.dtype, step]
            for each in (param.stored, state["exp_avg"], state["exp_avg_sq"]):
                states += (each.value, each.meta.scale_inv, each.meta.amax)
            gradients += (gradient.value, gradient.meta.scale_inv, gradient.meta.amax)
            # Not from torch's generator: replicas and resumed runs must round alike.
            seeds.append(step << 24 | index)
            stepped.append(param)
        numbers = [
            float(x) for x in (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        ]
        for (_, _, step), batch in batches.items():
            ops.adam_step(
                *batch, step, *numbers, group["decoupled_weight_decay"], group["maximize"]
            )
        torch.autograd.graph.increment_version(stepped)

    def _step_plain(self, group: dict[str, Any]) -> None:
        params = [
            p for p in group["params"] if not isinstance(p, ScalingParameter) and p.grad is not None
        ]
        for param in params:
            if not self.state[param]:
                moments = {name: torch.zeros_like(param) for name in MOMENTS}
                self.state[param].update(moments, step=param.new_zeros((), dtype=torch.float32))
        if not params:
            return
        first, second, steps = (
            [self.state[p][name] for p in params] for name in (*MOMENTS, "step")
        )
        options = {
            name: group[name]
            for name in ("lr", "eps", "weight_decay", "maximize", "decoupled_weight_decay")
        }
        torch_adam(
            params, [p.grad for p in params], first, second, [], steps, fused=True, amsgrad=False,
            beta1=group["betas"][0], beta2=group["betas"][1], **options,
        )  # fmt: skip

    def state_dict(self) -> dict[str, Any]:
        result = super().state_dict()
        for key, state in result["state"].items():
            if isinstance(state.get("exp_avg"), ScalingTensor):
                moments = {name: state[name].float().cpu() for name in MOMENTS}
                result["state"][key] = moments | {"step": torch.tensor(float(state["step"]))}
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        params = [param for group in self.param_groups for param in group["params"]]
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        for group in groups:
            check_group(group)
        # torch would first round the moments to the dtype that each parameter shows.
        saved = {
            param: state_dict["state"].get(key) for param, key in zip(params, keys, strict=False)
        }
        states = {param: self.adopted(param, state) for param, state in saved.items() if state}
        own_groups = self.param_groups
        super().load_state_dict({**state_dict, "param_groups": groups, "state": {}})
        # A scheduler that was made before `initialize` steers these very dictionaries.
        for own, loaded in zip(own_groups, self.param_groups, strict=True):
            own.clear()
            own.update(loaded)
        self.param_groups = own_groups
        self.state.update(states)

    def adopted(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """Our form of a parameter's state in torch's Adam, or in another of ours."""
        moments = [state[name].float().to(param.device) for name in MOMENTS]
        if any(moment.shape != param.shape for moment in moments):
            raise ValueError(
                f"a state of shape {tuple(moments[0].shape)} is not for "
                f"a parameter of shape {tuple(param.shape)}"
            )
        if not isinstance(param, ScalingParameter):
            step = param.new_full((), float(state["step"]), dtype=torch.float32)
            copies = (torch.empty_like(param).copy_(moment) for moment in moments)
            return dict(zip(MOMENTS, copies, strict=True), step=step)
        return dict(
            zip(MOMENTS, map(exact_cast, moments, self.state_types), strict=True),
            step=int(state["step"]),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "state_types": self.state_types}


class LBAdamW(LBAdam):
    """The same, with AdamW's decoupled weight decay."""

    decoupled_weight_decay = True


def _check_parameter(param: Tensor) -> None:
    if param.grad is not None and param.grad.is_sparse:
        raise RuntimeError("Adam does not support sparse gradients")
    if isinstance(param, ScalingParameter) and param.home_qtype != Dtypes.kfloat16:
        raise TypeError(f"Adam needs ScalingParameters in kFloat16, not in {param.home_qtype.name}")


def _stored_gradient(gradient: Tensor) -> ScalingTensor:
    if isinstance(gradient, ScaledTensor) and gradient.is_whole():
        qtype = gradient.stored.meta.qtype
        if qtype in (GRADIENT_TYPE, Dtypes.kfloat32):
            return gradient.stored
    return cast(gradient.float(), Dtypes.kfloat32)
