"""`Engine`: a built module that is called like a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from glulam.backends.program import Program, Step
from glulam.backward_guard import without_gradient
from glulam.graph.ports import choose_profile
from glulam.mapping import Mapping
from glulam.runtime import agreement
from glulam.runtime.replay import Replays
from glulam.runtime.signature import Signature, fill
from glulam.runtime.storage import saves
from glulam.runtime.storage.language import Language
from glulam.runtime.tokens import TokenRunner
from glulam.safe_folder import PathLike


class Engine:
    """A snapshot of one rank's weights on one backend. `build` and `load_engine` make one.

    It is called as its module was. Each call follows the current CUDA stream and returns tensors
    of its own. Threads may share an engine that has neither collectives nor state.
    """

    language: Language | None = None

    def __init__(
        self,
        program: Program,
        mapping: Mapping,
        build: str | None = None,
        *,
        signature: Signature | None = None,
    ) -> None:
        self._program, self.mapping, self._build = program, mapping, build
        self._inputs, self._outputs = program.description.inputs, program.description.outputs
        names = ([port.name for port in ports] for ports in (self._inputs, self._outputs))
        self._signature = signature or Signature.of_ports(*names)
        self._tokens = TokenRunner(program) if self._signature.tokenwise else None
        self._must_meet = bool(program.description.groups)
        self._replays = Replays()

    @property
    def backend(self) -> str:
        return self._program.description.backend

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first input."""
        return self._inputs[0].dtype

    @property
    def device(self) -> torch.device | None:
        """Where inputs must be. None for the torch backend, which takes them anywhere."""
        return self._program.device()

    @property
    def max_tokens(self) -> int:
        """The longest first axis of the first input that runs at once."""
        return (*self._inputs[0].range(0).max, 1)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # With one token, the checks below would take as long as the kernels.
        if (
            self._tokens
            and len(args) == 1
            and not kwargs
            and (replay := self._tokens.replay_for(*args))
        ):
            return replay.run(args)[0]
        self._meet()
        given = self._signature.bind(args, kwargs)
        self._program.check(self._inputs, given)
        xs = [given[port.name] for port in self._inputs]
        source = next((x for x in xs if x.requires_grad), None)
        xs = xs if source is None else [x.detach() for x in xs]
        if self._tokens:
            ys: Sequence[torch.Tensor] = [self._tokens.run(xs[0])]
        else:
            choose_profile(self._inputs, {name: x.shape for name, x in given.items()})
            replayable = self._program.description.replayable
            ys = self._replays.run(self._run, xs) if replayable else self._run(xs)
        guarded = (without_gradient(y, source, "an engine") for y in ys)
        results = dict(zip((port.name for port in self._outputs), guarded, strict=True))
        return fill(self._signature.result, results)

    def _meet(self) -> None:
        if self._must_meet:
            agreement.meet(self._program.description, self.mapping, self._build)
            self._must_meet = False

    def _run(self, xs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = self._program.run({p.name: x for p, x in zip(self._inputs, xs, strict=True)})
        return [results[port.name] for port in self._outputs]

    def reset(self) -> None:
        """Fill the state, such as a `Cache`, with zeros, as it was before the first call."""
        self._program.reset()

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
        names = ["input"] if len(self._inputs) == 1 else [port.name for port in self._inputs]
        inputs = (f"{name} {port.range(0)}" for name, port in zip(names, self._inputs, strict=True))
        return f"Engine({self.backend}, {place}, {', '.join(inputs)})"
