"""A whole decoder as one graph, for pieces of prompts and for steps, around a cache of slots."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from glulam.errors import ArgumentError, whole_number
from glulam.functional.indexing import select
from glulam.graph.node import Graph, Node
from glulam.graph.ops import OPS
from glulam.graph.ports import Port, ShapeRange
from glulam.graph.shapes import DYNAMIC, Dim, dims_in, names_in
from glulam.layers.arguments import refuse
from glulam.layers.attention_params import AttentionParams
from glulam.layers.places import Places, Slots
from glulam.runtime.decoder import INPUTS
from glulam.runtime.storage.language import Language

USUAL_BATCH, USUAL_LENGTH, LONGEST_PIECE = 8, 4096, 2048
_MOST_SLOTS, _MOST_POSITIONS = 4096, 2**24

_KEEP_TOKENS_APART = ("permute", "expand", "rotary", "write", "recall")
"""Ops that span the tokens of a call, and give the same whichever tokens those are."""


@dataclass
class BuildConfig:
    """TensorRT-LLM's limits for a decoder. The cache holds `max_batch_size` x `max_seq_len` tokens.

    A prompt may be as long as `max_seq_len`, whatever `max_input_len` says. That and the other
    options change no result.
    """

    max_input_len: int = 1024
    max_seq_len: int | None = None
    opt_batch_size: int = 8
    max_batch_size: int | None = None
    max_beam_width: int = 1
    max_num_tokens: int = 8192
    _: KW_ONLY
    opt_num_tokens: int | None = None
    strongly_typed: bool = True
    plugin_config: Any = None


def is_decoder(module: object) -> bool:
    return hasattr(module, "prepare_inputs") and hasattr(module, "tokenizer_files")


def limits_of(given: Any, max_batch_size: int | None, max_seq_len: int | None) -> BuildConfig:
    """A `BuildConfig`, or the default one, with those of the two limits that are set."""
    if not isinstance(given, BuildConfig | None):
        raise ArgumentError(f"expected a glulam.BuildConfig, not a {type(given).__name__}")
    limits: dict[str, Any] = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len}
    return replace(given or BuildConfig(), **{k: x for k, x in limits.items() if x is not None})


def capacity_of(model: Any, options: BuildConfig) -> tuple[int, int]:
    """The slots of the cache, and the positions of each."""
    refuse("beam search", max_beam_width=options.max_beam_width != 1)
    trained = model.config.max_position_embeddings
    batch, length = options.max_batch_size, options.max_seq_len
    batch = USUAL_BATCH if batch is None else whole_number("max_batch_size", batch, _MOST_SLOTS)
    length = min(trained or USUAL_LENGTH, USUAL_LENGTH) if length is None else length
    length = whole_number("max_seq_len", length, _MOST_POSITIONS)
    learned = model.config.position_embedding_type.name == "learned_absolute"
    if learned and length > (trained or length):
        raise ArgumentError(f"max_seq_len is {length:,}, and the model has {trained:,} positions")
    return batch, length


def cache_bytes(model: Any, capacity: tuple[int, int]) -> int:
    """What the cache of this rank's engine will take."""
    layers = _having("num_attention_kv_heads", model)
    values = sum(2 * layer.num_attention_kv_heads * layer.attention_head_size for layer in layers)
    return values * capacity[0] * capacity[1] * getattr(torch, model.config.dtype).itemsize


def ports_for(capacity: tuple[int, int], max_tokens: int) -> list[Port]:
    """The ports of `INPUTS`, with one profile for steps and one for pieces of a prompt."""
    slots, piece = capacity[0], min(max_tokens, LONGEST_PIECE, capacity[1])
    profiles = (
        {"batch": (1, slots, slots)},
        {"length": (1, min(128, piece), piece), "kept": (1, 1, piece)},
    )

    def ranges(axes: tuple[str, ...]) -> Iterator[ShapeRange]:
        for bounds in profiles:
            yield ShapeRange(*zip(*(bounds.get(axis, (1, 1, 1)) for axis in axes), strict=True))

    return [
        Port(name, torch.int32, (DYNAMIC,) * len(axes), tuple(ranges(axes)), axes)
        for name, axes in INPUTS.items()
    ]


def call(capacity: tuple[int, int], model: Any, inputs: dict[str, Any]) -> Any:
    """Call `model` on the tensors of those ports, so that its attention uses the engine's cache."""
    ids, positions, lengths, rows, wanted = inputs.values()
    slots = Slots(rows, select(positions, 1, 0), wanted, capacity)
    return model(ids, attention_params=AttentionParams(places=Places(positions, lengths, slots)))


def check_graph(graph: Graph) -> None:
    """Refuse a model whose result would depend on how its tokens are divided into calls."""
    for node in graph.nodes:
        takes_starts = graph.inputs["position_ids"] in node.inputs and "." not in node.path
        ours = takes_starts or graph.inputs["wanted"] in node.inputs
        if (
            node.op in OPS
            and node.op not in _KEEP_TOKENS_APART
            and not ours
            and _spans_tokens(node)
        ):
            raise ArgumentError(
                f"{node.path} computes {node.op} over the tokens of a call, which in an engine "
                "are only the newest; take positions from position_ids, let only glulam's "
                "Attention mix tokens, and hand attention_params on to it"
            )
    caches = {node.operands[1] for node in graph.nodes if node.op == "recall"}
    if not caches or caches != set(graph.writes.values()):
        raise ArgumentError("a decoder needs an Attention, and can have no Cache of its own")


def _spans_tokens(node: Node) -> bool:
    """Whether the op combines entries along a dynamic axis, or uses the length of one.

    A view does if it changes the number of values that follow the tokens' axis.
    """
    if node.op == "view":
        shapes, tokens = (node.shape, node.operands[0].shape), Dim.of("length")
        return len({math.prod(x[x.index(tokens) :]) for x in shapes if tokens in x}) > 1
    return bool(names_in(*dims_in(node.attrs), *node.mixed_lengths))


def language_of(model: Any) -> Language:
    ends = model.config.eos_token_id
    ends = [] if ends is None else ends if isinstance(ends, list | tuple) else [ends]
    scalings = (layer.rotary_table.scaled for layer in _having("rotary_table", model))
    return Language(
        tuple(whole_number("eos_token_id", token, least=0) for token in ends),
        getattr(model.config, "model_type", None) or "",
        max((scaled.limit for scaled in scalings if scaled.longer is not None), default=0),
    ).with_tokenizer(model.tokenizer_files)


def _having(attribute: str, model: torch.nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, attribute)]
