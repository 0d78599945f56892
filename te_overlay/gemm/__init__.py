"""One matmul: an ordered list of back ends, each with `supports` and `run`."""

from te_overlay.gemm import operators
from te_overlay.gemm.dispatch import Route, linear, matmul, route_of
from te_overlay.gemm.grouped import grouped_matmul

__all__ = ["Route", "grouped_matmul", "linear", "matmul", "operators", "route_of"]
