"""The scale of a ScalingTensor, and the record of magnitudes that it is chosen from."""

import contextlib
from collections.abc import Iterator

import torch

from te_overlay.kernels import ops
from te_overlay.scaling.dtypes import QTYPE_BY_NAME, Dtypes, QType, format_of
from te_overlay.tensor import saved

Device = torch.device | str | int

# A process group belongs to one run, so it is not saved.
_SCHEMA = saved.Schema(
    "ScalingMeta",
    {
        "qtype": str,
        "scale": torch.Tensor,
        "scale_inv": torch.Tensor,
        "amax": torch.Tensor,
        "amax_counter": int,
        "window_size": int,
    },
)


@saved.saved_as("te_overlay")
class ScalingMeta:
    """The scale of a ScalingTensor, and the magnitudes that it is chosen from.

    Args:
        qtype: The stored type, one of `Dtypes`.
        scale: What the next cast multiplies by.
        scale_inv: What decodes the last cast.
        amax: The current largest magnitude, followed by its history.
        window_size: The length of `amax`. With 1, each cast measures its input to choose `scale`.
        group: The ranks that agree on a scale in a cast with `sync=True`.
        device: Where missing tensors are made. By default beside the given ones, or else on the GPU
            if there is one.

    Raises:
        ValueError: `window_size` is below 1.
    """

    in_time_scaling = True

    def __init__(
        self,
        qtype: QType,
        scale: torch.Tensor | None = None,
        scale_inv: torch.Tensor | None = None,
        amax: torch.Tensor | None = None,
        window_size: int = 1,
        group: "torch.distributed.ProcessGroup | None" = None,
        *,
        device: Device | None = None,
    ) -> None:
        if window_size < 1:
            raise ValueError(f"window_size must be at least 1, not {window_size}")
        if device is None:
            given = [tensor.device for tensor in (scale, scale_inv, amax) if tensor is not None]
            device = given[0] if given else "cuda" if torch.cuda.is_available() else "cpu"
        like: dict = {"dtype": torch.float32, "device": device}
        self.qtype = qtype
        self.scale = torch.ones((), **like) if scale is None else scale
        self.scale_inv = torch.ones((), **like) if scale_inv is None else scale_inv
        self.amax = torch.zeros(window_size, **like) if amax is None else amax
        self.amax_counter = torch.zeros((), dtype=torch.int32, device="cpu")
        self.window_size = window_size
        self.group = group
        self.locked = False  # Others hold views of these tensors, so they must not be replaced.

    @staticmethod
    def compute_scaling_factor(
        amax: torch.Tensor, scale: torch.Tensor | float, fp_max: float, margin: int
    ) -> torch.Tensor:
        """2^(floor(log2(fp_max / amax)) - margin), or `scale` where amax is 0 or not finite."""
        old = torch.as_tensor(scale, dtype=torch.float32, device=amax.device)
        amax, old = torch.broadcast_tensors(amax.float(), old)
        new = old.clone(memory_format=torch.contiguous_format)
        ops.update_scale(amax, new, fp_max, margin)
        return new

    def reset_scaling_factor(self, qtype: QType | None = None) -> None:
        """Chooses `scale` from `amax[0]`. float32 and bfloat16 need none, and get 1."""
        qtype = qtype or self.qtype
        if qtype in (Dtypes.kfloat32, Dtypes.kbfloat16):
            self.scale.fill_(1)
        else:
            ops.update_scale(self.amax[0].view_as(self.scale), self.scale, format_of(qtype).max, 0)

    def is_warmup(self) -> bool:
        return bool(self.amax_counter < self.window_size)

    def is_in_time_scaling(self) -> bool:
        """Whether a cast measures its own input to choose the scale."""
        return ScalingMeta.in_time_scaling and (self.window_size == 1 or self.is_warmup())

    @staticmethod
    @contextlib.contextmanager
    def in_time_scaling_context(enabled: bool) -> Iterator[None]:
        before, ScalingMeta.in_time_scaling = ScalingMeta.in_time_scaling, enabled
        try:
            yield
        finally:
            ScalingMeta.in_time_scaling = before

    def copy_(self, src: "ScalingMeta") -> None:
        if src.amax.shape == self.amax.shape:
            self.amax.copy_(src.amax)
        elif self.locked:
            raise ValueError("this ScalingMeta is locked, so its window cannot change size")
        else:
            self.amax = src.amax.to(self.amax.device, copy=True)
        self.scale.copy_(src.scale)
        self.scale_inv.copy_(src.scale_inv)
        self.amax_counter.copy_(src.amax_counter)
        self.qtype, self.window_size = src.qtype, src.window_size

    def clone(self, device: Device | None = None) -> "ScalingMeta":
        scale, scale_inv, amax = (
            tensor.to(tensor.device if device is None else device, copy=True)
            for tensor in (self.scale, self.scale_inv, self.amax)
        )
        twin = ScalingMeta(self.qtype, scale, scale_inv, amax, self.window_size, self.group)
        twin.amax_counter.copy_(self.amax_counter)
        return twin

    def to(self, device: Device) -> "ScalingMeta":
        """Moves the tensors, in place."""
        moved = [tensor.to(device) for tensor in (self.scale, self.scale_inv, self.amax)]
        if self.locked and moved[0] is not self.scale:
            raise ValueError(f"this ScalingMeta is locked, so it cannot move to {device}")
        self.scale, self.scale_inv, self.amax = moved
        return self

    def cuda(self) -> "ScalingMeta":
        return self.to("cuda")

    @property
    def is_cuda(self) -> bool:
        return self.scale.is_cuda

    def __deepcopy__(self, memo: dict[int, object]) -> "ScalingMeta":
        return self.clone()

    def __getstate__(self) -> saved.State:
        return _SCHEMA.write(
            qtype=self.qtype.name,
            scale=torch.as_tensor(self.scale),  # MS-AMP's optimizers make it a number.
            scale_inv=self.scale_inv,
            amax=self.amax,
            amax_counter=int(self.amax_counter),
            window_size=self.window_size,
        )

    def __setstate__(self, state: saved.State) -> None:
        if "locked" in state:  # MS-AMP wrote it.
            fields = {name: state[name] for name in ("scale", "scale_inv", "amax", "window_size")}
            counter = int(state["amax_counter"])
            state = _SCHEMA.write(**fields, qtype=state["qtype"].name, amax_counter=counter)
        state = _SCHEMA.read(state)
        tensors = (state["scale"], state["scale_inv"], state["amax"])
        ScalingMeta.__init__(self, QTYPE_BY_NAME[state["qtype"]], *tensors, state["window_size"])
        self.amax_counter.fill_(state["amax_counter"])

    def __repr__(self) -> str:
        return (
            f"ScalingMeta(qtype={self.qtype.name}, scale={float(self.scale):g}, "
            f"scale_inv={float(self.scale_inv):g}, amax={float(self.amax.max()):g}, "
            f"window_size={self.window_size})"
        )
