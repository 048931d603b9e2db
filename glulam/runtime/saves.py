"""Collecting the ranks of one build, so that a folder only ever changes to a whole engine."""

from __future__ import annotations

import atexit
import dataclasses
import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol, TypeVar

from glulam import logger
from glulam.backends.program import Program
from glulam.backends.tensorrt import api
from glulam.distributed import mpi
from glulam.errors import EngineError
from glulam.mapping import Mapping
from glulam.runtime import folder as files
from glulam.runtime.agreement import difference, traits
from glulam.runtime.config import EngineConfig, RankRecord

T = TypeVar("T")


class Savable(Protocol):
    """An `Engine`."""

    _program: Program
    mapping: Mapping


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
        plan = program.serialize()
        record = RankRecord(len(plan), hashlib.sha256(plan).hexdigest(), description)
        shared = {
            "mapping": dataclasses.asdict(dataclasses.replace(mapping, rank=0)),
            "backend": description.backend,
            "TensorRT": api.version() if description.backend == "tensorrt" else None,
        }
        with files.explained("save", self.stage.parent):
            files.write_file(self.stage / files.rank_file(mapping.rank), plan)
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
            config = EngineConfig(mapping, tuple(records.values()), shared[0]["TensorRT"])
            files.publish(self.stage, config)


@contextmanager
def saving(folder: files.PathLike) -> Iterator[PendingSave]:
    """Save several ranks at once: `add` each engine, from this process or from others.

    The folder changes when the block ends, and only if it raised nothing and added every rank.
    """
    path = Path(folder).resolve()
    if abandoned := _unfinished.pop(path, None):
        abandoned.stack.close()
    with files.staging(path) as stage:
        yield PendingSave(stage)
        PendingSave(stage)._publish()


def save(engine: Savable, folder: files.PathLike) -> None:
    """Save one rank: with the others of a live job, or as one of a series from this process."""
    path, ranks = Path(folder).resolve(), engine.mapping.world_size
    if ranks > 1 and (engine.mapping.rank, ranks) == (mpi.mpi_rank(), mpi.mpi_world_size()):
        _save_together(engine, path)
    else:
        with _saving_in_turn:
            _save_in_turn(engine, path)


def _save_together(engine: Savable, folder: Path) -> None:
    """Rank 0 opens and closes the draft. If any rank fails, all of them raise."""
    rank, everyone = engine.mapping.rank, tuple(range(engine.mapping.world_size))

    def together(step: Callable[[], T]) -> list[T]:
        result, fault = None, None
        try:
            result = step()
        except EngineError as error:
            fault = f"rank {rank}: {error}"
        results = mpi.exchange(everyone, "Engine.save", (result, fault))
        for _, fault in results:
            if fault:
                raise EngineError(fault)
        return [result for result, _ in results]

    if fault := difference(dict(enumerate(together(lambda: {"the folder": folder})))):
        raise EngineError(f"nothing was saved, as {fault}; save all ranks in one folder")
    with ExitStack() as stack:
        stages = together(
            lambda: stack.enter_context(saving(folder)).stage if rank == 0 else folder
        )
        together(lambda: PendingSave(stages[0]).add(engine))
        together(stack.close)


class _Series(NamedTuple):
    """A draft that waits for more ranks. Closing `stack` throws it away."""

    draft: PendingSave
    stack: ExitStack
    world_size: int
    missing: set[int]


_unfinished: dict[Path, _Series] = {}
_saving_in_turn = threading.Lock()


def _save_in_turn(engine: Savable, folder: Path) -> None:
    """Add a rank to the folder's series. A rank that does not continue it starts a new one."""
    rank, world_size = engine.mapping.rank, engine.mapping.world_size
    series = _unfinished.pop(folder, None)
    if series is None or series.world_size != world_size or rank not in series.missing:
        if series:
            series.stack.close()
        stack = ExitStack()
        draft = PendingSave(stack.enter_context(files.staging(folder)))
        series = _Series(draft, stack, world_size, set(range(world_size)))
    with series.stack:
        series.draft.add(engine)
        series.missing.remove(rank)
        if series.missing:
            _unfinished[folder] = series._replace(stack=series.stack.pop_all())
        else:
            series.draft._publish()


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
