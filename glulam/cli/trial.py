"""The whole job for one MLP: shard, build, run on every rank, and compare with the float layer."""

from __future__ import annotations

import copy
import math
import tempfile
from pathlib import Path

import torch

from glulam.backends.choice import choose_backend
from glulam.backends.tensorrt import api
from glulam.builder import build
from glulam.cli import output
from glulam.cli.build import write_engine
from glulam.cli.execute import Outcome, execute, execute_on_ranks
from glulam.cli.ranks import count_ranks
from glulam.cli.source import Source, describe, dtypes_of, scheme_name
from glulam.distributed import mpi
from glulam.distributed.job import has_other_ranks
from glulam.dtypes import dtype_name
from glulam.errors import EngineError
from glulam.layers.moe import Block
from glulam.mapping import Mapping
from glulam.runtime import Engine, load_engine
from glulam.runtime.storage.plan import serialize
from glulam.testing.compare import limit_for, measure
from glulam.transforms.shard import shard


def check_runs_here(
    backend: str | None,
    remedy: str = "leave out --backend, or make one to deploy with `glulam build`",
) -> None:
    if backend == "tensorrt" and not torch.cuda.is_available():
        raise EngineError(
            f"a TensorRT engine runs on a CUDA GPU, and torch finds none here; {remedy}"
        )


class Trial:
    """Making one checks that the job can run here, before any model is fetched."""

    def __init__(self, ranks: int | None, backend: str, repeat: int) -> None:
        check_runs_here(backend)
        self.in_job, self.ranks = has_other_ranks(), count_ranks(ranks)
        self.backend, self.repeat = backend, repeat
        self.spare_tensorrt = backend == "auto" and not torch.cuda.is_available() and api.is_rtx()

    def run(self, source: Source, mlp: Block, x: torch.Tensor, as_json: bool) -> torch.Tensor:
        """Print how `mlp`, which was made from `source`, does on `x`, and return its result."""
        self.backend = choose_backend(self.backend, dtypes_of(mlp))
        with torch.no_grad():
            expected = copy.deepcopy(source.mlp).double()(x.double())
        tokens = math.prod(x.shape[:-1])
        sizes, (y, device, seconds) = self._build_and_run(mlp, x, max(1, tokens))
        spare = self._spare_sizes(mlp, max(1, tokens)) if self.spare_tensorrt else None
        error = measure(y, expected)
        results = {
            "model": source.name,
            "dtype": dtype_name(mlp.dtype),
            "scheme": scheme_name(mlp),
            "backend": self.backend,
            "device": device,
            "ranks": self.ranks,
            "engine_bytes": sizes,
            "tensorrt_engine_bytes": spare,
            "tokens": tokens,
            "seconds": seconds,
            "error": error._asdict(),
        }
        not_run = "built but not run: with no GPU, the torch backend ran"
        kind = scheme_name(source.mlp) or "float"
        facts = {
            "model": source.name,
            "layer": describe(mlp),
            "backend": output.backend(self.backend),
            "device": f"{device}, {self.ranks} ranks" if self.ranks > 1 else device,
            "engine": output.sizes(sizes),
            "TensorRT": spare and f"{output.sizes(spare)}, {not_run}",
            "time": f"{output.duration(seconds)} for {tokens} tokens",
            "error": f"{100 * error.rms:.3g}% RMS against the unsharded {kind} model",
        }
        if as_json:
            output.print_json(results)
        else:
            output.print_facts(facts)
        if error.rms > (usual := limit_for(mlp.dtype, mlp.fc.scheme).rms):
            output.note(f"The error is above the {100 * usual:.3g}% that this precision explains.")
        return y

    def _build_and_run(self, mlp: Block, x: torch.Tensor, tokens: int) -> tuple[list[int], Outcome]:
        if self.in_job:
            sizes, engine = self._build_my_rank(mlp, self.backend, tokens)
            return sizes, execute(engine, x, self.repeat)
        with tempfile.TemporaryDirectory(prefix="glulam-run-") as temporary:
            folder = Path(temporary, "engine")
            sizes = write_engine(folder, mlp, self.ranks, self.backend, tokens, tokens)
            if self.ranks > 1:
                return sizes, execute_on_ranks(folder, self.ranks, x, self.repeat)
            return sizes, execute(load_engine(folder), x, self.repeat)

    def _spare_sizes(self, mlp: Block, tokens: int) -> list[int]:
        if self.in_job:
            return self._build_my_rank(mlp, "tensorrt", tokens)[0]
        with tempfile.TemporaryDirectory(prefix="glulam-run-") as folder:
            return write_engine(Path(folder), mlp, self.ranks, "tensorrt", tokens, tokens)

    def _build_my_rank(self, mlp: Block, backend: str, tokens: int) -> tuple[list[int], Engine]:
        """In a job that the user started, whose hosts may share no folder."""
        mapping = Mapping(self.ranks, mpi.mpi_rank(), tp_size=self.ranks)
        engine = build(shard(mlp, mapping), tokens, backend, opt_tokens=tokens)
        size = len(serialize(engine._program))
        return mpi.exchange(tuple(mapping.tp_group), "glulam run", size), engine
