from te_overlay.nn.conversion import lend_real_values as _save_real_values
from te_overlay.nn.layers import FP8Linear
from te_overlay.training.data_parallel import _before_forward as _narrow_loaded_weights

__all__ = ["FP8Linear", "_narrow_loaded_weights", "_save_real_values"]
