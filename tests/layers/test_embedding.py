"""The embeddings against torch's indexing, whole and on two ranks."""

import pytest
import torch
from support.backends import GPU, HERE
from support.launches import Function
from support.ranks import on_shared_ranks

import glulam
from glulam.errors import ArgumentError
from glulam.layers import ColumnLinear, Embedding, PromptTuningEmbedding

IDS = torch.tensor([[0, 6, 3, 4], [5, 5, 1, 2]]).int()
PROMPTED = torch.tensor([[7, 8, 3, 4], [8, 7, 6, 0]]).int()
TABLE, TASKS = torch.arange(30.0).view(6, 5).half(), torch.tensor([[2], [0]]).int()


def layers():
    torch.manual_seed(0)
    by_row, by_column = (Embedding(7, 5, "float16", sharding_dim=dim) for dim in (0, 1))
    return by_row, by_column, PromptTuningEmbedding(7, 5, dtype="float16")


def look_up(ids, prompted, table, tasks, size, by_row, by_column, tuned):
    return by_row(ids), by_column(ids), tuned(prompted, table, tasks, size)


def check_results(backend, mapping):
    by_row, by_column, tuned = layers()
    rows = torch.where(PROMPTED < 7, PROMPTED, PROMPTED + 2 * TASKS)
    expected = by_row.weight[IDS], by_column.weight[IDS], torch.cat([tuned.weight, TABLE])[rows]
    module = glulam.shard(Function(look_up, by_row, by_column, tuned), mapping)
    inputs, length = (IDS, PROMPTED, TABLE, TASKS, torch.tensor([2]).int()), torch.export.Dim("n")
    dims = {1: length}, {1: length}, None, None, None
    engine = glulam.build(module, 8, backend, example=inputs, dynamic_shapes=dims)
    results = [module(*inputs)]
    if backend != "tensorrt" or GPU:
        results.append(engine(*(x.to(engine.device or "cpu") for x in inputs)))
    for result in results:
        assert all(torch.equal(y.cpu(), row) for y, row in zip(result, expected, strict=True))
    return module


def test_each_id_reads_its_row():
    check_results("torch", glulam.Mapping())


def check_on_ranks():
    """Gives the shapes of the weights, and the errors for an id that only padding answers."""
    mapping, errors = glulam.Mapping(2, glulam.mpi_rank(), tp_size=2), []
    for backend in ("torch", "triton", "tensorrt"):
        module = check_results(backend, mapping)
    for layer in module.layers[:2]:
        with pytest.raises(ArgumentError) as error:
            layer(torch.tensor([7]))
        errors.append(str(error.value))
    return [list(x.shape) for x in module.parameters()], errors


@pytest.mark.mpi
@HERE
def test_two_ranks_give_the_same_rows_and_refuse_the_same_ids():
    shapes = [[4, 5], [7, 3], [4, 5]]
    error = "Embedding: the index 7 is outside an axis of length 7"
    assert on_shared_ranks(check_on_ranks, 2) == [(shapes, [error] * 2)] * 2


def test_a_layer_made_for_a_rank_holds_its_share():
    assert Embedding(7, 5, None, 2, [0, 1], 0, 1).weight.shape == (4, 5)
    assert Embedding(7, 5, None, 2, [0, 1], 1).weight.shape == (7, 3)


def test_a_tied_head_is_divided_apart_and_alone_is_quantized():
    embedding = Embedding(7, 4, sharding_dim=1)
    model = torch.nn.Sequential(embedding, ColumnLinear(4, 7, False, share_weight=embedding.weight))
    part = glulam.shard(model, glulam.Mapping(2, 0, tp_size=2))
    assert torch.equal(part[0].weight, embedding.weight[:, :2])
    assert torch.equal(part[1].weight, embedding.weight[:4])
    quantized = glulam.quantize_model(model, "int8")
    assert torch.equal(quantized[0].weight, embedding.weight)
    assert quantized[1].weight.dtype == torch.int8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Embedding(7, 5)(IDS.float()), "indices must be int32 or int64"),
        (lambda: Embedding(7, 5, tp_size=2, tp_group=[0, 1]), "tp_rank"),
        (lambda: Embedding(0, 5), "num_embeddings"),
        (lambda: PromptTuningEmbedding(7, 5, 8), "vocab_size"),
        (lambda: layers()[2](PROMPTED, TABLE, TASKS[:, 0], 2), "tasks needs the rank"),
        (lambda: layers()[2](PROMPTED, TABLE.float(), TASKS, 2), "rows of 5 float16"),
        (lambda: layers()[2](PROMPTED, TABLE, TASKS, 3), "index 6 is outside"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
