"""Saying that a call runs on our kernels because the hardware, or TE, cannot run it."""

import logging

import torch

_log = logging.getLogger("te_overlay")
_announced: set[str] = set()


def announce(what: str, reason: str) -> None:
    """Logs the first emulated call of each kind."""
    if not torch.compiler.is_compiling() and what not in _announced:
        _announced.add(what)
        _log.warning("te_overlay emulates %s: %s", what, reason)
