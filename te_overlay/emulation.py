"""Saying that a call is emulated, because the hardware or TE cannot run it, or refusing to."""

import logging
import os

import torch

_log = logging.getLogger("te_overlay")
_has_announced = False
_is_allowed = os.environ.get("TE_OVERLAY_STRICT", "0") in ("", "0")
_counts_as_support = os.environ.get("TE_OVERLAY_COUNTS_AS_SUPPORT", "0") not in ("", "0")


class EmulationError(RuntimeError):
    """A call cannot run natively, and `allow_emulation(False)` or `strict=True` forbids emulating
    it.
    """


def allow_emulation(allowed: bool) -> None:
    """Sets whether calls that the hardware or TE cannot run are emulated.

    Args:
        allowed: With False, each such call raises `EmulationError`. `TE_OVERLAY_STRICT=1` starts
            that way.
    """
    global _is_allowed
    _is_allowed = allowed


def count_emulation_as_support(counts: bool) -> None:
    """Sets whether TE's `is_mxfp8_available()` and its like count emulated recipes.

    TE's default recipe does not change.

    Args:
        counts: With True, they answer yes. `TE_OVERLAY_COUNTS_AS_SUPPORT=1` starts that way.
    """
    global _counts_as_support
    _counts_as_support = counts


def counts_as_support() -> bool:
    return _counts_as_support


def wants_reason(strict: bool = False) -> bool:
    """Whether `announce` would do anything, for callers whose reason takes time to word."""
    return strict or not _is_allowed or not _has_announced


def announce(what: str, reason: str, strict: bool = False) -> None:
    """Call before emulating. Logs the first such call."""
    global _has_announced
    if strict or not _is_allowed:
        raise EmulationError(f"{what} cannot run natively, and emulation is off: {reason}")
    if not torch.compiler.is_compiling() and not _has_announced:
        _has_announced = True
        _log.warning("te_overlay emulates %s: %s", what, reason)
