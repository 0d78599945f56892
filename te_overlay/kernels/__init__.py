"""The operators under `torch.ops.te_overlay`, and their build."""
