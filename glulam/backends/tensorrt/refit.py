"""Putting a network's weights into a TensorRT plan that was built from a network like it."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.program import TensorRTProgram
from glulam.backends.tensorrt.translate import Translator
from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.graph.node import Node, ancestors
from glulam.graph.shapes import unnamed
from glulam.quantization.formats import Format
from glulam.quantization.packed import Packed

_LEFT_OUT = ("value", "read", "trt_tensor", "wide")
_FIELDS = {
    Format: "Format dtype rows columns scale_dtype",
    Packed: "Packed columns scale_dtype zero_points ordered global_divides",
    Formula: "Formula arity steps results",
    GateLayout: "Packing gate_first interleave",
}


def structure_of(translator: Translator) -> str:
    """A digest of what a network computes, apart from its weights.

    Stored plans hold this digest, so the text that it is taken of is frozen, old names included.
    """
    # To match stored digests, a float32 sum of float16 shards is written as float16 with no cast.
    wide: set[Node] = set()
    for node in translator.tensors:
        if node.attrs.get("wide") or (node.op != "cast" and wide.intersection(node.operands)):
            wide.add(node)
    steps = []
    for node in translator.tensors:
        attributes = ", ".join(_attributes(node))
        text = f"({node.op!r}, {node.dtype}, {unnamed(node.shape)}, {{{attributes}}})"
        if node in wide:
            steps.append(re.sub(r"(?<!scale_dtype=)torch.float32", "torch.float16", text))
        elif not wide.intersection(node.operands):
            steps.append(text)
    return f"structure={zlib.crc32(' '.join(sorted(steps)).encode()):08x}"


def _attributes(node: Node) -> Iterator[str]:
    for name, value in node.attrs.items():
        if node.op == "view":
            value = unnamed([0 if length is None else length for length in value])
        if type(value) in _FIELDS:
            label, *fields = _FIELDS[type(value)].split()
            text = f"{label}({', '.join(f'{field}={getattr(value, field)}' for field in fields)})"
            yield f"{'packing' if name == 'layout' else name!r}: {text}"
        elif name not in _LEFT_OUT:
            yield f"{name!r}: {value!r}"


def named_weights(translator: Translator) -> dict[str, Any]:
    """Each `trt.Weights`, under its parameter's name if it has one, or else under its layer's.

    A parameter that the network holds in another form gets ":form", and a repeat "#n".
    """
    known = {id(parameter): name for name, parameter in translator.source.named_parameters}
    uses: Counter[str] = Counter()
    named = {}
    for (node, form), weight in translator.weights.items():
        sources = (id(step.attrs.get("value")) for step in ancestors([node]))
        name = next((known[key] for key in sources if key in known), node.path or "constant")
        name += f":{form}" if form else ""
        named[f"{name}#{uses[name]}" if uses[name] else name] = weight.trt_weights
        uses[name] += 1
    return named


def _numbers(translator: Translator) -> dict[str, Any]:
    """The formulas' constants, which TensorRT asks for where it has fused one with a weight."""
    floats = (data for data in translator.add.weights if data.is_floating_point())
    return {f"number#{n}": translator.add.trt_weights(data) for n, data in enumerate(floats)}


def prepare(translator: Translator) -> None:
    """Name a network's weights, and put its structure into the name of its engine."""
    translator.network.name += f" {structure_of(translator)}"
    for name, weights in (named_weights(translator) | _numbers(translator)).items():
        if not translator.network.set_weights_name(weights, name):
            raise api.failure(f"name the weight {name}")


def check_structure(plan: bytes, translator: Translator) -> None:
    """A plan holds its engine's name as plain text, so this needs no GPU."""
    found = re.search(rb"glulam[ a-z=\d,]* (structure=[\da-f]{8})", plan)
    if found is None:
        raise ArgumentError("the engine cannot be refitted; build it with use_refit=True")
    if found[1].decode() != structure_of(translator):
        raise ArgumentError(
            "the network differs from the engine's in more than its weights; build a new engine"
        )


def refitted(program: TensorRTProgram, translator: Translator) -> bytes:
    """The plan of `program`, once TensorRT's refitter has given it the network's weights."""
    engine = program.engine
    with torch.cuda.device(program.device()):
        refitter = api.library().Refitter(engine, api.trt_logger())
        for name, weights in named_weights(translator).items():
            if not refitter.set_named_weights(name, weights):
                remedy = "give both networks the same set_named_parameters"
                raise api.failure(f"refit {name}", remedy)
        numbers = _numbers(translator)
        for name in numbers.keys() & set(refitter.get_missing_weights()):
            refitter.set_named_weights(name, numbers[name])
        if not refitter.refit_cuda_engine():
            raise api.failure("refit the engine")
        return bytes(engine.serialize())
