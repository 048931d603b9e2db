"""SmolLM2's real weights and activations: calibrated, sharded, built and run under mpirun."""

import pytest
import torch
from support import oracle
from support.backends import engine_for, quantized
from support.oracle import relative_error
from support.ranks import on_shared_ranks
from support.real_layer import real_layer

import glulam

pytestmark = [pytest.mark.mpi, pytest.mark.hub]


def errors_on_this_rank(backends):
    """By backend and scheme: the error against float64, and against the torch backend."""
    mlp, x = real_layer()
    ranks = glulam.mpi_world_size()
    mapping = glulam.Mapping(world_size=ranks, rank=glulam.mpi_rank(), tp_size=ranks)
    exact, errors = oracle.mlp(mlp, x), {}
    for scheme in (None, "fp8"):
        shard = glulam.shard(quantized(mlp, scheme, x), mapping)
        reference = engine_for(shard, "torch")(x)
        for backend in backends:
            engine = engine_for(shard, backend)
            for name, y in (
                ("at once", engine(x)),
                ("by 16", torch.cat([*map(engine, x.split(16))])),
            ):
                errors[backend, scheme, name] = (
                    relative_error(y, exact),
                    relative_error(y, reference),
                )
    return errors


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("tensorrt", "triton"))]
)
def test_a_real_layer_keeps_its_accuracy(backend, ranks):
    real_layer()
    if ranks == 1:
        results = [errors_on_this_rank([backend])]
    else:
        results = on_shared_ranks(errors_on_this_rank, ranks, [backend])
    print(results[0])
    for errors in results:
        for (_, scheme, _), (from_exact, from_torch) in errors.items():
            assert from_exact < (0.08 if scheme else 0.01)
            assert from_torch < (0.03 if scheme else 0.01)
