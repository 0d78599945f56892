"""Low-bit weights and gradients, layers with quantized GEMMs, and converting a model to them."""
