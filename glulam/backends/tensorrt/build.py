"""Building a translated network into a TensorRT plan."""

from __future__ import annotations

import functools
from typing import Any

import torch

from glulam import logger
from glulam.backends.program import Description, Step
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.program import TensorRTProgram, engine_name
from glulam.backends.tensorrt.translate import Translator
from glulam.errors import ArgumentError, GlulamError
from glulam.graph.network import Network
from glulam.graph.node import COLLECTIVES, Graph, Node
from glulam.graph.ports import Port, count_profiles, read_dim_range


def build_program(builder: Any, network: Network) -> TensorRTProgram:
    """Build `network`: its own TensorRT network if the user has seen that, or else a fresh one."""
    translator = network._translator
    if translator is None:
        translator = Translator(network, api.create_network(builder))
    else:
        translator.refresh()
    translator.catch_up()
    if not translator.network.num_outputs:
        raise ArgumentError("the network has no output; call mark_output on a tensor")
    graph = network._graph()
    float32 = any(n.op in ("linear", "matmul") and n.dtype == torch.float32 for n in graph.nodes)
    config = api.create_config(builder, float32=float32, collectives=bool(translator.groups))
    for index in range(count_profiles(network._ports)):
        profile = builder.create_optimization_profile()
        for port in network._ports:
            profile.set_shape(port.name, *port.range(index))
        config.add_optimization_profile(profile)
    translator.network.name = engine_name(translator.groups)
    plan = builder.build_serialized_network(translator.network, config)
    if plan is None:
        raise api.failure("build the engine")
    description = Description.of("tensorrt", graph, network._ports, _steps(graph))
    return TensorRTProgram(bytes(plan), description if network._translator is None else None)


def _steps(graph: Graph) -> list[Step]:
    shown = [n for n in graph.nodes if n.inputs and n not in graph.fixed]
    return [Step.of([node], _layers(node)) for node in shown if node.op not in ("scale", "part")]


def _layers(node: Node) -> str:
    """Which of TensorRT's layers stand for a node. TensorRT chooses and fuses the kernels."""
    if node.op in COLLECTIVES:
        return "TensorRT collective over NCCL"
    format = node.attrs.get("format") or node.attrs.get("x_format")
    composed = format is not None and format.rows == 1 and not format.exponent_scale
    if node.op == "quantize":
        if composed:
            return "TensorRT, composed: maximum, divide, Q"
        return "TensorRT dynamic Q" if format and format.exponent_scale else "TensorRT Q"
    if node.op == "linear" and node.attrs["weight_format"]:
        return "TensorRT, composed: DQ, matmul, scale" if composed else "TensorRT DQ, matmul"
    return "TensorRT matmul" if node.op == "linear" else "TensorRT"


@functools.cache
def runs_here() -> bool:
    """Whether this TensorRT loads an engine on this GPU, which only trying one can tell."""
    try:
        network = Network(lambda source: None)
        port = Port("x", torch.float16, (1,), read_dim_range((1,), None))
        network._add_output("y", network._add_input(port, ()))
        _ = build_program(api.create_builder(), network).engine
    except GlulamError as error:
        logger.warning("TensorRT is installed but does not run here: %s", error)
        return False
    return True
