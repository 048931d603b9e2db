"""A checkpoint's files, in a folder or on the Hugging Face hub, fetched one at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeAlias

from glulam.checkpoint.config import MOST_BYTES, Config, parse_json
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.safe_folder import CONFIG as CONFIG
from glulam.safe_folder import current, explained, locked

Location: TypeAlias = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PROBE_SECONDS = 10


class HubUnreachableError(CheckpointError):
    """A file is needed that is not in the local cache, and the hub does not answer."""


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
def reading(location: Location) -> Iterator[Files]:
    """A checkpoint's files, which no save replaces until the block ends."""
    with naming(location):
        files = Files(location)
        with locked(files.folder) if files.folder else nullcontext():
            yield files


class Files:
    """The files of one checkpoint. `offline` is why the hub does not answer, if it does not."""

    def __init__(self, location: Location) -> None:
        if not isinstance(location, str | os.PathLike):
            raise ArgumentError(
                f"a checkpoint is a hub id or a folder, not a {type(location).__name__}"
            )
        self.name = os.fspath(location)
        path = Path(location).expanduser()
        self.folder = path if path.is_dir() else None
        self.offline = ""
        if self.folder:
            return
        if path.exists():
            raise CheckpointError(f"this is a file; pass the folder that holds it and its {CONFIG}")
        if not isinstance(location, str) or not _HUB_ID.fullmatch(location):
            raise CheckpointError("there is no such folder")
        self._hub = require("huggingface_hub", f"fetching {self.name}", "'glulam[hf]'")
        self.offline = self._probe()

    def _probe(self) -> str:
        """Ask the hub once. Its own downloads retry for a long time before they give up."""
        try:
            url = self._hub.hf_hub_url(self.name, CONFIG)
            self._hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
        except self._hub.errors.HFValidationError as error:
            raise CheckpointError("there is no such folder, and it is not a hub id") from error
        except Exception as error:  # the HTTP library, and so its errors, vary with the version
            if _status(error) not in (401, 403, 404):
                return str(error) or type(error).__name__
        return ""

    def find(self, name: str) -> Path | None:
        """Where the file is on this machine, once fetched. None if the checkpoint has none."""
        if self.folder:
            return path if (path := current(self.folder, name)).is_file() else None
        if self.offline:
            cached = self._hub.try_to_load_from_cache(self.name, name)
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(self._hub.hf_hub_download(self.name, name))
        except Exception as error:
            status = _status(error) or _status(error.__cause__)
            if status == 404 and name != CONFIG:
                return None
            if status in (401, 403, 404):
                # A refusal that is not the hub's own comes from a proxy or a mirror.
                own = isinstance(error, self._hub.errors.RepositoryNotFoundError)
                raise (CheckpointError if own else HubUnreachableError)(
                    f"there is no such folder, and the hub answers {status} for {name}; check the "
                    "name, and for a gated or private model run `hf auth login`"
                ) from error
            raise HubUnreachableError(f"cannot fetch {name} ({error})") from error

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

    def config(self, name: str = CONFIG) -> Config:
        """The object in a JSON file."""
        path = self.path(name)
        if (size := path.stat().st_size) > MOST_BYTES:
            raise CheckpointError(f"{name} has {size:,} bytes, and the limit is {MOST_BYTES:,}")
        return parse_json(name, path.read_bytes())


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
