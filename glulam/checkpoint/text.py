"""What a checkpoint says of text: its tokenizer's files, and the tokens that end a generation."""

from __future__ import annotations

from typing import Any

from glulam.checkpoint.config import Config
from glulam.checkpoint.files import Files
from glulam.errors import CheckpointError
from glulam.runtime.storage.language import SETTINGS, TOKENIZER, VOCABULARIES

_GENERATION = "generation_config.json"


def tokenizer_files(files: Files) -> dict[str, bytes]:
    """The files by name. An empty one counts as absent: a save leaves those while it removes."""

    def read(*names: str) -> dict[str, bytes]:
        return {name: data for name in names if files.find(name) and (data := files.read(name))}

    return (read(TOKENIZER) or read(*VOCABULARIES)) | read(*SETTINGS)


def generation_config(files: Files) -> Config:
    return files.config(_GENERATION) if files.find(_GENERATION) else {}


def end_tokens(*configs: Config) -> list[int]:
    """Those of the first config that has any."""
    found = (config.get("eos_token_id") for config in configs)
    given: Any = next((ids for ids in found if ids not in (None, [])), [])
    ids = list(given) if isinstance(given, list | tuple) else [given]
    if not all(type(x) in (int, float) and x % 1 == 0 for x in ids):
        raise CheckpointError(f"eos_token_id must be an id or a list of ids, not {given!r:.80}")
    return [int(x) for x in ids]
