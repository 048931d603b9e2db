"""The plan of a torch or Triton engine: a header, the graph as JSON, then the constants' bytes."""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from glulam.dtypes import DTYPES, dtype_name
from glulam.errors import EngineError
from glulam.graph import encoding
from glulam.graph.node import Graph
from glulam.graph.ports import Port

MARKER, VERSION = b"GLULAM\x00", 1
MOST_GRAPH_BYTES = 16 << 20

_HEADER = struct.Struct("<7sBII")
"""The marker, the version, the length of the JSON, and the CRC-32 of all that follows."""


def _memory(x: torch.Tensor) -> Any:
    """A contiguous CPU tensor's own bytes, as a numpy array."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8).numpy()


def write_plan(backend: str, graph: Graph, inputs: Sequence[Port]) -> bytes:
    data, tensors = encoding.encode_graph(graph)
    data |= {
        "backend": backend,
        "inputs": [encoding.encode_port(port) for port in inputs],
        "tensors": [(dtype_name(x.dtype), x.shape) for x in tensors],
    }
    text = json.dumps(data, separators=(",", ":")).encode()
    encoding.within(len(text), MOST_GRAPH_BYTES, "bytes of graph")
    parts, checksum = [text, *(_memory(x.cpu().contiguous()) for x in tensors)], 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([_HEADER.pack(MARKER, VERSION, len(text), checksum), *parts])


def read_plan(plan: bytes) -> tuple[str, Graph, list[Port]]:
    """The backend's name, the graph and its inputs."""
    try:
        _, version, length, checksum = _HEADER.unpack_from(plan)
        if version != VERSION:
            raise EngineError(
                f"the engine is in format {version}, and this glulam reads format {VERSION}; "
                "upgrade glulam, or build the engine again"
            )
        encoding.within(length, MOST_GRAPH_BYTES, "bytes of graph")
        body = memoryview(plan)[_HEADER.size :]
        if zlib.crc32(body) != checksum:
            raise ValueError("its checksum does not match")
        data = json.loads(bytes(body[:length]))
        inputs = [encoding.decode_port(port, is_input=True) for port in data["inputs"]]
        graph = encoding.decode_graph(data, inputs, _tensors(data["tensors"], body[length:]))
        return encoding.typed(data["backend"], str), graph, inputs
    except EngineError:
        raise
    except (*encoding.MALFORMED, struct.error) as error:
        raise EngineError(f"the engine is damaged ({error!r:.200}); build it again") from error


def _tensors(table: Any, memory: memoryview) -> Iterator[torch.Tensor]:
    """Copies of the constants, none of which is made before all the sizes have added up."""
    specs = [(DTYPES[dtype], encoding.decode_shape(shape)) for dtype, shape in table]
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in specs]
    if sum(sizes) != len(memory):
        raise ValueError(f"it holds {len(memory):,} bytes of weights, and lists {sum(sizes):,}")
    for (dtype, shape), size in zip(specs, sizes, strict=True):
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        _memory(tensor)[:] = np.frombuffer(memory[:size], np.uint8)
        memory = memory[size:]
        yield tensor
