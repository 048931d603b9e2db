"""A job under plain mpirun ends, soon and with the cause, however one of its ranks goes wrong."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.sharding import mpirun

import glulam
from glulam.distributed.launch import local_launch, run_job

pytestmark = pytest.mark.mpi

SCRIPT = Path(__file__).parents[1] / "support" / "faulty_job.py"
GPU = pytest.mark.gpu


def alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def survivors(output):
    """MPICH's launcher returns once it has sent the kill, so the ranks get a moment to go."""
    pids, deadline = re.findall(r"pid=(\d+)", output), time.monotonic() + 3
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(alive, pids))


@pytest.mark.parametrize(
    ("ranks", "fault", "cause"),
    [
        (3, "raise", r"rank 1 raised ValueError: a bad batch"),
        (2, "raise@start", r"rank 1 raised ValueError: a bad batch"),
        (2, "exit", r"rank 1 called sys.exit\(3\)"),
        (2, "leave", r"rank 0 waits in an all-reduce of float32 \[2, 8\], but rank 1 has exited"),
        (2, "leave@built", r"rank 0 waits in an engine's first call, but rank 1 has exited"),
        (2, "kill", r"(?i)signal:? 9"),
        (2, "stall", r"rank 0 timed out after 1 s in an all-reduce of float32 \[2, 8\]"),
        (2, "stall@start", r"(?s)Timeout \(0:00:01\).*wait_for_every_rank_to_start_mpi"),
        pytest.param(
            2, "stall cuda tensorrt", r"rank 0 timed out .* collective on the GPU", marks=GPU
        ),
        pytest.param(2, "stall@reshaped cuda tensorrt", r"timed out after 1 s|Timeout", marks=GPU),
        pytest.param(2, "leave cuda triton", r"on the GPU, but rank 1 has exited", marks=GPU),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_fault_ends_the_job(ranks, fault, cause):
    status, output, ended = mpirun(ranks, SCRIPT, *fault.split())
    assert status != 0, output
    assert re.search(cause, output), output
    assert "finished" not in output
    assert not survivors(output)
    if began := re.search(r"fault=(\d+\.\d+)", output):
        assert ended - float(began[1]) < 10, output


def test_a_normal_exit_is_silent(device):
    status, output, _ = mpirun(2, SCRIPT, "none", device.type)
    assert status == 0, output
    assert re.sub(r"(pid|fault)=[\d.]+", "", output).replace("\n", "") == "finished" * 2
    assert not survivors(output)


EXIT_WITH_MAIN = """import sys, glulam
def main():
    from mpi4py import MPI
    return 3 if MPI.COMM_WORLD.rank else MPI.COMM_WORLD.Barrier()
sys.exit(main())"""


def test_exiting_with_the_result_of_main_ends_the_job():
    status, output, _ = mpirun(2, "-c", EXIT_WITH_MAIN)
    assert status == 3 and "rank 1 called sys.exit(3)" in output, output


KNOWN_FAULT = """import time, glulam
from glulam.distributed import watchdog
from mpi4py import MPI
stuck = MPI.COMM_WORLD.rank == 1
watchdog.watch(watchdog.Wait("a sum", (0, 1), lambda: stuck, lambda: "its link is down"))
time.sleep(100)"""


def test_a_wait_with_a_known_fault_ends_the_job_without_the_timeout():
    status, output, _ = mpirun(2, "-c", KNOWN_FAULT)
    assert status and re.findall(r"rank (\d) waits in a sum, but its link is down", output) == ["1"]


def test_no_rank_outlives_the_timeout_of_a_job():
    sleep = "import os, time; print(f'pid={os.getpid()}', flush=True); time.sleep(100)"
    with pytest.raises(subprocess.TimeoutExpired) as raised:
        run_job(local_launch(2, [sys.executable, "-c", sleep]), timeout=2)
    assert not survivors((raised.value.output or b"").decode())


def descendants(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        lists = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return [each for pids in lists for child in pids for each in (child, *descendants(child))]
    return []


def ranks_under(pid):
    """Those that have loaded MPI, and so are about to run the engine."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return [p for p in descendants(pid) if "mpi4py" in Path(f"/proc/{p}/maps").read_text()]
    return []


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGHUP)], ids=["TERM", "HUP"]
)
def test_a_signal_to_the_command_ends_its_job_and_leaves_no_files(send, number, tmp_path):
    line = "run absent/model --offline-fallback --backend torch --tp 2 --repeat 10000000"
    places = {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(glulam.__file__).parents[1])}
    environment = os.environ | places | {"HF_HUB_OFFLINE": "1"}
    command = ["env", "--default-signal", sys.executable, "-m", "glulam", *line.split()]
    with subprocess.Popen(command, env=environment, start_new_session=True) as run:
        while run.poll() is None and len(ranks_under(run.pid)) < 2:
            time.sleep(0.1)
        job = descendants(run.pid)
        send(run.pid, number)
    left = survivors(" ".join(f"pid={pid}" for pid in job))
    for pid in left:
        os.kill(int(pid), signal.SIGKILL)
    assert (left, run.returncode) == ([], 128 + number)
    assert not list(tmp_path.glob("glulam-run-*"))
