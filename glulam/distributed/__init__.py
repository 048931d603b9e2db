"""Tensor parallelism: splitting layers, and collectives over MPI and NCCL."""

from glulam.distributed import failures, job

if job.has_other_ranks():
    failures.install()
