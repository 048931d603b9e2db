"""`load_engine`: one rank of a saved engine, checked before any backend sees it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from glulam.backends.choice import load_program
from glulam.backends.plan import MARKER
from glulam.backends.program import Description, Program
from glulam.backends.tensorrt import api
from glulam.distributed.mpi import mpi_rank
from glulam.errors import ArgumentError, EngineError
from glulam.graph.encoding import MALFORMED
from glulam.runtime import folder as files
from glulam.runtime.agreement import check_job_size
from glulam.runtime.config import EngineConfig
from glulam.runtime.engine import Engine
from glulam.runtime.saves import unsaved_ranks


def load_engine(folder: files.PathLike, *, rank: int | None = None) -> Engine:
    """This process's rank of the engine that `Engine.save` wrote, or else the given `rank`.

    A file that is damaged, cut short, newer than this glulam or from another TensorRT is refused
    by name. Loading needs no GPU.
    """
    path = Path(folder)
    if missing := unsaved_ranks(path):
        raise EngineError(f"the save in {folder} is not finished; save the ranks {missing} first")
    with files.explained("read", path), files.locked(path):
        config = files.read_config(path)
        rank = _choose_rank(config, rank)
        _check_tensorrt(config, path)
        plan = files.read_rank(path, rank, config.ranks[rank])
    try:
        program = _program(plan, config.ranks[rank].description)
    except MALFORMED as error:
        raise EngineError(f"cannot load {path / files.rank_file(rank)}: {error}") from error
    return Engine(program, replace(config.mapping, rank=rank), config.build)


def verify_files(folder: files.PathLike) -> EngineConfig:
    """The folder's config, once every rank's file has matched its checksum. Nothing is loaded."""
    path = Path(folder)
    with files.explained("read", path), files.locked(path):
        config = files.read_config(path)
        for rank, record in enumerate(config.ranks):
            files.read_rank(path, rank, record)
    return config


def _choose_rank(config: EngineConfig, rank: int | None) -> int:
    size = config.mapping.world_size
    if rank is None:
        if size == 1:
            return 0
        check_job_size(config.mapping)
        return mpi_rank()
    if type(rank) is not int or not 0 <= rank < size:
        raise ArgumentError(f"the engine has the ranks 0 to {size - 1}, not {rank!r}")
    return rank


def _check_tensorrt(config: EngineConfig, folder: Path) -> None:
    if config.tensorrt_version is None:
        return
    here = api.version() if api.installed_name() else "no TensorRT"
    if here != config.tensorrt_version:
        raise EngineError(
            f"the engine in {folder} was built with {config.tensorrt_version}, and this process "
            f"has {here}; install that version, or build the engine again with glulam.build or "
            "`glulam build`"
        )


def _program(plan: bytes, listed: Description) -> Program:
    """The plan's program, which must be the one that the config lists. Its kernels may differ."""
    if plan.startswith(MARKER) != (listed.backend == "tensorrt"):
        program = load_program(plan, listed)
        if replace(program.description, steps=listed.steps) == listed:
            return program
    raise EngineError(f"it is not the engine that {files.CONFIG} describes; build it again")
