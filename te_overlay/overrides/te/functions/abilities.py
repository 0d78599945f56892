"""What TE's own kernels can run: one decision, from the device, the types and the shapes."""

from typing import NamedTuple

from te_overlay.overrides.te.functions.objects import Kind

Capability = tuple[int, int]  # (0, 0) for a device that is no NVIDIA GPU


class Cast(NamedTuple):
    kind: Kind
    rows: int
    columns: int
    has_hadamard: bool = False
    is_bfloat16: bool = True
    is_fused: bool = False  # with a norm, an activation or a bias gradient


class Product(NamedTuple):
    """[m, k] by [k, n], where TE calls the first B and the second A."""

    kinds: tuple[Kind, Kind]
    m: int
    k: int
    n: int
    layout: str = "TN"


_BLACKWELL = (10, 0)
_FIRST_CAST: dict[Kind, Capability] = {
    "fp8_blocks": (9, 0),
    "mxfp8": _BLACKWELL,
    "nvfp4": _BLACKWELL,
}
_FIRST_GEMM: dict[Kind, Capability] = {**_FIRST_CAST, "float8": (8, 9)}
_BLOCKS: dict[Kind, int] = {"mxfp8": 32, "nvfp4": 16}


def refusal(capability: Capability, call: Cast | Product) -> str | None:
    """Why TE cannot run the call. None if it can, or if only TE's own error can explain."""
    if capability == (0, 0):
        return "TE has no CPU kernels"
    kinds = call.kinds if isinstance(call, Product) else (call.kind,)
    if "other" in kinds or set(kinds) == {"plain"}:
        return None
    if len(set(kinds)) > 1:
        return "TE multiplies only tensors of one kind"
    first = (_FIRST_GEMM if isinstance(call, Product) else _FIRST_CAST).get(kinds[0], (0, 0))
    if capability < first:
        return "TE's {} kernels need compute capability {}.{}".format(kinds[0], *first)
    if isinstance(call, Product):
        if kinds[0] == "mxfp8" and capability[0] == 12 and call.layout != "TN":
            return "this GPU's MXFP8 GEMM has only one layout"
        sizes, steps = [call.m, call.k, call.n], _gemm_steps(capability, kinds[0], call.layout)
    elif call.has_hadamard and not call.is_bfloat16:
        return "TE's Hadamard transform takes only bfloat16"
    else:
        step = _BLOCKS.get(call.kind, 16 if call.is_fused and call.kind == "float8" else 1)
        sizes, steps = [call.rows, call.columns], [step, step]
    if any(size % step for size, step in zip(sizes, steps, strict=True)):
        return f"TE's {kinds[0]} kernels need sizes that {steps} divide"
    return None


def _gemm_steps(capability: Capability, kind: Kind, layout: str) -> list[int]:
    """cuBLASLt needs each leading dimension to be a multiple of 16 bytes."""
    if kind in _BLOCKS:
        return [_BLOCKS[kind], 32, _BLOCKS[kind]]
    if kind == "fp8_blocks":
        return [8, 16, 8]
    has_no_transposes = capability[0] in (10, 11) or capability[0] >= 13
    return {"NN": [1, 16, 16], "NT": [16, 1, 16]}.get(
        layout if has_no_transposes else "", [1, 16, 8]
    )
