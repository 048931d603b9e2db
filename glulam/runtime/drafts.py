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
from typing import ClassVar, Protocol, TypeVar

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
class Draft:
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
        note = {
            "mapping": dataclasses.asdict(mapping),
            "tensorrt": api.version() if description.backend == "tensorrt" else None,
            **RankRecord(len(plan), hashlib.sha256(plan).hexdigest(), description).encode(),
        }
        with files.explained("save", self.stage.parent):
            files.write_file(self.stage / files.rank_file(mapping.rank), plan)
            (self.stage / f"{mapping.rank}.note").write_text(json.dumps(note))

    def _config(self) -> EngineConfig:
        """The config for the ranks that were added, which must be all the ranks of one build."""
        notes, records = {}, {}
        for path in list(self.stage.glob("*.note")):
            note = notes[int(path.stem)] = json.loads(path.read_text())
            records[int(path.stem)] = RankRecord.decode(note)
            path.unlink()
        refusal = f"nothing was saved in {self.stage.parent}"
        shared = {
            rank: {**note["mapping"], "rank": 0, "backend": note["backend"], "TensorRT": version}
            for rank, note in sorted(notes.items())
            for version in [note["tensorrt"]]
        }
        if 0 not in notes:
            raise EngineError(f"{refusal}, as rank 0 is missing; save every rank")
        mapping, fault = Mapping(**notes[0]["mapping"]), difference(shared)
        if not fault and (missing := sorted(set(range(mapping.world_size)) - set(notes))):
            raise EngineError(f"{refusal}, as the ranks {missing} are missing; save every rank")
        for group in () if fault else mapping.tp_groups:
            fault = fault or difference({r: traits(records[r].description) for r in group})
        if fault:
            raise EngineError(f"{refusal}, as {fault}; build every rank in the same way")
        return EngineConfig(mapping, tuple(records[r] for r in shared), notes[0]["tensorrt"])


@contextmanager
def saving(folder: files.PathLike) -> Iterator[Draft]:
    """Save several ranks at once: `add` each engine, from this process or from others.

    The folder changes when the block ends, and only if it raised nothing and added every rank.
    """
    path = Path(folder).absolute()
    with ExitStack() as stack:
        with files.explained("save", path):
            draft = Draft(stack.enter_context(files.staging(path)))
        yield draft
        with files.explained("save", path):
            files.publish(draft.stage, draft._config())


def save(engine: Savable, folder: files.PathLike) -> None:
    """Save one rank: with the others of a live job, or as one of a series from this process."""
    ranks = engine.mapping.world_size
    if ranks == 1:
        with saving(folder) as draft:
            draft.add(engine)
    elif (engine.mapping.rank, ranks) == (mpi.mpi_rank(), mpi.mpi_world_size()):
        _save_together(engine, folder)
    else:
        _Series.add(engine, Path(folder).resolve())


def _save_together(engine: Savable, folder: files.PathLike) -> None:
    """Rank 0 opens and closes the draft. If any rank fails, all of them raise."""
    everyone, first = tuple(range(engine.mapping.world_size)), engine.mapping.rank == 0

    def together(step: Callable[[], T]) -> list[T]:
        result, fault = None, None
        try:
            result = step()
        except EngineError as error:
            fault = f"rank {engine.mapping.rank}: {error}"
        results = mpi.exchange(everyone, "Engine.save", (result, fault))
        for _, fault in results:
            if fault:
                raise EngineError(fault)
        return [result for result, _ in results]

    with ExitStack() as stack:
        draft = together(lambda: stack.enter_context(saving(folder)) if first else None)[0]
        together(lambda: draft and draft.add(engine))
        together(stack.close)


class _Series:
    """Ranks that this process saves one after another. Saving a rank twice starts anew."""

    _open: ClassVar[dict[Path, _Series]] = {}
    _lock = threading.Lock()

    def __init__(self, folder: Path, world_size: int) -> None:
        self.world_size, self.missing = world_size, set(range(world_size))
        self.stack = ExitStack()
        with files.explained("save", folder):
            self.draft = Draft(self.stack.enter_context(files.staging(folder)))

    @classmethod
    def add(cls, engine: Savable, folder: Path) -> None:
        rank, world_size = engine.mapping.rank, engine.mapping.world_size
        with cls._lock:
            series = cls._open.pop(folder, None)
            if series and (series.world_size != world_size or rank not in series.missing):
                series.stack.close()
                series = None
            series = series or cls(folder, world_size)
            with series.stack:
                series.draft.add(engine)
                series.missing.remove(rank)
                if series.missing:
                    series.stack, cls._open[folder] = series.stack.pop_all(), series
                    return
                with files.explained("save", folder):
                    files.publish(series.draft.stage, series.draft._config())


def unsaved_ranks(folder: Path) -> list[int]:
    """The ranks that a save which this process has begun in `folder` still lacks."""
    series = _Series._open.get(folder.resolve())
    return sorted(series.missing) if series else []


@atexit.register
def _drop_unfinished() -> None:
    while _Series._open:
        folder, series = _Series._open.popitem()
        series.stack.close()
        logger.warning(
            "nothing was saved in %s, as the ranks %s are missing; save every rank from one "
            "process or one job, or use glulam.runtime.saving",
            folder,
            sorted(series.missing),
        )
