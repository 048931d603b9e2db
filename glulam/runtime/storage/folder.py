"""The files of an engine folder: config.json, and one rank<N>.engine for each rank."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from glulam import safe_folder
from glulam.errors import EngineError
from glulam.runtime.storage.checks import MOST_BYTES
from glulam.runtime.storage.config import EngineConfig, RankRecord, is_ours
from glulam.safe_folder import CONFIG, SAVING, PathLike, current


def rank_file(rank: int) -> str:
    return f"rank{rank}.engine"


def explained(action: str, folder: PathLike) -> AbstractContextManager[None]:
    return safe_folder.explained(EngineError, f"{action} the engine in {folder}")


def is_engine(folder: Path) -> bool:
    """Whether this is an engine's folder, and not a checkpoint's, which has a config.json too."""
    config = current(folder, CONFIG)
    return any(folder.glob("rank*.engine")) or (config.is_file() and is_ours(config.read_bytes()))


def read_config(folder: PathLike) -> EngineConfig:
    """The checked config of an engine folder. No rank's file is read."""
    path = current(Path(folder), CONFIG)
    with explained("read", folder):
        if not path.is_file():
            unfinished = any(Path(folder).glob(f"{SAVING}*"))
            remedy = "its save lacks some ranks" if unfinished else "make one with Engine.save"
            raise EngineError(f"{folder} is not an engine folder, as it has no {CONFIG}; {remedy}")
        if (size := path.stat().st_size) > MOST_BYTES:
            raise EngineError(f"{path} has {size:,} bytes, and the limit is {MOST_BYTES:,}")
        return EngineConfig.decode(path.read_bytes(), str(path))


def tokenizer_in(folder: Path) -> set[str]:
    """The names of the tokenizer's files that were saved with the folder's engine, if any."""
    try:
        language = read_config(folder).language
    except EngineError:
        return set()
    return set(language.checksums if language else ())


@contextmanager
def open_rank(folder: Path, rank: int, record: RankRecord) -> Iterator[BinaryIO]:
    """A rank's file. Its check takes as long as reading it, so both run at once.

    TensorRT is given nothing before the check has ended.
    """
    path = current(folder, rank_file(rank))
    with ThreadPoolExecutor(1) as pool:
        check = pool.submit(check_rank, folder, rank, record)
        if record.description.backend == "tensorrt" or not path.is_file():
            check.result()
        try:
            with path.open("rb") as file:
                yield file
        finally:  # the check's error says more than one from reading a damaged file
            check.result()


def check_rank(folder: Path, rank: int, record: RankRecord) -> None:
    """Refuse a rank's file unless it is exactly the one that the config lists."""
    path = current(folder, rank_file(rank))
    if not path.is_file():
        fault = "is missing"
    elif (size := path.stat().st_size) != record.size:
        fault = f"has {size:,} bytes and not {record.size:,}: it is cut short or of another build"
    elif checksum(path) != record.sha256:
        fault = "does not match its checksum: it is damaged or of another build"
    else:
        return
    raise EngineError(f"{path} {fault}; copy the whole folder again, or build the engine again")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Where to write an engine that is to replace the folder's."""
    if folder.is_file():
        raise EngineError(f"cannot save the engine in {folder}, which is a file; name a folder")
    with ExitStack() as stack:
        with explained("save", folder):
            stage = stack.enter_context(safe_folder.staging(folder, _check_is_ours))
        yield stage


def _check_is_ours(folder: Path) -> None:
    config = current(folder, CONFIG)
    if config.is_file():
        with config.open("rb") as file:
            if is_ours(file.read(MOST_BYTES)):
                return
    others = sorted(path.name for path in folder.iterdir() if not path.name.startswith(SAVING))
    if others:
        raise EngineError(
            f"{folder} holds {', '.join(others[:3])} and no glulam engine, so nothing is saved "
            "over it; choose a new or an empty folder"
        )
