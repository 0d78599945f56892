"""What TE 2.x has in place of those functions: quantizers and quantized tensors."""
