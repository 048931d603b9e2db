"""The families' blocks of experts: their sizes and their routing. A new one is one row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from glulam.checkpoint.config import Config, flag_in, number_in, refuse_others, size_in
from glulam.errors import CheckpointError, whole_number
from glulam.functional.experts import Routing
from glulam.layers.moe_config import MoeConfig

_COUNT_KEYS = "n_routed_experts", "num_local_experts", "num_experts"
"""transformers takes one of these for another, and does not always save the one that it read."""


@dataclass(frozen=True)
class Mixture:
    """One kind of block. `shared` gives the width of its shared expert, or 0.

    `defaults` are what transformers takes for keys that a config leaves out, and `options` are
    keywords of our layer. With `transposed`, a tensor of all the experts is [experts, in, out].
    With `returns_pair`, transformers' block gives its router's values after its result.
    """

    routing: Callable[[Config], Routing]
    defaults: Config
    ffn_key: str = "intermediate_size"
    shared: Callable[[Config], int] = lambda config: 0
    options: Config = field(default_factory=dict)
    bias: bool = False
    transposed: bool = False
    returns_pair: bool = False

    def moe_config(self, given: Config) -> MoeConfig:
        config = self.defaults | given
        routing = self.routing(config)
        refuse_others(config, {"scoring_func": routing.score})
        count = _size(config, next(key for key in _COUNT_KEYS if key in config))
        top_k = _size(config, "num_experts_per_tok")
        return MoeConfig(count, self.shared(config), top_k, routing=routing).validate()

    def ffn_hidden_size(self, given: Config) -> int:
        return _size(self.defaults | given, self.ffn_key)


def _size(config: Config, key: str) -> int:
    if size := size_in(config, key):
        return size
    raise CheckpointError(f"config.json has no {key}")


def _size_or_zero(key: str) -> Callable[[Config], int]:
    return lambda config: whole_number(key, config.get(key, 0), least=0)


def _defaults(count: int, top_k: int, **others: object) -> Config:
    return {"num_experts": count, "num_experts_per_tok": top_k, **others}


def _renormalized(config: Config) -> Routing:
    return Routing(renormalize=True)


def _qwen(config: Config) -> Routing:
    return Routing(renormalize=flag_in(config, "norm_topk_prob"))


def _in_groups(routing: Routing, config: Config, best: int) -> Routing:
    groups, kept = _size(config, "n_group"), _size(config, "topk_group")
    if groups == kept:
        return routing
    return replace(routing, groups=groups, kept_groups=kept, best_in_group=best)


def _deepseek_v2(config: Config) -> Routing:
    """transformers does not read `norm_topk_prob` here."""
    routing = Routing(factor=number_in(config, "routed_scaling_factor"))
    if config.get("topk_method") == "group_limited_greedy":
        return _in_groups(routing, config, 1)
    refuse_others(config, {"topk_method": "greedy"})
    return routing


def _deepseek_v3(config: Config) -> Routing:
    refuse_others(config, {"topk_method": "noaux_tc"})
    routing = replace(_minimax_m3(config), renormalize=flag_in(config, "norm_topk_prob"))
    return _in_groups(routing, config, 2)


def _deepseek_shared(config: Config) -> int:
    return _size(config, "moe_intermediate_size") * _size_or_zero("n_shared_experts")(config)


def _minimax_m2(config: Config) -> Routing:
    return Routing(score="sigmoid", corrected=True, renormalize=True)


def _minimax_m3(config: Config) -> Routing:
    return replace(_minimax_m2(config), factor=number_in(config, "routed_scaling_factor"))


MIXTRAL = Mixture(_renormalized, _defaults(8, 2, intermediate_size=14336))
QWEN2 = Mixture(
    _qwen,
    _defaults(60, 4, moe_intermediate_size=1408, shared_expert_intermediate_size=5632),
    "moe_intermediate_size",
    _size_or_zero("shared_expert_intermediate_size"),
    {"use_shared_gate": True},
)
QWEN3 = Mixture(_qwen, _defaults(128, 8, moe_intermediate_size=768), "moe_intermediate_size")
OLMOE = Mixture(_qwen, _defaults(64, 8, intermediate_size=2048))
GRANITE = Mixture(_renormalized, _defaults(8, 2, intermediate_size=11008))
GRANITE_SHARED = replace(GRANITE, shared=_size_or_zero("shared_intermediate_size"))
DEEPSEEK_V2 = Mixture(
    _deepseek_v2,
    {"num_experts": 64, "moe_intermediate_size": 1407}
    | {"n_shared_experts": 2, "routed_scaling_factor": 1},
    "moe_intermediate_size",
    _deepseek_shared,
)
DEEPSEEK_V3 = Mixture(
    _deepseek_v3,
    _defaults(256, 8, moe_intermediate_size=2048, n_shared_experts=1, norm_topk_prob=True)
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    "moe_intermediate_size",
    _deepseek_shared,
)
GLM4 = replace(
    DEEPSEEK_V3,
    defaults=DEEPSEEK_V3.defaults
    | _defaults(128, 8, moe_intermediate_size=1408, n_group=1, topk_group=1)
    | {"routed_scaling_factor": 1},
)
MINIMAX_M2 = Mixture(_minimax_m2, _defaults(256, 8, intermediate_size=1536))
MINIMAX_M3 = Mixture(
    _minimax_m3,
    _defaults(128, 4, intermediate_size=3072, shared_intermediate_size=3072)
    | {"routed_scaling_factor": 2},
    shared=_size_or_zero("shared_intermediate_size"),
)
GPT_OSS = Mixture(
    _renormalized,
    _defaults(128, 4, intermediate_size=2880),
    options={"router_bias": True, "glu_interleave_size": 1},
    bias=True,
    transposed=True,
    returns_pair=True,
)
LLAMA4 = Mixture(
    lambda config: Routing(score="sigmoid", scales_input=True),
    _defaults(16, 1, intermediate_size=8192),
    shared=_size_or_zero("intermediate_size"),
    transposed=True,
    returns_pair=True,
)
