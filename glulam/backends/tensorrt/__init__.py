"""The TensorRT backend: strongly typed networks with Q/DQ layers and collectives."""
