"""Who takes part in which case of an MLP or of experts, and how each is made."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from glulam.backends.choice import tensorrt_runs
from glulam.bench.cases import FLOAT, Block, Case, Function, bits_of, make_block
from glulam.bench.experts import Experts, make_experts
from glulam.bench.peers import int4, mlp
from glulam.bench.peers.sglang_experts import sglang
from glulam.bench.peers.torch_experts import grouped_mm
from glulam.builder import build
from glulam.errors import installed
from glulam.quantization.schemes import SCHEMES
from glulam.runtime.engine import Engine
from glulam.runtime.storage.plan import load_program, serialize

OURS = ("triton", "tensorrt")
COMPILED = "torch.compile"
UNQUANTIZED = f"{COMPILED} in {FLOAT}"
"""It is shown where torch has no product in the scheme, and is the best peer only if alone."""


class Contender(NamedTuple):
    """`make` gives a function of x, and of the logits too for experts, with weights of its own."""

    make: Callable[[Any], Function]
    schemes: Collection[str]
    package: str = "torch"


def _engine(backend: str, block: Block) -> Engine:
    return build(block.layer, len(block.x), backend)


def _triton_kernels(block: Experts) -> Function:
    from glulam.bench.peers.openai_experts import triton_kernels

    return triton_kernels(block)


_ALL, _FP8, _INT4 = (FLOAT, *SCHEMES), "fp8_block", ["int4_weight_only"]
_PACKED = [scheme for scheme in SCHEMES if bits_of(scheme) == 4]
_OF_TORCH = [scheme for scheme in _ALL if scheme not in _PACKED]

_MLP = {
    "triton": Contender(partial(_engine, "triton"), _ALL),
    "tensorrt": Contender(partial(_engine, "tensorrt"), _ALL),
    "eager": Contender(mlp.in_torch, _OF_TORCH),
    COMPILED: Contender(partial(mlp.in_torch, compile=True), _OF_TORCH),
    UNQUANTIZED: Contender(partial(mlp.in_torch, compile=True), _PACKED),
    "Liger": Contender(mlp.liger, [FLOAT], "liger_kernel"),
    "DeepGEMM": Contender(mlp.deep_gemm, [_FP8], "deep_gemm"),
    "tinygemm": Contender(partial(int4.mlp, int4.tinygemm), _INT4),
    "MSLK": Contender(partial(int4.mlp, int4.mslk), _INT4, "mslk"),
    "Humming": Contender(partial(int4.mlp, int4.humming), _INT4, "humming"),
    "Marlin": Contender(partial(int4.mlp, int4.marlin), _INT4, "sglang"),
}
_SKEWED = {
    "triton": Contender(Experts.engine, _ALL),
    "eager": Contender(grouped_mm, [FLOAT]),
    COMPILED: Contender(partial(grouped_mm, compile=True), [FLOAT]),
    UNQUANTIZED: Contender(partial(grouped_mm, compile=True), SCHEMES),
}
_EXPERTS = _SKEWED | {
    "triton_kernels": Contender(_triton_kernels, [FLOAT], "triton_kernels"),
    "SGLang": Contender(sglang, [FLOAT, _FP8], "sglang"),
    "SGLang tuned": Contender(partial(sglang, tuned=True), [FLOAT, _FP8], "sglang"),
    "SGLang fused": Contender(partial(sglang, tuned=True, fused=True), [FLOAT], "sglang"),
}
"""In each table, those that wait for nvcc come last."""


def family_of(name: str) -> str:
    """The name by which a contender is skipped, together with its variants."""
    return name.split()[0]


FAMILIES = tuple(dict.fromkeys(map(family_of, _MLP | _EXPERTS)))
PACKAGES = tuple(dict.fromkeys(each.package for each in (_MLP | _EXPERTS).values()))


def contenders_in(case: Case, skip: Collection[str] = ()) -> dict[str, Contender]:
    table = _SKEWED if case.skewed else _EXPERTS if case.experts else _MLP
    wanted = (name for name in table if family_of(name) not in skip)
    return {name: table[name] for name in wanted if case.scheme in table[name].schemes}


def block_of(case: Case, device: torch.device) -> Block | Experts:
    return (make_experts if case.experts else make_block)(case, device)


def absence(name: str, block: Block | Experts) -> str | None:
    """Why a contender is missing from this machine, if it is."""
    if name == "tensorrt" and not tensorrt_runs({x.dtype for x in block.layer.parameters()}):
        return f"no TensorRT here runs {block.case.scheme}"
    package = contenders_in(block.case)[name].package
    return None if installed(package) else f"{package} is not installed"


def functions_of(name: str, block: Block | Experts, copies: int = 1) -> list[Function]:
    """A function of x for each copy of an MLP's weights, or for each routing of experts."""
    make = contenders_in(block.case)[name].make
    first: Any = make(block)
    if isinstance(block, Experts):
        return [partial(_routed, first, logits) for logits in block.routings]
    others = (_reloaded(first) if name == "tensorrt" else make(block) for _ in range(copies - 1))
    return [first, *others]


def _routed(function: Function, logits: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return function(x, logits[: len(x)])


def _reloaded(engine: Engine) -> Engine:
    """That is much quicker than another build."""
    program = engine._program
    copy = load_program(serialize(program), program.description)
    return Engine(copy, engine.mapping, signature=engine._signature)
