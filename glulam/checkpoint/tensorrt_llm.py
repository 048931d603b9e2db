"""TensorRT-LLM checkpoints: config.json and rank<N>.safetensors, read at any TP size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from glulam.checkpoint.assemble import claim, fill, fill_from_whole
from glulam.checkpoint.config import MOST_LAYERS, MOST_RANKS, Config, flag_in, section, size_in
from glulam.checkpoint.families import refuse_strangers
from glulam.checkpoint.files import Files
from glulam.checkpoint.quantized import Quantization, patterns_in
from glulam.checkpoint.tensors import Stored, read_header
from glulam.dtypes import FP8, as_float_dtype
from glulam.errors import ArgumentError, CheckpointError
from glulam.functional.registry import ACT2FN, is_gated_activation
from glulam.layers.mlp import MLP, MLPConfig
from glulam.layers.sharded import INPUT_SCALE, WEIGHT_SCALE, ShardedLinear
from glulam.mapping import Mapping
from glulam.quantization.schemes import SCHEMES, Scheme

PRODUCER = "glulam"
OPTIONS = "mlp_options"
"""Our own key in the config, for the keywords of an MLP that are in `_OPTION_KEYS`."""

_OPTION_KEYS = ("act_params", "glu_interleave_size", "layout")
_GATED_FAMILIES = ("Llama", "Mistral", "Qwen", "Gemma", "GatedMLP")


def algo_of(scheme: Scheme) -> str:
    """A scheme's `quant_algo`. One that TensorRT-LLM lacks goes by its own name."""
    return str(scheme.algo or scheme.name.upper())


def is_ours(config: Config) -> bool:
    """Whether `save_checkpoint` wrote this config."""
    return isinstance(config.get("producer"), dict) and config["producer"].get("name") == PRODUCER


def block_of(layer: int) -> str:
    return f"transformer.layers.{layer}.mlp"


def rank_file(rank: int) -> str:
    return f"rank{rank}.safetensors"


def names_of(path: str, scheme: Scheme | None) -> dict[str, str]:
    """The names of a linear's tensors, by parameter."""
    names = {name: f"{path}.{name}" for name in ("weight", "bias", WEIGHT_SCALE, INPUT_SCALE)}
    if scheme and (scheme.weight.rows, scheme.weight.columns) == (1, None):
        names[WEIGHT_SCALE] = f"{path}.per_channel_scale"
    return names


class TensorRTLLMCheckpoint:
    """A checkpoint with `layers` MLPs, each divided among the ranks of one pipeline stage."""

    def __init__(self, files: Files, config: Config) -> None:
        self._files, self._config = files, config
        sizes = section(config, "mapping")
        self.tp_size = size_in(sizes, "tp_size", MOST_RANKS) or 1
        self._pp = size_in(sizes, "pp_size", MOST_RANKS) or 1
        if size_in(sizes, "world_size") not in (None, self.tp_size * self._pp):
            raise CheckpointError(f"world_size must be tp_size times pp_size, not as in {sizes}")
        for key in ("hidden_size", "hidden_act", "dtype", "num_hidden_layers"):
            if key not in config:
                raise CheckpointError(f"config.json has no {key}")
        if not isinstance(act := config["hidden_act"], str) or act not in ACT2FN:
            raise CheckpointError(
                f"hidden_act is {act!r:.80}, which glulam does not implement; "
                f"it has {', '.join(sorted(ACT2FN))}"
            )
        self.layers = size_in(config, "num_hidden_layers", MOST_LAYERS) or 0
        self._quantization = _quantization(section(config, "quantization"))
        self._mapping = Mapping(self.tp_size, tp_size=self.tp_size)
        self.is_ours = is_ours(config)
        self._headers: dict[int, dict[str, Stored]] = {}

    def read(self, layer: int, dtype: torch.dtype | None, mapping: Mapping | None) -> MLP:
        tp_size, tp_rank = (mapping.tp_size, mapping.tp_rank) if mapping else (1, 0)
        ranks = [tp_rank] if tp_size == self.tp_size else range(self.tp_size)
        block, described, pieces = self.claim_layer(layer, ranks, dtype)
        mlp, saved = described.empty(mapping), described.empty(self._mapping).named_linears()
        for name, linear in mlp.named_linears().items():
            names = names_of(f"{block}.{name}", linear.scheme)
            if tp_size == self.tp_size:
                fill(linear, pieces[name][0], names)
            else:
                whole = _whole(f"{block}.{name}", saved[name], pieces[name])
                fill_from_whole(linear, whole, names, tp_rank)
        return mlp

    def claim_layer(
        self, layer: int, ranks: Sequence[int], dtype: torch.dtype | None
    ) -> tuple[str, MLPConfig, dict[str, list[dict[str, Stored]]]]:
        """A layer's block, its config, and each linear's tensors on these ranks, still unread."""
        block, files = self._locate(layer, ranks)
        described, pieces = self._mlp_config(block, files[0], dtype), {}
        for name, linear in described.empty(self._mapping).named_linears().items():
            names = names_of(f"{block}.{name}", linear.scheme)
            pieces[name] = [self._claim(linear, names, unclaimed) for unclaimed in files]
        refuse_strangers(block, {name for unclaimed in files for name in unclaimed})
        return block, described, pieces

    def _locate(self, layer: int, ranks: Sequence[int]) -> tuple[str, list[dict[str, Stored]]]:
        """A layer's block, numbered from the start of its stage, and these ranks' tensors of it."""
        for first in range(0, self.tp_size * self._pp, self.tp_size):
            stage = Mapping(self.tp_size * self._pp, first, tp_size=self.tp_size, pp_size=self._pp)
            if layer in (held := stage.pp_layers(self.layers)):
                break
        block = block_of(held.index(layer))
        headers = [self._header(first + rank) for rank in ranks]
        return block, [{n: x for n, x in h.items() if n.startswith(f"{block}.")} for h in headers]

    def _header(self, rank: int) -> dict[str, Stored]:
        if rank not in self._headers:
            self._headers[rank] = read_header(self._files.path(rank_file(rank)))
        return self._headers[rank]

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
        options = _options(config)
        hidden_size = size_in(config, "hidden_size") or 0
        ffn_hidden_size = size_in(config, "intermediate_size") or 4 * hidden_size
        bias = flag_in(config, "mlp_bias") or any(name.endswith(".bias") for name in stored)
        try:
            dtype = dtype or as_float_dtype(config["dtype"])
            act = config["hidden_act"]
            described = MLPConfig(hidden_size, ffn_hidden_size, act, bias, dtype, schemes, options)
            described.empty()
        except (ArithmeticError, TypeError, ValueError) as error:
            raise CheckpointError(f"config.json describes no MLP of ours: {error}") from None
        return described

    def _needs_gate(self) -> bool:
        """Whether the config rules out an MLP of two linears, which would hide a lost tensor."""
        family = str(self._config.get("architecture"))
        return family.startswith(_GATED_FAMILIES) and not is_gated_activation(
            self._config["hidden_act"]
        )

    def _claim(
        self, linear: ShardedLinear, names: dict[str, str], unclaimed: dict[str, Stored]
    ) -> dict[str, Stored]:
        weight = unclaimed.get(names["weight"])
        if weight and linear.scheme and weight.dtype == torch.int8:
            turned = weight.shape[::-1] == linear.weight.shape and not self.is_ours
            if linear.scheme.weight.dtype == FP8:  # older writers had no FP8 in safetensors
                unclaimed[weight.name] = replace(weight, type_name="F8_E4M3")
            elif turned and not linear.scheme.activation:
                raise CheckpointError(
                    f"{weight.name} is [in, out], as TensorRT-LLM stores W8A16 codes once it has "
                    "permuted them for its own kernel; quantize the float checkpoint instead"
                )
        return claim(linear, names, unclaimed)


def _options(config: Config) -> Config:
    options = dict(section(config, OPTIONS))
    if odd := options.keys() - set(_OPTION_KEYS):
        raise CheckpointError(f"{OPTIONS} has {min(odd)!r}; it takes {', '.join(_OPTION_KEYS)}")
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


def _quantization(settings: Config) -> Quantization:
    algo = settings.get("quant_algo", "NO_QUANT")
    if algo == "NO_QUANT":
        return Quantization()
    known = {algo_of(scheme): name for name, scheme in reversed(SCHEMES.items())}
    if not isinstance(algo, str) or algo not in known:
        raise CheckpointError(
            f"quant_algo is {algo!r}, which glulam does not read; "
            f"it reads {', '.join(reversed(known))}"
        )
    for key in ("has_zero_point", "pre_quant_scale", "clamp_val"):
        if settings.get(key):
            raise CheckpointError(f"{key} is {settings[key]}, which glulam does not implement")
    return Quantization([("*", known[algo])], patterns_in(settings, "exclude_modules"))


def _whole(path: str, linear: ShardedLinear, pieces: list[dict[str, Stored]]) -> dict[str, object]:
    """The whole layer's tensors from those of every rank. The weight stays in its files."""
    try:
        return linear.join_ranks(pieces)
    except ArgumentError as error:
        raise CheckpointError(f"in {path}, {error}") from error
