"""Shard an FP8 MLP over the ranks of a job, save the engines, load them and run them.

    mpirun -n 2 python examples/mpirun_inference.py [FOLDER]

Any number of ranks will do, and without mpirun there is one. Each rank takes a GPU if there is any.
"""

import sys
import tempfile
from pathlib import Path

import torch
from mpi4py import MPI

import glulam
from glulam.layers import GatedMLP

HIDDEN, FFN = 256, 1000  # FFN need not divide by the number of ranks

rank, world = glulam.mpi_rank(), glulam.mpi_world_size()
glulam.set_timeout(120)  # a rank that is this late for a collective ends the job

# Every rank makes the same model. With a checkpoint, load_mlp(..., mapping=) reads only its part.
torch.manual_seed(0)
mlp = GatedMLP(HIDDEN, FFN, "silu", dtype="bfloat16")
calibration, x = torch.randn(2, 64, HIDDEN, dtype=torch.bfloat16)
fp8 = glulam.quantize_model(mlp, "fp8", calibration=[calibration])
shard = glulam.shard(fp8, glulam.Mapping(world_size=world, rank=rank, tp_size=world))

# All ranks save into one folder, and each loads its own part of it.
with tempfile.TemporaryDirectory() as temporary:
    folder = MPI.COMM_WORLD.bcast(sys.argv[1] if len(sys.argv) > 1 else temporary)
    glulam.build(shard, max_tokens=64).save(folder)
    engine = glulam.load_engine(folder)
    files = sorted(path.name for path in Path(folder).iterdir())

    # Every rank passes the whole input and gets the whole output.
    y = engine(x.to(engine.device)).cpu().float()

expected = mlp(x).detach().float()
error = (y - expected).norm() / expected.norm()
if rank == 0:
    print(f"Saved {', '.join(files)}\n{engine.explain()}")
    print(f"Relative error against the unsharded bfloat16 layer: {error:.1%}")
assert error < 0.08
