"""Replacing the files of a folder all at once, for engines and for checkpoints.

A save writes into a `.saving-*` folder inside it. Renaming that to `.incoming` is the one step
that replaces the content, since readers prefer the files there. They are then moved into place. So
wherever a save stops, the folder holds the old content or the new, whole.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from glulam.errors import GlulamError

PathLike: TypeAlias = str | os.PathLike[str]

CONFIG = "config.json"
SAVING, _INCOMING = ".saving-", ".incoming"

_locks: set[int] = set()


def _leave_locks_to_the_parent() -> None:
    """A forked child would otherwise hold them for as long as it lives."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)


@contextmanager
def explained(kind: type[GlulamError], what: str) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {what}: {error}") from error


@contextmanager
def locked(folder: Path, kind: int = fcntl.LOCK_SH) -> Iterator[bool]:
    """Hold a lock on a folder, and say if it was given. Some file systems have none to give."""
    descriptor, owner, held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), os.getpid(), False
    _locks.add(descriptor)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, kind)
            held = True
        yield held
    finally:
        if os.getpid() == owner:
            if held:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            _locks.remove(descriptor)
            os.close(descriptor)


def current(folder: Path, name: str) -> Path:
    """Where a reader, who holds the folder `locked`, finds a file."""
    incoming = folder / _INCOMING / name
    return incoming if incoming.is_file() else folder / name


def write_file(path: Path, pieces: Iterable[Any]) -> None:
    """Write through to the disk, so that a full one is noticed before anything is replaced."""
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staging(folder: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """A new folder to write into, which is removed at the end unless it was published.

    `check` may refuse to save over what the folder holds.
    """
    stage, owner = folder / f"{SAVING}{uuid.uuid4().hex}", os.getpid()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with locked(folder, fcntl.LOCK_EX):
            check(folder)
            _remove_abandoned(folder)
            stage.mkdir()
            stack.enter_context(locked(stage))
        try:
            yield stage
        finally:
            if os.getpid() == owner:
                shutil.rmtree(stage, ignore_errors=True)


def publish(
    stage: Path,
    config: bytes,
    is_stale: Callable[[str], bool],
    check: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Make the files in `stage`, and `config`, the folder's. Then remove those that are stale.

    `check` may still refuse. It sees the folder as it is replaced, with no other save in between.
    """
    folder = stage.parent
    write_file(stage / CONFIG, [config])
    _sync(stage)
    with locked(folder, fcntl.LOCK_EX):
        _move_in(folder)  # what an interrupted save left
        check(folder)
        stage.rename(folder / _INCOMING)
        _sync(folder)
        _move_in(folder)
        for path in folder.iterdir():
            if is_stale(path.name):
                path.unlink()


def ranks_from(count: int, suffix: str) -> Callable[[str], bool]:
    """Tells the names of the rank files that a save of `count` ranks leaves over."""

    def is_stale(name: str) -> bool:
        found = re.fullmatch(rf"rank(\d+)\.{suffix}", name)
        return bool(found and int(found[1]) >= count)

    return is_stale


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


def _remove_abandoned(folder: Path) -> None:
    """Free the space of saves that were killed. One that still runs holds its lock."""
    for stage in folder.glob(f"{SAVING}*"):
        with suppress(OSError), locked(stage, fcntl.LOCK_EX | fcntl.LOCK_NB) as abandoned:
            if abandoned:
                shutil.rmtree(stage)
