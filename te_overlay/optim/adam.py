"""Adam for ScalingParameters, with low-bit states. Other parameters get torch's own Adam."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam
from torch.optim.optimizer import StateDict
from torch.utils._pytree import tree_map_only

from te_overlay.distributed import averaging
from te_overlay.kernels import ops
from te_overlay.nn import gradient
from te_overlay.nn.conversion import is_converted
from te_overlay.nn.gradient import LowBitGradient
from te_overlay.nn.parameter import ScalingParameter
from te_overlay.nn.shards import is_distributed, local_of
from te_overlay.optim import moments, sharded
from te_overlay.optim.moments import FIRST, SECOND
from te_overlay.scaling import Dtypes, QType
from te_overlay.tensor import Packed, dequantized

_Loss = TypeVar("_Loss")


def check_group(group: StateDict) -> None:
    for option in ("amsgrad", "capturable", "differentiable"):
        if group.get(option):
            raise ValueError(f"te_overlay's Adam does not support {option}=True")
    if not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be in [0, 1), not {group['betas']}")
    for option in ("lr", "eps", "weight_decay"):
        if not group[option] >= 0:
            raise ValueError(f"{option} must not be negative, and is {group[option]}")


class LBAdam(torch.optim.Optimizer):
    """Adam with low-bit moments for converted weights. Other parameters get torch's Adam.

    The moments have a scale for each 32 elements of a row. `state_dict()` gives them as float32 on
    the CPU, so it loads into torch's Adam, and back.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        bias_correction: Must be True.
        betas: The decay rates of the two moments.
        eps: Is added to the denominator.
        weight_decay: By default 0, and 0.01 for `LBAdamW`.
        amsgrad: Must be False.
        maximize: Ascends the gradient.
        exp_avg_dtype: `torch.uint8` stores the first moment as FP8. A wider type makes both moments
            float32.
        exp_avg_sq_dtype: The type of the second moment: `torch.float16`, `torch.float32`, or
            `torch.uint8` for FP8.
        tensor_scale: Must be True.

    Raises:
        ValueError: An option is out of range, or not supported.
    """

    decoupled_weight_decay = False
    # Until the first step, the module and the name of each parameter, which sharding may replace.
    places: dict[Tensor, tuple[torch.nn.Module, str]] | None = None

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[StateDict],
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
        if not tensor_scale:
            raise ValueError("tensor_scale=False is not supported: the scales cannot be chosen")
        if bias_correction is not True:
            raise ValueError(f"bias_correction={bias_correction} is not supported")
        self.exp_avg_sq_dtype = moments.second_dtype(exp_avg_dtype, exp_avg_sq_dtype)
        decoupled = self.decoupled_weight_decay
        defaults = {"lr": lr, "betas": betas, "eps": eps, "amsgrad": amsgrad, "maximize": maximize}
        decay = weight_decay if weight_decay is not None else 1e-2 if decoupled else 0.0
        super().__init__(
            params, defaults | {"weight_decay": decay, "decoupled_weight_decay": decoupled}
        )

    @property
    def param_groups(self) -> list[StateDict]:
        groups = self.__dict__["param_groups"]
        for group in groups if self.places else ():
            group["params"][:] = map(self._as_sharded, group["params"])
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[StateDict]) -> None:
        self.__dict__["param_groups"] = groups

    def _as_sharded(self, param: Tensor) -> Tensor:
        if not self.places or param not in self.places:
            return param
        module, name = self.places[param]
        current = module._parameters.get(name)
        if not is_distributed(current):
            return param
        if current is not param:
            if self.state.get(param):
                raise RuntimeError("shard the model before its optimizer has any state")
            self.places[current] = self.places.pop(param)
        sharded.keep_gradient_small(current)
        return current

    def add_param_group(self, param_group: StateDict) -> None:
        check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        for param in filter(is_distributed, param_group["params"]):
            sharded.keep_gradient_small(param)

    def all_reduce_grads(self, model: torch.nn.Module) -> None:
        """Averages the converted weights' gradients over all ranks, where DDP does not.

        Args:
            model: The module that holds them.
        """
        averaging.average_gradients(model)

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:  # type: ignore[override]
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
        self.places = None
        return loss

    def _step_scaled(self, group: StateDict, first_index: int) -> None:
        batches: dict[tuple, tuple[list[Tensor | None], list[Tensor | None], list[int]]]
        batches, stepped = defaultdict(lambda: ([], [], [])), []
        numbers = [
            float(x) for x in (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        ]
        flags = (group["decoupled_weight_decay"], group["maximize"])
        for index, param in enumerate(group["params"], first_index):
            local = local_of(param)
            if (
                not isinstance(local, ScalingParameter)
                or (grad := sharded.local_gradient(param)) is None
            ):
                continue
            state, weight = self.state[param], local.packed
            if not state:
                state.update(moments.zeros(local, self.exp_avg_sq_dtype), step=0)
            elif not self._is_adopted(state):  # It was converted late, or a moment was replaced.
                state = self.state[param] = self.adopted(param, state)
            step = state["step"] = state["step"] + 1
            stored = (
                grad._storage.packed
                if isinstance(grad, LowBitGradient) and not grad._steps
                else None
            )
            if stored is None or stored.spec != gradient.SPEC:
                stored = _as_float32(grad, stored)
            # Not from torch's generator: replicas and resumed runs must round alike.
            states, seed = [*weight[:3], *moments.buffers(state)], step << 24 | index
            if stored.scales is None:  # At once, so that only one float32 copy exists at a time.
                ops.adam_step(states, stored[:3], [seed], step, *numbers, *flags)
            else:
                all_states, gradients, seeds = batches[weight.device, step]
                all_states += states
                gradients += stored[:3]
                seeds.append(seed)
            stepped.append((param, local._storage))
        for (_, step), batch in batches.items():
            ops.adam_step(*batch, step, *numbers, *flags)
        for _, storage in stepped:
            storage.changed()
        torch.autograd.graph.increment_version([param for param, _ in stepped])

    def _is_adopted(self, state: StateDict) -> bool:
        is_plain_wanted = self.exp_avg_sq_dtype == torch.float32
        second = state.get(moments.SECOND_ROOT) if SECOND not in state else state[SECOND]
        kinds = type(state[FIRST]) is Tensor, type(second) is Tensor
        return type(state["step"]) is int and kinds == (is_plain_wanted, is_plain_wanted)

    def _step_plain(self, group: StateDict) -> None:
        by_fusion = defaultdict(list)
        for param in group["params"]:
            if is_converted(param) or (grad := sharded.local_gradient(param)) is None:
                continue
            state, local = self.state[param], local_of(param)
            if not state:
                state.update({name: torch.zeros_like(param) for name in moments.PAIR})
                state["step"] = local.new_zeros((), dtype=torch.float32)
            tensors = (local, grad, local_of(state[FIRST]), local_of(state[SECOND]))
            # torch's fused step ignores strides.
            is_dense = all(type(x) in _PLAIN and x.is_contiguous() for x in tensors)
            by_fusion[is_dense and param.is_floating_point()].append((*tensors, state["step"]))
        options = {
            name: group[name]
            for name in ("lr", "eps", "weight_decay", "maximize", "decoupled_weight_decay")
        }
        for is_fused, rows in by_fusion.items():
            params, grads, first, second, steps = map(list, zip(*rows, strict=True))
            torch_adam(
                params, grads, first, second, [], steps, fused=is_fused,
                foreach=False, amsgrad=False, has_complex=any(map(torch.is_complex, params)),
                beta1=group["betas"][0], beta2=group["betas"][1], **options,
            )  # fmt: skip

    def state_dict(self) -> StateDict:
        # torch's hooks, too, must see the moments in the form that is saved.
        own = self.state
        self.state = defaultdict(
            dict, {param: _saved(param, state) for param, state in own.items()}
        )
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: StateDict) -> None:
        states: dict[Tensor, StateDict] = {}
        own_groups = self.param_groups

        def take_states(_: object, saved: StateDict) -> StateDict:
            """torch would first round the moments to the dtype that each parameter shows."""
            groups = [self.defaults | group for group in saved["param_groups"]]
            for group in groups:
                check_group(group)
            params = (param for group in own_groups for param in group["params"])
            keys = (key for group in groups for key in group["params"])
            for param, key in zip(params, keys, strict=False):
                if state := saved["state"].get(key):
                    states[param] = self.adopted(param, state)
            return {**saved, "param_groups": groups, "state": {}}

        def put_states(_: object) -> None:
            # A scheduler that was made before `initialize` steers these very dictionaries.
            for own, loaded in zip(own_groups, self.param_groups, strict=True):
                own.clear()
                own.update(loaded)
            self.param_groups = own_groups
            self.state.update(states)

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def adopted(self, param: Tensor, state: StateDict) -> StateDict:
        """Our form of a parameter's state in torch's Adam, or in another of ours."""
        local = local_of(param)
        state = moments.joined(tree_map_only(Tensor, local_of, state), local.shape)
        is_scaled = isinstance(local, ScalingParameter)
        pair = moments.real(state, local.shape) if is_scaled else (state[FIRST], state[SECOND])
        if any(moment.shape != local.shape for moment in pair):
            raise ValueError(
                f"a state of shape {tuple(pair[0].shape)} is not for "
                f"a parameter of shape {tuple(local.shape)}"
                + (_INTO_SHARDS if is_distributed(param) else "")
            )
        if is_scaled:
            first, second = (moment.to(local.device) for moment in pair)
            return {
                **moments.stored(first, second, self.exp_avg_sq_dtype),
                "step": int(state["step"]),
            }
        own = {name: torch.empty_like(param) for name in moments.PAIR}
        for target, moment in zip(own.values(), pair, strict=True):
            local_of(target).copy_(moment)
        return {**own, "step": local.new_full((), float(state["step"]), dtype=torch.float32)}

    def __getstate__(self) -> StateDict:
        # Moments in float16 have no saved form of their own.
        state = {param: _saved(param, each) for param, each in self.state.items()}
        dtype = {"exp_avg_sq_dtype": self.exp_avg_sq_dtype}
        return {**super().__getstate__(), "state": defaultdict(dict, state), **dtype}

    def __setstate__(self, state: StateDict) -> None:
        types: tuple[QType, QType] | None = state.pop("state_types", None)  # Format version 1.
        if types is not None:
            state["exp_avg_sq_dtype"] = Dtypes.get_dtype_from_qtype(types[1])
        super().__setstate__(state)
        for param, each in list(self.state.items()):
            if each and is_converted(param):
                self.state[param] = self.adopted(param, each)


class LBAdamW(LBAdam):
    """`LBAdam` with AdamW's decoupled weight decay, and the same arguments and errors."""

    decoupled_weight_decay = True


_INTO_SHARDS = ". Load a whole float32 state into torch's Adam, and call initialize afterwards"
_PLAIN = (Tensor, torch.nn.Parameter)


def _saved(param: Tensor, state: StateDict) -> StateDict:
    if not (state and is_converted(param)):
        return state
    if is_distributed(param):
        return sharded.saved(param, state)
    first, second = (moment.cpu().contiguous() for moment in moments.real(state, param.shape))
    step = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
    return {FIRST: first, SECOND: second, "step": step}


def _as_float32(grad: Tensor, stored: Packed | None) -> Packed:
    is_ready = stored is not None and stored.codes.dtype == torch.float32
    values = stored.codes if stored is not None and is_ready else dequantized(grad, torch.float32)
    return Packed.unquantized(values.contiguous())


def _check_parameter(param: Tensor) -> None:
    if param.grad is None:
        return
    if param.grad.is_sparse:
        raise RuntimeError("Adam does not support sparse gradients")
    local = local_of(param)
    if isinstance(local, ScalingParameter) and local._storage.packed.spec.element != "float16":
        raise TypeError(f"Adam needs ScalingParameters in kFloat16, not in {local.qtype.name}")
    if isinstance(param, ScalingParameter) and param._steps:
        raise TypeError("Adam cannot train a view of a ScalingParameter; clone() it first")
