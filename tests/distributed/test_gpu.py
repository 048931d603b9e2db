"""Shards on a GPU, summed by NCCL. With one GPU the ranks share it."""

import time

import pytest
import torch
from support.sharding import Case, my_mapping

import glulam
from glulam.distributed import nccl
from glulam.distributed.mpi import rank_device
from glulam.errors import ParallelError
from glulam.functional import allreduce
from glulam.layers import ColumnLinear
from glulam.runtime import Session, load_engine
from glulam.testing.ranks import run_on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.mpi]

HALF = torch.bfloat16
CASES = {
    2: [
        Case(64, 201, "gated", None, HALF),
        Case(64, 201, "gated", "fp8", HALF),
        Case(64, 200, "gate_first", "int8", HALF),
    ],
    4: [Case(128, 300, "gated", "fp8_block", HALF), Case(64, 202, "gated", "fp8_rowwise", HALF)],
}


def column():
    torch.manual_seed(0)
    return ColumnLinear(64, 37, dtype=HALF).requires_grad_(False)


def run_engines(backend, folder):
    results = []
    for case in CASES[glulam.mpi_world_size()]:
        shard = glulam.shard(case.model(), my_mapping())
        glulam.build(shard, max_tokens=16, backend=backend).save(folder)
        engine = load_engine(folder)
        x = case.tokens(2, 16).cuda(engine.device)
        results.append([engine(x), engine(x[0, :0]), engine(x[1, :13])])
    static = x[0].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = engine(static)
    static.copy_(x[1])
    graph.replay()
    gathers = glulam.build(glulam.shard(column(), my_mapping(2)), max_tokens=16, backend=backend)
    gathered = gathers(Case(64, dtype=HALF).tokens(2, 8).to(x.device))
    return [[y.cpu() for y in ys] for ys in results], captured.cpu(), gathered.cpu()


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("backend", ["tensorrt", "triton"])
def test_ranks_give_the_one_rank_result(backend, world, tmp_path):
    ranks = run_on_ranks(run_engines, world, backend, tmp_path, timeout=90)
    for results, captured, gathered in ranks:
        for case, (whole, empty, part) in zip(CASES[world], results, strict=True):
            expected = case.model()(case.tokens(2, 16))
            case.check(whole, expected, same_kernels=False)
            case.check(part, expected[1, :13], same_kernels=False)
            assert empty.shape == (0, case.hidden)
        assert torch.equal(captured, whole[1])
        assert torch.equal(whole, ranks[0][0][-1][0])
        plain = Case(64, dtype=HALF)
        plain.check(gathered, column()(plain.tokens(2, 8)))


def lose_the_connection():
    x = torch.ones(4, device=rank_device())
    allreduce(x, [0, 1]).cpu()
    if glulam.mpi_rank() == 1:  # it closes its sockets, but stays, so that only NCCL can tell
        time.sleep(1)
        nccl.library().ncclCommAbort(nccl.communicator((0, 1), x.device)._handle)
        time.sleep(60)
    time.sleep(3)
    glulam.set_timeout(20)
    allreduce(x, [0, 1]).cpu()


def test_an_error_in_nccls_own_threads_ends_the_job():
    with pytest.raises(ParallelError, match=r"rank 0 waits in .* GPU, but NCCL failed"):
        run_on_ranks(lose_the_connection, 2, timeout=90)


def stall_beside_a_context_of_ones_own():
    case = Case(64, dtype=HALF)
    shard = glulam.shard(case.model(), my_mapping())
    session = Session(glulam.build(shard, max_tokens=16, backend="tensorrt")._program)
    inputs = {"x": case.tokens(4).to(rank_device())}
    y = session._debug_run(inputs, session.context)["y"]
    case.check(y.cpu(), case.model()(case.tokens(4)))
    if glulam.mpi_rank() == 1:
        time.sleep(60)
    glulam.set_timeout(1)
    session._debug_run(inputs, session.context)


def test_the_timeout_covers_a_sessions_own_context():
    with pytest.raises(
        ParallelError, match="rank 0 timed out after 1 s in a collective on the GPU"
    ):
        run_on_ranks(stall_beside_a_context_of_ones_own, 2, timeout=50)
