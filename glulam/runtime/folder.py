"""The files of an engine folder, and how they are replaced all at once.

A save writes into a `.saving-*` folder inside it. Renaming that to `.incoming` is the one step
that replaces the engine, since readers prefer the files there. They are then moved into place. So
wherever a save stops, the folder holds the old engine or the new one, whole.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from glulam.errors import EngineError
from glulam.runtime.config import MOST_BYTES, EngineConfig, RankRecord, is_ours

PathLike: TypeAlias = str | os.PathLike[str]

CONFIG = "config.json"
_SAVING, _INCOMING = ".saving-", ".incoming"
_RANK_FILE = re.compile(r"rank\d+\.engine")


def rank_file(rank: int) -> str:
    return f"rank{rank}.engine"


@contextmanager
def explained(action: str, folder: Path) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        raise EngineError(f"cannot {action} the engine in {folder}: {error}") from error


@contextmanager
def locked(folder: Path, kind: int = fcntl.LOCK_SH) -> Iterator[bool]:
    """Hold a lock on a folder, and say if it was given. Some file systems have none to give."""
    descriptor, held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, kind)
            held = True
        yield held
    finally:
        os.close(descriptor)


def _current(folder: Path, name: str) -> Path:
    incoming = folder / _INCOMING / name
    return incoming if incoming.is_file() else folder / name


def read_config(folder: PathLike) -> EngineConfig:
    """The checked config of an engine folder. No rank's file is read."""
    path = _current(Path(folder), CONFIG)
    with explained("read", Path(folder)):
        if not path.is_file():
            unfinished = any(Path(folder).glob(f"{_SAVING}*"))
            remedy = "its save lacks some ranks" if unfinished else "make one with Engine.save"
            raise EngineError(f"{folder} is not an engine folder, as it has no {CONFIG}; {remedy}")
        if (size := path.stat().st_size) > MOST_BYTES:
            raise EngineError(f"{path} has {size:,} bytes, and the limit is {MOST_BYTES:,}")
        return EngineConfig.decode(path.read_bytes(), str(path))


def read_rank(folder: Path, rank: int, record: RankRecord) -> bytes:
    """A rank's plan, if it is exactly the one that the config lists."""
    path = _current(folder, rank_file(rank))
    if not path.is_file():
        fault = "is missing"
    elif (size := path.stat().st_size) != record.size:
        fault = f"has {size:,} bytes and not {record.size:,}: it is cut short or of another build"
    elif hashlib.sha256(plan := path.read_bytes()).hexdigest() != record.sha256:
        fault = "does not match its checksum: it is damaged or of another build"
    else:
        return plan
    raise EngineError(f"{path} {fault}; copy the whole folder again, or build the engine again")


def write_file(path: Path, data: bytes) -> None:
    """Write through to the disk, so that a full one is noticed before anything is replaced."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A new folder to write into, which is removed at the end unless it was published."""
    if folder.is_file():
        raise EngineError(f"cannot save the engine in {folder}, which is a file; name a folder")
    stage = folder / f"{_SAVING}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with explained("save", folder):
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder, fcntl.LOCK_EX):
                _check_is_ours(folder)
                _remove_abandoned(folder)
                stage.mkdir()
                stack.enter_context(locked(stage))
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        yield stage


def publish(stage: Path, config: EngineConfig) -> None:
    """Make the rank files in `stage` the folder's engine."""
    folder = stage.parent
    write_file(stage / CONFIG, config.encode())
    _sync(stage)
    with locked(folder, fcntl.LOCK_EX):
        _move_in(folder)  # what an interrupted save left
        stage.rename(folder / _INCOMING)
        _sync(folder)
        _move_in(folder)
        wanted = set(map(rank_file, range(len(config.ranks))))
        for path in folder.iterdir():
            if _RANK_FILE.fullmatch(path.name) and path.name not in wanted:
                path.unlink()


def _move_in(folder: Path) -> None:
    incoming = folder / _INCOMING
    if incoming.is_dir() and not incoming.is_symlink():
        for path in list(incoming.iterdir()):
            path.replace(folder / path.name)
        _sync(folder)
        incoming.rmdir()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # not every file system syncs a folder
        os.fsync(descriptor)
    os.close(descriptor)


def _check_is_ours(folder: Path) -> None:
    config = _current(folder, CONFIG)
    if config.is_file():
        with config.open("rb") as file:
            if is_ours(file.read(MOST_BYTES)):
                return
    others = sorted(path.name for path in folder.iterdir() if not path.name.startswith(_SAVING))
    if others:
        raise EngineError(
            f"{folder} holds {', '.join(others[:3])} and no glulam engine, so nothing is saved "
            "over it; choose a new or an empty folder"
        )


def _remove_abandoned(folder: Path) -> None:
    """Free the space of saves that were killed. One that still runs holds its lock."""
    for stage in folder.glob(f"{_SAVING}*"):
        with suppress(OSError), locked(stage, fcntl.LOCK_EX | fcntl.LOCK_NB) as abandoned:
            if abandoned:
                shutil.rmtree(stage)
