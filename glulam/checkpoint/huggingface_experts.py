"""A block of experts in a Hugging Face checkpoint, under any of the names that it may have."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from glulam.checkpoint.assemble import claim, fill_from_whole, holders, refuse_unclaimed
from glulam.checkpoint.config import Config, describing, size_in
from glulam.checkpoint.families import Family
from glulam.checkpoint.linears import Linears, float_dtype, stack, stacked_scheme
from glulam.checkpoint.quantized import Quantization
from glulam.checkpoint.tensors import Stored
from glulam.dtypes import FLOATS
from glulam.errors import CheckpointError
from glulam.layers.channels import realign
from glulam.layers.experts import ExpertLinear, by_expert
from glulam.layers.moe import MOE, Router
from glulam.mapping import Mapping
from glulam.quantization.schemes import Scheme

_SPELLINGS = {
    "fc": ("gate_proj up_proj", "w1 w3", "gate_up_proj", "input_linear"),
    "proj": ("down_proj", "w2", "output_linear"),
    "router": ("gate", "router", "router.layer"),
    "shared_expert_gate": ("shared_expert_gate",),
}
"""The names of our layers in checkpoints. Where there are two, the activated half is first."""

CORRECTION = "e_score_correction_bias"
FUSED_NAMES = {"fc": "gate_up_proj", "proj": "down_proj"}
"""The parameters in which transformers holds all the experts, in its order."""

_FUSED = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(?:_(\w+))?")
_LEAVES = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


class Claimed(NamedTuple):
    """A whole layer's tensors, still unread, and what the checkpoint calls them, by parameter."""

    tensors: dict[str, Any]
    names: dict[str, str]


def has_experts(block: str, names: Iterable[str]) -> bool:
    starts = f"{block}.experts.", f"{block}.input_linear."
    return any(name.startswith(starts) for name in names)


def shared_mlp_of(block: str) -> str:
    """The path of Granite's shared expert, which lies outside its block."""
    return f"{block.rpartition('.')[0]}.shared_mlp"


def names_in(block: str, names: Iterable[str]) -> list[str]:
    starts = f"{block}.", f"{shared_mlp_of(block)}."
    return [name for name in names if name.startswith(starts)]


def read_experts(
    linears: Linears,
    family: Family,
    config: Config,
    block: str,
    dtype: torch.dtype | None,
    mapping: Mapping | None,
) -> MOE:
    """A rank's part of the block. No weight of another rank's experts is read."""
    stored = {name: linears.tensors[name] for name in names_in(block, linears.tensors)}
    with describing("block of experts"):
        if not (hidden_size := size_in(config, family.hidden_key)):
            raise CheckpointError(f"config.json has no {family.hidden_key}")
        moe = family.block_config(config, hidden_size, dtype or float_dtype(stored, config)).empty()
    claimed = ExpertTensors(block, stored, linears.quantization, family).claim(moe)
    realign(moe)
    if mapping:
        moe.divide_(mapping)
    for path, layer in holders(moe).items():
        fill_from_whole(layer, *claimed[path], mapping.tp_rank if mapping else 0)
    return moe


class ExpertTensors:
    """The tensors of the block at the path `block`, by their layer. It is used once."""

    def __init__(
        self, block: str, stored: dict[str, Stored], quantization: Quantization, family: Family
    ) -> None:
        self._block, self._quantization = block, quantization
        self._transposed = bool(family.experts and family.experts.transposed)
        self._layers: dict[str, dict[str, Stored]] = {}
        for name, tensor in stored.items():
            if match := _FUSED.fullmatch(name):
                name = f"{match[1]}.{_LEAVES.get(match[2], match[2])}"
            self._layers.setdefault(name.rpartition(".")[0], {})[name] = tensor

    def __contains__(self, path: str) -> bool:
        """Whether the layer at `path` has a weight."""
        leaves = ".weight", "_packed", ".qweight", ".blocks"
        return any(name.endswith(leaves) for name in self._layers.get(path, ()))

    def paths(self, ours: str) -> list[str]:
        """The checkpoint's paths for one of our layers; of the first expert, if they are apart."""
        block, (owner, _, leaf) = self._block, ours.rpartition(".")
        homes = [f"{block}.experts.0", f"{block}.experts", block]
        if owner:
            homes = [f"{block}.shared_expert", f"{block}.shared_experts", shared_mlp_of(block)]
        elif leaf not in ("fc", "proj"):
            homes = [block]
        spellings = itertools.product(homes, _SPELLINGS[leaf])
        each = [[f"{home}.{name}" for name in names.split()] for home, names in spellings]
        return next((paths for paths in each if any(path in self for path in paths)), each[0])

    def claim(self, moe: MOE) -> dict[str, Claimed]:
        """The tensors of each layer of a whole, empty `moe`, whose linears take their schemes."""
        claimed = {}
        for ours, layer in holders(moe).items():
            paths = self.paths(ours)
            if ours in moe.named_routers():
                claimed[ours] = self._router(layer, paths[0])
                continue
            names = Linears(self._layers.get(paths[0], {}), self._quantization).names(paths[0])
            if ours in FUSED_NAMES:
                tensors, scheme = self._experts(layer, paths, FUSED_NAMES[ours])
            else:
                tensors, scheme = stack(*self._parts(layer, paths, self._take(paths)))
            with torch.device("meta"):
                layer.allocate_(scheme)
            claimed[ours] = Claimed(tensors, {k: _of(x, "*") for k, x in names.items()})
        self._refuse(self._take(list(self._layers)))
        return claimed

    def _take(self, paths: Sequence[str]) -> dict[str, Stored]:
        return {name: x for path in paths for name, x in self._layers.pop(path, {}).items()}

    def _refuse(self, unclaimed: dict[str, Stored]) -> None:
        """Refuse these, except empty ones: transformers saves those for a missing shared expert."""
        refuse_unclaimed([x.name for x in unclaimed.values() if all(x.shape)], self._block)

    def _linears(self, stored: dict[str, Stored], paths: Sequence[str]) -> Linears:
        """These tensors as linears. Floats with no scale are unquantized, whatever the config says.

        Quantizers skip routers and fused experts without listing them as ignored.
        """
        linears = Linears(stored, self._quantization)
        floats = all(x.dtype in FLOATS for x in stored.values())
        if floats and not any(map(linears.has_scale, paths)):
            return Linears(stored, Quantization())
        return linears

    def _router(self, router: Router, path: str) -> Claimed:
        homes = [path, self._block] if router.correction_bias is not None else [path]
        linears, unclaimed = self._linears(self._take(homes), [path]), dict[str, Stored]()
        unclaimed |= linears.tensors
        if scheme := linears.find(path, False, unclaimed):
            raise CheckpointError(f"{path} is in {scheme.name}, and a router must be in floats")
        corrections = [f"{home}.{CORRECTION}" for home in homes]
        correction = next(filter(unclaimed.__contains__, corrections), corrections[0])
        names = linears.names(path) | {"correction_bias": correction}
        tensors = claim(router, names, unclaimed)
        self._refuse(unclaimed)
        return Claimed(tensors, names)

    def _parts(
        self, layer: Any, paths: Sequence[str], stored: dict[str, Stored], transposed: bool = False
    ) -> tuple[list[dict[str, Stored]], Scheme | None]:
        rows, unclaimed = [layer.whole_shape[0] // len(paths)] * len(paths), dict[str, Stored]()
        found = self._linears(stored, paths).claim(paths, rows, layer, transposed, unclaimed)
        self._refuse(unclaimed)
        return found

    def _experts(
        self, layer: ExpertLinear, paths: list[str], fused_name: str
    ) -> tuple[dict[str, Any], Scheme | None]:
        """One linear of all the experts: its tensors, read an expert at a time, and its scheme.

        Other ranks' experts are checked too, so that all the ranks agree on a refusal.
        Where transformers saves quantized weights under their old names, the scales stay fused.
        """
        numbers, is_apart = range(layer.num_experts), _of(paths[0], "*") != paths[0]
        fused = self._take([f"{self._block}.experts.{fused_name}", *paths * (not is_apart)])
        experts = []
        for expert in numbers:
            own = [_of(path, expert) for path in paths]
            stored = self._take(own)
            for name, tensor in fused.items():
                parts = _parts_of(tensor, expert, len(numbers), len(own))
                for path, part in zip(own, parts, strict=True):
                    if stored.setdefault(f"{path}.{name.rpartition('.')[2]}", part) is not part:
                        self._refuse({name: tensor})
            experts.append(self._parts(layer, own, stored, self._transposed and not is_apart))
        kinds = [(scheme, scheme and parts[0]["weight"].dtype) for parts, scheme in experts]
        for expert in numbers:
            if kinds[expert] != kinds[0]:
                raise CheckpointError(
                    f"the experts of {self._block} need one scheme, but {_of(paths[0], expert)} is "
                    "not stored as the first is"
                )

        def read(expert: int) -> dict[str, Any]:
            tensors, _ = stack(*experts[expert], merging=False)
            if getattr(tensors["weight"], "transposed", False):  # a row lies all over the file
                return tensors | {"weight": tensors["weight"][:]}
            return tensors

        return by_expert(read, experts[0][0][0]), stacked_scheme(*experts[0])


def _of(name: str, expert: int | str) -> str:
    """A name of the first expert's, as that of another."""
    return name.replace(".experts.0.", f".experts.{expert}.")


def _parts_of(fused: Stored, expert: int, experts: int, count: int) -> list[Stored]:
    """An expert's part of a tensor, for each of `count` linears. A single row serves them all."""
    if math.prod(fused.shape) == 1:
        return [replace(fused, shape=(1,))] * count
    if fused.shape[0] != experts:
        raise CheckpointError(
            f"{fused.name} has the shape {list(fused.shape)}, but the config has {experts} experts"
        )
    own = fused[expert]
    if count == 1 or not own.shape or own.shape[0] % count:
        return [own] * count
    halves = replace(own, shape=(count, own.shape[0] // count, *own.shape[1:]))
    return [halves[index] for index in range(count)]
