"""A job under plain mpirun ends, soon and with the cause, however one of its ranks goes wrong."""

import re
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.sharding import mpirun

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
        (2, "leave", r"rank 0 waits in an all-reduce of float16 \[2, 8\], but rank 1 has exited"),
        (2, "leave@built", r"rank 0 waits in an engine's first call, but rank 1 has exited"),
        (2, "kill", r"(?i)signal:? 9"),
        (2, "stall", r"rank 0 timed out after 1 s in an all-reduce of float16 \[2, 8\]"),
        (2, "stall@start", r"(?s)Timeout \(0:00:01\).*wait_for_every_rank_to_start_mpi"),
        pytest.param(
            2, "stall cuda tensorrt", r"rank 0 timed out .* collective on the GPU", marks=GPU
        ),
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
