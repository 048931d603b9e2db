"""What a model of tokens needs around its blocks: embeddings, masks, ALiBi and the last token."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, whole_number
from glulam.functional.collectives import allgather, allreduce, as_group
from glulam.functional.elementwise import Operand, as_value, cast, clip, mul, sub, where
from glulam.functional.indexing import gather_nd, take
from glulam.functional.lengths import Lengths, arange, lengths
from glulam.functional.shapes import expand, expand_dims, flatten, unsqueeze
from glulam.functional.tensor import Value, constant
from glulam.graph.shapes import spec_of


def embedding(
    input: Value,
    weight: Value,
    tp_size: int = 1,
    tp_group: Sequence[int] | None = None,
    sharding_dim: int = 0,
    tp_rank: int | None = None,
    workspace: Any = None,
    instance_id: Any = 0,
    *,
    per_token_scale: None = None,
    padding: None = None,
    num_embeddings: int | None = None,
) -> Any:
    """The row of `weight` for each id. Of several ranks, each holds some rows or some columns.

    `num_embeddings` counts the rows of all ranks, less any that only fill up the last shares.
    `workspace` and `instance_id` served TensorRT-LLM's own all-reduce; NCCL needs neither.
    """
    scaled = workspace is not None and as_value(workspace).dtype.is_floating_point
    if per_token_scale is not None or scaled:  # which later versions pass in its place
        raise ArgumentError("an embedding takes no per_token_scale; give it a weight of floats")
    if padding is not None or hasattr(instance_id, "shape"):
        raise ArgumentError("an embedding takes no padding; add those rows to its weight")
    if len(weight.shape) != 2:
        raise ArgumentError(f"an embedding's weight is [ids, size], not {spec_of(weight)}")
    check_embedding_ranks(tp_size, tp_group, sharding_dim, tp_rank)
    if tp_size == 1:
        return take(weight, input, 0)
    if sharding_dim == 1:
        return allgather(take(weight, input, 0), tp_group or (), gather_dim=-1)
    rows = weight.shape[0]
    # Each rank looks for the ids in the whole vocabulary, so that all refuse the same ones.
    vocabulary = arange(0, num_embeddings or rows * tp_size, torch.int32)
    wanted = take(vocabulary, input, 0) - rows * (tp_rank or 0)
    held = clip(wanted, 0, rows - 1)
    mine = where(unsqueeze(held == wanted, -1), take(weight, held, 0), 0)
    return allreduce(mine, tp_group or ())


def check_embedding_ranks(
    tp_size: int, tp_group: Sequence[int] | None, sharding_dim: int, tp_rank: int | None
) -> None:
    if sharding_dim not in (0, 1):
        raise ArgumentError(f"sharding_dim is 0 for rows or 1 for columns, not {sharding_dim!r}")
    if whole_number("tp_size", tp_size) == 1:
        return
    if tp_group is None or len(as_group(tp_group)) != tp_size:
        raise ArgumentError(f"tp_group={tp_group} must list tp_size={tp_size} ranks")
    if sharding_dim == 0:
        whole_number("the tp_rank of a divided vocabulary", tp_rank, tp_size - 1, 0)


def expand_mask(mask: Value, tgt_len: Lengths = None) -> Any:
    """[batch, keys], with 0 for a hidden key, as float32 [batch, 1, queries, keys] of 0 and -inf.

    There are `tgt_len` queries, or as many as keys.
    """
    if len(mask.shape) != 2:
        raise ArgumentError(f"expand_mask needs [batch, keys], not {spec_of(mask)}")
    batch, keys = mask.shape
    (queries,) = lengths(keys if tgt_len is None else tgt_len, 1)
    added = where(cast(mask, torch.bool), 0.0, -math.inf)
    return expand(expand_dims(added, (1, 2)), [batch, 1, queries, keys])


def gather_last_token_logits(
    hidden_states: Value, last_token_ids: Value | None, remove_input_padding: bool
) -> Any:
    """Each sequence's last token, as [batch, size]. With no ids, all tokens are kept.

    The ids count from 1: they are the lengths for [batch, length, size], and the running sum of
    the lengths for packed tokens.
    """
    if last_token_ids is None:
        return hidden_states
    if remove_input_padding:
        return take(flatten(hidden_states, 0, -2), sub(last_token_ids, 1), 0)
    if len(hidden_states.shape) != 3:
        raise ArgumentError(
            f"padded tokens are [batch, length, size], not {spec_of(hidden_states)}"
        )
    return gather_nd(hidden_states, unsqueeze(sub(last_token_ids, 1), -1))


def generate_alibi_slopes(
    num_heads: int, *args: Any, dtype: DTypeLike = None, **keywords: Any
) -> Any:
    """ALiBi's slope for each of one rank's heads, as numpy data [1, heads, 1, 1].

    The arguments after the count are `tp_size`, `tp_rank`, `alibi_scale` and `alibi_bias_max`.
    As in TensorRT-LLM 0.6, they may start with `dtype`, and the result is then a tensor.
    """
    if args and not isinstance(args[0], numbers.Integral):
        dtype, args = as_float_dtype(args[0]), args[1:]
    slopes = _slopes(num_heads, *args, **keywords).astype(np.float32).reshape(1, -1, 1, 1)
    return slopes if dtype is None else cast(constant(slopes), dtype)


def _slopes(
    num_heads: int,
    tp_size: int = 1,
    tp_rank: int = 0,
    alibi_scale: float = 1.0,
    alibi_bias_max: float = 8,
) -> np.ndarray:
    """A geometric series for a power of two of the heads. The others fall between its terms."""
    heads, tp_size = whole_number("num_heads", num_heads), whole_number("tp_size", tp_size)
    if heads % tp_size:
        raise ArgumentError(f"{heads} heads are not tp_size={tp_size} equal shares")
    count = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(count) + 1, np.arange(heads - count) + 0.5])
    slopes = alibi_scale * 2 ** (-alibi_bias_max * steps / count)
    return slopes.reshape(tp_size, -1)[whole_number("tp_rank", tp_rank, tp_size - 1, 0)]


def generate_alibi_biases(slopes: Operand, key_length: Lengths) -> Any:
    """Each head's slope times each key's position, as [1, heads, 1, keys], to add to the scores."""
    slopes = as_value(slopes)
    return cast(mul(slopes, arange(0, key_length, torch.float32)), slopes.dtype)
