"""A decoder's embedding and head, which an adapter may resize, and may change apart or alike."""

from __future__ import annotations

import copy
from typing import Any

import torch

from glulam.checkpoint.peft.tensors import Saved
from glulam.errors import CheckpointError
from glulam.layers.adapting import Edit, Edits, resize_


class Vocabulary:
    """Unties the embedding and the head if the adapter touches either, and gives them its size.

    `saved` has the adapter's tensors, by layer.
    """

    def __init__(self, model: Any, saved: dict[Any, Saved]) -> None:
        self._config, self._head = model.config, model.lm_head
        self._embedding: Any = getattr(model.transformer, "vocab_embedding", None)
        ends = [saved.get(layer, Saved("")) for layer in (self._embedding, self._head)]
        self._shared = self._tied = False
        if self._embedding is None or not any(x.path for x in ends):
            return
        self._shared = self._embedding.weight is getattr(self._head, "weight", None)
        self._tied = self._shared or getattr(self._config, "tie_word_embeddings", False)
        if self._shared:
            self._head.weight = copy.deepcopy(self._head.weight)
        self._resize(ends)

    def _resize(self, ends: list[Saved]) -> None:
        def sizes(end: Saved) -> set[int]:
            groups = end.copied, *(x.original for x in (ends if self._tied else [end]))
            weights = (group["weight"] for group in groups if "weight" in group)
            return {len(x) for x in weights if x.dim() == 2 and len(x)}

        size, found = self._embedding.num_embeddings, list(map(sizes, ends))
        if others := set.union(*found) - {size}:
            if found != [{min(others)}] * 2:
                raise CheckpointError(
                    f"it has a vocabulary of {min(others):,} and the model one of {size:,}, so it "
                    "must hold the embedding and lm_head, both of that size"
                )
            resize_(self._embedding, self._head, min(others))
            self._config.vocab_size = min(others)

    def share(self, original: Edits, tokens: Edits) -> None:
        """Add what PEFT does to one of a tied pair, and the other sees too."""
        embedding, head = self._embedding, self._head
        if self._tied:
            original[head] = [*original.get(embedding, ()), *original.get(head, ())]
            original[embedding] = [x for x in original[head] if x.parameter == "weight"]
            tokens[head] = tokens.get(head) or tokens.get(embedding, [])

    def tie_if_alike(self, edits: Edits) -> None:
        """Tie the two again if they got the same edits.

        The edits are compared, and not the weights, so that all the ranks decide alike.
        """
        ours, theirs = (edits.get(x, []) for x in (self._embedding, self._head))
        if len(ours) == len(theirs) and all(map(_alike, ours, theirs)):
            if self._shared and not self._head.scheme:
                self._head.weight = self._embedding.weight
        elif getattr(self._config, "tie_word_embeddings", False):
            self._config.tie_word_embeddings = False


def _alike(one: Edit, other: Edit) -> bool:
    def same(a: Any, b: Any) -> bool:
        return type(a) is type(b) and (a.equal(b) if isinstance(a, torch.Tensor) else a == b)

    return all(same(x, vars(other)[key]) for key, x in vars(one).items() if key != "source")
