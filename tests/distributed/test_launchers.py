"""What a process makes of each launcher. Slurm's variables are those that version 22.05 sets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.sharding import Case, error_of, mpirun, my_mapping

import glulam
from glulam.checkpoint import save_checkpoint
from glulam.cli import main
from glulam.distributed import job, mpi
from glulam.distributed.launch import local_launch
from glulam.errors import ParallelError

PATHS = {"PYTHONPATH": os.pathsep.join([str(Path(glulam.__file__).parents[1]), *sys.path])}

SBATCH = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8"
SRUN = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8"
SRUN_PMIX = f"{SRUN} PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.7.0"
SRUN_ALONE = f"{SBATCH} SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0"
TORCHRUN = "RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.fixture
def under(monkeypatch):
    """Sets a launcher's variables, in a process that cannot import mpi4py."""
    for name in ("mpi4py", "mpi4py.MPI"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(mpi, "library", mpi.library.__wrapped__)
    return lambda text: [monkeypatch.setenv(*pair) for pair in variables(text).items()]


@pytest.mark.parametrize(
    ("launcher", "place"),
    [
        (SBATCH, (0, 1)),
        (SRUN, (5, 8)),
        (SRUN_ALONE, (0, 1)),
        (TORCHRUN, (3, 4)),
        (f"{SRUN_PMIX} {TORCHRUN}", (3, 4)),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", (0, 1)),
    ],
    ids=["sbatch", "srun", "srun alone", "torchrun", "torchrun in srun", "mpirun in srun"],
)
def test_a_process_knows_its_place_without_mpi(launcher, place, under):
    under(launcher)
    assert (glulam.mpi_rank(), glulam.mpi_world_size()) == place


@pytest.mark.parametrize(
    ("launcher", "gpu"),
    [
        (SRUN_PMIX, 1),
        (f"{SBATCH} PMI_RANK=2", 2),
        (f"{SBATCH} PMI_RANK=6 MPI_LOCALRANKID=1", 1),
        (SRUN, 3),
        (f"{SRUN_PMIX} {TORCHRUN}", 3),
    ],
    ids=["srun", "inherited", "mpiexec", "the user's choice", "torchrun in srun"],
)
def test_only_a_ranks_own_launcher_picks_its_gpu(launcher, gpu, under, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    under(launcher)
    assert mpi.rank_device().index == gpu


def work_alone(folder):
    case, x = Case(scheme="fp8"), Case().tokens(3)
    model = glulam.quantize_model(Case().model(), "fp8", [case.tokens(16)], report=True)
    save_checkpoint([model], folder / "checkpoint")
    glulam.build(glulam.load_mlp(folder / "checkpoint"), backend="torch").save(folder / "engine")
    case.check(glulam.load_engine(folder / "engine")(x), model(x))


@pytest.mark.parametrize(
    "launcher", ["PMIX_RANK=1", SRUN, SRUN_ALONE], ids=["pmix", "srun", "alone"]
)
def test_one_rank_needs_no_mpi(launcher, under, tmp_path):
    under(launcher)
    work_alone(tmp_path)
    assert main(["run", str(tmp_path / "engine"), "--repeat=1"]) == 0


@pytest.mark.parametrize("launcher", [SRUN, SRUN_ALONE], ids=["srun", "alone"])
def test_the_commands_work_alone_in_a_task_of_srun(launcher, under, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint([Case().model()], "checkpoint")
    under(launcher)
    assert main(["build", "checkpoint", "-o", "engine", "--backend=torch"]) == 0
    assert main(["run", "engine", "--repeat=1", "--output=x.npy"]) == 0
    assert main(["run", "checkpoint", "--input=x.npy", "--backend=torch", "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["ranks"] == 1


def test_a_worker_without_mpi_saves_every_rank_in_turn(under, tmp_path):
    under(TORCHRUN)
    shards = [glulam.shard(Case().model(), glulam.Mapping(4, rank, tp_size=4)) for rank in range(4)]
    for shard in shards:
        glulam.build(shard, backend="torch").save(tmp_path / "engine")
        save_checkpoint([shard], tmp_path / "checkpoint")
    assert len(list(tmp_path.glob("*/rank*"))) == 8


def test_a_collective_under_a_plain_srun_is_refused(under):
    under(SRUN)
    with pytest.raises(ParallelError, match=r"rank 5 of 8, but was started without MPI.*=pmix"):
        glulam.shard(Case().model(), my_mapping())(Case().tokens(3))


def torchrun_worker(folder):
    folder = Path(folder, os.environ["RANK"])
    work_alone(folder)
    engine = glulam.build(glulam.shard(Case().model(), my_mapping()), backend="torch")
    (folder / "error").write_text(error_of(engine, Case().tokens(3)))


def test_under_torchrun_one_rank_works_and_tensor_parallelism_is_refused(tmp_path):
    script = f"import runpy; runpy.run_path({__file__!r})['torchrun_worker']({str(tmp_path)!r})"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *meeting, sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | PATHS, check=True)
    for rank in "01":
        error = (tmp_path / rank / "error").read_text()
        assert f"ParallelError: this process is rank {rank} of 2, but was started without" in error


@pytest.mark.mpi
def test_a_job_started_from_a_worker_of_torchrun_is_an_mpi_job(under, monkeypatch):
    under(TORCHRUN)
    rank = variables("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2")
    monkeypatch.setattr(os, "environ", local_launch(2, ["true"]).environment | rank)
    assert job.has_other_ranks() and job.launcher_rank() == 1


UNTOUCHED = """import os, signal, sys, threading, torch
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return sys.exit, sys.excepthook, handlers, threading.enumerate(), dict(os.environ)
before = state()
import glulam
mapping = glulam.Mapping(glulam.mpi_world_size(), glulam.mpi_rank())
glulam.build(glulam.shard(glulam.layers.MLP(4, 4, "relu"), mapping), 4, "torch")(torch.ones(4))
print(state() == before, "mpi4py" in sys.modules)"""


@pytest.mark.parametrize("launcher", ["", SRUN_ALONE, TORCHRUN], ids=["none", "alone", "torchrun"])
def test_a_process_with_no_other_mpi_rank_is_left_untouched(launcher):
    environment = os.environ | PATHS | variables(launcher)
    printed = subprocess.check_output([sys.executable, "-c", UNTOUCHED], env=environment, text=True)
    assert printed == "True False\n"


@pytest.mark.mpi
def test_the_only_rank_of_mpirun_is_left_untouched():
    assert mpirun(1, "-c", UNTOUCHED)[:2] == (0, "True False\n")
