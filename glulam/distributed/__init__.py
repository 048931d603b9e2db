"""Tensor parallelism: splitting layers, and collectives over MPI and NCCL."""
