"""The MLP blocks. H is the hidden size and F the FFN size; both take and give [..., H]."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike
from glulam.formula.gates import GateLayout
from glulam.functional.registry import find_activation, unpack
from glulam.functional.tensor import Value
from glulam.layers.linear import ColumnLinear, RowLinear, stock_class
from glulam.layers.sharded import Group, ShardedLinear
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
        act_params: Mapping[str, Any] | None = None,
        layout: str | None = None,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.ffn_hidden_size = hidden_size, ffn_hidden_size
        self.hidden_act, self.act_params = hidden_act, dict(act_params or {})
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
        schemes = dict.fromkeys(self._linears(), as_scheme(quant_mode))
        for name, split in self._splits(schemes, tp_size).items():
            linear = self._linears()[name]
            linear._allocate(split, schemes[name], bool(bias))
            linear.__class__ = stock_class(linear)

    def _linears(self) -> dict[str, ShardedLinear]:
        return {name: getattr(self, name) for name in (*self._columns, "proj")}

    def _splits(self, schemes: Mapping[str, Scheme | None], ranks: int) -> dict[str, Split]:
        """How each linear is divided: all alike, in whole blocks of every scheme and layout."""
        interleave = self.gate_layout and self.gate_layout.interleave
        granule = math.lcm(interleave or 1, *(s.granule for s in schemes.values() if s))
        return {
            name: Split(
                self.ffn_hidden_size, ranks, granule, self.gate_layout if name == "fc" else None
            )
            for name in schemes
        }

    @property
    def dtype(self) -> torch.dtype:
        return self.fc.dtype

    @property
    def tp_size(self) -> int:
        return self.proj.tp_size

    @property
    def tp_group(self) -> list[int] | None:
        return self.proj.tp_group

    @property
    def quant_mode(self) -> QuantMode:
        """The mode of `fc`'s scheme. "mxfp8" has none; `fc.scheme` always tells."""
        return QuantMode.from_quant_algo(self.fc.scheme.algo if self.fc.scheme else None)

    def forward(self, hidden_states: Value, workspace: Any = None) -> Any:
        inner = self.fc(hidden_states)
        operands = unpack(inner, self.gate_layout) if self.gate_layout else (inner,)
        return self.proj(find_activation(self.hidden_act).on(*operands, **self.act_params))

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
        activation = find_activation(self.hidden_act).with_gate()
        inner = activation.on(self.fc(hidden_states), self.gate(hidden_states), **self.act_params)
        return self.proj(inner)


class FusedGatedMLP(GatedMLP):
    """A `GatedMLP`. The backends merge `fc` with `gate` in both, keeping the scales of each."""
