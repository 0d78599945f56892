"""Microscaling (MX): tensors with one scale for each small block of elements."""

from te_overlay.mx.layouts import swizzle, unswizzle

__all__ = ["swizzle", "unswizzle"]
