"""What a decoder's engine must know besides its graph, and how that lies in its folder."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from glulam import safe_folder
from glulam.errors import EngineError
from glulam.runtime.storage.checks import fields, integer, typed

TOKENIZER, VOCABULARIES = "tokenizer.json", ("vocab.json", "merges.txt", "tokenizer.model")
SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
TOKENIZER_FILES = TOKENIZER, *SETTINGS, *VOCABULARIES


@dataclass(frozen=True)
class Language:
    """`end_ids` end a text, and `model_type` is transformers' name for the family.

    A sequence that grows past `reread_after` tokens gets other rotary angles, so its cache must be
    made again; 0 is never. `checksums` are those of the `tokenizer_files`, by name.
    """

    end_ids: tuple[int, ...] = ()
    model_type: str = ""
    reread_after: int = 0
    checksums: dict[str, str] = field(default_factory=dict)
    tokenizer_files: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)

    def with_tokenizer(self, files: dict[str, bytes]) -> Self:
        kept = {name: files[name] for name in TOKENIZER_FILES if name in files}
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in kept.items()}
        return replace(self, checksums=checksums, tokenizer_files=kept)

    def encode(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer_files"}

    @classmethod
    def decode(cls, data: Any) -> Self:
        ends, kind, limit, checksums = fields(data, "end_ids model_type reread_after checksums")
        if typed(checksums, dict).keys() - set(TOKENIZER_FILES):
            raise ValueError("it lists a file that is no tokenizer's")
        return cls(tuple(map(integer, ends)), typed(kind, str), integer(limit), checksums)

    def write_tokenizer(self, folder: Path) -> None:
        for name, data in self.tokenizer_files.items():
            safe_folder.write_file(folder / name, [data])

    def read_tokenizer(self, folder: Path) -> Self:
        """With the folder's files, which must be those that were saved."""
        paths = {name: safe_folder.current(folder, name) for name in self.checksums}
        found = self.with_tokenizer({k: x.read_bytes() for k, x in paths.items() if x.is_file()})
        for name, _ in self.checksums.items() - found.checksums.items():
            raise EngineError(
                f"{paths[name]} is missing or was changed; copy the whole folder again. To use "
                "another tokenizer, pass it to LLM"
            )
        return found
