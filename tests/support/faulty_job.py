"""A user's script in which rank 1 goes wrong: faulty_job.py FAULT[@MOMENT] [DEVICE [BACKEND]]."""

import os
import signal
import sys
import time

import torch

import glulam
from glulam.distributed.job import launcher_rank

fault, device, backend = sys.argv[1:] + ["cpu", "torch"][len(sys.argv) - 2 :]
fault, _, moment = fault.partition("@")
print(f"pid={os.getpid()}", flush=True)


def reach(point):
    if point != (moment or "running") or launcher_rank() != 1:
        return
    print(f"fault={time.time()}", flush=True)
    if fault == "raise":
        raise ValueError("a bad batch")
    if fault == "exit":
        sys.exit(3)
    if fault == "leave":
        raise SystemExit(0)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "stall":
        time.sleep(100)


if fault == "stall" and moment == "start":
    glulam.set_timeout(1)
reach("start")
world = glulam.mpi_world_size()
mapping = glulam.Mapping(world, glulam.mpi_rank(), tp_size=world)
mlp = glulam.layers.GatedMLP(8, 10, "silu", dtype="float16")
engine = glulam.build(glulam.shard(mlp, mapping), backend=backend)
x = torch.ones(2, 8, dtype=mlp.dtype, device=device)
reach("built")
engine(x).cpu()
if x.is_cuda:  # the wait then shows only in a synchronize, with no code of glulam's running
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        engine(x)
try:
    sys.exit(5)  # an exit that is caught, as around argparse, ends nothing
except SystemExit as caught:
    assert caught.code == 5
if fault == "stall":
    glulam.set_timeout(1)
reach("running")
if moment == "reshaped":  # for a new shape, TensorRT makes a context and gives it the communicator
    reach(moment)
    engine(x.repeat(20, 1)).cpu()
if fault == "exit":  # a wait that glulam knows nothing of
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
if x.is_cuda:
    graph.replay()
    torch.cuda.synchronize()
else:
    engine(x)
print("finished", flush=True)
sys.exit(0)
