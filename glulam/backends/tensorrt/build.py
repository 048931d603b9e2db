"""Building a translated network into a TensorRT plan."""

from __future__ import annotations

import functools
import re
import weakref
from dataclasses import replace
from typing import Any

import torch

from glulam import logger
from glulam.backends.program import Step, ports_of
from glulam.backends.tensorrt import api, progress, refit
from glulam.backends.tensorrt.options import Options
from glulam.backends.tensorrt.program import TensorRTProgram, describe, engine_name
from glulam.backends.tensorrt.translate import Translator
from glulam.dtypes import as_dtype
from glulam.errors import ArgumentError, EngineError, GlulamError
from glulam.graph.network import Network
from glulam.graph.node import Graph, Node
from glulam.graph.ports import Port, read_dim_range


def translator_into(network: Network, trt_network: Any) -> Translator:
    """A translator whose weights live as long as `trt_network`, which only points at them."""
    translator = Translator(network, trt_network)
    weakref.finalize(trt_network, lambda *kept: None, translator.weights, translator.add.weights)
    return translator


def translated(network: Network) -> Translator:
    """The whole network with its present weights: the one the user has seen, or a fresh one."""
    if network._translator is not None:
        network._translator.refresh()
        return network._tensorrt()
    translator = network._translate(network)
    translator.catch_up()
    return translator


def build_program(network: Network, options: Options) -> TensorRTProgram:
    translator = translated(network)
    trt_network = translator.network
    if not trt_network.num_outputs:
        raise ArgumentError("the network has no output; call mark_output on a tensor")
    graph = Graph({}, {str(index): node for index, node in enumerate(translator.tensors)})
    inputs = _inputs(translator)
    config = options.config_for(inputs)
    if any(
        n.op in ("linear", "matmul", "attention", "convolution") and n.dtype == torch.float32
        for n in graph.nodes
    ):
        api.warn_of_tf32()
    if translator.groups:
        api.allow_collectives(config)
    trt_network.name = engine_name(translator.groups)
    if options.refit or options.named or config.get_flag(api.library().BuilderFlag.REFIT):
        refit.prepare(translator)
    plan = (_build_refittable if options.refit else _build)(translator, config)
    if options.has_own_profiles:  # only the engine can tell their ranges
        return TensorRTProgram(plan)
    outputs = tuple(_port(trt_network.get_output(i)) for i in range(trt_network.num_outputs))
    if network._translator is None:  # our shapes may be more exact than TensorRT's
        exact = {port.name: port for port in ports_of(network._outputs)}
        outputs = tuple(exact.get(port.name, port) for port in outputs)
    return TensorRTProgram(plan, describe(inputs, outputs, translator.groups, _steps(graph)))


def _build(translator: Translator, config: Any) -> bytes:
    """The plan, which is built again with guards if it has a kernel that may be wrong."""
    plan = _serialized(translator.network, config)
    if not _fuses_with_product(plan, b"CastCast|Etc"):
        return plan
    del plan  # which holds the weights once more
    network, guard = translator.source, translator.add.guard_casts
    network._counted(guard) if network._translator else guard()
    if _fuses_with_product(plan := _serialized(translator.network, config), b"CastCast"):
        raise EngineError(
            "TensorRT-RTX fuses a product with two casts in a row, which it gets wrong; "
            'give the layers float32, or use backend="triton"'
        )
    return plan


def _serialized(trt_network: Any, config: Any) -> bytes:
    with progress.monitored(config):
        plan = trt_network.builder.build_serialized_network(trt_network, config)
    if plan is None:
        raise api.failure("build the engine")
    return bytes(plan)


def _fuses_with_product(plan: bytes, steps: bytes) -> bool:
    """Whether TensorRT-RTX has a kernel in which these steps follow a matmul or a convolution.

    Version 1.6 stores wrong values where those are two casts. A plan names each kernel after its
    steps, and a long name ends in "Etc". Guards cost fusion, so only such a network gets them.
    """
    return api.is_rtx() and bool(re.search(rb"__myl_\w*(Fc|Corr)\w*(%b)" % steps, plan))


def _build_refittable(translator: Translator, config: Any) -> bytes:
    """A plan for TensorRT's refitter where that can be had, and otherwise a plain one."""
    flag, obstacle = api.library().BuilderFlag.REFIT, api.refit_obstacle()
    if not obstacle:
        config.set_flag(flag)
        try:
            return _build(translator, config)
        except EngineError as error:
            obstacle = str(error)
    config.clear_flag(flag)
    plan = _build(translator, config)
    logger.warning(
        "TensorRT cannot make this engine refittable (%s), so refit_engine will build it again",
        obstacle,
    )
    return plan


def refit_plan(plan: bytes, network: Network, builder: Any) -> bytes:
    """`plan` with the weights of `network`: through TensorRT's refitter, or else built again."""
    translator, program = translated(network), TensorRTProgram(plan)
    refit.check_structure(plan, translator)
    if torch.cuda.is_available() and program.engine.refittable:
        return refit.refitted(program, translator)
    return build_program(network, Options(lambda: builder, named=True)).plan


def _port(tensor: Any) -> Port:
    return Port(tensor.name, as_dtype(tensor.dtype), tuple(tensor.shape))


def _inputs(translator: Translator) -> tuple[Port, ...]:
    """The TensorRT network's inputs, of which the user may have added or renamed some."""
    source, network = translator.source, translator.network
    renamed = {name: translator.tensor(node).name for name, node in source._inputs.items()}
    declared = {renamed.get(port.name, port.name): port for port in source._ports}
    ports = (_port(network.get_input(index)) for index in range(network.num_inputs))
    pairs = ((port, declared.get(port.name, port)) for port in ports)
    return tuple(
        replace(port, ranges=ours.ranges or read_dim_range(port.shape, None), axes=ours.axes)
        for port, ours in pairs
    )


def _steps(graph: Graph) -> list[Step]:
    shown = [n for n in graph.nodes if n.is_computed and n not in graph.fixed]
    return [
        Step.of([node], _layers(node))
        for node in shown
        if node.op not in ("scale", "part", "result")
    ]


def _layers(node: Node) -> str:
    """Which of TensorRT's layers stand for a node. TensorRT chooses and fuses the kernels."""
    if "group" in node.attrs:
        return "TensorRT collective over NCCL"
    format = node.attrs.get("format") or node.attrs.get("x_format")
    composed = format is not None and format.rows == 1
    if node.op == "quantize":
        return "TensorRT, composed: maximum, divide, Q" if composed else "TensorRT Q"
    if node.op == "linear" and node.attrs["weight_format"]:
        return "TensorRT, composed: DQ, matmul, scale" if composed else "TensorRT DQ, matmul"
    return "TensorRT matmul" if node.op == "linear" else "TensorRT"


def try_an_engine() -> None:
    """Raise unless this TensorRT loads an engine on this GPU, which only trying one can tell."""
    builder = api.create_builder()
    network = Network(lambda source: Translator(source, api.create_network(builder)))
    port = Port("x", torch.float16, (1,), read_dim_range((1,), None))
    network._add_output("y", network._add_input(port))
    _ = build_program(network, Options(lambda: builder)).engine


@functools.cache
def runs_here() -> bool:
    try:
        try_an_engine()
    except GlulamError as error:
        logger.warning("TensorRT is installed but does not run here: %s", error)
        return False
    return True
