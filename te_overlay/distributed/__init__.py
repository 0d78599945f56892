"""Averaging low-bit gradients over ranks, inside DistributedDataParallel or without it."""
