"""Dividing attention among ranks by its heads, in floats and in every scheme."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ranks import on_shared_ranks

import glulam
from glulam.distributed.heads import QkvSplit
from glulam.layers import Attention
from glulam.quantization import SCHEMES
from glulam.testing import assert_close

HIDDEN = 48
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])


def make(heads, kv_heads, size, positions="rope_gpt_neox", **options):
    options |= {"position_embedding_type": positions, "attention_head_size": size}
    layer = Attention(HIDDEN, heads, kv_heads, dense_bias=False, qk_layernorm=True, **options)
    return layer.requires_grad_(False)


def shards(layer, ranks):
    return [glulam.shard(layer, glulam.Mapping(ranks, r, tp_size=ranks)) for r in range(ranks)]


def summed(parts, x):
    """With no group, a row linear gives its own share of the sum."""
    for part in parts:
        part.dense.tp_group = None
    return sum(part(x, MASK) for part in parts)


@pytest.mark.parametrize("positions", ["rope_gpt_neox", "alibi"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "local"),
    [
        (8, 4, 2, (4, 2)),
        (8, 2, 4, (2, 1)),
        (4, 1, 4, (1, 1)),
        (9, 3, 2, (6, 2)),
        (9, 3, 4, (3, 1)),
        (5, 5, 3, (2, 2)),
        (14, 2, 4, (7, 1)),
        (2, 2, 4, (1, 1)),
    ],
)
def test_the_shards_add_up_to_the_whole(heads, kv_heads, ranks, local, positions):
    layer, x = make(heads, kv_heads, 8, positions), torch.randn(2, 5, HIDDEN)
    parts = shards(layer, ranks)
    assert {(p.num_attention_heads, p.num_attention_kv_heads) for p in parts} == {local}
    assert_close(summed(parts, x), layer(x, MASK))


def test_two_kv_heads_on_four_ranks_are_repeated_side_by_side():
    layer, x = make(8, 2, 8), torch.randn(2, 5, HIDDEN)
    whole = layer(x, use_cache=True)[1]
    for part, head in zip(shards(layer, 4), (0, 0, 1, 1), strict=True):
        part.dense.tp_group = None
        assert_close(part(x, use_cache=True)[1], whole[:, :, head : head + 1])


def test_a_layer_made_for_a_rank_takes_that_ranks_weights():
    layer, x = make(8, 2, 8, "alibi"), torch.randn(2, 5, HIDDEN)
    parts = [make(8, 2, 8, "alibi", tp_size=4, tp_rank=rank) for rank in range(4)]
    q, k, v = layer.qkv.weight.split([64, 16, 16])
    for rank, (part, source) in enumerate(zip(parts, shards(layer, 4), strict=True)):
        part.load_state_dict(source.state_dict())
        rows = q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]
        assert torch.equal(part.qkv.weight, torch.cat(rows))
    assert_close(summed(parts, x), layer(x, MASK))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (4, 2, 128), (12, 6, 24)])
def test_a_quantized_layer_is_divided_with_its_scales(scheme, heads, kv_heads, size):
    layer, x = make(heads, kv_heads, size), torch.randn(2, 5, HIDDEN)
    layer.qkv.weight.mul_(torch.linspace(0.3, 3, layer.qkv.out_features)[:, None])
    quantized = glulam.quantize_model(layer, scheme, [(x, MASK)])
    assert quantized.qkv.scheme.name == quantized.dense.scheme.name == scheme
    assert quantized.use_fp8_qdq == (scheme == "fp8")
    expected, total = quantized(x, MASK), summed(shards(quantized, 2), x)
    assert_close(expected, layer(x, MASK), scheme=scheme)
    by_token = scheme in ("fp8_rowwise", "int8")  # a rank finds the scale of its own channels
    assert_close(total, expected, scheme=scheme if by_token else None)


def test_an_inner_norm_keeps_the_layer_whole():
    layer, x = make(4, 4, 8, inner_layernorm=True), torch.randn(2, 5, HIDDEN)
    assert torch.equal(shards(layer, 2)[1](x), layer(x))


@pytest.mark.parametrize("name", ["qkv", "dense"])
def test_a_hook_keeps_the_layer_whole_unless_it_only_observes(name, caplog):
    layer, x = make(4, 4, 8), torch.randn(2, 5, HIDDEN)
    getattr(layer, name).register_forward_hook(lambda *args: None)
    assert [part.tp_size for part in shards(layer, 2)] == [2, 2]
    layer.qkv.register_forward_hook(lambda _, args, y: y.softmax(-1) if name == "qkv" else y)
    layer.dense.register_forward_pre_hook(
        lambda _, args: args[0].flip(-1) if name != "qkv" else None
    )
    assert torch.equal(shards(layer, 2)[1](x), layer(x))
    assert f"{name} stays whole" in caplog.text


class InFile:
    """Like a tensor that is still in its file, this can only be sliced."""

    def __init__(self, data):
        self.data = data

    def __getitem__(self, index):
        return self.data[index]


@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), [(9, 3, 2), (8, 2, 4), (2, 2, 4)])
def test_a_rank_reads_its_heads_from_the_files_of_other_ranks(heads, kv_heads, ranks):
    layer = make(heads, kv_heads, 8, bias=False)
    saved = [part.qkv for part in shards(layer, 3)]
    whole = saved[0].join_ranks([{"weight": InFile(linear.weight)} for linear in saved])
    for rank, part in enumerate(shards(layer, ranks)):
        expected = part.qkv.weight.clone()
        part.qkv.weight.zero_()
        part.qkv.load_whole(whole, rank)
        assert torch.equal(part.qkv.weight, expected)


@given(*[st.integers(1, 8)] * 3, st.sampled_from([1, 32, 128]), st.sampled_from([2, 24, 64]))
def test_a_split_by_heads_loses_nothing(kv_heads, group, ranks, granule, size):
    split = QkvSplit(kv_heads * group * size, ranks, granule, head_size=size, group=group)
    whole = torch.arange(1, split.size + 1)
    parts = [split.take(whole, 0, rank) for rank in range(ranks)]
    assert {len(part) for part in parts} == {split.local_size}
    assert torch.equal(split.join(parts, 0), whole)


def quantize_in_both_orders():
    torch.manual_seed(0)
    mapping = glulam.Mapping(2, glulam.mpi_rank(), tp_size=2)
    layer, x = make(6, 2, 32, "alibi"), torch.randn(2, 5, HIDDEN)
    part, pairs = glulam.shard(layer, mapping), []
    for scheme, exclude in [*((scheme, []) for scheme in SCHEMES), ("fp8_block", ["qkv"])]:
        first = glulam.quantize_model(layer, scheme, [(x, MASK)], exclude=exclude)
        second = glulam.quantize_model(part, scheme, [(x, MASK)], exclude=exclude)
        pairs.append((second(x, MASK), glulam.shard(first, mapping)(x, MASK)))
    return [(part(x, MASK), layer(x, MASK)), *pairs]


@pytest.mark.mpi
def test_quantizing_after_sharding_is_the_same_as_before():
    for pairs in on_shared_ranks(quantize_in_both_orders, 2):
        for actual, expected in pairs:
            assert_close(actual, expected)
