"""Where the tokens of one call stand: in their sequences, and in an engine's cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from glulam.functional import reductions
from glulam.functional.tensor import Value
from glulam.layers.rotary import RotaryTable


class Slots(NamedTuple):
    """Each row's slot and first position, in a cache of `capacity`: (slots, positions).

    `wanted` [batch, n] picks the tokens that get logits, counting through all the rows.
    """

    rows: Value
    starts: Value
    wanted: Value
    capacity: tuple[int, int]


@dataclass(eq=False)
class Places:
    """`positions` is [batch, length]. `lengths` [batch] counts a whole sequence, and not a piece.

    All the layers of a model are given one, so that they share their rotary angles.
    """

    positions: Value
    lengths: Value | None = None
    slots: Slots | None = None
    _angles: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def angles(self, table: RotaryTable) -> tuple[Any, Any]:
        if table.key not in self._angles:
            if self.lengths is None and table.scaled.limit:
                self.lengths = reductions.max(self.positions, 1) + 1
            self._angles[table.key] = table(self.positions, self.lengths)
        return self._angles[table.key]
