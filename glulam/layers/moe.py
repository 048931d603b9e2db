"""Blocks of experts. Each token goes to a few of them, and takes and gives [..., H]."""

from __future__ import annotations

import copy
import itertools
from collections import abc
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike
from glulam.errors import ArgumentError, whole_number
from glulam.functional.activations import sigmoid
from glulam.functional.collectives import AllReduceParams, after_sum, allreduce
from glulam.functional.elementwise import cast
from glulam.functional.experts import route
from glulam.functional.products import linear
from glulam.functional.registry import find_activation, unpack
from glulam.functional.shapes import unsqueeze
from glulam.functional.tensor import Value
from glulam.layers.arguments import refuse
from glulam.layers.channels import realign, shard_together, tie
from glulam.layers.experts import ExpertLinear, Routed
from glulam.layers.lora import refuse_lora
from glulam.layers.mlp import MLP, MLPConfig
from glulam.layers.moe_config import MoeConfig
from glulam.layers.probes import is_stock, is_untouched, only_observes
from glulam.layers.sharded import MOST_FEATURES, Group, ShardedLinear
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.parameter import Float32Parameter
from glulam.quantization.mode import QuantMode
from glulam.quantization.schemes import Scheme, SchemeLike, as_scheme

__all__ = ["MOE", "MixtureOfExperts", "MoeConfig", "SharedMoE"]


class Router(Module):
    """A linear in float32 that is never quantized or divided. `correction_bias` is for `route`."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, corrected: bool = False
    ) -> None:
        super().__init__()
        self.weight = Float32Parameter(shape=(outputs, inputs))
        self.bias = Float32Parameter(shape=(outputs,)) if bias else None
        self.correction_bias = Float32Parameter(torch.zeros(outputs)) if corrected else None

    def forward(self, x: Value) -> Any:
        return linear(cast(x, torch.float32), self.weight, self.bias)

    plain_forward = forward


class MixtureOfExperts(Module):
    """The sum of proj(act(fc(x))) over the experts that `router` chooses, each times its share.

    `fc` and `proj` are those of an `MLP` with the same keywords, and have a first axis of experts.
    `mapping` divides them by channel, by expert or both, and `tp_group` and `tp_size` must agree
    with it if they are given. Without `use_all_reduce`, the caller sums over the ranks.
    """

    def __init__(
        self,
        moe_config: MoeConfig,
        hidden_size: int,
        ffn_hidden_size: int,
        hidden_act: str,
        mapping: Mapping | None = None,
        bias: bool = True,
        dtype: DTypeLike = None,
        tp_group: Group = None,
        tp_size: int = 1,
        quant_mode: SchemeLike = QuantMode.NONE,
        use_all_reduce: bool = True,
        pre_quant_scale: bool = False,
        zero: bool = False,
        use_w4a8_awq: bool = False,
        use_int8_weight: bool = False,
        group_size: int = -1,
        static_routing: bool = False,
        *,
        router_bias: bool = False,
        act_params: abc.Mapping[str, Any] | None = None,
        layout: str | None = None,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__()
        refuse("4-bit weights with 8-bit inputs", use_w4a8_awq=use_w4a8_awq)
        refuse("8-bit weights in groups", use_int8_weight=use_int8_weight)
        scheme = _in_groups(as_scheme(quant_mode), group_size, zero, pre_quant_scale)
        refuse("routing that is given as an input", static_routing=static_routing)
        if not isinstance(moe_config, MoeConfig) or not moe_config.validate().num_experts:
            raise ArgumentError(f"expected a MoeConfig that has experts, not {moe_config!r}")
        self.mapping = mapping = _agreed(mapping or Mapping(), tp_group, tp_size)
        self.moe_config, self.routing = copy.copy(moe_config), moe_config.as_routing()
        self.num_experts, self.top_k = int(moe_config.num_experts), int(moe_config.top_k)
        self.hidden_size = self.in_features = whole_number(
            "hidden_size", hidden_size, MOST_FEATURES
        )
        self.ffn_hidden_size = whole_number("ffn_hidden_size", ffn_hidden_size, MOST_FEATURES // 2)
        self.hidden_act, self.act_params = hidden_act, dict(act_params or {})
        self.use_all_reduce, activation = use_all_reduce, find_activation(hidden_act)
        activation.formula(**self.act_params)  # wrong parameters fail here, not at the first call
        self.gate_layout = gate = activation.layout(layout, glu_interleave_size)
        granule = (gate and gate.interleave) or 1
        outputs = Split(self.ffn_hidden_size, 1, granule, gate)
        if gate:
            gate.channels(outputs.size)
        self.router = Router(hidden_size, self.num_experts, router_bias, self.routing.corrected)
        with torch.device("meta"):
            self.fc = ExpertLinear(self.num_experts, hidden_size, outputs.size, bias, dtype, 0)
            self.proj = ExpertLinear(self.num_experts, ffn_hidden_size, hidden_size, bias, dtype, 1)
        self.fc.place_(mapping, outputs, scheme)
        self.proj.place_(mapping, Split(self.ffn_hidden_size, 1, granule), scheme)
        tie([self.fc, self.proj])

    @property
    def dtype(self) -> torch.dtype:
        return self.fc.dtype

    @property
    def tp_size(self) -> int:
        return self.mapping.tp_size

    @property
    def moe_ep_size(self) -> int:
        return self.mapping.moe_ep_size

    @property
    def tp_group(self) -> list[int]:
        return self.mapping.tp_group

    def named_linears(self) -> dict[str, Any]:
        """The experts' two, and those of a shared expert, by path."""
        return {path: x for path, x in self.named_modules() if isinstance(x, ShardedLinear)}

    def named_routers(self) -> dict[str, Router]:
        """`router`, and the gate of a shared expert."""
        return {name: x for name, x in self.named_children() if isinstance(x, Router)}

    def as_config(self) -> BlockConfig:
        """What makes this layer again, weights apart. It raises if there is more to the layer."""
        plain = is_stock(self) and only_observes(self, (self.hidden_size,) * 2, self.fc)
        if not (plain and self.use_all_reduce and all(map(is_untouched, self.children()))):
            raise ArgumentError(
                f"{type(self).__name__} has a forward of its own, a wrapper, a hook or no sum "
                "over ranks, which a checkpoint cannot hold; save its state_dict instead"
            )
        options: dict[str, Any] = {"act_params": dict(self.act_params)} if self.act_params else {}
        if self.gate_layout:
            options |= self.gate_layout.as_keywords()
        options["router_bias"] = self.router.bias is not None
        options["use_shared_gate"] = "shared_expert_gate" in self.named_routers()
        shared = self.shared_expert.ffn_hidden_size if isinstance(self, SharedMoE) else 0
        moe = MoeConfig(self.num_experts, shared, self.top_k, routing=self.routing)
        sizes, bias = self.proj.whole_shape, self.proj.bias is not None
        schemes = {path: linear.scheme for path, linear in self.named_linears().items()}
        return BlockConfig(*sizes, self.hidden_act, bias, self.dtype, schemes, options, moe=moe)

    def shard_(self, mapping: Mapping) -> None:
        """Call `divide_`, unless a hook or a wrapper would see one rank's part for the whole."""
        parts = (x for x in self.children() if not isinstance(x, Router))
        if mapping.has_tp() and not (is_stock(self) and all(map(is_untouched, parts))):
            raise ArgumentError(
                "a subclass, a wrapper or a hook may mix the experts' channels, or need all of "
                "their sum; if none does, call the block's divide_"
            )
        self.divide_(mapping)

    def divide_(self, mapping: Mapping) -> None:
        """Keep `mapping.rank`'s experts and channels."""
        if mapping.has_tp() and not self.use_all_reduce and not self.mapping.has_tp():
            raise ArgumentError(
                "without use_all_reduce, only the code around this block can sum over the ranks; "
                "make the block with its mapping"
            )
        self.mapping = mapping
        shard_together(mapping, self.fc, self.proj)

    def forward(
        self,
        hidden_states: Value,
        lora_layer_params: Any = None,
        all_reduce_params: AllReduceParams | None = None,
        **others: Any,
    ) -> Any:
        refuse_lora(lora_layer_params=lora_layer_params)
        refuse("such argument for experts", **others)
        self.fc._check(hidden_states)
        autocast = self.fc._is_autocast(hidden_states)  # which would narrow the router
        with (
            torch.autocast(self.fc.weight.device.type, enabled=False) if autocast else nullcontext()
        ):
            y = self._own_part(cast(hidden_states, self.dtype))
        if self.use_all_reduce and self.tp_size > 1:
            y = allreduce(y, self.tp_group)
        return after_sum(cast(y, self.dtype), all_reduce_params)

    plain_forward = forward

    def _own_part(self, x: Value) -> Any:
        correction = self.router.correction_bias
        return self.mix(x, *route(self.router(x), self.top_k, self.routing, correction))

    def mix(self, x: Value, shares: Any, experts: Any) -> Any:
        """This rank's part of the sum, for the float32 shares and int32 experts of each token."""
        x, first = unsqueeze(x, -2), self.mapping.moe_ep_rank * len(self.fc.weight)
        experts = experts - first if self.mapping.has_moe_ep() else experts
        if self.routing.scales_input:
            x, shares = cast(x * unsqueeze(shares, -1), x.dtype), shares * 0 + 1
        inner = self.fc(Routed(x, experts))
        operands = unpack(inner, self.gate_layout) if self.gate_layout else (inner,)
        inner = find_activation(self.hidden_act).on(*operands, **self.act_params)
        wide = self.dtype == torch.float16 and self.tp_size > 1  # the sum may fit, and a part not
        return self.proj(Routed(inner, experts), shares, wide)

    def extra_repr(self) -> str:
        return f"{self.top_k} of {self.num_experts}, {self.hidden_act}"


MOE = MixtureOfExperts


class SharedMoE(MOE):
    """Adds `shared_expert`, an `MLP` that every token goes to, and which all ranks divide.

    With `use_shared_gate` its result is multiplied by sigmoid(shared_expert_gate(x)).
    `use_side_stream` changes no result.
    """

    def __init__(
        self,
        moe_config: MoeConfig,
        hidden_size: int,
        ffn_hidden_size: int,
        hidden_act: str,
        mapping: Mapping | None = None,
        bias: bool = True,
        dtype: DTypeLike = None,
        tp_group: Group = None,
        tp_size: int = 1,
        quant_mode: SchemeLike = QuantMode.NONE,
        use_shared_gate: bool = False,
        use_side_stream: bool = False,
        *,
        router_bias: bool = False,
        **options: Any,
    ) -> None:
        sizes = moe_config, hidden_size, ffn_hidden_size, hidden_act
        common = dtype, tp_group, tp_size, quant_mode
        super().__init__(*sizes, mapping, bias, *common, router_bias=router_bias, **options)
        size = moe_config.shared_expert_intermediate_size
        size = whole_number("shared_expert_intermediate_size", size, MOST_FEATURES // 2)
        common = dtype, self.tp_group if self.tp_size > 1 else None, self.tp_size, self.fc.scheme
        of_activation = "act_params", "layout", "glu_interleave_size"
        options = {name: options[name] for name in of_activation if name in options}
        self.shared_expert = MLP(
            hidden_size, size, hidden_act, False, *common, is_expert=True, **options
        )
        for each in self.shared_expert.named_linears().values():
            each.mapping = self.mapping
        self.shared_expert_gate = Router(hidden_size, 1) if use_shared_gate else None

    def as_config(self) -> BlockConfig:
        config = super().as_config()
        rebuilt: Any = config.empty()
        if self.shared_expert.as_config() != rebuilt.shared_expert.as_config():
            raise ArgumentError(
                "a checkpoint holds a shared_expert only as an MLP with no biases and with the "
                "other experts' activation and layout; save the state_dict instead"
            )
        return config

    def divide_(self, mapping: Mapping) -> None:
        super().divide_(mapping)
        self.shared_expert.divide_(mapping)

    def _own_part(self, x: Value) -> Any:
        routed, shared = super()._own_part(x), self.shared_expert(x)
        if self.shared_expert_gate is not None:
            shared = shared * sigmoid(self.shared_expert_gate(x))
        return cast(routed + shared, routed.dtype)


Block: TypeAlias = MLP | MOE
"""What follows the attention in a decoder's layer."""


def block_of_experts(moe_config: MoeConfig, use_shared_gate: bool = False, **keywords: Any) -> MOE:
    """A `SharedMoE` if the config has a shared expert, and otherwise a `MOE`."""
    if moe_config.shared_expert_intermediate_size:
        return SharedMoE(moe_config, use_shared_gate=use_shared_gate, **keywords)
    if use_shared_gate:
        raise ArgumentError("use_shared_gate needs a shared_expert_intermediate_size")
    return MOE(moe_config, **keywords)


@dataclass(frozen=True)
class BlockConfig(MLPConfig):
    """A block of experts without its weights. A linear that `schemes` leaves out is in floats."""

    moe: MoeConfig = field(kw_only=True)

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `block_of_experts` that a decoder's other options do not tell."""
        names = "ffn_hidden_size", "hidden_act", "bias"
        return {name: getattr(self, name) for name in names} | self.options

    def empty(self, mapping: Mapping | None = None) -> MOE:  # type: ignore[override]
        sizes: dict[str, Any] = {"hidden_size": self.hidden_size, "dtype": self.dtype}
        with torch.device("meta"):
            block = block_of_experts(self.moe, **sizes, **self.keywords)
            for path, each in block.named_linears().items():
                each.allocate_(self.schemes.get(path))
        realign(block)
        if mapping:
            block.divide_(mapping)
        return block


def _in_groups(
    scheme: Scheme | None, group_size: int, zero: bool, pre_quant_scale: bool
) -> Scheme | None:
    """TensorRT-LLM's arguments for 4-bit experts. Their defaults leave the scheme as it is."""
    given = {"group_size": group_size != -1, "zero": zero, "pre_quant_scale": pre_quant_scale}
    if scheme is None or not scheme.is_packed:
        for name in filter(given.__getitem__, given):
            raise ArgumentError(f"{name} is for 4-bit experts, which need a quant_mode of 4 bits")
        return scheme
    options = {"group_size": group_size, "zero_points": True, "pre_quant_scale": True}
    return scheme.varied(**dict(itertools.compress(options.items(), given.values())))


def _agreed(mapping: Mapping, tp_group: Group, tp_size: int) -> Mapping:
    if not isinstance(mapping, Mapping):
        raise ArgumentError(f"mapping must be a glulam.Mapping, not {mapping!r}")
    group = mapping.tp_group if tp_group is None or len(tp_group) == 1 else list(tp_group)
    if tp_size not in (1, mapping.tp_size) or group != mapping.tp_group:
        raise ArgumentError(
            f"experts are divided by their mapping, whose group is {mapping.tp_group}, and not by "
            f"tp_group={tp_group} and tp_size={tp_size}; pass the mapping too"
        )
    return mapping
