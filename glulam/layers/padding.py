"""What a padding mask [batch, keys] tells an attention layer: the keys to see, and their places."""

from __future__ import annotations

from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.functional.elementwise import cast, eq
from glulam.functional.lengths import arange, assertion, beside, shape
from glulam.functional.reductions import cumsum
from glulam.functional.shapes import expand, narrow, unsqueeze
from glulam.functional.size import length_of
from glulam.functional.tensor import Value
from glulam.graph.shapes import may_equal, spec_of


def seen_keys(mask: Value | None, batch: Any, keys: Any) -> Any:
    """The mask as bools. One of floats is refused, as it may be meant to be added to the scores."""
    if mask is None:
        return None
    given, wanted = spec_of(mask).shape, length_of((batch, keys))
    if mask.dtype.is_floating_point or len(given) != 2 or not all(map(may_equal, given, wanted)):
        raise ArgumentError(
            f"attention_mask must be integers or bools of {list(wanted)}, with 0 for each padded "
            f"key, those in the cache included, not {spec_of(mask)}"
        )
    if given[1] != wanted[1]:  # or a mask of the one new key would be broadcast
        assertion(eq(shape(mask, 1), keys), "attention_mask must cover the keys in the cache too")
    return cast(mask, torch.bool)


def mask_of(lengths: Value, keys: Any) -> Any:
    """The mask of sequences that have these `lengths`, and are padded on the right."""
    return beside(lengths, arange(0, keys, torch.int32)) < unsqueeze(lengths, -1)


def positions_of(seen: Value | None, x: Value, keys: Any) -> tuple[Any, Any]:
    """The int32 positions of the tokens `x`, which are the last keys, and those of all the keys.

    Padding takes up no position, so it may lie on either side, or between a prompt and its answer.
    """
    batch, length = x.shape[:2]
    if seen is None:
        positions = expand(beside(x, arange(0, keys, torch.int32)), [batch, keys])
    else:
        positions = cumsum(cast(seen, torch.int32), 1) - 1
    return narrow(positions, 1, positions.shape[1] - length, length), positions
