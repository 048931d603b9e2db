"""Triton kernels. Nothing imports this package's modules until a kernel is needed."""
