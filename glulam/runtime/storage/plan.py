"""A program as a plan: TensorRT's own, or a header, the graph as JSON and the constants' bytes."""

from __future__ import annotations

import io
import json
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch

from glulam.backends.choice import interpreter_for
from glulam.backends.interpreter import Interpreter
from glulam.backends.program import Description, Program
from glulam.backends.tensorrt.program import TensorRTProgram
from glulam.dtypes import DTYPES, dtype_name
from glulam.errors import EngineError
from glulam.graph.node import Graph
from glulam.graph.ports import Port
from glulam.runtime.storage import format1, format2
from glulam.runtime.storage.checks import MALFORMED, MOST_BYTES, fields, typed, within

MARKER, VERSION = b"GLULAM\x00", 2

_HEADER = struct.Struct("<7sBII")
"""The marker, the version, the length of the JSON, and the CRC-32 of all that follows."""


def _memory(x: torch.Tensor) -> Any:
    """A tensor's bytes as a numpy array: its own, if it is contiguous and on the CPU."""
    return x.cpu().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8).numpy()


def pieces_of(program: Program) -> Iterator[Any]:
    """The plan, one weight at a time. One that could not be loaded again is refused first."""
    if not isinstance(program, Interpreter):
        yield typed(program, TensorRTProgram).plan
        return
    data, tensors = format2.write_graph(program.graph)
    data |= {
        "backend": program.backend,
        "inputs": list(map(format2.write_port, program.description.inputs)),
        "state": list(map(format2.write_port, program.description.state)),
        "tensors": [(dtype_name(x.dtype), x.shape) for x in tensors],
    }
    text = json.dumps(data, separators=(",", ":")).encode()
    within(len(text), MOST_BYTES, "bytes of graph")
    try:
        _specs((data := json.loads(text))["tensors"])
        _read_graph(data, iter(tensors))
    except MALFORMED as error:
        raise EngineError(f"the engine cannot be stored: {error}") from error
    checksum = zlib.crc32(text)
    for x in tensors:
        checksum = zlib.crc32(_memory(x), checksum)
    yield _HEADER.pack(MARKER, VERSION, len(text), checksum) + text
    yield from map(_memory, tensors)


def serialize(program: Program) -> bytes:
    return b"".join(pieces_of(program))


def load_program(plan: bytes | BinaryIO, description: Description | None = None) -> Program:
    """The program in a plan or its file. Given its description, TensorRT's loads with no GPU."""
    file = io.BytesIO(plan) if isinstance(plan, bytes) else plan
    file.seek(0)
    ours = file.read(len(MARKER)) == MARKER
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if not ours:
        return TensorRTProgram(file.read(), description)
    try:
        backend, graph, inputs = _read(file, size)
    except EngineError:
        raise
    except (*MALFORMED, struct.error) as error:
        raise EngineError(f"the engine is damaged ({error!r:.200}); build it again") from error
    if backend not in ("triton", "torch"):
        raise EngineError(f"the engine is for an unknown backend, {backend!r}; upgrade glulam")
    interpreter = interpreter_for(backend)
    return interpreter(interpreter.arrange(graph), inputs)


def _read(file: BinaryIO, size: int) -> tuple[str, Graph, list[Port]]:
    _, version, length, checksum = _HEADER.unpack(file.read(_HEADER.size))
    if not 1 <= version <= VERSION:
        raise EngineError(
            f"the engine is in format {version}, and this glulam reads formats 1 to {VERSION}; "
            "upgrade glulam, or build the engine again"
        )
    within(length, MOST_BYTES, "bytes of graph")
    found = zlib.crc32(text := file.read(length))
    data = json.loads(text)
    specs, held = _specs(data["tensors"]), size - file.tell()
    if (listed := sum(dtype.itemsize * math.prod(shape) for dtype, shape in specs)) != held:
        raise ValueError(f"it holds {held:,} bytes of weights, and lists {listed:,}")
    tensors = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in specs]
    for memory in map(_memory, tensors):
        file.readinto(memory)  # type: ignore[attr-defined]
        found = zlib.crc32(memory, found)
    if found != checksum:
        raise ValueError("its checksum does not match")
    return _read_graph(format1.upgrade_graph(data) if version == 1 else data, iter(tensors))


def _specs(table: Any) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    return [(DTYPES[dtype], format2.read_shape(shape)) for dtype, shape in table]


def _read_graph(data: Any, tensors: Iterator[torch.Tensor]) -> tuple[str, Graph, list[Port]]:
    backend, inputs, *_ = fields(data, "backend inputs state nodes outputs tensors")
    ports = [format2.read_port(port, is_input=True) for port in inputs]
    return typed(backend, str), format2.read_graph(data, ports, tensors), ports
