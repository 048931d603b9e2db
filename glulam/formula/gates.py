"""How a gate and a linear part share the last axis of one tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from glulam.errors import ArgumentError, unknown, whole_number

LAYOUTS = ("gate_first", "gate_second")


@dataclass(frozen=True)
class GateLayout:
    """Two halves, or alternating blocks of `interleave` columns, in the given order."""

    gate_first: bool
    interleave: int | None = None

    def __post_init__(self) -> None:
        if self.interleave is not None:
            size = whole_number("glu_interleave_size", self.interleave)
            object.__setattr__(self, "interleave", size)

    @staticmethod
    def of(layout: str | None, interleave: int | None, default: GateLayout) -> GateLayout:
        """The layout that the public keywords ask for. Blocks start with the gate unless told."""
        if layout is None:
            return default if interleave is None else GateLayout(True, interleave)
        if layout not in LAYOUTS:
            raise unknown("layout", layout, LAYOUTS)
        return GateLayout(layout == "gate_first", interleave)

    def as_keywords(self) -> dict[str, Any]:
        """The public keywords that ask for this layout."""
        layout = "gate_first" if self.gate_first else "gate_second"
        return {"layout": layout, "glu_interleave_size": self.interleave}

    def channels(self, width: int) -> int:
        """The width of each part of a packed axis."""
        if width % 2:
            raise ArgumentError(f"a packed gate and linear part need an even width, not {width}")
        if self.interleave and width % (2 * self.interleave):
            raise ArgumentError(
                f"glu_interleave_size={self.interleave} needs a packed width that is a multiple "
                f"of {2 * self.interleave}, not {width}"
            )
        return width // 2

    def part(self, x: torch.Tensor, gate: bool) -> torch.Tensor:
        """The gate or the linear part: [..., 2F] -> [..., F]."""
        channels = self.channels(x.shape[-1])
        index = int(gate != self.gate_first)
        if self.interleave is None:
            return x.narrow(-1, index * channels, channels)
        blocks = x.unflatten(-1, (channels // self.interleave, 2, self.interleave))
        return blocks.select(-2, index).flatten(-2)

    def pack(self, gate: torch.Tensor, linear: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """The inverse of `part`, along any axis."""
        dim %= gate.dim()
        parts = (gate, linear) if self.gate_first else (linear, gate)
        if self.interleave is None:
            return torch.cat(parts, dim)
        shape = (gate.shape[dim] // self.interleave, self.interleave)
        blocks = [part.unflatten(dim, shape) for part in parts]
        return torch.stack(blocks, dim + 1).flatten(dim, dim + 2)


GATE_FIRST = GateLayout(gate_first=True)
GATE_SECOND = GateLayout(gate_first=False)
