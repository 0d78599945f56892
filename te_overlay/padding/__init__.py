"""Which shapes a device takes, and padding the others: pad, call torch, slice."""

from te_overlay.padding.functional import bmm, conv2d, linear
from te_overlay.padding.modules import legalize
from te_overlay.padding.plans import Plan, plan

__all__ = ["Plan", "bmm", "conv2d", "legalize", "linear", "plan"]
