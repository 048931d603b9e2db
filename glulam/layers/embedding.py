"""Embeddings: a row of a table for each id."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike, as_float_dtype, dtype_name
from glulam.errors import ArgumentError, whole_number
from glulam.functional.collectives import check_workspace
from glulam.functional.elementwise import Operand, lt, mul, sub, where
from glulam.functional.sequences import check_embedding_ranks, embedding
from glulam.functional.shapes import narrow, unsqueeze
from glulam.functional.tensor import Value
from glulam.graph.shapes import spec_of
from glulam.layers.weights import Joined, read_part
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.parameter import Parameter

__all__ = ["Embedding", "PromptTuningEmbedding"]


class Embedding(Module):
    """Ids [...] to [..., embedding_dim].

    Of several ranks, each holds an equal share of the rows, or of the columns if `sharding_dim` is
    1, and all get the whole result. The last shares are padded where the size does not divide.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: DTypeLike = None,
        tp_size: int = 1,
        tp_group: Sequence[int] | None = None,
        sharding_dim: int = 0,
        tp_rank: int | None = None,
        instance_id: int = 0,
    ) -> None:
        super().__init__()
        check_embedding_ranks(tp_size, tp_group, sharding_dim, tp_rank)
        self.num_embeddings = whole_number("num_embeddings", num_embeddings)
        self.embedding_dim = whole_number("embedding_dim", embedding_dim)
        self.tp_size, self.tp_group, self.tp_rank = tp_size, tp_group, tp_rank
        self.sharding_dim, self.instance_id = sharding_dim, instance_id
        self.mapping: Mapping | None = None
        shape = [self.num_embeddings, self.embedding_dim]
        shape[sharding_dim] = self._split.local_size
        self.weight = Parameter(shape=shape, dtype=as_float_dtype(dtype))

    @property
    def _whole(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    @property
    def _split(self) -> Split:
        return Split(self._whole[self._axis], self.tp_size)

    @property
    def _axis(self) -> int:
        return self.sharding_dim

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def shard_(self, mapping: Mapping) -> None:
        """Keep only `mapping.rank`'s part, as a new weight: an `lm_head` may share the old one."""
        if self.tp_size > 1:
            raise ArgumentError(f"this embedding is already one of {self.tp_size} shards")
        self.mapping, self.tp_size = mapping, mapping.tp_size
        self.tp_group, self.tp_rank = mapping.tp_group, mapping.tp_rank
        part = self._split.take(self.weight.detach(), self.sharding_dim, mapping.tp_rank)
        self.weight = Parameter._around(part, self.weight.requires_grad)

    def load_whole(self, tensors: Any, rank: int) -> None:
        """Set the weight to `rank`'s part of the whole one, which may still be in a file."""
        self.weight.adopt(read_part(self, tensors["weight"], rank, self.dtype))

    def join_ranks(self, ranks: Sequence[Any]) -> dict[str, Any]:
        """The whole weight, for `load_whole`, from those that each rank holds."""
        return {"weight": Joined(self, [rank["weight"] for rank in ranks])}

    def forward(self, x: Value, workspace: Any = None) -> Any:
        check_workspace(workspace)
        ranks = self.tp_size, self.tp_group, self.sharding_dim, self.tp_rank
        y = embedding(x, self.weight, *ranks, num_embeddings=self.num_embeddings)
        return narrow(y, len(x.shape), 0, self.embedding_dim)

    def extra_repr(self) -> str:
        sizes = f"{self.num_embeddings} x {self.embedding_dim}, {dtype_name(self.dtype)}"
        return sizes + f", tp_size={self.tp_size}" * (self.tp_size > 1)


class PromptTuningEmbedding(Embedding):
    """An `Embedding` whose ids from `vocab_size` up read a table that comes with the call."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        vocab_size: int | None = None,
        dtype: DTypeLike = None,
        tp_size: int = 1,
        tp_group: Sequence[int] | None = None,
        sharding_dim: int = 0,
        tp_rank: int = 0,
        instance_id: int = 0,
    ) -> None:
        ranks = tp_size, tp_group, sharding_dim, tp_rank, instance_id
        super().__init__(num_embeddings, embedding_dim, dtype, *ranks)
        vocab_size = num_embeddings if vocab_size is None else vocab_size
        self.vocab_size = whole_number("vocab_size", vocab_size, num_embeddings)

    def forward(  # type: ignore[override]
        self,
        tokens: Value,
        prompt_embedding_table: Value,
        tasks: Value,
        task_vocab_size: Operand,
        workspace: Any = None,
    ) -> Any:
        """Each task has `task_vocab_size` rows of the table. `tasks` broadcasts to `tokens`."""
        table = prompt_embedding_table
        if len(tasks.shape) != len(tokens.shape):
            raise ArgumentError(f"tasks needs the rank of {spec_of(tokens)}, not {spec_of(tasks)}")
        if (table.dtype, tuple(table.shape[1:])) != (self.dtype, (self.embedding_dim,)):
            raise ArgumentError(
                f"the prompts' table needs rows of {self.embedding_dim} {dtype_name(self.dtype)}, "
                f"not {spec_of(table)}"
            )
        is_word = lt(tokens, self.vocab_size)
        rows = sub(tokens, self.vocab_size) + mul(tasks, task_vocab_size)
        words = super().forward(where(is_word, tokens, 0), workspace)
        return where(unsqueeze(is_word, -1), words, embedding(where(is_word, 0, rows), table))
