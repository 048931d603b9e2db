"""What the ranks add up must belong together, and must not overflow on the way."""

import pytest
import torch
from support.backends import GPU, HERE, quantized
from support.ranks import on_shared_ranks
from support.sharding import Case, error_of, my_mapping

import glulam
from glulam.layers import MLP

pytestmark = pytest.mark.mpi


def cancelling_sums(backend):
    """Each rank's part is near 80,000, which float16 cannot hold. Their sum is 200."""
    mlp, x = MLP(1, 4, "relu", bias=False, dtype="float16"), torch.ones(1, 1).half()
    mlp.fc.weight.value = torch.full((4, 1), 200.0)
    mlp.proj.weight.value = torch.tensor([[200.0, 200, -200, -199]])
    results = []
    for scheme in (
        None,
        "int8",
        "int8_weight_only",
        *["fp8", "fp8_block"] * (GPU or backend == "torch"),
    ):
        whole = quantized(mlp, scheme, x)
        part = glulam.shard(whole, my_mapping())
        engine = glulam.build(part, 8, backend)
        results.append(
            [y.item() for y in (whole(x), part(x), engine(x.to(engine.device or "cpu")))]
        )
    return results


@HERE
@pytest.mark.parametrize(
    "backend", ["torch", "triton", pytest.param("tensorrt", marks=pytest.mark.gpu)]
)
def test_float16_parts_are_added_in_float32(backend):
    step = 64 if backend == "tensorrt" else 1  # its parts have float16's precision, at 80,000
    for results in on_shared_ranks(cancelling_sums, 2, backend):
        assert results[0][:2] == [200, 200]
        for whole, eager, engine in results:
            assert eager == pytest.approx(whole, abs=1)
            assert engine == pytest.approx(whole, abs=step)


def cancelling_sums_under_autocast():
    results = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        mlp, x = MLP(1, 4, "relu", dtype=dtype), torch.ones(1, 1, dtype=dtype)
        mlp.fc.weight.value, mlp.fc.bias.value = torch.full((4, 1), 200.0), torch.zeros(4)
        mlp.proj.weight.value, mlp.proj.bias.value = [[200.0, 200, -200, -199]], [1.0]
        part = glulam.shard(mlp, my_mapping())
        with torch.autocast("cpu", dtype=torch.float16):
            results += [(y.item(), y.dtype) for y in (mlp(x), part(x))]
    return results


def test_float16_parts_are_added_in_float32_under_autocast():
    assert on_shared_ranks(cancelling_sums_under_autocast, 2) == [[(201, torch.float16)] * 6] * 2


def calls_that_differ():
    case = Case()
    engine = glulam.build(glulam.shard(case.model(), my_mapping()), 4, "torch")
    engine(case.tokens(4))
    pairs = (4, 8), (8, 12), (0, 4)
    errors = [error_of(engine, case.tokens(counts[glulam.mpi_rank()])) for counts in pairs]
    case.check(engine(case.tokens(9)), case.model()(case.tokens(9)))
    return errors, engine(case.tokens(0)).shape


def test_ranks_whose_pieces_match_but_whose_calls_differ_all_raise():
    for errors, empty in on_shared_ranks(calls_that_differ, 2):
        assert all(error.startswith("ParallelError") for error in errors)
        assert "a call with 8 tokens" in errors[0] and "a call with no tokens" in errors[2]
        assert empty == (0, 8)
