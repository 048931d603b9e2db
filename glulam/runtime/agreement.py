"""Checking that the ranks of a group hold parts of the same engine."""

from __future__ import annotations

from typing import Any

from glulam.backends.program import Description
from glulam.distributed import mpi
from glulam.dtypes import dtype_name
from glulam.errors import ParallelError
from glulam.mapping import Mapping
from glulam.runtime.storage.config import digest


def traits(description: Description) -> dict[str, Any]:
    """What the ranks of a group have in common.

    Only a rank whose 4-bit weight begins inside a group must "take" its input's columns anew.
    """
    steps = [(x.operation, x.precision) for x in description.steps if x.operation != "take"]
    return {
        "backend": description.backend,
        "input": ", ".join(f"{dtype_name(x.dtype)} {x.range(0)}" for x in description.inputs),
        "output": ", ".join(f"{dtype_name(y.dtype)} {list(y.shape)}" for y in description.outputs),
        "steps": digest(steps)[:12],
    }


def difference(ranks: dict[int, dict[str, Any]]) -> str:
    """The first way in which two ranks differ, in words, or "". A None is not compared."""
    for trait in next(iter(ranks.values())):
        known = [(rank, held[trait]) for rank, held in ranks.items() if held[trait] is not None]
        for rank, value in known:
            if value != known[0][1]:
                first, wanted = known[0]
                return f"rank {first} has {trait} {wanted} and rank {rank} has {trait} {value}"
    return ""


def check_job_size(mapping: Mapping) -> None:
    """Refuse a job of another size than the engine's. Any job may run a one-rank engine."""
    wanted, size = mapping.world_size, mpi.mpi_world_size()
    if wanted not in (1, size):
        raise ParallelError(
            f"the engine was built for {wanted} ranks, but this job has {size}; "
            f"start it with `mpirun -n {wanted}`, or build it for {size}"
        )


def meet(description: Description, mapping: Mapping, build: str | None) -> None:
    """Compare engines with the other ranks, all of which raise if they differ.

    `build` is None for an engine that was not loaded from a folder.
    """
    check_job_size(mapping)
    part = mapping.rank if mapping.world_size > 1 else mpi.mpi_rank()
    mine = part, traits(description) | {"build": build and build[:12]}
    for group in description.groups:
        parts, held = zip(*mpi.exchange(group, "an engine's first call", mine), strict=True)
        if parts != group:
            raise ParallelError(
                f"the ranks {list(group)} hold the engines of the ranks {list(parts)}; "
                "build or load each with its own glulam.mpi_rank()"
            )
        if fault := difference(dict(zip(group, held, strict=True))):
            raise ParallelError(
                f"the ranks hold different builds: {fault}; load the same folder on every rank"
            )
