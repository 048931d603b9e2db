"""The MLPs of a TensorRT-LLM checkpoint, read at any TP size."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from glulam.checkpoint.assemble import fill, holders, is_divisible
from glulam.checkpoint.config import MOST_LAYERS, Config, describing, flag_in, section, size_in
from glulam.checkpoint.families import refuse_strangers
from glulam.checkpoint.files import Files
from glulam.checkpoint.ranks import (
    MLPS,
    MODEL,
    RankFiles,
    fill_from_ranks,
    is_our_model,
    names_of,
    quantization_in,
)
from glulam.checkpoint.tensors import Stored
from glulam.dtypes import as_float_dtype
from glulam.errors import CheckpointError
from glulam.functional.registry import ACT2FN, is_gated_activation
from glulam.layers.mlp import MLPConfig
from glulam.layers.moe import Block, BlockConfig, MoeConfig
from glulam.mapping import Mapping

OPTIONS = "mlp_options"
"""Our own key in the config, for the keywords of an MLP that are in `_OPTION_KEYS`."""

EXPERTS = "experts"
"""Another of ours, for the settings in which the blocks of experts differ from the MLPs."""

_OPTION_KEYS = ("act_params", "glu_interleave_size", "layout")
_GATED_FAMILIES = ("Llama", "Mistral", "Qwen", "Gemma", "GatedMLP")


def block_of(layer: int) -> str:
    return f"transformer.layers.{layer}.mlp"


class TensorRTLLMCheckpoint:
    """A checkpoint with `layers` MLPs, each divided among the ranks of one pipeline stage."""

    def __init__(self, files: Files, config: Config) -> None:
        self._ranks = RankFiles(files, config)
        self.tp_size, self.is_ours = self._ranks.tp_size, self._ranks.is_ours
        if is_our_model(config):
            if MLPS not in config["producer"]:
                raise CheckpointError(
                    f"it holds a {config['producer'][MODEL]}, whose layers do not all have one "
                    "kind of plain MLP; load it with that class's from_checkpoint"
                )
            config = section(config["producer"], MLPS)
        self._config = config
        for key in ("hidden_size", "hidden_act", "dtype", "num_hidden_layers"):
            if key not in config:
                raise CheckpointError(f"config.json has no {key}")
        if not isinstance(act := config["hidden_act"], str) or act not in ACT2FN:
            raise CheckpointError(
                f"hidden_act is {act!r:.80}, which glulam does not implement; "
                f"it has {', '.join(sorted(ACT2FN))}"
            )
        self.layers = size_in(config, "num_hidden_layers", MOST_LAYERS) or 0
        self._quantization = quantization_in(config, self.is_ours)
        self._mapping = self._ranks.mapping()

    def read(self, layer: int, dtype: torch.dtype | None, mapping: Mapping | None) -> Block:
        own, saved = mapping or Mapping(), self._mapping
        is_alike = (own.tp_size, own.moe_ep_size) == (saved.tp_size, saved.moe_ep_size)
        ranks = [own.tp_rank] if is_alike else range(self.tp_size)
        block, described, pieces = self.claim_layer(layer, ranks, dtype)
        mlp, sources = described.empty(mapping), holders(described.empty(saved))
        for name, part in holders(mlp).items():
            path, held = f"{block}.{name}", dict(zip(ranks, pieces[name], strict=True))
            if is_divisible(part):
                fill_from_ranks(path, part, sources[name], held.__getitem__, own.tp_rank)
            else:
                fill(part, pieces[name][0], names_of(path, part))
        return mlp

    def claim_layer(
        self, layer: int, ranks: Sequence[int], dtype: torch.dtype | None
    ) -> tuple[str, MLPConfig, dict[str, list[dict[str, Stored]]]]:
        """A layer's block, its config, and each part's tensors on these ranks, still unread."""
        block, files = self._locate(layer, ranks)
        is_sparse = EXPERTS in self._config and f"{block}.router.weight" in files[0]
        describe = self._block_config if is_sparse else self._mlp_config
        described, pieces = describe(block, files[0], dtype), {}
        for name, part in holders(described.empty(self._mapping)).items():
            pieces[name] = [self._ranks.claim(f"{block}.{name}", part, x) for x in files]
        refuse_strangers(block, {name for unclaimed in files for name in unclaimed})
        return block, described, pieces

    def _locate(self, layer: int, ranks: Sequence[int]) -> tuple[str, list[dict[str, Stored]]]:
        """A layer's block, numbered from the start of its stage, and these ranks' tensors of it."""
        for stage in range(self._ranks.pp_size):
            if layer in (held := self._ranks.layers_of(stage, self.layers)):
                break
        block = block_of(held.index(layer))
        headers = [self._ranks.header(stage, rank) for rank in ranks]
        return block, [{n: x for n, x in h.items() if n.startswith(f"{block}.")} for h in headers]

    def _mlp_config(
        self, block: str, stored: dict[str, Stored], dtype: torch.dtype | None
    ) -> MLPConfig:
        config = self._config
        known = tuple(f"{block}.{name}." for name in ("fc", "gate", "proj"))
        refuse_strangers(block, [name for name in stored if not name.startswith(known)])
        if any("expert" in key and size for key, size in section(config, "moe").items()):
            raise CheckpointError(f"{block} is a mixture of experts, says the config's moe")
        schemes = {}
        for name in ("fc", "gate", "proj"):
            leaves = {n.rpartition(".")[2] for n in stored if n.startswith(f"{block}.{name}.")}
            if leaves or name != "gate" or self._needs_gate():
                has_scale = bool(leaves - {"weight", "bias"})
                schemes[name] = self._quantization.scheme(f"{block}.{name}", "Linear", has_scale)
        if (scheme := schemes["proj"]) and f"{block}.proj" in self._ranks.smoothed(stored):
            schemes["proj"] = scheme.varied(smoother=True)
        options = _options(config)
        hidden_size = size_in(config, "hidden_size") or 0
        ffn_hidden_size = size_in(config, "intermediate_size") or 4 * hidden_size
        bias = flag_in(config, "mlp_bias") or any(name.endswith(".bias") for name in stored)
        with describing("MLP"):
            dtype = dtype or as_float_dtype(config["dtype"])
            act = config["hidden_act"]
            described = MLPConfig(hidden_size, ffn_hidden_size, act, bias, dtype, schemes, options)
            described.empty()
        return described

    def _block_config(
        self, block: str, stored: dict[str, Stored], dtype: torch.dtype | None
    ) -> BlockConfig:
        config = self._config | section(self._config, EXPERTS)
        schemes = {}
        for name in ("fc", "proj", "shared_expert.fc", "shared_expert.proj"):
            path = f"{block}.{name}"
            has_scale = any(x.startswith(f"{path}.") and "scal" in x for x in stored)
            schemes[name] = self._quantization.scheme(path, "Linear", has_scale)
        with describing("block of experts"):
            described = BlockConfig(
                size_in(config, "hidden_size") or 0,
                size_in(config, "intermediate_size") or 0,
                config["hidden_act"],
                flag_in(config, "mlp_bias"),
                dtype or as_float_dtype(config["dtype"]),
                schemes,
                _options(config, (*_OPTION_KEYS, "router_bias", "use_shared_gate")),
                moe=MoeConfig.from_dict(section(config, "moe")),
            )
            described.empty()
        return described

    def _needs_gate(self) -> bool:
        """Whether the config rules out an MLP of two linears, which would hide a lost tensor."""
        family = str(self._config.get("architecture"))
        return family.startswith(_GATED_FAMILIES) and not is_gated_activation(
            self._config["hidden_act"]
        )


def _options(config: Config, known: Sequence[str] = _OPTION_KEYS) -> Config:
    options = dict(section(config, OPTIONS))
    if odd := options.keys() - set(known):
        raise CheckpointError(f"{OPTIONS} has {min(odd)!r}; it takes {', '.join(known)}")
    options["glu_interleave_size"] = size_in(options, "glu_interleave_size")
    try:
        options["act_params"] = dict(options.get("act_params", {}))
    except (TypeError, ValueError):
        raise CheckpointError(
            f"act_params must pair names with values, not {options['act_params']!r:.80}"
        ) from None
    if config["hidden_act"] == "gegelu" and "gegelu_limit" in config:
        options["act_params"] = {"limit": config["gegelu_limit"]}
    return options
