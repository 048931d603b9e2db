"""`Engine`: a built module that is called like a function."""

from __future__ import annotations

import torch

from glulam.backends.program import Program, Step
from glulam.backward_guard import without_gradient
from glulam.errors import ArgumentError
from glulam.graph.ports import choose_profile
from glulam.mapping import Mapping
from glulam.runtime import agreement, saves
from glulam.runtime.folder import PathLike
from glulam.runtime.replay import MOST_TOKENS, Replays, bucket_of


class Engine:
    """A snapshot of one rank's weights on one backend. `build` and `load_engine` make one.

    Each call follows the current CUDA stream and returns a tensor of its own. Threads may share
    an engine, except that all ranks must call an engine with collectives in the same order.
    """

    def __init__(self, program: Program, mapping: Mapping, build: str | None = None) -> None:
        self._program, self.mapping, self._build = program, mapping, build
        self._must_meet = bool(program.description.groups)
        (self._input,), (self._output,) = program.description.inputs, program.description.outputs
        self._tokenwise = program.description.tokenwise
        self._row = (1,) * (len(self._input.shape) - 2) + self._input.shape[-1:]
        self._max_tokens = self._input.range(0).max[0]
        self._replays = Replays(self._max_tokens)
        self._replayed: set[object] = set()

    @property
    def backend(self) -> str:
        return self._program.description.backend

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the input."""
        return self._input.dtype

    @property
    def device(self) -> torch.device | None:
        """Where inputs must be. None for the torch backend, which takes them anywhere."""
        return self._program.device()

    @property
    def max_tokens(self) -> int:
        """The most tokens that run at once. A longer input runs in pieces."""
        return self._max_tokens

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if type(x) is torch.Tensor and (x.shape, x.dtype, x.get_device()) in self._replayed:
            usual = not (x.requires_grad or torch._C._cuda_isCurrentStreamCapturing())
            if usual:  # with one token, the checks below would take as long as the kernels
                return self._replays.run(self._run, x)
        if self._must_meet:
            agreement.meet(self._program.description, self.mapping, self._build)
            self._must_meet = False
        self._program.check(self._input, x)
        if x.requires_grad:
            return without_gradient(self(x.detach()), x, "an engine")
        if not self._tokenwise:
            choose_profile([self._input], {self._input.name: x.shape})
            return self._run(x)
        if x.shape[-1:] != self._row[-1:]:
            raise ArgumentError(
                f"the engine's input needs a last axis of {self._row[-1]}, not {list(x.shape)}"
            )
        if x.dim() == 2 and len(self._row) == 1:
            return self._run_rows(x)
        y = self._run_rows(x.reshape(-1, *self._row))
        return y.view(*x.shape[:-1], y.shape[-1])

    def _run_rows(self, x: torch.Tensor) -> torch.Tensor:
        tokens, most = len(x), self._max_tokens
        if 0 < tokens <= most:
            if tokens > MOST_TOKENS or not x.is_cuda:
                return self._run_bucket(x) if self._program.compiles_each_shape else self._run(x)
            if torch.cuda.is_current_stream_capturing():
                # TensorRT captures only a shape that it has run, and the warm-up ran a bucket.
                return self._run_bucket(x) if self.backend == "tensorrt" else self._run(x)
            if x.dim() == 2:
                self._replayed.add((x.shape, x.dtype, x.get_device()))
            return self._replays.run(self._run, x)
        y = x.new_empty((*x.shape[:-1], self._output.shape[-1]), dtype=self._output.dtype)
        for start in range(0, tokens, most):
            y[start : start + most] = self._run_rows(x[start : start + most])
        return y

    def _run_bucket(self, x: torch.Tensor) -> torch.Tensor:
        tokens, bucket = len(x), min(bucket_of(len(x)), self._max_tokens)
        if tokens == bucket:
            return self._run(x)
        return self._run(torch.cat([x, x[:1].expand(bucket - tokens, *x.shape[1:])]))[:tokens]

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        return self._program.run({self._input.name: x})[self._output.name]

    def save(self, folder: PathLike) -> None:
        """Write config.json and rank<N>.engine, for `load_engine`.

        Every rank of a job calls this, or one process calls it for each rank in turn. The folder
        changes in one step, when the last rank is written. It must be new, empty or an engine's.
        """
        saves.save(self, folder)

    def explain(self) -> str:
        """A table of which kernel runs each step, and in which precision."""
        rows = [Step._fields, *self._program.description.steps]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([repr(self), *lines])

    def __repr__(self) -> str:
        place = f"rank {self.mapping.rank} of {self.mapping.world_size}"
        return f"Engine({self.backend}, {place}, input {self._input.range(0)})"
