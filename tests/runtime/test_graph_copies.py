"""The copies into and out of an engine's CUDA graphs, which are aimed anew for every call."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from glulam.runtime import graph_copy
from glulam.runtime.replay import Replays

pytestmark = pytest.mark.gpu


def doubled(xs):
    return [(2 * x.T.contiguous()).T for x in xs]


def check_calls(replays):
    """Queue calls behind a busy GPU, so that each is aimed before the one ahead of it has run."""
    inputs = [torch.randn(tokens, 2**14, device="cuda") for tokens in (1, 3, 4, 300, 384)]
    for x in inputs:
        replays.run(doubled, [x])
    torch.cuda.empty_cache()
    inputs = [torch.randn_like(x) for x in inputs * 8]
    torch.cuda._sleep(100_000_000)
    results = [replays.run(doubled, [x])[0] for x in inputs]
    assert all(torch.equal(y, 2 * x) for x, y in zip(inputs, results, strict=True))


def test_queued_calls_keep_their_own_inputs_and_results():
    replays = Replays()
    check_calls(replays)
    for replay in replays._graphs.values():
        ((x, copy_in),), ((y, copy_out),) = replay.inputs, replay.outputs
        assert copy_in.aim(x, torch.empty_like(x))
        assert copy_out.aim(torch.empty_like(y), y)


def test_a_subclass_is_asked_for_its_values():
    replays = Replays()
    for x in torch.randn(2, 3, 8, device="cuda"):
        assert torch.equal(replays.run(doubled, [AsyncCollectiveTensor(x)])[0], 2 * x)


def test_inputs_of_one_shape_and_any_strides_stay_apart():
    replays = Replays()
    for a, b in torch.randn(3, 2, 4, 4, device="cuda").mT:
        assert all(map(torch.equal, replays.run(doubled, [a, b]), [2 * a, 2 * b]))


def test_without_nvidias_bindings(monkeypatch):
    monkeypatch.setattr(graph_copy, "_driver", lambda: None)
    check_calls(Replays())


def test_a_copy_that_cuda_refuses_is_skipped_until_it_is_aimed_again():
    a, b = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        copy = graph_copy.GraphCopy(graph, b, a)
        b += 1
    graph.instantiate()
    for source, expected in ((a[:0], 1), (a, 2), (a[:0], 3)):
        with ThreadPoolExecutor(1) as without_context:
            assert without_context.submit(copy.aim, b, source).result() == (source is a)
        graph.replay()
        assert b.eq(expected).all()


@pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
)
def test_every_allocator_and_a_change_of_mapping(allocator):
    settings = {"PYTORCH_ALLOC_CONF": allocator, "PYTORCH_CUDA_ALLOC_CONF": allocator}
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True)


if __name__ == "__main__":
    shared = Replays()
    for expandable in (True, False, True):
        check_calls(shared)
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
