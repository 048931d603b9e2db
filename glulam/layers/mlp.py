"""The MLP blocks. H is the hidden size and F the FFN size; both take and give [..., H]."""

from __future__ import annotations

import math
from collections import abc
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike
from glulam.errors import ArgumentError, whole_number
from glulam.formula.gates import GateLayout
from glulam.functional.collectives import AllReduceParams, check_workspace
from glulam.functional.registry import find_activation, unpack
from glulam.functional.tensor import Value
from glulam.layers.channels import shard_together, tie
from glulam.layers.linear import ColumnLinear, RowLinear
from glulam.layers.lora import refuse_lora
from glulam.layers.norm import LayerNorm
from glulam.layers.probes import is_plain, is_stock, keeps_channels_apart, only_observes
from glulam.layers.sharded import MOST_FEATURES, Group, ShardedLinear
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.quantization.mode import QuantMode
from glulam.quantization.schemes import Scheme, SchemeLike, as_scheme

__all__ = ["MLP", "FusedGatedMLP", "GatedMLP"]


class MLP(Module):
    """proj(act(fc(x))).

    With a gated `hidden_act`, `fc` is 2F wide. Its second half is the gate, unless `layout`
    ("gate_first" or "gate_second") or `glu_interleave_size` says otherwise. `act_params` are the
    activation's parameters. `quant_mode` is a `QuantMode`, a `QuantAlgo` or a scheme's name.
    `instance_id` and `workspace` served TensorRT-LLM's own all-reduce; NCCL needs neither.

    `inner_layernorm`, which as a bool may stand in the place of `instance_id`, puts a `LayerNorm`
    with `eps` before `proj`. `is_expert` leaves the sum over the ranks to the caller.
    """

    _columns: tuple[str, ...] = ("fc",)

    fc: ColumnLinear
    proj: RowLinear

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        hidden_act: str,
        bias: bool = True,
        dtype: DTypeLike = None,
        tp_group: Group = None,
        tp_size: int = 1,
        quant_mode: SchemeLike = QuantMode.NONE,
        instance_id: int = 0,
        eps: float = 1e-5,
        is_expert: bool = False,
        *,
        inner_layernorm: bool = False,
        act_params: abc.Mapping[str, Any] | None = None,
        layout: str | None = None,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(instance_id, bool | np.bool_):
            instance_id, inner_layernorm = 0, inner_layernorm or bool(instance_id)
        if inner_layernorm and tp_size != 1:
            raise ArgumentError("inner_layernorm needs all the channels, so tp_size must be 1")
        try:
            self.hidden_act, self.act_params = hidden_act, dict(act_params or {})
        except (TypeError, ValueError):
            raise ArgumentError(
                f"act_params must map names to values, not be {act_params!r}"
            ) from None
        hidden_size = whole_number("hidden_size", hidden_size, MOST_FEATURES)
        ffn_hidden_size = whole_number("ffn_hidden_size", ffn_hidden_size, MOST_FEATURES // 2)
        self.hidden_size = self.in_features = hidden_size
        self.ffn_hidden_size = ffn_hidden_size
        activation = find_activation(hidden_act)
        activation.formula(**self.act_params)  # wrong parameters fail here, not at the first call
        self.gate_layout: GateLayout | None = None
        if "gate" not in self._columns:
            self.gate_layout = activation.layout(layout, glu_interleave_size)
        else:  # `fc` and `gate` are apart, so a layout has nothing to arrange
            GateLayout.of(layout, glu_interleave_size, GateLayout(gate_first=True))
        width = ffn_hidden_size * (2 if self.gate_layout else 1)
        if self.gate_layout:
            self.gate_layout.channels(width)
        common = bias, dtype, tp_group, tp_size
        with torch.device("meta"):
            for name in self._columns:
                setattr(self, name, ColumnLinear(hidden_size, width, *common, gather_output=False))
            self.proj = RowLinear(
                ffn_hidden_size, hidden_size, *common, instance_id, is_expert=is_expert
            )
        self.eps, self.is_expert = eps, is_expert
        self.inner_layernorm = (
            LayerNorm(ffn_hidden_size, eps, dtype=dtype) if inner_layernorm else None
        )
        self._arrange(dict.fromkeys(self.named_linears(), as_scheme(quant_mode)), self.proj.tp_size)

    def named_linears(self) -> dict[str, ShardedLinear]:
        """Each linear by its name, from inside any wrapper that has been put around it."""
        return {
            name: linear
            for name in (*self._columns, "proj")
            for linear in reversed(list(getattr(self, name).modules()))
            if isinstance(linear, ShardedLinear)
        }

    def _split_of(self, name: str, ranks: int, granule: int) -> Split:
        """Channels stay together in whole blocks of the gate's layout."""
        granule = math.lcm(granule, (self.gate_layout and self.gate_layout.interleave) or 1)
        layout = self.gate_layout if name == "fc" else None
        linear = self.named_linears()[name]  # which may have been replaced by one of another width
        size = linear._whole[linear._axis]
        return Split(layout.channels(size) if layout else size, ranks, granule, layout)

    def _arrange(self, schemes: abc.Mapping[str, Scheme | None], ranks: int) -> None:
        """Give each linear new parameters, all divided alike, in whole blocks of every scheme."""
        granule = math.lcm(*(scheme.granule for scheme in schemes.values() if scheme))
        for name, linear in self.named_linears().items():
            linear._reallocate(self._split_of(name, ranks, granule), schemes[name])
        tie(self.named_linears().values())

    @property
    def divides_alone(self) -> bool:
        """An expert's parts add up only in a block that knows of them, so that must divide it."""
        return all(
            not getattr(x, "is_expert", False) or x.mapping for x in self.named_linears().values()
        )

    def shard_(self, mapping: Mapping) -> None:
        """Call `divide_` if it is shown that no norm, subclass, wrapper or hook mixes channels."""
        parts = (getattr(self, name) for name in (*self._columns, "proj"))
        plain = is_stock(self) and all(map(is_plain, parts))
        linears = self.named_linears().values()
        if self._norm is None and (plain or keeps_channels_apart(self, linears)):
            self.divide_(mapping)
        elif mapping.has_tp() and not self.divides_alone:
            raise ArgumentError(
                "a norm, a subclass, a wrapper or a hook may mix this expert's channels, and the "
                "ranks' sum would count a whole one many times; if none does, call its divide_"
            )

    def divide_(self, mapping: Mapping) -> None:
        """Keep `mapping.rank`'s channels. The caller vouches that nothing mixes them."""
        linears = self.named_linears()
        for name, linear in linears.items():
            linear._split = self._split_of(name, linear.tp_size, linear._split.granule)
        shard_together(mapping, *linears.values())

    def as_config(self) -> MLPConfig:
        """What makes this layer again, weights apart. It raises if there is more to the layer."""
        if self._norm is not None:
            raise ArgumentError(
                "a checkpoint cannot hold inner_layernorm; save the state_dict, or build an engine"
            )
        linears, widths = self.named_linears(), (self.hidden_size, self.hidden_size)
        plain = {"": is_stock(self) and only_observes(self, widths, self._first)}
        plain |= {f".{name}": is_plain(getattr(self, name)) for name in (*self._columns, "proj")}
        if changed := [name for name in plain if not plain[name]]:
            raise ArgumentError(
                f"{type(self).__name__}{changed[0]} has a forward of its own or a hook that "
                "changes it, which a checkpoint cannot hold; save its state_dict, or build an "
                "engine"
            )
        options: dict[str, Any] = {"act_params": dict(self.act_params)} if self.act_params else {}
        layout = self.gate_layout
        if layout and layout != find_activation(self.hidden_act).layout(None, None):
            options |= layout.as_keywords()
        sizes, bias = self.proj._whole, self.proj.bias is not None
        schemes = {name: linear.scheme for name, linear in linears.items()}
        return MLPConfig(*sizes, self.hidden_act, bias, self.dtype, schemes, options)

    @property
    def _first(self) -> ShardedLinear:
        return next(iter(self.named_linears().values()))

    @property
    def _norm(self) -> torch.nn.Module | None:
        """`inner_layernorm`, which a layer from an older pickle lacks."""
        return self._modules.get("inner_layernorm")

    @property
    def dtype(self) -> torch.dtype:
        return self._first.dtype

    @property
    def tp_size(self) -> int:
        return self._first.tp_size

    @property
    def tp_group(self) -> list[int] | None:
        return self._first.tp_group

    @property
    def quant_mode(self) -> QuantMode:
        """The mode of `fc`'s scheme. "mxfp8" has none; `fc.scheme` always tells."""
        return QuantMode.from_quant_algo(self._first.scheme.algo if self._first.scheme else None)

    @property
    def use_fp8_qdq(self) -> bool:
        """Whether `fc` is in the "fp8" scheme. Subclasses may keep their own answer here."""
        return vars(self).get("use_fp8_qdq", self.quant_mode.has_fp8_qdq())

    @use_fp8_qdq.setter
    def use_fp8_qdq(self, value: bool) -> None:
        vars(self)["use_fp8_qdq"] = value

    def forward(
        self,
        hidden_states: Value,
        workspace: Any = None,
        gegelu_limit: float | None = None,
        *,
        lora_layer_params: Any = None,
        all_reduce_params: AllReduceParams | None = None,
    ) -> Any:
        """`gegelu_limit` is the limit of "gegelu", and means nothing to another activation."""
        check_workspace(workspace)
        refuse_lora(lora_layer_params=lora_layer_params)
        inner, params = self.fc(hidden_states), self.act_params
        if gegelu_limit is not None and self.hidden_act == "gegelu":
            params = params | {"limit": gegelu_limit}
        operands = unpack(inner, self.gate_layout) if self.gate_layout else (inner,)
        inner = find_activation(self.hidden_act).on(*operands, **params)
        return self._project(inner, all_reduce_params)

    def _project(self, inner: Value, params: AllReduceParams | None) -> Any:
        """A wrapper around `proj` may take nothing but its input."""
        inner = inner if self._norm is None else self._norm(inner)
        return self.proj(inner) if params is None else self.proj(inner, all_reduce_params=params)

    plain_forward = forward
    """The stock layer's, whatever a subclass makes of `forward`."""

    def extra_repr(self) -> str:
        return ", ".join([self.hidden_act, *(f"{k}={v}" for k, v in self.act_params.items())])


class GatedMLP(MLP):
    """proj(act(fc(x)) * gate(x)).

    `fc` is the activated branch: Hugging Face's `gate_proj` is `fc`, and its `up_proj` is `gate`.
    A gated `hidden_act` is applied once, to `fc(x)` as its gate and `gate(x)` as its linear part.
    """

    _columns = ("fc", "gate")

    gate: ColumnLinear

    def forward(  # type: ignore[override]
        self,
        hidden_states: Value,
        workspace: Any = None,
        all_reduce_params: AllReduceParams | None = None,
        *,
        lora_layer_params: Any = None,
    ) -> Any:
        check_workspace(workspace)
        refuse_lora(lora_layer_params=lora_layer_params)
        activation = find_activation(self.hidden_act).with_gate()
        inner = activation.on(self.fc(hidden_states), self.gate(hidden_states), **self.act_params)
        return self._project(inner, all_reduce_params)

    plain_forward = forward  # type: ignore[assignment]


class FusedGatedMLP(GatedMLP):
    """A `GatedMLP`. The backends merge `fc` with `gate` in both, keeping the scales of each.

    A state dict may have the two as `fused_fc`, whose rows are `gate`'s and then `fc`'s.
    """

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, part in self._first._parts().items():
            if (key := f"{prefix}fused_fc.{name}") not in state_dict:
                continue
            if self._first.out_features % (part.rows or 1):
                raise ArgumentError(f"{key} has a block of {part.rows} rows across gate and fc")
            fused = state_dict.pop(key)
            halves = fused.tensor_split(2) if part.rows else (fused, fused.clone())
            for linear, half in zip(("gate", "fc"), halves, strict=True):
                state_dict[f"{prefix}{linear}.{name}"] = half
        super()._load_from_state_dict(state_dict, prefix, *args)


@dataclass(frozen=True)
class MLPConfig:
    """An MLP without its weights. `schemes` has an entry for each linear, by its name."""

    hidden_size: int
    ffn_hidden_size: int
    hidden_act: str
    bias: bool
    dtype: torch.dtype
    schemes: dict[str, Scheme | None]
    options: dict[str, Any] = field(default_factory=dict)

    def empty(self, mapping: Mapping | None = None) -> MLP:
        """One rank's layer, on the meta device."""
        cls = GatedMLP if "gate" in self.schemes else MLP
        sizes = self.hidden_size, self.ffn_hidden_size
        with torch.device("meta"):
            mlp = cls(*sizes, self.hidden_act, self.bias, self.dtype, **self.options)
            mlp._arrange(self.schemes, mapping.tp_size if mapping else 1)
        for linear in mlp.named_linears().values():
            linear.mapping, linear.tp_group = mapping, mapping.tp_group if mapping else None
        return mlp
