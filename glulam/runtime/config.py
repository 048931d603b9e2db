"""An engine folder's config.json: what it holds, and the checks that it must pass."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Self

from glulam._version import __version__
from glulam.backends.program import Description, Step
from glulam.errors import EngineError
from glulam.graph.encoding import MALFORMED, decode_group, decode_port, encode_port, typed, within
from glulam.mapping import Mapping

FORMAT, FORMAT_VERSION = "glulam-engine", 1
MOST_BYTES = 16 << 20
"""The largest config.json that is read."""

_SIGNATURE = re.compile(rb'"format"\s*:\s*"glulam-engine"')


def is_ours(text: bytes) -> bool:
    """Whether this is an engine's config, even one that is damaged or newer."""
    return _SIGNATURE.search(text) is not None


def digest(data: Any) -> str:
    """The SHA-256 of JSON data, whatever its layout in a file."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def encode_description(description: Description) -> dict[str, Any]:
    return {
        "backend": description.backend,
        "inputs": [encode_port(port) for port in description.inputs],
        "outputs": [encode_port(port) for port in description.outputs],
        "groups": description.groups,
        "tokenwise": description.tokenwise,
        "steps": description.steps,
    }


def _decode_description(data: Any) -> Description:
    (input,), (output,) = data["inputs"], data["outputs"]
    if not input["ranges"][0]["max"][0]:
        raise ValueError("it takes no tokens")
    return Description(
        typed(data["backend"], str),
        (decode_port(input, is_input=True),),
        (decode_port(output, is_input=False),),
        tuple(map(decode_group, data["groups"])),
        typed(data["tokenwise"], bool),
        tuple(Step(*(typed(cell, str) for cell in step)) for step in data["steps"]),
    )


@dataclass(frozen=True)
class RankRecord:
    """The size and checksum of one rank<N>.engine, and the program in it."""

    size: int
    sha256: str
    description: Description

    def encode(self) -> dict[str, Any]:
        return {"size": self.size, "sha256": self.sha256, **encode_description(self.description)}

    @classmethod
    def decode(cls, data: Any) -> Self:
        return cls(typed(data["size"], int), typed(data["sha256"], str), _decode_description(data))


@dataclass(frozen=True)
class EngineConfig:
    """A checked config.json. `mapping` is rank 0's, and `ranks` has a record for every rank."""

    mapping: Mapping
    ranks: tuple[RankRecord, ...]
    tensorrt_version: str | None
    glulam_version: str = __version__
    format_version: int = FORMAT_VERSION

    @property
    def backend(self) -> str:
        return self.ranks[0].description.backend

    @property
    def build(self) -> str:
        """Tells this set of rank files from any other."""
        return digest([record.sha256 for record in self.ranks])

    def encode(self) -> bytes:
        mapping = dataclasses.asdict(self.mapping)
        del mapping["rank"]
        data = {
            "format": FORMAT,
            "format_version": self.format_version,
            "glulam_version": self.glulam_version,
            "tensorrt_version": self.tensorrt_version,
            "backend": self.backend,
            "mapping": mapping,
            "ranks": [record.encode() for record in self.ranks],
        }
        text = json.dumps(data | {"checksum": digest(data)}, indent=1)
        flat = re.sub(r"\[\n[^][{}]*\n *\]", lambda m: re.sub(r"\n *", " ", m[0]), text)
        within(len(flat) + 1, MOST_BYTES, "bytes of config")
        return f"{flat}\n".encode()

    @classmethod
    def decode(cls, text: bytes, name: str) -> Self:
        """The config in `text`, which came from the file `name`."""
        if not is_ours(text):
            raise EngineError(f"{name} is not a glulam engine's config; make one with Engine.save")
        try:
            data = json.loads(text)
            if typed(data["format_version"], int) == FORMAT_VERSION:
                return cls._from_data(data)
        except MALFORMED as error:
            raise EngineError(
                f"{name} is damaged or was edited ({error!r:.200}); copy or build the engine again"
            ) from error
        raise EngineError(
            f"{name} is in format {data['format_version']}, from glulam "
            f"{data.get('glulam_version')!s:.40}, and glulam {__version__} reads format "
            f"{FORMAT_VERSION}; upgrade glulam, or build the engine again"
        )

    @classmethod
    def _from_data(cls, data: Any) -> Self:
        if data.pop("checksum") != digest(data):
            raise ValueError("its checksum does not match")
        mapping = Mapping(rank=0, **data["mapping"])
        ranks = tuple(map(RankRecord.decode, data["ranks"]))
        if len(ranks) != mapping.world_size:
            raise ValueError(f"it lists {len(ranks)} of {mapping.world_size} ranks")
        if {record.description.backend for record in ranks} != {data["backend"]}:
            raise ValueError("its ranks differ in their backend")
        tensorrt = typed(data["tensorrt_version"], str) if data["backend"] == "tensorrt" else None
        library = typed(data["glulam_version"], str)
        return cls(mapping, ranks, tensorrt, library, data["format_version"])
