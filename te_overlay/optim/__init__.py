"""Adam with low-bit states."""
