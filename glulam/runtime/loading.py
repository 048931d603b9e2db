"""`load_engine`: one rank of a saved engine, checked before any backend sees it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from glulam.backends.program import Description, Program
from glulam.backends.tensorrt import api
from glulam.distributed.mpi import mpi_rank
from glulam.errors import ArgumentError, EngineError
from glulam.runtime.agreement import check_job_size
from glulam.runtime.decoder import INPUTS, DecoderEngine
from glulam.runtime.engine import Engine
from glulam.runtime.storage import folder as files
from glulam.runtime.storage.checks import MALFORMED
from glulam.runtime.storage.config import EngineConfig
from glulam.runtime.storage.plan import MARKER, load_program
from glulam.runtime.storage.saves import unsaved_ranks
from glulam.safe_folder import CONFIG, PathLike, locked


def load_engine(folder: PathLike, *, rank: int | None = None) -> Engine:
    """This process's rank of the engine that `Engine.save` wrote, or else the given `rank`.

    A file that is damaged, cut short, newer than this glulam or from another TensorRT is refused
    by name. Loading needs no GPU.
    """
    path = Path(folder).expanduser()
    if missing := unsaved_ranks(path):
        raise EngineError(f"the save in {folder} is not finished; save the ranks {missing} first")
    with files.explained("read", path), locked(path):
        config = files.read_config(path)
        rank = _choose_rank(config, rank)
        _check_tensorrt(config, path)
        record = config.ranks[rank]
        with files.open_rank(path, rank, record) as file:
            try:
                program = _program(file, record.description)
            except MALFORMED as error:
                raise EngineError(f"cannot load {path / files.rank_file(rank)}: {error}") from error
        language = config.language and config.language.read_tokenizer(path)
    mapping = replace(config.mapping, rank=rank)
    if language:
        if {port.name for port in record.description.inputs} - INPUTS.keys():
            raise EngineError(f"the engine in {folder} is no decoder; build it again")
        return DecoderEngine(program, mapping, language, config.build)
    return Engine(program, mapping, config.build, signature=record.signature)


def verify_files(folder: PathLike) -> EngineConfig:
    """The folder's config, once every rank's file has matched its checksum. Nothing is loaded."""
    path = Path(folder).expanduser()
    with files.explained("read", path), locked(path):
        config = files.read_config(path)
        for rank, record in enumerate(config.ranks):
            files.check_rank(path, rank, record)
        if config.language:
            config.language.read_tokenizer(path)
    return config


def _choose_rank(config: EngineConfig, rank: int | None) -> int:
    size = config.mapping.world_size
    if rank is None:
        if size == 1:
            return 0
        check_job_size(config.mapping)
        return mpi_rank()
    if isinstance(rank, bool) or rank not in range(size):
        raise ArgumentError(f"the engine has the ranks 0 to {size - 1}, not {rank!r}")
    return int(rank)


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


def _program(file: BinaryIO, listed: Description) -> Program:
    """The plan's program, which must be the one that the config lists. Its kernels may differ."""
    is_tensorrt = file.read(len(MARKER)) != MARKER
    if is_tensorrt == (listed.backend == "tensorrt"):
        program = load_program(file, listed)
        if replace(program.description, steps=listed.steps) == listed:
            return program
    raise EngineError(f"it is not the engine that {CONFIG} describes; build it again")
