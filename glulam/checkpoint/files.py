"""A checkpoint's files, in a folder or on the Hugging Face hub, fetched one at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeAlias

from glulam.checkpoint.config import MOST_BYTES, Config, parse_json
from glulam.checkpoint.hub import HubUnreachableError as HubUnreachableError
from glulam.checkpoint.hub import Repository
from glulam.errors import ArgumentError, CheckpointError
from glulam.safe_folder import CONFIG as CONFIG
from glulam.safe_folder import current, explained, locked

Location: TypeAlias = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@contextmanager
def naming(location: Location) -> Iterator[None]:
    """Put the checkpoint's name in front of every complaint about it.

    A complaint may quote the files, so whatever a terminal would not show as text is escaped.
    """
    try:
        with explained(CheckpointError, "read it"):
            yield
    except CheckpointError as error:
        error.args = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in error.args[0]),)
        error.layer = os.fspath(location)
        raise


@contextmanager
def reading(location: Location, revision: str | None = None) -> Iterator[Files]:
    """A checkpoint's files, which no save replaces until the block ends."""
    with naming(location):
        files = Files(location, revision=revision)
        with locked(files.folder) if files.folder else nullcontext():
            yield files


class Files:
    """The files of one checkpoint. `offline` is why the hub does not answer, if it does not."""

    def __init__(self, location: Location, *, revision: str | None = None) -> None:
        if not isinstance(location, str | os.PathLike):
            raise ArgumentError(
                f"a checkpoint is a hub id or a folder, not a {type(location).__name__}"
            )
        self.name = os.fspath(location)
        path = Path(location).expanduser()
        self.folder = path if path.is_dir() else None
        self.offline = ""
        if revision is not None and (self.folder or not isinstance(revision, str) or not revision):
            raise ArgumentError(
                f"revision={revision!r} must name a branch, a tag or a commit of a hub id; "
                "a folder has none"
            )
        if self.folder:
            return
        if path.exists():
            raise CheckpointError(f"this is a file; pass the folder that holds it and its {CONFIG}")
        if not isinstance(location, str) or not _HUB_ID.fullmatch(location):
            raise CheckpointError("there is no such folder")
        self._repository = Repository(self.name, revision)
        self.offline = self._repository.offline

    def find(self, name: str) -> Path | None:
        """Where the file is on this machine, once fetched. None if the checkpoint has none."""
        if self.folder:
            return path if (path := current(self.folder, name)).is_file() else None
        return self._repository.fetch(name)

    def missing(self, what: str, remedy: str = "") -> CheckpointError:
        """The error for a file that `find` did not find."""
        if self.offline:
            return HubUnreachableError(
                f"the hub cannot be reached ({self.offline}), and {what} is not in "
                "the local cache; connect to the network, or pass a folder"
            )
        return CheckpointError(f"{what} is missing{remedy and '; '}{remedy}")

    def path(self, name: str) -> Path:
        """Like `find`, for a file that must be there."""
        if path := self.find(name):
            return path
        raise self.missing(name)

    def read(self, name: str) -> bytes:
        """A file that is small enough to be read whole."""
        path = self.path(name)
        if (size := path.stat().st_size) > MOST_BYTES:
            raise CheckpointError(f"{name} has {size:,} bytes, and the limit is {MOST_BYTES:,}")
        return path.read_bytes()

    def config(self, name: str = CONFIG, nulls: bool = False) -> Config:
        """The object in a JSON file."""
        return parse_json(name, self.read(name), nulls)
