from te_overlay.optim.adam import LBAdam, LBAdamW

__all__ = ["LBAdam", "LBAdamW"]
