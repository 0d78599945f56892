"""Training with quantized GEMMs, scaled weights and low-bit optimizer states."""
