"""Import this to get `transformer_engine`'s FP8 functions where Transformer Engine is missing."""

from te_overlay.overrides import stand_in_for_te

stand_in_for_te()
