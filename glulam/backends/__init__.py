"""The three ways to run a graph: "tensorrt", "triton" and "torch"."""
