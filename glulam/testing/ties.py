"""Near ties in a router, where rounding may send a token to either of two experts."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from glulam.functional.experts import route


def other_choices(module: torch.nn.Module, rounding: float) -> Iterator[torch.nn.Module]:
    """Copies of `module` whose routers decide their near ties the other way; none if it has none.

    The narrower margins are for tokens in which the widest would change several experts at once.
    """
    for margin in (rounding, rounding / 8, rounding / 64) if _blocks(module) else ():
        variant = copy.deepcopy(module)
        for block in _blocks(variant):
            block.router.register_forward_hook(
                partial(_against, block.top_k, block.routing, margin)
            )
        yield variant


def _blocks(module: torch.nn.Module) -> list[Any]:
    return [x for x in module.modules() if hasattr(x, "router") and hasattr(x, "routing")]


def _against(top_k: int, routing: Any, margin: float, router: Any, _: Any, logits: Any) -> Any:
    """The logits moved by `margin` of their size against the choice, where that changes it."""

    def chosen(logits: torch.Tensor) -> torch.Tensor:
        experts = route(logits, top_k, routing, router.correction_bias)[1]
        return torch.zeros_like(logits).scatter(-1, experts.long(), 1)

    size = logits.abs().amax(-1, True).clamp(min=1)
    moved = logits + margin * size * (1 - 2 * chosen(logits))
    return torch.where((chosen(moved) != chosen(logits)).any(-1, True), moved, logits)


def nearest(
    actual: torch.Tensor, expected: torch.Tensor, changes: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, list[int]]:
    """`expected` with each token's near ties decided as in `actual`, and the tokens that changed.

    `changes` are what the other choices add to the module's result. A reference may have made them.
    """
    actual, expected = actual.cpu().double(), expected.cpu().double()
    results = torch.stack([expected, *(expected + s * x.cpu() for x in changes for s in (1, -1))])
    best = (results - actual).norm(dim=-1, keepdim=True).nan_to_num(torch.inf).argmin(0, True)
    return results.take_along_dim(best, 0)[0], best.flatten().nonzero().flatten().tolist()
