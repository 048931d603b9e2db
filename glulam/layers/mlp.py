"""The MLP blocks. H is the hidden size and F the FFN size; both take and give [..., H]."""

from __future__ import annotations

import math
from collections import abc
from dataclasses import dataclass, field
from typing import Any

import torch

from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike
from glulam.errors import ArgumentError, whole_number
from glulam.formula.gates import GateLayout
from glulam.functional.collectives import check_workspace
from glulam.functional.registry import find_activation, unpack
from glulam.functional.tensor import Value
from glulam.layers.channels import shard_together, tie
from glulam.layers.linear import ColumnLinear, RowLinear
from glulam.layers.probes import is_stock, keeps_channels_apart, only_observes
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
        *,
        act_params: abc.Mapping[str, Any] | None = None,
        layout: str | None = None,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__()
        if instance_id is True:
            raise ArgumentError("the ninth argument is instance_id; there is no inner_layernorm")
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
            self.proj = RowLinear(ffn_hidden_size, hidden_size, *common, instance_id)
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
        return Split(self.ffn_hidden_size, ranks, granule, layout)

    def _arrange(self, schemes: abc.Mapping[str, Scheme | None], ranks: int) -> None:
        """Give each linear new parameters, all divided alike, in whole blocks of every scheme."""
        granule = math.lcm(*(scheme.granule for scheme in schemes.values() if scheme))
        for name, linear in self.named_linears().items():
            linear._reallocate(self._split_of(name, ranks, granule), schemes[name])
        tie(self.named_linears().values())

    def shard_(self, mapping: Mapping) -> None:
        """Keep `mapping.rank`'s channels, unless a subclass or a wrapper needs them all."""
        linears = self.named_linears()
        wrapped = any(
            getattr(self, name) is not linears.get(name) for name in (*self._columns, "proj")
        )
        if wrapped or not is_stock(self):
            apart = keeps_channels_apart(self, linears.values())
            if not apart and (wrapped or apart is not None):
                return
        for name, linear in linears.items():
            linear._split = self._split_of(name, linear.tp_size, linear._split.granule)
        shard_together(mapping, *linears.values())

    def as_config(self) -> MLPConfig:
        """What makes this layer again, weights apart. It raises if there is more to the layer."""
        linears = self.named_linears()
        plain = {"": is_stock(self) and only_observes(self, "forward", self.hidden_size)}
        for name in (*self._columns, "proj"):
            linear = getattr(self, name)
            ours = linear is linears.get(name)
            plain[f".{name}"] = ours and only_observes(linear, "_product", linear.out_features)
        for name in (name for name, is_plain in plain.items() if not is_plain):
            raise ArgumentError(
                f"{type(self).__name__}{name} has a forward of its own or a hook that changes it, "
                "which a checkpoint cannot hold; save its state_dict, or build an engine"
            )
        options: dict[str, Any] = {"act_params": dict(self.act_params)} if self.act_params else {}
        layout = self.gate_layout
        if layout and layout != find_activation(self.hidden_act).layout(None, None):
            options["layout"] = "gate_first" if layout.gate_first else "gate_second"
            options["glu_interleave_size"] = layout.interleave
        sizes, bias = (self.hidden_size, self.ffn_hidden_size), self.proj.bias is not None
        schemes = {name: linear.scheme for name, linear in linears.items()}
        return MLPConfig(*sizes, self.hidden_act, bias, self.dtype, schemes, options)

    @property
    def _first(self) -> ShardedLinear:
        return next(iter(self.named_linears().values()))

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

    def forward(self, hidden_states: Value, workspace: Any = None) -> Any:
        check_workspace(workspace)
        inner = self.fc(hidden_states)
        operands = unpack(inner, self.gate_layout) if self.gate_layout else (inner,)
        return self.proj(find_activation(self.hidden_act).on(*operands, **self.act_params))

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

    def forward(self, hidden_states: Value, workspace: Any = None) -> Any:
        check_workspace(workspace)
        activation = find_activation(self.hidden_act).with_gate()
        inner = activation.on(self.fc(hidden_states), self.gate(hidden_states), **self.act_params)
        return self.proj(inner)

    plain_forward = forward


class FusedGatedMLP(GatedMLP):
    """A `GatedMLP`. The backends merge `fc` with `gate` in both, keeping the scales of each."""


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
