"""A checkpoint's folder only ever holds one whole model, whatever happens to a save."""

import errno
import fcntl
import itertools
import json
import os
import resource
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import torch
from safetensors.torch import save as serialized
from support.models import assert_same_layer, edit_config, rank_of, write_llama

import glulam
from glulam.checkpoint import load_mlp, save, save_checkpoint
from glulam.checkpoint.writing import config_of
from glulam.errors import ArgumentError, CheckpointError, ParallelError
from glulam.layers import MLP, GatedMLP
from glulam.testing import run_on_ranks

CHANGING = {"mkdir", "chmod", "utime", "write", "fsync", "rename", "replace", "unlink", "rmdir"}


def model(seed):
    torch.manual_seed(seed)
    return GatedMLP(16, 60, "silu")


def seed_in(folder):
    """Which of the models the folder holds. A mix of them is none."""
    loaded = load_mlp(folder).state_dict()
    for seed in range(3):
        if all(torch.equal(x, loaded[name]) for name, x in model(seed).state_dict().items()):
            return seed
    return None


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def files_of(*ranks):
    return ["config.json", *(f"rank{rank}.safetensors" for rank in ranks)]


def fork():
    with warnings.catch_warnings(action="ignore"):  # of threads, which the child never needs
        return os.fork()


def interrupted(save, step, action):
    """Call `save`, and `action` before the step-th call that changes the file system."""
    steps = itertools.count()

    def hook(frame, event, function):
        if event == "c_call" and function.__name__ in CHANGING and next(steps) == step:
            action()

    sys.setprofile(hook)
    try:
        save()
    finally:
        sys.setprofile(None)


def killed(save, step):
    """Whether a child that calls `save` had so many steps, and was killed there."""
    if not (child := fork()):
        try:
            interrupted(save, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(0)
    return bool(os.waitpid(child, 0)[1])


@pytest.mark.parametrize(("ranks", "converts"), [(3, False), (2, False), (3, True)])
def test_a_save_that_is_killed_at_any_step_leaves_a_whole_model(ranks, converts, tmp_path):
    source, folder, seen = tmp_path / "source", tmp_path / "folder", []
    save_checkpoint(model(1), source)
    new = source if converts else model(1)
    for step in itertools.count():
        save_checkpoint(model(0), folder, 3)
        assert names(folder) == files_of(0, 1, 2)
        was_killed = killed(lambda: save_checkpoint(new, folder, ranks), step)
        seen.append(seed_in(folder))
        if not was_killed:
            break
    assert set(seen) == {0, 1}
    assert seen == sorted(seen)
    assert min(seen.count(0), seen.count(1)) > 5


def test_a_rank_that_is_killed_in_its_own_folder_joins_no_older_one(tmp_path):
    def save_beside_a_rank_elsewhere():
        """The steps that a rank of a job takes when no other sees its folder."""
        part = [glulam.shard(model(1), rank_of(2, 0))]
        with save._staging(tmp_path) as stage:
            save._write(stage, 0, part, config_of(part))
            save._replace(stage, config_of(part))

    for step in itertools.count():
        save_checkpoint(model(0), tmp_path, 2)
        was_killed = killed(save_beside_a_rank_elsewhere, step)
        with suppress(CheckpointError):
            assert seed_in(tmp_path) == 0
        if not was_killed:
            break
    assert names(tmp_path) == files_of(0)


def test_a_full_disk_leaves_the_previous_model(tmp_path):
    save_checkpoint(model(0), tmp_path, 3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=f"cannot save .*{os.strerror(errno.EFBIG)}"):
            save_checkpoint(model(1), tmp_path, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (names(tmp_path), seed_in(tmp_path)) == (files_of(0, 1, 2), 0)


def test_saves_and_loads_may_overlap(tmp_path):
    models, x = [model(seed) for seed in range(3)], torch.randn(2, 16)
    results = [mlp(x).tolist() for mlp in models]
    save_checkpoint(models[0], tmp_path, 3)

    def churn(mlp):
        for _ in range(10):
            save_checkpoint(mlp, tmp_path, 3)
            assert load_mlp(tmp_path)(x).tolist() in results

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, models))
    assert names(tmp_path) == files_of(0, 1, 2)


@pytest.mark.parametrize("parent_dies", [False, True])
@pytest.mark.parametrize("kind", ["checkpoint", "engine"])
def test_a_child_that_is_forked_during_a_save_holds_no_lock(kind, parent_dies, tmp_path):
    engine = glulam.build(model(0), max_tokens=8, backend="torch")
    save = {"engine": engine.save, "checkpoint": lambda to: save_checkpoint(model(0), to)}[kind]

    def fork_a_bystander():
        if not fork():
            os.write(started, b".")
            os.read(released, 1)
            os._exit(0)
        if parent_dies:
            os.kill(os.getpid(), signal.SIGKILL)

    for step in itertools.count():
        (released, release), (has_started, started) = os.pipe(), os.pipe()
        if not (parent := fork()):
            try:
                os.close(release)
                interrupted(lambda: save(tmp_path), step, fork_a_bystander)
            finally:
                os._exit(0)
        os.close(started)
        try:
            os.waitpid(parent, 0)
            forked = os.read(has_started, 1)
            for folder in [tmp_path, *tmp_path.glob(".saving-*")]:
                descriptor = os.open(folder, os.O_RDONLY)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.close(descriptor)
        finally:
            for end in (release, released, has_started):
                os.close(end)
        if not forked:
            break
    assert step > 5
    assert len(names(tmp_path)) == 2


def test_a_save_removes_older_ranks_and_no_file_of_the_users(tmp_path):
    save_checkpoint(model(0), tmp_path, 4)
    (tmp_path / "rank3.safetensors.bak").write_text("mine")
    save_checkpoint(model(1), tmp_path, 2)
    assert (names(tmp_path), seed_in(tmp_path)) == ([*files_of(0, 1), "rank3.safetensors.bak"], 1)


@pytest.mark.parametrize("name", ["rank0.safetensors", "rank5.safetensors"])
@pytest.mark.parametrize("data", [b"mine", serialized({"lm_head.weight": torch.ones(1)})], ids=len)
def test_a_rank_file_of_the_users_is_not_lost(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=f"saving would remove {name}"):
        save_checkpoint(model(0), tmp_path)
    assert (names(tmp_path), (tmp_path / name).read_bytes()) == ([name], data)


def test_our_own_ranks_are_replaced_even_without_a_config(tmp_path):
    save_checkpoint(model(0), tmp_path, 3)
    (tmp_path / "config.json").unlink()
    save_checkpoint(model(1), tmp_path, 2)
    assert (names(tmp_path), seed_in(tmp_path)) == (files_of(0, 1), 1)


def test_a_first_save_that_is_killed_at_any_step_does_not_stop_the_next(tmp_path):
    for step in itertools.count():
        folder = tmp_path / str(step)
        was_killed = killed(partial(save_checkpoint, model(0), folder, 3), step)
        save_checkpoint(model(1), folder, 2)
        assert (names(folder), seed_in(folder)) == (files_of(0, 1), 1)
        if not was_killed:
            break


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_the_files_follow_the_umask(umask, mode, tmp_path):
    before = os.umask(umask)
    try:
        save_checkpoint(model(0), tmp_path, 2)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {mode}


def test_what_could_not_be_loaded_replaces_nothing(tmp_path):
    save_checkpoint(model(0), tmp_path)
    pruned, half_biased = MLP(8, 8, "relu"), MLP(8, 8, "relu")
    pruned.fc = glulam.layers.ColumnLinear(8, 4)
    half_biased.fc.bias = None
    with torch.device("meta"):
        empty = model(1)
    for mlp, message in ((pruned, "the shape"), (half_biased, "bias is missing"), (empty, "meta")):
        with pytest.raises(ArgumentError, match=message):
            save_checkpoint(mlp, tmp_path)
    assert (names(tmp_path), seed_in(tmp_path)) == (files_of(0), 0)


def test_another_folder_is_never_overwritten(tmp_path):
    write_llama(tmp_path / "llama")
    glulam.build(model(0), backend="torch").save(tmp_path / "engine")
    for folder in tmp_path.iterdir():
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(CheckpointError, match="holds another model"):
            save_checkpoint(model(1), folder)
        with pytest.raises(ArgumentError, match="while it is read"):
            save_checkpoint(folder, folder)
        with pytest.raises(CheckpointError, match="cannot save"):
            save_checkpoint(model(1), folder / "config.json" / "below")
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


def save_part(seed, rank, folder, ranks=2):
    save_checkpoint([glulam.shard(model(seed), rank_of(ranks, rank))], folder)


def test_each_rank_writes_and_reads_only_its_own_file(tmp_path):
    save_part(0, 1, tmp_path)
    part = load_mlp(tmp_path, mapping=rank_of(2, 1))
    assert_same_layer(part, glulam.shard(model(0), rank_of(2, 1)))
    with pytest.raises(CheckpointError, match=r"rank0\.safetensors is missing"):
        load_mlp(tmp_path)
    save_part(0, 0, tmp_path)
    assert seed_in(tmp_path) == 0


def test_ranks_saved_in_turn_go_by_what_the_config_says(tmp_path):
    save_part(0, 0, tmp_path)
    edit_config(tmp_path, producer={"name": "glulam", "version": "0.0.1"})
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), "utf-8-sig")
    save_part(0, 1, tmp_path)
    assert seed_in(tmp_path) == 0


def test_one_rank_is_never_mixed_into_an_older_checkpoint(tmp_path):
    save_checkpoint(model(0), tmp_path, 2)
    for rank, ranks in ((0, 2), (3, 4)):
        with pytest.raises(ArgumentError, match="would be mixed"):
            save_part(1, rank, tmp_path, ranks)
    assert seed_in(tmp_path) == 0
    for name in files_of(0):
        (tmp_path / name).unlink()
    with pytest.raises(ArgumentError, match="would be mixed"):
        save_part(1, 0, tmp_path)
    assert names(tmp_path) == ["rank1.safetensors"]


def test_a_save_that_came_in_between_is_not_mixed_into(tmp_path):
    with pytest.raises(ArgumentError, match="would be mixed"):
        interrupted(
            lambda: save_part(1, 0, tmp_path), 3, lambda: save_checkpoint(model(0), tmp_path, 2)
        )
    assert seed_in(tmp_path) == 0


def test_parts_for_different_ranks_are_not_one_ranks_layers(tmp_path):
    with pytest.raises(ArgumentError, match=r"for the ranks \[0, 1\]"):
        save_checkpoint([glulam.shard(model(0), rank_of(2, r)) for r in (0, 1)], tmp_path)


def save_as_a_job(root):
    rank = glulam.mpi_rank()
    save_part(1, rank, root / "shared")
    save_part(1, rank, root / f"own{rank}")
    for turn in range(2):
        save_part(1, turn, root / "in turn")
    with pytest.raises(ArgumentError, match="parts of different models"):
        save_checkpoint(glulam.shard(MLP(8, 8 + rank, "relu"), rank_of(2, rank)), root / "shared")
    fcntl.flock = lambda *arguments: None  # as between hosts that share a folder over NFS
    save_part(1, rank, root / "no locks")
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with pytest.raises(CheckpointError, match=f"rank 1: .*{os.strerror(errno.EFBIG)}"):
        save_part(2, rank, root / "shared")


@pytest.mark.mpi
def test_the_ranks_of_a_job_save_to_one_folder_or_each_to_its_own(tmp_path):
    for name in ("shared", "own0", "own1"):
        save_checkpoint(model(0), tmp_path / name, 3 if name == "shared" else 2)
    run_on_ranks(save_as_a_job, 2, tmp_path)
    for name in ("shared", "in turn", "no locks"):
        assert (names(tmp_path / name), seed_in(tmp_path / name)) == (files_of(0, 1), 1)
    for rank in range(2):
        folder, mapping = tmp_path / f"own{rank}", rank_of(2, rank)
        assert names(folder) == files_of(rank)
        assert_same_layer(load_mlp(folder, mapping=mapping), glulam.shard(model(1), mapping))


def save_and_lose_a_rank(folder):
    save_part(1, glulam.mpi_rank(), folder)
    if glulam.mpi_rank() == 1:
        raise OSError("the rank is lost")
    save_part(2, 0, folder)


@pytest.mark.mpi
def test_the_ranks_of_a_job_replace_a_checkpoint_together_or_not_at_all(tmp_path):
    save_checkpoint(model(0), tmp_path, 2)
    with pytest.raises(ParallelError, match="the rank is lost"):
        run_on_ranks(save_and_lose_a_rank, 2, tmp_path)
    assert seed_in(tmp_path) == 1
