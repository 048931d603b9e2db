"""Running a program that treats each token alone: on any number of them, in any leading shape."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from glulam.backends.program import Program
from glulam.distributed import collectives, mpi
from glulam.errors import ArgumentError
from glulam.runtime.replay import Replay, capture, stream_of

MOST_TOKENS = 512
"""Above this, a call is long enough to hide its launches, and a replay's copies would cost more."""


def bucket_of(tokens: int) -> int:
    """What `tokens` is padded to. Up to MOST_TOKENS, that leaves Triton's size class as it is."""
    power = 1 << (tokens - 1).bit_length()
    step = power if tokens <= 64 else power // (8 if 256 < tokens <= MOST_TOKENS else 4)
    return tokens + -tokens % step


class TokenRunner:
    """Cuts many tokens into pieces, and pads few to a bucket that has a CUDA graph."""

    def __init__(self, program: Program) -> None:
        self._program = program
        (self._input,), (self._output,) = program.description.inputs, program.description.outputs
        self._row = (1,) * (len(self._input.shape) - 2) + self._input.shape[-1:]
        self._most = self._input.range(0).max[0]
        self._buckets: dict[object, Replay | None] = {}
        self._replays: dict[object, Replay] = {}

    def replay_for(self, x: object) -> Replay | None:
        """The graph for `x`, if one just like it has been run, and so has passed all checks."""
        if type(x) is not torch.Tensor or not x.is_cuda or x.requires_grad:
            return None
        if torch._C._cuda_isCurrentStreamCapturing():
            return None
        device = x.get_device()
        return self._replays.get((x.shape, x.dtype, device, stream_of(device)))

    def run(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != self._row[-1:]:
            raise ArgumentError(
                f"the engine's input needs a last axis of {self._row[-1]}, not {list(x.shape)}"
            )
        if x.dim() == 2 and len(self._row) == 1:
            return self._run_rows(x)
        y = self._run_rows(x.reshape(-1, *self._row))
        return y.view(*x.shape[:-1], y.shape[-1])

    def _run_rows(self, x: torch.Tensor) -> torch.Tensor:
        tokens, most = len(x), self._most
        if not 0 < tokens <= most:
            y = x.new_empty((*x.shape[:-1], self._output.shape[-1]), dtype=self._output.dtype)
            for group in self._program.description.groups if x.is_cpu and not tokens else ():
                mpi.exchange(group, "a call with no tokens", None)
            with collectives.within(f"a call with {tokens} tokens"):
                for start in range(0, tokens, most):
                    y[start : start + most] = self._run_rows(x[start : start + most])
            return y
        pads = self._program.compiles_each_shape
        if tokens <= MOST_TOKENS and x.is_cuda:
            if not torch.cuda.is_current_stream_capturing() and (replay := self._replay(x)):
                return replay.run([x])[0]
            # TensorRT captures only a shape that it has run, and the warm-up ran a bucket.
            pads = self._program.description.backend == "tensorrt"
        return self._once([self._padded(x)])[0][:tokens] if pads else self._once([x])[0]

    def _replay(self, x: torch.Tensor) -> Replay | None:
        """The bucket's graph on its first rows. The rest hold earlier tokens, to no effect."""
        place = x.dtype, x.get_device(), stream_of(x.get_device())
        if (x.shape, *place) not in self._replays:
            key = min(bucket_of(len(x)), self._most), *place
            if key not in self._buckets:
                self._buckets[key] = capture(self._once, [self._padded(x)])[0]
            if whole := self._buckets[key]:
                self._replays[x.shape, *place] = whole.first_rows(len(x))
        return self._replays.get((x.shape, *place))

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        missing = min(bucket_of(len(x)), self._most) - len(x)
        return torch.cat([x, x[:1].expand(missing, *x.shape[1:])]) if missing else x

    def _once(self, xs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [self._program.run({self._input.name: xs[0]})[self._output.name]]
