"""The plan of a torch or Triton engine: a marker, then a safetensors file that holds the graph."""

from __future__ import annotations

import json
from collections.abc import Sequence

import torch

from glulam.errors import EngineError, require
from glulam.graph.encoding import decode_graph, decode_port, encode_graph, encode_port
from glulam.graph.node import Graph
from glulam.graph.ports import Port

MARKER = b"GLULAM\x00\x01"
_GRAPH = "graph"


def write_plan(backend: str, graph: Graph, inputs: Sequence[Port]) -> bytes:
    data, tensors = encode_graph(graph)
    text = json.dumps({"backend": backend, "inputs": [encode_port(p) for p in inputs], **data})
    tensors[_GRAPH] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    body: bytes = require("safetensors.torch", "saving an engine").save(tensors)
    return MARKER + body


def read_plan(plan: bytes) -> tuple[str, Graph, list[Port]]:
    """The backend's name, the graph and its inputs."""
    load = require("safetensors.torch", "loading an engine").load
    try:
        tensors = load(plan[len(MARKER) :])
        data = json.loads(tensors[_GRAPH].numpy().tobytes())
        inputs = [decode_port(port) for port in data["inputs"]]
        return data["backend"], decode_graph(data, inputs, tensors), inputs
    except Exception as error:
        raise EngineError(f"the engine is damaged ({error!r}); build it again") from error
