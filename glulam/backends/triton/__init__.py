"""The Triton backend: the torch backend with groups of nodes replaced by kernels."""
