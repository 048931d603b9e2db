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
from glulam.mapping import Mapping
from glulam.runtime.signature import Signature, fill
from glulam.runtime.storage import format1
from glulam.runtime.storage.checks import MALFORMED, MOST_BYTES, fields, integer, typed, within
from glulam.runtime.storage.format2 import read_port, read_state, write_port
from glulam.runtime.storage.language import Language

FORMAT, FORMAT_VERSION = "glulam-engine", 2

_RANK = "size sha256 backend inputs outputs state groups replayable tokenwise signature steps"
_MAPPING = "world_size gpus_per_node tp_size pp_size"
_FORMAT_ENTRY = re.compile(rb'"format"\s*:\s*"glulam-engine"')


def is_ours(text: bytes) -> bool:
    """Whether this is an engine's config, even one that is damaged or newer."""
    return _FORMAT_ENTRY.search(text) is not None


def digest(data: Any) -> str:
    """The SHA-256 of JSON data, whatever its layout in a file."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class RankRecord:
    """The size and checksum of one rank<N>.engine, the program in it, and how that is called."""

    size: int
    sha256: str
    description: Description
    signature: Signature

    def encode(self) -> dict[str, Any]:
        description, signature = self.description, dataclasses.asdict(self.signature)
        return {
            "size": self.size,
            "sha256": self.sha256,
            "backend": description.backend,
            "inputs": list(map(write_port, description.inputs)),
            "outputs": list(map(write_port, description.outputs)),
            "state": list(map(write_port, description.state)),
            "groups": description.groups,
            "replayable": description.replayable,
            "tokenwise": signature.pop("tokenwise"),
            "signature": signature,
            "steps": description.steps,
        }

    @classmethod
    def decode(cls, data: Any) -> Self:
        fields(data, _RANK)
        description = Description(
            typed(data["backend"], str),
            tuple(read_port(port, is_input=True) for port in data["inputs"]),
            tuple(map(read_port, data["outputs"])),
            tuple(tuple(map(integer, typed(group, list))) for group in data["groups"]),
            tuple(Step(*(typed(cell, str) for cell in step)) for step in data["steps"]),
            read_state(data["state"]),
            typed(data["replayable"], bool),
        )
        signature = _read_signature(data["signature"], typed(data["tokenwise"], bool), description)
        return cls(typed(data["size"], int), typed(data["sha256"], str), description, signature)


def _read_signature(data: Any, tokenwise: bool, description: Description) -> Signature:
    """A signature that holds every port, which is checked by filling it and binding the result."""
    arguments, positional, result = fields(data, "arguments positional result")
    signature = Signature(arguments, integer(positional, 0, len(arguments)), result, tokenwise)
    inputs, outputs = (
        {p.name: p for p in end} for end in (description.inputs, description.outputs)
    )
    if not inputs or signature.bind((), fill(["dict", arguments], inputs)) != inputs:
        raise ValueError("its arguments do not hold its inputs")
    if Signature({"result": result}, 1, None).bind([fill(result, outputs)], {}) != outputs:
        raise ValueError("its result does not hold its outputs")
    if tokenwise:
        (x,), (y,) = description.inputs, description.outputs
        if not (x.range(0).max[0] and len(x.shape) > 1 and y.shape[-1] >= 0 and result == y.name):
            raise ValueError("it takes no tokens")
    return signature


@dataclass(frozen=True)
class EngineConfig:
    """A checked config.json. `mapping` is rank 0's, and `ranks` has a record for every rank."""

    mapping: Mapping
    ranks: tuple[RankRecord, ...]
    tensorrt_version: str | None
    glulam_version: str = __version__
    language: Language | None = None

    @property
    def backend(self) -> str:
        return self.ranks[0].description.backend

    @property
    def build(self) -> str:
        """Tells this set of rank files from any other."""
        return digest([record.sha256 for record in self.ranks])

    def encode(self) -> bytes:
        data = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "glulam_version": self.glulam_version,
            "tensorrt_version": self.tensorrt_version,
            "backend": self.backend,
            "mapping": {name: getattr(self.mapping, name) for name in _MAPPING.split()},
            "ranks": [record.encode() for record in self.ranks],
        }
        data |= {"language": self.language.encode()} if self.language else {}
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
            if 1 <= typed(data["format_version"], int) <= FORMAT_VERSION:
                return cls._from_data(data)
        except MALFORMED as error:
            raise EngineError(
                f"{name} is damaged or was edited ({error!r:.200}); copy or build the engine again"
            ) from error
        raise EngineError(
            f"{name} is in format {data['format_version']}, from glulam "
            f"{data.get('glulam_version')!s:.40}, and glulam {__version__} reads formats 1 to "
            f"{FORMAT_VERSION}; upgrade glulam, or build the engine again"
        )

    @classmethod
    def _from_data(cls, data: Any) -> Self:
        if data.pop("checksum") != digest(data):
            raise ValueError("its checksum does not match")
        language = Language.decode(data.pop("language")) if "language" in data else None
        fields(data, "format format_version glulam_version tensorrt_version backend mapping ranks")
        fields(data["mapping"], _MAPPING)
        mapping = Mapping(rank=0, **data["mapping"])
        upgrade = format1.upgrade_rank if data["format_version"] == 1 else dict
        ranks = tuple(RankRecord.decode(upgrade(rank)) for rank in data["ranks"])
        if len(ranks) != mapping.world_size:
            raise ValueError(f"it lists {len(ranks)} of {mapping.world_size} ranks")
        if {record.description.backend for record in ranks} != {data["backend"]}:
            raise ValueError("its ranks differ in their backend")
        tensorrt = typed(data["tensorrt_version"], str) if data["backend"] == "tensorrt" else None
        library = typed(data["glulam_version"], str)
        return cls(mapping, ranks, tensorrt, library, language)
