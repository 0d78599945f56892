"""The FP8 functions of TE 1.1 to 1.13, on our kernels."""
