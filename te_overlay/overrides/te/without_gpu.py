"""On a machine with no GPU, TE's Python means the CPU where it says CUDA. No one else's does."""

import functools
import gc
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import FunctionType, ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from te_overlay.overrides.patching.patch import Changes, Function, NotApplicable, Supplied
from te_overlay.overrides.patching.rewriting import Reworded

_WORDS = {"cuda": "cpu", "is_cuda": "is_cpu", "is_cpu": "is_cuda"}
_PACKAGES = tuple(f"transformer_engine.{name}." for name in ("pytorch", "debug"))


def require_no_gpu() -> None:
    if torch.cuda.device_count() > 0:
        raise NotApplicable("this machine has a GPU")


def _stand_in(real: Iterable[ModuleType], **changes: object) -> ModuleType:
    """A module that has `changes`, and otherwise what the first of the real ones has."""
    module, (*preferred, last) = ModuleType("te_overlay.stand_in"), real

    def find(name: str) -> object:
        for each in preferred:
            if hasattr(each, name):
                return getattr(each, name)
        return getattr(last, name)

    vars(module).update(changes, __getattr__=find)
    return module


def _coalescing(
    group: dist.ProcessGroup, device: object, async_ops: bool
) -> AbstractContextManager:
    """Given a device, torch would ask gloo to coalesce, which it cannot."""
    return dist._coalescing_manager(group=group, async_ops=async_ops)


@functools.cache
def _torch_for_te() -> ModuleType:
    device = _stand_in(
        [torch.cpu, torch.cuda],
        current_device=lambda: None,  # as a CPU tensor's device.index is
        get_device_capability=lambda device=None: (0, 0),
        get_device_properties=lambda device=None: SimpleNamespace(
            major=0, minor=0, multi_processor_count=0
        ),
        default_generators={None: torch.default_generator},
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed=torch.default_generator.manual_seed,
        is_current_stream_capturing=lambda: False,
        CUDAGraph=object,
    )
    return _stand_in(
        [torch],
        cpu=device,
        version=_stand_in([torch.version], cpu=torch.version.cuda),
        distributed=_stand_in([dist], _coalescing_manager=_coalescing),
        is_autocast_enabled=lambda device_type="cpu": torch.is_autocast_enabled(device_type),
        get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu"),
    )


def _replacement(value: object) -> object:
    """For one of a module's globals."""
    if value is torch:
        return _torch_for_te()
    if isinstance(value, functools.partial) and value.keywords.get("device_type") == "cuda":
        return functools.partial(value, device_type="cpu")
    if value is torch.cuda._lazy_init:
        return lambda: None
    return (lambda function: function()) if value is torch.cuda._lazy_call else value


class CudaMeansCpu(Changes):
    def __init__(self, package: ModuleType) -> None:
        require_no_gpu()
        super().__init__()
        self.extend_to(sys.modules.copy())

    def extend_to(self, modules: Mapping[str, ModuleType]) -> None:
        """TE imports some of its modules late."""
        own = [each for name, each in modules.items() if f"{name}.".startswith(_PACKAGES)]
        for module in own:
            for name, value in vars(module).copy().items():
                if (new := _replacement(value)) is not value:
                    self.append(Supplied(module, name, new))
                elif isinstance(value, torch.library.CustomOpDef):
                    self._run_on_cpu(value)
        homes = {id(vars(module)) for module in own}
        # This finds methods, closures and whatever a decorator has hidden.
        for each in gc.get_objects() if own else ():
            if (
                type(each) is FunctionType
                and id(each.__globals__) in homes
                and each.__name__ not in _WORDS
            ):
                self.append(Reworded(each, _WORDS))

    def _run_on_cpu(self, operator: torch.library.CustomOpDef) -> None:
        if list(operator._backend_fns) == ["cuda"]:
            operator.register_kernel("cpu", operator._init_fn)


def instead(ours: Function) -> Callable[[Function], Function]:
    """For a function that TE runs on any CUDA tensor."""

    def wrap(te_function: Function) -> Function:
        require_no_gpu()

        @functools.wraps(te_function)
        def replaced(*args: object, **kwargs: object) -> object:
            return ours(*args, **kwargs)

        return replaced

    return wrap


def run_eagerly(modules: object, *args: object, **options: object) -> object:
    """`make_graphed_callables`, where there are no graphs."""
    if options.get("_order") is not None:
        raise NotImplementedError("make_graphed_callables needs a GPU for _order")
    return modules
