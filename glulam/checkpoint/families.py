"""Model families: where each keeps its MLPs, and what they compute. A new one is one row."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from glulam.checkpoint.assemble import listed, refuse_unclaimed
from glulam.checkpoint.config import Config, section
from glulam.errors import CheckpointError

ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_accurate": "gelu",
    "gelu_python_tanh": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "linear": "identity",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "squared-relu",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
"""transformers' names for activations, and ours."""

_GATED = {
    "gelu": "geglu",
    "quick_gelu": "qgeglu",
    "relu": "reglu",
    "sigmoid": "glu",
    "silu": "swiglu",
    "squared-relu": "sreglu",
}
_NOT_TEXT = re.compile(r"(^|\.)(vision|visual|audio|mtp)")


@dataclass(frozen=True)
class Family:
    """One way to store an MLP. The fields that end in `_key` name entries of the config.

    `block` is a pattern for the end of the path of the module that holds `linears`, which are
    keyed by our names. `others` are its children that are no part of the MLP. `bias` is whether
    the linears have one, or the key that tells. A `packed` fc holds the gate, then the linear part.
    """

    linears: Mapping[str, str]
    block: str = r"layers\.(\d+)\.mlp"
    activation_key: str = "hidden_act"
    activation: str = "silu"
    renamed: Mapping[str, str] = field(default_factory=dict)
    hidden_key: str = "hidden_size"
    ffn_key: str = "intermediate_size"
    bias: bool | str = False
    packed: bool = False
    transposed: bool = False
    others: tuple[str, ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of our layer."""
        return {"layout": "gate_first"} if self.packed else {}

    def hidden_act(self, config: Config) -> str:
        """Our name for the activation."""
        name = config.get(self.activation_key, self.activation)
        known = {**ACTIVATIONS, **self.renamed}
        if self.packed:
            known = {theirs: _GATED[ours] for theirs, ours in known.items() if ours in _GATED}
        if not isinstance(name, str) or name not in known:
            raise CheckpointError(
                f"{self.activation_key} is {name!r}, which glulam does not implement; "
                f"it has {', '.join(sorted(known))}"
            )
        return known[name]

    def strangers(self, names: Iterable[str]) -> list[str]:
        """Which of these names, given from the block down, are in it and not of its linears."""
        known = tuple(f"{child}." for child in (*self.linears.values(), *self.others))
        return [name for name in names if not name.startswith(known)]

    def blocks(self, names: Iterable[str]) -> dict[int, str]:
        """The path of each layer's block, among these names of tensors or modules.

        A decoder's layers are numbered after its encoder's. Other towers than the text's are
        left out.
        """
        pattern = re.compile(rf"((.*\.)?{self.block})(?:\.|$)")
        stacks: dict[str, dict[int, str]] = {}
        for match in filter(None, map(pattern.match, names)):
            if not _NOT_TEXT.search(match[2] or ""):
                stacks.setdefault(match[2] or "", {})[int(match[3])] = match[1]
        if not stacks:
            raise CheckpointError(f"no MLP was found: no path ends like {self.block}")
        if len({stack.replace("decoder.", "encoder.") for stack in stacks}) > 1:
            raise CheckpointError(f"there are several stacks of layers: {', '.join(stacks)}")
        blocks: dict[int, str] = {}
        for stack in sorted(stacks, reverse=True):
            first = max(blocks, default=-1) + 1
            blocks |= {first + number: path for number, path in sorted(stacks[stack].items())}
        return blocks


_LLAMA = Family({"fc": "gate_proj", "gate": "up_proj", "proj": "down_proj"}, bias="mlp_bias")
_GEMMA = replace(_LLAMA, activation="gelu_pytorch_tanh", renamed={"gelu": "gelu"})
_GEMMA2 = replace(_GEMMA, activation_key="hidden_activation", renamed={})
_PHI3 = Family({"fc": "gate_up_proj", "proj": "down_proj"}, packed=True)
_NEMOTRON = Family({"fc": "up_proj", "proj": "down_proj"}, activation="relu2", bias="mlp_bias")
_GPT2 = Family(
    {"fc": "c_fc", "proj": "c_proj"},
    block=r"h\.(\d+)\.mlp",
    activation_key="activation_function",
    activation="gelu_new",
    hidden_key="n_embd",
    ffn_key="n_inner",
    bias=True,
    transposed=True,
)
_BERT = Family(
    {"fc": "intermediate.dense", "proj": "output.dense"},
    block=r"encoder\.layer\.(\d+)",
    activation="gelu",
    bias=True,
    others=("attention", "crossattention", "output.LayerNorm"),
)
_T5 = Family(
    {"fc": "wi", "proj": "wo"},
    block=r"block\.(\d+)\.layer\.\d\.DenseReluDense",
    activation_key="dense_act_fn",
    activation="relu",
    hidden_key="d_model",
    ffn_key="d_ff",
)

FAMILIES = {
    model_type: family
    for model_types, family in (
        ("llama smollm3 granite mistral ministral ministral3 qwen2 qwen3 olmo2", _LLAMA),
        ("qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3_vl_text qwen3_5_text", _LLAMA),
        ("glm4_moe qwen2_moe qwen3_moe deepseek_v3", _LLAMA),  # their dense layers
        ("gemma", _GEMMA),
        ("gemma2 gemma3 gemma3_text", _GEMMA2),
        ("phi3 glm glm4", _PHI3),
        ("nemotron", _NEMOTRON),
        ("gpt2", _GPT2),
        ("bert roberta xlm-roberta", _BERT),
        ("t5", _T5),
    )
    for model_type in model_types.split()
}


def refuse_strangers(block: str, names: Collection[str]) -> None:
    """Refuse a block that holds more than our MLP would compute with."""
    if any("experts" in name for name in names):
        raise CheckpointError(
            f"{block} is a mixture of experts ({listed(names)}); choose a dense layer"
        )
    refuse_unclaimed(names, block)


def text_config(config: Config) -> Config:
    """The settings of the text model, which a multimodal one nests under `text_config`."""
    settings = *config.items(), *section(config, "text_config").items()
    return {key: value for key, value in settings if value is not None}


def family_of(config: Config) -> Family:
    """The family of a text model's config."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"model_type is {model_type!r}, whose MLP glulam does not implement; "
            f"it has {', '.join(sorted(FAMILIES))}"
        )
    if FAMILIES[model_type] is not _T5:
        return FAMILIES[model_type]
    kind = str(config.get("feed_forward_proj", "relu"))
    family = replace(_T5, activation={"gated-gelu": "gelu_new"}.get(kind, kind.split("-")[-1]))
    if config.get("is_gated_act", kind.startswith("gated-")):
        return replace(family, linears={"fc": "wi_0", "gate": "wi_1", "proj": "wo"})
    return family
