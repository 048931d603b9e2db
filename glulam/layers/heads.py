"""The linears on both sides of an attention, and the heads that lie between them."""

from __future__ import annotations

from typing import Any

import torch

from glulam.distributed.heads import HeadSplit, QkvSplit
from glulam.dtypes import DTypeLike
from glulam.errors import ArgumentError, whole_number
from glulam.functional.elementwise import clip
from glulam.functional.shapes import flatten, split, transpose, view
from glulam.functional.tensor import Value
from glulam.layers.channels import shard_together, tie
from glulam.layers.linear import ColumnLinear, RowLinear
from glulam.layers.probes import is_plain
from glulam.layers.sharded import Group
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.quantization.schemes import Scheme


class Heads(Module):
    """`qkv` gives this rank's query heads, then its key heads, then its value heads.

    A subclass may set the three norms and `clip_qkv`, and attends between `project` and `merge`.
    The norms of queries and keys take each head alone, or all at once if `norms_span_heads`.
    """

    norms_span_heads = False

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int | None,
        head_size: int | None,
        biases: tuple[bool, bool],
        dtype: DTypeLike,
        tp_group: Group,
        tp_size: int,
        tp_rank: int,
        scheme: Scheme | None,
    ) -> None:
        super().__init__()
        heads = whole_number("num_attention_heads", heads)
        kv_heads = whole_number("num_kv_heads", heads if kv_heads is None else kv_heads)
        if heads % kv_heads:
            raise ArgumentError(f"{heads} heads cannot share num_kv_heads={kv_heads} equally")
        size = whole_number("hidden_size", hidden_size) // heads if head_size is None else head_size
        self.attention_head_size = size = whole_number("attention_head_size", size)
        self.tp_group, self.tp_size = tp_group, whole_number("tp_size", tp_size)
        self.tp_rank = whole_number("tp_rank", tp_rank, tp_size - 1, 0)
        sizes = heads * size, self.tp_size, 1, None, size, heads // kv_heads
        packed, common = QkvSplit(*sizes), (dtype, tp_group, tp_size)
        with torch.device("meta"):
            self.qkv = ColumnLinear(hidden_size, packed.size, biases[0], *common, False)
            self.dense = RowLinear(heads * size, hidden_size, biases[1], *common)
        self.qkv._reallocate(packed, scheme)
        self.dense._reallocate(HeadSplit(*sizes), scheme)
        tie([self.qkv, self.dense])
        self._first_split = self.dense._split
        self.clip_qkv: float | None = None
        self.q_layernorm: Module | None = None
        self.k_layernorm: Module | None = None
        self.inner_layernorm: Module | None = None

    @property
    def _split(self) -> Any:
        """The linears', which a scheme's blocks may change. A user may wrap or replace them."""
        splits = (getattr(x, "_split", None) for x in (*self.qkv.modules(), *self.dense.modules()))
        return next((x for x in splits if isinstance(x, HeadSplit)), self._first_split)

    @property
    def num_attention_heads(self) -> int:
        """This rank's, with any that are only padding."""
        return self._split.local_heads

    @property
    def num_attention_kv_heads(self) -> int:
        """This rank's, and so its cache's."""
        return self._split.local_kv_heads

    def shard_(self, mapping: Mapping) -> None:
        """Call `divide_`, unless a norm, or code around a linear, may need all the heads."""
        mixed = self.norms_span_heads or self.inner_layernorm is not None
        if not mixed and is_plain(self.qkv) and is_plain(self.dense):
            self.divide_(mapping)

    def divide_(self, mapping: Mapping) -> None:
        """Keep `mapping.rank`'s heads. The caller vouches that nothing mixes them."""
        shard_together(mapping, self.qkv, self.dense)
        self.tp_group, self.tp_size = mapping.tp_group, mapping.tp_size
        self.tp_rank = mapping.tp_rank

    def project(self, x: Value) -> list[Any]:
        """The queries, keys and values of `x`, each as [batch, heads, length, head size]."""
        if len(x.shape) != 3:
            raise ArgumentError(f"attention takes [batch, length, hidden], not {list(x.shape)}")
        packed = self.qkv(x)
        if self.clip_qkv is not None:
            packed = clip(packed, -self.clip_qkv, self.clip_qkv)
        counts = [self.num_attention_heads, *[self.num_attention_kv_heads] * 2]
        q, k, v = split(view(packed, [0, 0, -1, self.attention_head_size]), counts, 2)
        if self.q_layernorm is not None and self.k_layernorm is not None:
            q, k = self._normed(self.q_layernorm, q), self._normed(self.k_layernorm, k)
        return [transpose(part, 1, 2) for part in (q, k, v)]

    def _normed(self, norm: Module, x: Value) -> Any:
        if not self.norms_span_heads:
            return norm(x)
        return view(norm(flatten(x, 2)), [0, 0, -1, self.attention_head_size])

    def merge(self, context: Value, **keywords: Any) -> Any:
        """`dense`, given `keywords`, of the heads [batch, heads, length, head size]."""
        y = flatten(transpose(context, 1, 2), 2)
        y = y if self.inner_layernorm is None else self.inner_layernorm(y)
        return self.dense(y, **keywords)

    def extra_repr(self) -> str:
        heads = f"{self.num_attention_heads} heads of {self.attention_head_size}"
        return f"{heads}, {self.num_attention_kv_heads} KV heads"
