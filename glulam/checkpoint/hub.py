"""One revision of a model on the Hugging Face hub, or what the local cache has of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from glulam.errors import CheckpointError, require
from glulam.safe_folder import CONFIG

T = TypeVar("T")

ADAPTER_CONFIG = "adapter_config.json"

_PROBE_SECONDS = 10
_PAUSES = (0.5, 1, 2)
"""The seconds before each new try, when the hub is busy or at fault."""


class HubUnreachableError(CheckpointError):
    """A file is needed that is not in the local cache, and the hub does not answer."""


class Repository:
    """`offline` is why the hub does not answer, if it does not."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision, self._pinned = name, revision, False
        self._hub = require("huggingface_hub", f"fetching {name}", "'glulam[hf]'")
        self.offline = self._probe()

    def _probe(self) -> str:
        """Ask the hub briefly. Its own downloads retry for a long time before they give up."""
        try:
            url = self._hub.hf_hub_url(self._name, CONFIG, revision=self._revision)
            _retried(lambda: self._hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS))
        except self._hub.errors.HFValidationError as error:
            raise CheckpointError("there is no such folder, and it is not a hub id") from error
        except Exception as error:  # the HTTP library, and so its errors, vary with the version
            if _status(error) not in (401, 403, 404):
                return str(error) or type(error).__name__
        return ""

    def fetch(self, name: str) -> Path | None:
        """Where the file is in the cache. None if there is no such file."""
        where = {"repo_id": self._name, "filename": name, "revision": self._revision}
        if self.offline or self._pinned:  # the cache also knows which files a commit lacks
            cached = self._hub.try_to_load_from_cache(**where)
            if self.offline or cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(_retried(lambda: self._hub.hf_hub_download(**where)))
        except self._hub.errors.RevisionNotFoundError as error:
            raise CheckpointError(f"the hub has no revision {self._revision!r} of it") from error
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
        if name in (CONFIG, ADAPTER_CONFIG):  # the rest is of its commit, even if the branch moves
            self._revision, self._pinned = path.parent.name, True
        return path


def _retried(request: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            if _status(error) not in (429, *range(500, 600)):
                raise
        time.sleep(pause)
    return request()


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
