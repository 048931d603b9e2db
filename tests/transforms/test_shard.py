"""`shard`, with the ranks' sum taken here. Real ranks run once, at the end."""

import pytest
import torch
from support import oracle
from support.models import assert_same_layer, write_llama
from support.ranks import on_shared_ranks

import glulam
from glulam.checkpoint import load_mlp, save_checkpoint
from glulam.checkpoint.tensors import Stored
from glulam.errors import ArgumentError
from glulam.layers import MLP, ColumnLinear, GatedMLP, RowLinear
from glulam.quantization import SCHEMES

EVERY = [None, *SCHEMES]


def quantized(mlp, scheme, x):
    return glulam.quantize_model(mlp, scheme, [x]) if scheme else mlp


def summed(mlp, ranks, x):
    """The sum of the shards' products, and the bias once."""
    total = 0
    for rank in range(ranks):
        part = glulam.shard(mlp, glulam.Mapping(ranks, rank, tp_size=ranks))
        part.proj.tp_group, part.proj.bias = None, None
        total = total + part(x)
    return total if mlp.proj.bias is None else total + mlp.proj.bias


def limit(scheme):
    """Only a scale for each token depends on the split: blocks never lie across two ranks."""
    return {"fp8_rowwise": 0.05, "int8": 0.02}.get(scheme, 1e-5)


def packed_example():
    mlp = MLP(1, 2, "swiglu", bias=False, layout="gate_first")
    mlp.fc.weight.value = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    mlp.proj.weight.value = torch.ones(1, 2)
    return mlp


def bias_example():
    mlp = MLP(4, 8, "relu")
    mlp.proj.weight.value, mlp.proj.bias.value = torch.zeros(4, 8), torch.ones(4)
    return mlp


@pytest.mark.parametrize("scheme", EVERY)
def test_a_packed_weight_is_cut_half_by_half(scheme):
    x = torch.ones(1, 1)
    y = summed(quantized(packed_example(), scheme, x), 2, x)
    assert y.item() == pytest.approx(9.2396, rel=0.06 if scheme else 1e-5)  # cut through: 12.8930


@pytest.mark.parametrize("scheme", EVERY)
@pytest.mark.parametrize(
    ("make", "ranks"),
    [
        (lambda: GatedMLP(8, 10, "silu"), 3),
        (lambda: GatedMLP(8, 1536, "silu"), 8),
        (lambda: MLP(8, 300, "swiglu"), 2),
        (lambda: MLP(8, 300, "geglu", glu_interleave_size=4), 2),
        (lambda: MLP(8, 3, "relu"), 4),
    ],
    ids=["10 by 3", "1536 by 8", "packed", "interleaved", "3 by 4"],
)
def test_sizes_that_do_not_divide(make, ranks, scheme):
    x = torch.randn(16, 8)
    mlp = quantized(make(), scheme, x)
    assert oracle.relative_error(summed(mlp, ranks, x), mlp(x)) < limit(scheme)


@pytest.mark.parametrize("scheme", EVERY)
def test_padding_on_which_the_activation_is_not_zero(scheme):
    x = torch.randn(16, 8)
    mlp = quantized(MLP(8, 3, "sigmoid"), scheme, x)
    # A dynamic scale of a block sees the padding in it, as that of a token sees the split.
    allowed = limit("fp8_rowwise" if scheme in ("fp8_block", "mxfp8") else scheme)
    assert oracle.relative_error(summed(mlp, 4, x), mlp(x)) < allowed


@pytest.mark.parametrize("channels", [10, 24])
@pytest.mark.parametrize(("activation", "parts"), [("relu", 1), ("swiglu", 2)])
def test_linears_of_another_width_keep_all_their_channels(activation, parts, channels, tmp_path):
    mlp, x = MLP(8, 16, activation), torch.randn(4, 8)
    mlp.fc = ColumnLinear(8, parts * channels, gather_output=False)
    mlp.proj = RowLinear(channels, 8)
    assert oracle.relative_error(summed(mlp, 2, x), mlp(x)) < limit(None)
    for ranks in (1, 2):
        save_checkpoint(mlp, tmp_path, ranks)
        assert torch.equal(load_mlp(tmp_path)(x), mlp(x))


def test_the_argument_is_left_as_it_was():
    mlp = GatedMLP(8, 10, "silu").requires_grad_(False)
    before = mlp.fc.weight.clone()
    part = glulam.shard(mlp, glulam.Mapping(2, 0, tp_size=2))
    part.fc.weight.zero_()
    assert torch.equal(mlp.fc.weight, before)
    assert (mlp.tp_size, part.tp_size, part.fc.weight.shape) == (1, 2, (5, 8))
    assert not any(p.requires_grad for p in part.parameters())


def test_a_linear_whose_neighbours_need_all_of_it_stays_whole(caplog):
    model = torch.nn.Sequential(ColumnLinear(4, 8, gather_output=False), MLP(8, 8, "relu"))
    part = glulam.shard(model, glulam.Mapping(2, 1, tp_size=2))
    assert (part[0].tp_size, part[1].tp_size) == (1, 2)
    assert "0 stays whole" in caplog.text


def test_refusals():
    mlp, mapping = MLP(4, 8, "relu"), glulam.Mapping(2, 0, tp_size=2)
    for arguments, message in (
        ((mlp, 2), "Mapping"),
        ((torch.nn.Linear(2, 2), mapping), "no glulam layer"),
        ((glulam.shard(mlp, mapping), mapping), "already one of 2"),
    ):
        with pytest.raises(ArgumentError, match=message):
            glulam.shard(*arguments)


@pytest.mark.parametrize("scheme", EVERY)
def test_a_rank_reads_only_its_share(scheme, tmp_path, monkeypatch):
    write_llama(tmp_path / "llama", hidden=256, ffn=512)
    folders = [tmp_path / "llama"] if scheme is None else []
    mlp = quantized(load_mlp(tmp_path / "llama"), scheme, torch.randn(2, 256))
    for ranks in (1, 2, 4, 8):
        folders.append(tmp_path / str(ranks))
        save_checkpoint(mlp, folders[-1], ranks)
    reads, read = [], Stored._read
    monkeypatch.setattr(Stored, "_read", lambda *args: reads.append(read(*args)) or reads[-1])
    for folder in folders:
        reads.clear()
        part = load_mlp(folder, mapping=glulam.Mapping(4, 2, tp_size=4))
        share = sum(p.nbytes for p in part.parameters())
        assert sum(p.untyped_storage().nbytes() for p in part.parameters()) == share
        assert share <= sum(x.nbytes for x in reads) < 1.25 * share  # scales may be read whole


def on_real_ranks(folder):
    mapping = glulam.Mapping(2, glulam.mpi_rank(), tp_size=2)
    torch.manual_seed(0)
    results = {}
    for scheme in EVERY:
        one, x = torch.ones(1, 1), torch.randn(16, 4)
        packed = glulam.shard(quantized(packed_example(), scheme, one), mapping)(one)
        bias = glulam.shard(quantized(bias_example(), scheme, x), mapping)(x)
        results[scheme] = packed.item(), bias.unique().tolist()
        for mlp in (GatedMLP(4, 301, "silu"), MLP(4, 301, "swiglu"), MLP(4, 1, "sigmoid")):
            before = glulam.shard(quantized(mlp, scheme, x), mapping)
            after = quantized(glulam.shard(mlp, mapping), scheme, x)
            assert_same_layer(after, before)
            saved = folder / f"{scheme}-{mlp.hidden_act}"
            save_checkpoint(after, saved)
            assert_same_layer(load_mlp(saved), quantized(mlp, scheme, x))
    return results


@pytest.mark.mpi
def test_on_two_ranks_the_bias_is_added_once_and_quantizing_commutes_with_sharding(tmp_path):
    for results in on_shared_ranks(on_real_ranks, 2, tmp_path):
        assert list(results) == EVERY
        for scheme, (packed, bias) in results.items():
            assert packed == pytest.approx(9.2396, rel=0.06 if scheme else 1e-5)
            assert bias == [1]
