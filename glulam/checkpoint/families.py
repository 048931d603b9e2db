"""Model families: where each keeps its MLPs, and what they compute. A new one is one row."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from glulam.checkpoint import mixtures
from glulam.checkpoint.assemble import listed, refuse_unclaimed
from glulam.checkpoint.config import Config, flag_in, number_in, section
from glulam.checkpoint.mixtures import Mixture
from glulam.errors import CheckpointError
from glulam.layers.moe import BlockConfig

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
    """One way to store an MLP. A field that ends in `_key` names an entry of the config, if any.

    `block` is a pattern for the end of the path of the module that holds `linears`, which are
    keyed by our names. `others` are its children that are no part of the MLP. `bias` is whether
    the linears have one, or the key that tells. A `packed` fc holds the gate, then the linear part.
    A `clamped` family computes SwiGLU-OAI, whatever its config names. `experts` describes the
    layers that have a block of experts in the place of this MLP. In `ffn_key`, "{side}" stands for
    "encoder" or "decoder".

    `variant` gives the fields that a config changes, or refuses it. `respelled` has the fields that
    differ under the MLP's other names, where files and versions of transformers disagree.

    Where the block's `forward` does more than the MLP, such as attention or a residual, `inline`
    names its activation's module. `dropout` is its attribute for a rate that no module applies.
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
    clamped: bool = False
    experts: Mixture | None = None
    is_registered: bool = False
    layers_key: str = "num_hidden_layers"
    bias_if_unset: bool = False
    variant: Callable[[Config], dict[str, Any]] | None = None
    respelled: Mapping[str, Any] = field(default_factory=dict)
    inline: str = ""
    dropout: str = ""
    reads_text: bool = True

    def has_bias(self, config: Config) -> bool:
        if isinstance(self.bias, bool):
            return self.bias
        return flag_in(config, self.bias) if self.bias in config else self.bias_if_unset

    def options(self, config: Config) -> dict[str, Any]:
        """The keywords of our layer."""
        options: dict[str, Any] = {"layout": "gate_first"} if self.packed else {}
        if self.clamped:
            given = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0} | config
            options["act_params"] = {x: number_in(given, f"swiglu_{x}") for x in ("alpha", "limit")}
        return options

    def hidden_act(self, config: Config) -> str:
        """Our name for the activation."""
        if self.clamped:
            return "clamped_swiglu"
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

    def block_config(self, config: Config, hidden_size: int, dtype: torch.dtype) -> BlockConfig:
        """A block of its experts, in floats. Their two first linears are always packed."""
        assert self.experts
        experts, packed = self.experts, replace(self, packed=True)
        sizes, act = (hidden_size, experts.ffn_hidden_size(config)), packed.hidden_act(config)
        options, moe = packed.options(config) | experts.options, experts.moe_config(config)
        return BlockConfig(*sizes, act, experts.bias, dtype, {}, options, moe=moe)

    def stored_as(self, names: Iterable[str]) -> Family:
        """The spelling of a model that has these names of tensors or modules."""
        other = replace(self, **self.respelled)
        fc = re.compile(rf"(^|\.){other.block}\.{re.escape(other.linears['fc'])}(\.|$)")
        return other if any(fc.search(x) and not _NOT_TEXT.search(x) for x in names) else self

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


def _t5(config: Config) -> dict[str, Any]:
    kind = str(config.get("feed_forward_proj", "relu"))
    fields: dict[str, Any] = {
        "activation": {"gated-gelu": "gelu_new"}.get(kind, kind.split("-")[-1])
    }
    if config.get("is_gated_act", kind.startswith("gated-")):
        fields["linears"] = {"fc": "wi_0", "gate": "wi_1", "proj": "wo"}
    return fields


def _bloom(config: Config) -> dict[str, Any]:
    if flag_in(config, "slow_but_exact") and config.get("pretraining_tp", 1) != 1:
        raise CheckpointError(
            "slow_but_exact with a pretraining_tp above 1 leaves out the MLP's last bias, which "
            "glulam does not implement"
        )
    return {}


def _dinov2(config: Config) -> dict[str, Any]:
    if not flag_in(config, "use_swiglu_ffn"):
        return {}
    packed = {"linears": {"fc": "weights_in", "proj": "weights_out"}, "packed": True}
    return packed | {"activation_key": "", "activation": "silu", "respelled": _UNPACKED}


_LLAMA = Family({"fc": "gate_proj", "gate": "up_proj", "proj": "down_proj"}, bias="mlp_bias")
_UNPACKED = {"linears": _LLAMA.linears, "packed": False}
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
    variant=_t5,
)
_PHI = Family({"fc": "fc1", "proj": "fc2"}, activation="gelu_new", bias=True)
_NEOX = Family({"fc": "dense_h_to_4h", "proj": "dense_4h_to_h"}, activation="gelu", bias=True)
_FALCON = replace(
    _NEOX, block=_GPT2.block, activation_key="activation", ffn_key="ffn_hidden_size", bias="bias"
)
_BLOOM = replace(
    _NEOX,
    block=_GPT2.block,
    activation_key="",
    activation="gelu_fast",
    ffn_key="",
    variant=_bloom,
    inline="gelu_impl",
)
_STARCODER2 = Family(
    _GPT2.linears,
    activation="gelu_pytorch_tanh",
    bias="use_bias",
    bias_if_unset=True,
    dropout="residual_dropout",
)
_OPT = Family(
    _PHI.linears,
    block=r"layers\.(\d+)",
    activation_key="activation_function",
    activation="relu",
    ffn_key="ffn_dim",
    bias="enable_bias",
    bias_if_unset=True,
    others=("self_attn", "self_attn_layer_norm", "final_layer_norm"),
    inline="activation_fn",
)
_WHISPER = replace(
    _OPT,
    activation="gelu",
    hidden_key="d_model",
    ffn_key="{side}_ffn_dim",
    layers_key="",  # its num_hidden_layers counts only the encoder's
    bias=True,
    others=(*_OPT.others, "encoder_attn", "encoder_attn_layer_norm"),
    dropout="activation_dropout",
    reads_text=False,
)
_VIT = replace(
    _BERT,
    others=("attention", "layernorm_before", "layernorm_after"),
    respelled={"linears": _PHI.linears, "block": _PHI.block, "others": ()},
    reads_text=False,
)
_DINOV2 = replace(
    _PHI,
    block=r"encoder\.layer\.(\d+)\.mlp",
    activation="gelu",
    ffn_key="",
    variant=_dinov2,
    reads_text=False,
)
_SPARSE = replace(_LLAMA, block=r"layers\.(\d+)\.(?:mlp|block_sparse_moe|feed_forward)")
_CLAMPED = replace(_PHI3, block=_SPARSE.block, clamped=True, respelled=_UNPACKED)

FAMILIES = {
    model_type: family
    for model_types, family in (
        ("llama smollm3 granite mistral ministral ministral3 qwen2 qwen3 olmo2", _LLAMA),
        ("qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3_vl_text qwen3_5_text", _LLAMA),
        (
            "olmo olmo3 cohere cohere2 exaone4 hunyuan_v1_dense stablelm",
            replace(_LLAMA, bias=False),
        ),
        ("seed_oss", replace(_LLAMA, dropout="residual_dropout")),
        ("ernie4_5", replace(_LLAMA, bias="use_bias")),
        ("gemma", _GEMMA),
        ("gemma2 gemma3 gemma3_text", _GEMMA2),
        ("phi3 glm glm4", _PHI3),
        ("nemotron", _NEMOTRON),
        ("gpt2", _GPT2),
        ("bert roberta xlm-roberta", _BERT),
        ("t5", _T5),
        ("phi", _PHI),
        ("gpt_neox", _NEOX),
        ("falcon", _FALCON),
        ("bloom", _BLOOM),
        ("gptj", replace(_GPT2, linears={"fc": "fc_in", "proj": "fc_out"}, transposed=False)),
        ("starcoder2", _STARCODER2),
        ("opt", _OPT),
        ("whisper", _WHISPER),
        ("vit", _VIT),
        ("dinov2", _DINOV2),
        ("mixtral", replace(_SPARSE, experts=mixtures.MIXTRAL)),
        ("qwen2_moe", replace(_SPARSE, experts=mixtures.QWEN2)),
        ("qwen3_moe", replace(_SPARSE, experts=mixtures.QWEN3)),
        ("olmoe", replace(_SPARSE, experts=mixtures.OLMOE)),
        ("granitemoe", replace(_SPARSE, experts=mixtures.GRANITE)),
        ("granitemoeshared", replace(_SPARSE, experts=mixtures.GRANITE_SHARED)),
        ("deepseek_v2", replace(_SPARSE, experts=mixtures.DEEPSEEK_V2)),
        ("deepseek_v3", replace(_SPARSE, experts=mixtures.DEEPSEEK_V3)),
        ("glm4_moe", replace(_SPARSE, experts=mixtures.GLM4)),
        ("minimax_m2", replace(_SPARSE, experts=mixtures.MINIMAX_M2)),
        (
            "minimax_m3_vl minimax_m3_vl_text",
            replace(_CLAMPED, ffn_key="dense_intermediate_size", experts=mixtures.MINIMAX_M3),
        ),
        ("gpt_oss", replace(_CLAMPED, experts=mixtures.GPT_OSS)),
        (
            "llama4 llama4_text",
            replace(_SPARSE, ffn_key="intermediate_size_mlp", experts=mixtures.LLAMA4),
        ),
    )
    for model_type in model_types.split()
}


def refuse_strangers(block: str, names: Collection[str]) -> None:
    """Refuse a block that holds more than our MLP would compute with."""
    if any("experts" in name for name in names):
        raise CheckpointError(
            f"{block} is a mixture of experts ({listed(names)}), which its config does not "
            "describe in a way that glulam reads"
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
    family = FAMILIES[model_type]
    return replace(family, **family.variant(config)) if family.variant else family
