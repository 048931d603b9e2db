"""Real MPI jobs of 2, 3 and 4 ranks. Starting one takes seconds, so each runs many cases."""

import os
import random

import numpy as np
import pytest
import torch
from support.sharding import LAYOUTS, Case, build_rank, error_of, my_mapping, save_ranks

import glulam
from glulam.distributed import watchdog
from glulam.distributed.launch import local_launch
from glulam.errors import ArgumentError, DependencyError, ParallelError
from glulam.functional import allgather, allreduce
from glulam.layers import MLP, ColumnLinear
from glulam.quantization.schemes import SCHEMES
from glulam.runtime import load_engine
from glulam.testing.ranks import run_on_ranks

pytestmark = pytest.mark.mpi

GATHERED_SHAPES = [(), (3,), (0,), (2, 3), (2, 1, 3)]


def cases(seed):
    draw = random.Random(seed)
    yield from (Case(dtype=torch.float16), Case(dtype=torch.bfloat16), Case(ffn=1))
    for scheme in (None, *SCHEMES):
        for layout in draw.sample(list(LAYOUTS), 3):
            yield Case(draw.choice([8, 40]), draw.randint(1, 400), layout, scheme)


def run_cases(tp_size, folder):
    """Each group gets weights of its own, so that a sum over the wrong ranks would show."""
    mapping = my_mapping(tp_size)
    seed = mapping.rank // tp_size
    for case in cases(mapping.world_size):
        model, x = case.model(seed), case.tokens(2, 8)
        shard = glulam.shard(model, mapping)
        glulam.build(shard, max_tokens=6, backend="torch").save(folder)
        for result in (shard(x), load_engine(folder)(x)):
            case.check(result, model(x))
    for features in (1, 7):
        linear = ColumnLinear(8, features).requires_grad_(False)
        linear.weight.value = torch.arange(features * 8.0).view(features, 8)
        shard = glulam.shard(linear, mapping)
        engine = glulam.build(shard, backend="torch")
        for x in (Case().tokens(*shape) for shape in GATHERED_SHAPES):
            for result in (shard(x), engine(x)):
                Case().check(result, linear(x))
    return mapping.tp_group


def run_sums():
    rank, group = glulam.mpi_rank(), my_mapping().tp_group
    mlp = MLP(4, 6, "relu", tp_group=group, tp_size=len(group))
    mlp.proj.weight.value, mlp.proj.bias.value = torch.zeros_like(mlp.proj.weight), torch.ones(4)
    # In bfloat16, 256 + 1 is 256, and the same goes for every order of adding these.
    addends = torch.tensor([256.0, 1, -256]).roll(rank).bfloat16()
    return mlp(torch.ones(1, 4)).detach(), allreduce(addends, group)


def run_three(folder):
    return run_cases(3, folder), *run_sums()


def run_four(folder):
    return run_cases(2, folder), run_cases(4, folder)


def test_three_ranks(tmp_path):
    for group, biased, total in run_on_ranks(run_three, 3, tmp_path):
        assert group == [0, 1, 2]
        assert biased.tolist() == [[1, 1, 1, 1]]
        assert total.tolist() == [1, 1, 1]


def test_four_ranks_as_two_groups_and_as_one_over_tcp(tmp_path, monkeypatch):
    over_tcp = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "tcp,self",
        "OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8",
        "MPIR_CVAR_NOLOCAL": "1",
    }
    for name, value in over_tcp.items():
        monkeypatch.setenv(name, value)
    pairs, wholes = zip(*run_on_ranks(run_four, 4, tmp_path), strict=True)
    assert pairs == ([0, 1], [0, 1], [2, 3], [2, 3])
    assert wholes == ([0, 1, 2, 3],) * 4


def run_mistakes(folder):
    rank, mapping, x = glulam.mpi_rank(), my_mapping(), Case().tokens(3)
    model, group = Case().model(), [0, 1]
    engine, shard = build_rank(model, rank, 2), glulam.shard(model, mapping)
    sharded_first = glulam.quantize_model(shard, "fp8", [Case().tokens(16)])
    linear = glulam.shard(ColumnLinear(8, 8), mapping)
    blocked = folder / "notes"
    mistakes = {
        "builds": lambda: load_engine(folder / f"build{rank}")(x),
        "ranges": lambda: build_rank(model, rank, 2, max_tokens=8 + rank)(x),
        "same rank": lambda: load_engine(folder / "build0", rank=0)(x),
        "job size": lambda: load_engine(folder / "three"),
        "group size": lambda: allreduce(x, [0, 1, 2]),
        "tokens": lambda: engine(x[: 1 + rank]),
        "order": lambda: (allreduce if rank else allgather)(x, group),
        "dtype": lambda: allreduce(x > 0, group),
        "folder": lambda: engine.save(blocked),
        "two folders": lambda: engine.save(folder / f"own{rank}"),
        "mlp gradient": lambda: shard(x.clone().requires_grad_()).sum().backward(),
        "weight gradient": lambda: linear(x).sum().backward(),
    }
    errors = {name: error_of(mistake) for name, mistake in mistakes.items()}
    Case().check(engine(x), model(x))
    Case(scheme="fp8").check(sharded_first(x), Case(scheme="fp8").model()(x))
    Case().check(load_engine(folder / "build0")(x), model(x))
    run_cases(2, folder / "cases")
    return errors


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    for seed in (0, 1):
        save_ranks(Case().model(seed), 2, folder / f"build{seed}")
    save_ranks(Case().model(), 3, folder / "three")
    (folder / "notes").mkdir()
    (folder / "notes" / "todo.txt").touch()
    return run_on_ranks(run_mistakes, 2, folder)


def test_two_ranks_are_both_told_of_each_mistake_and_then_go_on(errors):
    wanted = {
        "builds": "ParallelError: the ranks hold different builds: rank 0 has build",
        "ranges": "rank 0 has input float32 [1..8, 8] and rank 1 has input float32 [1..9, 8]",
        "same rank": "the ranks [0, 1] hold the engines of the ranks [0, 0]",
        "job size": "built for 3 ranks, but this job has 2; start it with `mpirun -n 3`",
        "group size": "needs 3 ranks, but this job has 2",
        "tokens": "is in an all-reduce of float32 [2, 8]",
        "order": "is in an all-gather of float32 [3, 8]",
        "dtype": "an all-reduce cannot add bool",
        "folder": "holds todo.txt and no glulam engine",
        "two folders": "save all ranks in one folder",
        "mlp gradient": "gradients do not flow through an all-reduce",
        "weight gradient": "gradients do not flow through an all-gather",
    }
    for told in errors:
        for name, words in wanted.items():
            assert words in told[name]


def fail_on_rank_1(message):
    if glulam.mpi_rank() == 1:
        raise KeyError(message)
    allreduce(torch.ones(1), [0, 1])


def test_run_on_ranks_gives_the_failing_ranks_traceback():
    with pytest.raises(ParallelError, match=r"(?s)rank 1 failed.*raise KeyError.*'no such token'"):
        run_on_ranks(fail_on_rank_1, 2, "no such token")


def test_run_on_ranks_keeps_to_its_timeout():
    with pytest.raises(ParallelError, match=r"took more than 0\.5 s"):
        run_on_ranks(fail_on_rank_1, 2, "", timeout=0.5)


def test_run_on_ranks_refuses_what_a_rank_cannot_import():
    with pytest.raises(ArgumentError, match="top level"):
        run_on_ranks(lambda: None, 2)


def test_a_job_started_from_a_rank_is_a_new_one(monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.delenv("OMP_NUM_THREADS")
    command, environment = local_launch(4 * os.cpu_count(), ["true"])
    assert command[1:] == ["-n", str(4 * os.cpu_count()), "true"]
    assert not {"PMIX_RANK", "OMPI_COMM_WORLD_SIZE"} & set(environment)
    assert environment["OMP_NUM_THREADS"] == "1"


def test_a_missing_mpirun_is_named(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name, path: None)
    with pytest.raises(DependencyError, match="pip install mpich"):
        local_launch(2, ["true"])


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "5"])
def test_a_timeout_must_be_positive(seconds):
    with pytest.raises(ArgumentError, match="positive"):
        glulam.set_timeout(seconds)


@pytest.mark.parametrize(
    ("seconds", "kept"), [(np.int64(5), 5), (10**400, np.inf)], ids=["numpy", "vast"]
)
def test_a_timeout_may_be_any_number(seconds, kept, monkeypatch):
    monkeypatch.setattr(watchdog, "_timeout", None)
    glulam.set_timeout(seconds)
    assert watchdog._timeout == kept


def test_a_local_job_has_any_integer_of_ranks_within_reason():
    assert local_launch(np.int64(2), ["true"]).command[1:] == ["-n", "2", "true"]
    with pytest.raises(ArgumentError, match="at most 4,096"):
        local_launch(10**9, ["true"])
