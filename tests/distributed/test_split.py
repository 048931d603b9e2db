"""Shards add up to the whole layer, for any size, TP size, layout and scheme, in one process."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.sharding import LAYOUTS, Case

import glulam
from glulam.distributed.split import Split
from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.quantization.schemes import SCHEMES

SIZES = st.one_of(st.integers(1, 40), st.integers(1, 700), st.sampled_from([32, 128, 256, 384]))


def summed(model, x, tp_size):
    """Each rank's product with no group, so with no collective, and the bias once."""
    total = 0
    for rank in range(tp_size):
        shard = glulam.shard(model, glulam.Mapping(tp_size, rank, tp_size=tp_size))
        shard.fc.tp_group = shard.proj.tp_group = None
        if rank:
            shard.proj.bias = None
        total = total + shard(x)
    return total


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
@settings(max_examples=30)
@given(
    hidden=st.sampled_from([8, 33, 160]),
    ffn=SIZES,
    tp_size=st.integers(1, 8),
    layout=st.sampled_from(list(LAYOUTS)),
    bias=st.booleans(),
)
@example(hidden=8, ffn=10, tp_size=3, layout="gated", bias=True)
@example(hidden=160, ffn=1536, tp_size=8, layout="gated", bias=False)
@example(hidden=8, ffn=1, tp_size=4, layout="sigmoid", bias=True)
def test_shards_add_up_to_the_whole(scheme, hidden, ffn, tp_size, layout, bias):
    case = Case(hidden, ffn, layout, scheme, bias=bias)
    model, x = case.model(), case.tokens(16)
    case.check(summed(model, x, tp_size), model(x))


@given(
    channels=SIZES,
    ranks=st.integers(1, 8),
    granule=st.sampled_from([1, 32, 128]),
    layout=st.sampled_from([None, GateLayout(True), GateLayout(False), GateLayout(True, 1)]),
)
def test_a_split_loses_nothing_and_pads_with_zeros(channels, ranks, granule, layout):
    split = Split(channels, ranks, granule, layout)
    whole = torch.arange(1, split.size + 1)
    parts = [split.take(whole, 0, rank) for rank in range(ranks)]
    assert {len(part) for part in parts} == {split.local_size}
    assert sum(int(part.count_nonzero()) for part in parts) == split.size
    assert torch.equal(split.join(parts, 0), whole)


def test_groups_are_consecutive_ranks():
    mapping = glulam.Mapping(world_size=8, rank=6, gpus_per_node=4, tp_size=2, pp_size=2)
    assert (mapping.tp_rank, mapping.tp_group) == (0, [6, 7])
    assert (mapping.pp_rank, mapping.pp_group) == (1, [4, 6])
    assert (mapping.node_rank, mapping.local_rank) == (1, 2)
    assert (mapping.prev_pp_rank(), mapping.next_pp_rank()) == (4, 4)
    assert mapping.pp_layers(5) == [3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 3, "tp_size": 2}, "multiple of tp_size=2"),
        ({"world_size": 2, "rank": 2}, "below world_size=2"),
        ({"tp_size": 0}, "at least 1"),
        ({"world_size": 2, "cp_size": 2}, "no cp_size=2"),
        ({"world_size": 4, "tp_size": 4, "moe_tp_size": 3}, "must be tp_size=4"),
        ({"tp": 2}, "unknown option of Mapping 'tp'"),
        ({"rank": 0.5}, "integer"),
        ({"tp_size": True}, "integer"),
        ({"world_size": 10**9, "tp_size": 10**9}, "world_size .* at most 16,777,216"),
        ({"pp_size": 10**9}, "pp_size .* at most 16,777,216"),
    ],
)
def test_a_mapping_that_cannot_be_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        glulam.Mapping(**options)


def test_a_mapping_takes_the_later_keywords_and_goes_through_a_dict():
    mapping = glulam.Mapping(8, 5, tp_size=8, moe_tp_size=2, cp_config={}, attn_tp_size=8)
    assert (mapping.moe_tp_size, mapping.moe_ep_size, mapping.cp_group) == (2, 4, [5])
    assert glulam.Mapping.from_dict(mapping.to_dict()) == mapping != glulam.Mapping(8, 5, 8, 8)
    assert dataclasses.replace(glulam.Mapping(4, tp_size=2), tp_size=4).moe_tp_size == 4


def test_a_mapping_takes_numpy_integers_and_keeps_plain_ones():
    mapping = glulam.Mapping(np.int64(400), np.uint8(255), tp_size=np.int32(2), pp_size=np.int8(2))
    assert repr(mapping) == repr(glulam.Mapping(400, 255, tp_size=2, pp_size=2))
    assert mapping.pp_layers(np.int64(5)) == [3, 4]
    with pytest.raises(ArgumentError, match=r"num_layers .* at most 1,048,576"):
        mapping.pp_layers(2**20 + 1)
