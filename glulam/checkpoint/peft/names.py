"""Where each module of the model that an adapter was trained on lies in one of ours."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from glulam.checkpoint.assemble import own_tensors
from glulam.checkpoint.decoders import DECODERS
from glulam.checkpoint.families import FAMILIES
from glulam.checkpoint.huggingface_experts import FUSED_NAMES
from glulam.models.decoder import DecoderModelForCausalLM

_HALVES = ("gate_proj", "up_proj"), ("w1", "w3")
_TOWER = re.compile(r"^((model|transformer|language_model)\.)+")
_BLOCK = re.compile(r"(?<=\d\.)(block_sparse_moe|feed_forward)(?=\.|$)")


class Target(NamedTuple):
    """`layer`, or one `expert` of it, or just so many `rows` of its weight from `first` on."""

    layer: Any
    rows: int | None = None
    first: int = 0
    expert: int | None = None
    transposed: bool = False
    """Whether the trained model stores the weight as [in, out]."""

    @property
    def experts(self) -> int:
        """How many it stands for at once."""
        is_stack = self.expert is None and hasattr(self.layer, "whole_shape")
        return getattr(self.layer, "num_experts", 0) if is_stack else 0

    @property
    def shape(self) -> tuple[int, int] | None:
        """Of the whole weight's rows, if it is a matrix that can take an adapter's factors."""
        if hasattr(self.layer, "whole_shape"):
            return self.rows or self.layer.whole_shape[0], self.layer.whole_shape[1]
        return tuple(self.layer.weight.shape) if hasattr(self.layer, "correction_bias") else None


class Targets:
    """A decoder's layers go by transformers' paths, and any other module's by their own."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._is_decoder = isinstance(model, DecoderModelForCausalLM)
        if self._is_decoder:
            self._targets = dict(_of_decoder(model))
        else:
            layers = model.named_modules(remove_duplicate=False)
            self._targets = {path: Target(x) for path, x in layers if own_tensors(x)}

    def get(self, path: str) -> Target | None:
        """The module at `path`, unless it holds several experts."""
        target = self._find(path)
        return None if target and target.experts else target

    def of_all_experts(self, path: str) -> dict[str, Target]:
        """The parameters of a module that holds all the experts, by path and in its order."""
        paths = (f"{path}.{name}" for name in FUSED_NAMES.values())
        return {x: target for x in paths if (target := self._find(x)) and target.experts}

    def _find(self, path: str) -> Target | None:
        if self._is_decoder:
            path = _BLOCK.sub("mlp", _TOWER.sub("", path))
        return self._targets.get(path)


def _of_decoder(model: Any) -> Iterator[tuple[str, Target]]:
    """A decoder of no known family has Llama's names."""
    kind = model.config.model_type if model.config.model_type in DECODERS else "llama"
    names, family, layers = DECODERS[kind].names, FAMILIES[kind], dict(model.named_modules())
    stack, transposed = "h" if family.block.startswith("h") else "layers", family.transposed
    yield "lm_head", Target(model.lm_head)
    for path, layer in layers.items():
        match = re.fullmatch(r"transformer\.(?:layers\.(\d+)\.)?(.*)", path)
        if not match:
            continue
        start, found = f"{stack}.{match[1]}." if match[1] else "", dict[str, Target]()
        theirs = names.get(match[2], "").split()
        if match[2] == "mlp" and hasattr(layer, "named_routers"):
            found = dict(_of_experts(layer, bool(family.experts and family.experts.transposed)))
        elif match[2] == "mlp" and family.transposed:
            linears = ((x, getattr(layer, ours)) for ours, x in family.linears.items())
            found = {f"mlp.{name}": Target(x, transposed=True) for name, x in linears}
        elif match[2] == "mlp":
            found = {f"mlp.{name}": x for name, x in _of_mlp(layer)}
        elif len(theirs) == 3 and hasattr(layer, "whole_shape"):
            queries = layer.division[1].channels
            keys = (layer.whole_shape[0] - queries) // 2
            parts = (queries, 0), (keys, queries), (keys, queries + keys)
            found = {name: Target(layer, *x) for name, x in zip(theirs, parts, strict=True)}
        elif len(theirs) == 1:
            is_linear = hasattr(layer, "in_features")
            found = {theirs[0]: Target(layer, transposed=transposed and is_linear)}
        yield from ((start + name, target) for name, target in found.items())


def _of_mlp(block: Any, expert: int | None = None) -> Iterator[tuple[str, Target]]:
    """Each name that the linears of an MLP, or of one expert, have in any family."""
    linears: list[Any] = [getattr(block, name, None) for name in ("fc", "gate", "proj")]
    fc, gate, proj = linears
    if not (hasattr(fc, "whole_shape") and hasattr(proj, "whole_shape")):
        return
    for name in ("down_proj", "w2", "output_linear"):
        yield name, Target(proj, expert=expert)
    layout, half = getattr(block, "gate_layout", None), proj.whole_shape[1]
    if gate is not None:
        halves = [Target(fc), Target(gate)]
    elif layout is None:
        yield "up_proj", Target(fc, expert=expert)
        return
    else:
        if layout.gate_first:
            yield from ((x, Target(fc, expert=expert)) for x in ("gate_up_proj", "input_linear"))
        if layout.interleave:
            return
        starts = (0, half) if layout.gate_first else (half, 0)
        halves = [Target(fc, half, first, expert) for first in starts]
    for names in _HALVES:
        yield from zip(names, halves, strict=True)


def _of_experts(block: Any, transposed: bool) -> Iterator[tuple[str, Target]]:
    for name in ("mlp.gate", "mlp.router", "mlp.router.layer"):
        yield name, Target(block.router)
    for ours, theirs in FUSED_NAMES.items():
        yield f"mlp.experts.{theirs}", Target(getattr(block, ours), transposed=transposed)
    for expert in range(block.num_experts):
        yield from ((f"mlp.experts.{expert}.{name}", x) for name, x in _of_mlp(block, expert))
    for home in ("mlp.shared_expert", "mlp.shared_experts", "shared_mlp"):
        yield from ((f"{home}.{k}", x) for k, x in _of_mlp(getattr(block, "shared_expert", None)))
    if gate := block.named_routers().get("shared_expert_gate"):
        yield "mlp.shared_expert_gate", Target(gate)
