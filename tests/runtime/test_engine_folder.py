"""Saving and loading: what a folder holds, and that it only ever holds one whole engine."""

import errno
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.launches import Function
from support.sharding import Case, build_rank, save_ranks

import glulam
from glulam.errors import ArgumentError, EngineError, ParallelError
from glulam.quantization.schemes import SCHEMES
from glulam.runtime import load_engine, saving
from glulam.runtime.loading import verify_files
from glulam.runtime.storage import saves
from glulam.runtime.storage.checks import MOST_BYTES
from glulam.runtime.storage.folder import read_config
from glulam.runtime.storage.plan import serialize

CASE = Case()
X = CASE.tokens(3)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def build(seed=0):
    return glulam.build(CASE.model(seed), max_tokens=8, backend="torch")


def plans(folder):
    ranks = range(len(read_config(folder).ranks))
    return [serialize(load_engine(folder, rank=rank)._program) for rank in ranks]


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_a_loaded_engine_is_the_saved_one(scheme, tmp_path):
    case = Case(layout="blocks", scheme=scheme, dtype=torch.bfloat16)
    engine = glulam.build(case.model(), max_tokens=8, backend="torch")
    engine.save(tmp_path / "new" / "folder")
    loaded = load_engine(str(tmp_path / "new" / "folder"))
    assert torch.equal(loaded(case.tokens(2, 9)), engine(case.tokens(2, 9)))
    assert loaded.explain() == engine.explain()
    loaded.save(tmp_path / "copy")
    assert read_config(tmp_path / "copy") == read_config(tmp_path / "new" / "folder")


@pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])
def test_one_process_saves_every_rank(backend, tmp_path):
    save_ranks(Case(dtype=torch.float16).model(), 2, tmp_path, backend, max_tokens=64)
    assert names(tmp_path) == ["config.json", "rank0.engine", "rank1.engine"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["glulam_version"]) == (2, glulam.__version__)
    assert (config["backend"], config["mapping"]["tp_size"]) == (backend, 2)
    assert (config["tensorrt_version"] is None) == (backend != "tensorrt")
    assert config["ranks"][1]["inputs"][0]["ranges"][0]["max"] == [64, 8]
    engine = load_engine(tmp_path, rank=1)
    assert (engine.backend, engine.max_tokens) == (backend, 64)
    assert engine.mapping == glulam.Mapping(2, 1, tp_size=2)
    with pytest.raises(ParallelError, match=r"built for 2 ranks, but this job has 1.*mpirun -n 2"):
        load_engine(tmp_path)
    with pytest.raises(ParallelError, match="mpirun -n 2"):
        engine(X.half())
    with pytest.raises(ArgumentError, match="ranks 0 to 1, not 2"):
        load_engine(tmp_path, rank=2)


def test_a_rebuild_shows_only_when_its_last_rank_is_saved(tmp_path):
    save_ranks(CASE.model(0), 3, tmp_path)
    old = verify_files(tmp_path)
    build_rank(CASE.model(1), 0, 2).save(tmp_path)
    assert verify_files(tmp_path) == old
    with pytest.raises(EngineError, match=r"not finished; save the ranks \[1\]"):
        load_engine(tmp_path, rank=0)
    save_ranks(CASE.model(2), 2, tmp_path)  # starts anew, so the rank of seed 1 is dropped
    assert names(tmp_path) == ["config.json", "rank0.engine", "rank1.engine"]
    assert plans(tmp_path) == [serialize(build_rank(CASE.model(2), r, 2)._program) for r in (0, 1)]


def test_an_unfinished_save_is_reported_at_exit(tmp_path, caplog):
    build_rank(CASE.model(), 1, 2).save(tmp_path)
    with pytest.raises(EngineError, match="its save lacks some ranks"):
        read_config(tmp_path)
    saves._drop_unfinished()
    assert "the ranks [0] are missing" in caplog.text
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"max_tokens": 4}, r"rank 0 has input float32 \[1..8192, 8\] and rank 1 has .*1..4"),
        ({"backend": "triton"}, "rank 0 has backend torch and rank 1 has backend triton"),
        ({"world": 3}, "rank 0 has mapping .*'world_size': 2.* and rank 1 .*'world_size': 3"),
        ({"model": Case(scheme="int8").model()}, "rank 0 has steps"),
        ({"rank": 0}, r"the ranks \[1\] are missing"),
    ],
)
def test_ranks_that_do_not_belong_together_are_not_saved(second, message, tmp_path):
    first = {"model": CASE.model(), "rank": 0, "world": 2}
    with pytest.raises(EngineError, match=message), saving(tmp_path) as draft:
        draft.add(build_rank(**first))
        pickle.loads(pickle.dumps(draft)).add(build_rank(**first | {"rank": 1} | second))
    assert names(tmp_path) == []


def stop_at(count, action):
    """A profile hook that acts before the count-th call that changes the file system."""
    calls = itertools.count()
    changing = {"mkdir", "write", "flush", "fsync", "rename", "replace", "unlink", "rmdir"}

    def hook(frame, event, function):
        if event == "c_call" and function.__name__ in changing and next(calls) == count:
            action()

    return hook


def test_a_save_that_is_killed_at_any_step_leaves_a_whole_engine(tmp_path):
    old, new = ([build_rank(CASE.model(n), r, n) for r in range(n)] for n in (3, 2))
    wanted = [[serialize(engine._program) for engine in ranks] for ranks in (old, new)]
    seen = []
    for count in itertools.count():
        for engine in old:
            engine.save(tmp_path)
        assert names(tmp_path) == ["config.json", "rank0.engine", "rank1.engine", "rank2.engine"]
        with warnings.catch_warnings(action="ignore"):  # of threads, which the child never needs
            child = os.fork()
        if not child:
            try:
                sys.setprofile(stop_at(count, lambda: os.kill(os.getpid(), signal.SIGKILL)))
                for engine in new:
                    engine.save(tmp_path)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        seen.append(wanted.index(plans(tmp_path)))
        if not killed:
            break
    assert seen == sorted(seen)
    assert min(seen.count(0), seen.count(1)) > 5


def test_a_full_disk_leaves_the_previous_engine(tmp_path):
    build(0).save(tmp_path)
    engine, limits = build(1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(EngineError, match=f"cannot save .*{os.strerror(errno.EFBIG)}"):
            engine.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path) == ["config.json", "rank0.engine"]
    assert torch.equal(load_engine(tmp_path)(X), build(0)(X))


def test_saves_and_loads_may_overlap(tmp_path):
    engines = [build(seed) for seed in range(3)]
    engines[0].save(tmp_path)
    results = [engine(X).tolist() for engine in engines]

    def churn(engine):
        for _ in range(10):
            with saving(tmp_path) as draft:
                draft.add(engine)
            assert load_engine(tmp_path)(X).tolist() in results

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, engines))
    assert names(tmp_path) == ["config.json", "rank0.engine"]


@pytest.mark.parametrize("name", ["config.json", "notes.txt", "rank0.engine"])
def test_another_folder_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"model_type": "llama"}')
    with pytest.raises(EngineError, match=f"holds {name} and no glulam engine"):
        build().save(tmp_path)
    with pytest.raises(EngineError, match="cannot save"):
        build().save(tmp_path / name)
    with pytest.raises(EngineError, match=r"is not a.* engine"):
        load_engine(tmp_path)
    assert names(tmp_path) == [name]
    assert (tmp_path / name).read_text() == '{"model_type": "llama"}'


def test_a_damaged_engine_can_be_replaced_and_the_users_files_stay(tmp_path):
    build(0).save(tmp_path)
    (tmp_path / "README").write_text("mine")
    os.truncate(tmp_path / "config.json", 100)
    build(1).save(tmp_path)
    assert names(tmp_path) == ["README", "config.json", "rank0.engine"]
    assert torch.equal(load_engine(tmp_path)(X), build(1)(X))


def test_a_rank_of_another_build_is_refused(tmp_path):
    for seed in (0, 1):
        save_ranks(CASE.model(seed), 2, tmp_path / str(seed))
    shutil.copy(tmp_path / "1" / "rank1.engine", tmp_path / "0")
    with pytest.raises(EngineError, match=r"rank1.engine does not match its checksum"):
        load_engine(tmp_path / "0", rank=1)
    with pytest.raises(EngineError, match=r"rank1.engine"):
        verify_files(tmp_path / "0")


def test_missing_and_oversized_files_are_refused_by_name(tmp_path):
    with pytest.raises(EngineError, match="absent"):
        load_engine(tmp_path / "absent")
    build().save(tmp_path)
    (tmp_path / "rank0.engine").unlink()
    with pytest.raises(EngineError, match=r"rank0.engine is missing"):
        load_engine(tmp_path)
    os.truncate(tmp_path / "config.json", MOST_BYTES + 1)
    with pytest.raises(EngineError, match=r"config.json has 16,777,217 bytes, and the limit"):
        load_engine(tmp_path)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_an_engine_that_could_not_be_loaded_replaces_nothing(backend, tmp_path):
    build().save(tmp_path)
    deep = Function(lambda x: (2 * x.view([-1, *[1] * 16, 8])).view([-1, 8]))
    with pytest.raises(EngineError, match="18 axes"):
        glulam.build(deep, backend=backend, example=X).save(tmp_path)
    assert torch.equal(load_engine(tmp_path)(X), build()(X))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    build().save("~/engine")
    assert names(tmp_path) == ["engine"]
    assert torch.equal(load_engine("~/engine")(X), build()(X))
