"""Collecting the ranks of one build, so that a folder only ever changes to a whole engine."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

from glulam import logger, safe_folder
from glulam.backends.program import Program
from glulam.backends.tensorrt import api
from glulam.distributed import job, mpi
from glulam.errors import EngineError
from glulam.mapping import Mapping
from glulam.runtime.agreement import difference, traits
from glulam.runtime.signature import Signature
from glulam.runtime.storage import folder as files
from glulam.runtime.storage.config import EngineConfig, RankRecord
from glulam.runtime.storage.language import Language
from glulam.runtime.storage.plan import pieces_of


class Savable(Protocol):
    """An `Engine`."""

    _program: Program
    _signature: Signature
    mapping: Mapping

    @property
    def language(self) -> Language | None: ...


@dataclass(frozen=True)
class PendingSave:
    """A save in progress. It can be pickled, so that other processes add ranks to it."""

    stage: Path

    def add(self, engine: Savable) -> None:
        """Write one rank."""
        program, mapping = engine._program, engine.mapping
        description = program.description
        if any(mapping.rank not in g or max(g) >= mapping.world_size for g in description.groups):
            raise EngineError(
                f"the engine has collectives over {list(map(list, description.groups))}, but is "
                f"rank {mapping.rank} of {mapping.world_size}; set engine.mapping before saving"
            )
        shared = {
            "mapping": dataclasses.asdict(dataclasses.replace(mapping, rank=0)),
            "backend": description.backend,
            "TensorRT": api.version() if description.backend == "tensorrt" else None,
            "language": engine.language.encode() if engine.language else {},
        }
        with files.explained("save", self.stage.parent):
            path = self.stage / files.rank_file(mapping.rank)
            safe_folder.write_file(path, pieces_of(program))
            if engine.language and mapping.rank == 0:
                engine.language.write_tokenizer(self.stage)
            size, checksum = path.stat().st_size, files.checksum(path)
            record = RankRecord(size, checksum, description, engine._signature)
            (self.stage / f"{mapping.rank}.note").write_text(json.dumps([shared, record.encode()]))

    def _publish(self) -> None:
        """Make the ranks that were added the folder's engine, if they are all of one build."""

        def refuse(fault: str) -> NoReturn:
            raise EngineError(
                f"nothing was saved in {self.stage.parent}, as {fault}; "
                "build every rank in the same way, and save them all"
            )

        with files.explained("save", self.stage.parent):
            shared, records = {}, {}
            for rank, path in sorted((int(p.stem), p) for p in self.stage.glob("*.note")):
                shared[rank], record = json.loads(path.read_text())
                records[rank] = RankRecord.decode(record)
                path.unlink()
            if fault := difference(shared) if 0 in shared else "rank 0 is missing":
                refuse(fault)
            mapping = Mapping(**shared[0]["mapping"])
            if missing := [rank for rank in range(mapping.world_size) if rank not in records]:
                refuse(f"the ranks {missing} are missing")
            for group in mapping.tp_groups:
                if fault := difference({rank: traits(records[rank].description) for rank in group}):
                    refuse(fault)
            language = Language.decode(shared[0]["language"]) if shared[0]["language"] else None
            ranks, tensorrt = tuple(records.values()), shared[0]["TensorRT"]
            config = EngineConfig(mapping, ranks, tensorrt, language=language)
            surplus = safe_folder.ranks_from(mapping.world_size, "engine")
            older = files.tokenizer_in(self.stage.parent) - {x.name for x in self.stage.iterdir()}
            safe_folder.publish(self.stage, config.encode(), lambda x: surplus(x) or x in older)


@contextmanager
def saving(folder: safe_folder.PathLike) -> Iterator[PendingSave]:
    """Save several ranks at once: `add` each engine, from this process or from others.

    The folder changes when the block ends, and only if it raised nothing and added every rank.
    """
    path = Path(folder).expanduser().resolve()
    if abandoned := _unfinished.pop(path, None):
        abandoned.stack.close()
    with files.staging(path) as stage:
        yield PendingSave(stage)
        PendingSave(stage)._publish()


def save(engine: Savable, folder: safe_folder.PathLike) -> None:
    """Save one rank: with the others of a live job, or as one of a series from this process."""
    path, ranks = Path(folder).expanduser().resolve(), engine.mapping.world_size
    live = ranks > 1 and job.launched()
    if live and (engine.mapping.rank, ranks) == (mpi.mpi_rank(), mpi.mpi_world_size()):
        _save_together(engine, path)
    else:
        with _saving_in_turn:
            _save_in_turn(engine, path)


def _save_together(engine: Savable, folder: Path) -> None:
    """Rank 0 starts and publishes the save. If any rank fails, all of them raise."""
    rank, everyone = engine.mapping.rank, tuple(range(engine.mapping.world_size))
    together = partial(mpi.together, everyone, "Engine.save")
    if fault := difference(dict(enumerate(together(lambda: {"the folder": folder})))):
        raise EngineError(f"nothing was saved, as {fault}; save all ranks in one folder")
    with ExitStack() as stack:
        stages = together(
            lambda: stack.enter_context(saving(folder)).stage if rank == 0 else folder
        )
        together(lambda: PendingSave(stages[0]).add(engine))
        together(stack.close)


class _Series(NamedTuple):
    """A save that waits for more ranks. Closing `stack` throws it away."""

    pending: PendingSave
    stack: ExitStack
    world_size: int
    missing: set[int]


_unfinished: dict[Path, _Series] = {}
_saving_in_turn = threading.Lock()


def _start_afresh() -> None:
    """A forked child has no part in its parent's saves, and no thread that would free the lock."""
    global _saving_in_turn
    _saving_in_turn = threading.Lock()
    _unfinished.clear()


os.register_at_fork(after_in_child=_start_afresh)


def _save_in_turn(engine: Savable, folder: Path) -> None:
    """Add a rank to the folder's series. A rank that does not continue it starts a new one."""
    rank, world_size = engine.mapping.rank, engine.mapping.world_size
    series = _unfinished.pop(folder, None)
    if series is None or series.world_size != world_size or rank not in series.missing:
        if series:
            series.stack.close()
        stack = ExitStack()
        pending = PendingSave(stack.enter_context(files.staging(folder)))
        series = _Series(pending, stack, world_size, set(range(world_size)))
    with series.stack:
        series.pending.add(engine)
        series.missing.remove(rank)
        if series.missing:
            _unfinished[folder] = series._replace(stack=series.stack.pop_all())
        else:
            series.pending._publish()


def unsaved_ranks(folder: Path) -> list[int]:
    """The ranks that a save which this process has begun in `folder` still lacks."""
    series = _unfinished.get(folder.resolve())
    return sorted(series.missing) if series else []


@atexit.register
def _drop_unfinished() -> None:
    while _unfinished:
        folder, series = _unfinished.popitem()
        series.stack.close()
        logger.warning(
            "nothing was saved in %s, as the ranks %s are missing; save every rank from one "
            "process or one job, or use glulam.runtime.saving",
            folder,
            sorted(series.missing),
        )
