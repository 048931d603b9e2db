"""The benchmarks at sizes that take a moment, and with a CPU in the place of their GPU."""

import multiprocessing
import time
from dataclasses import replace
from types import SimpleNamespace

import torch

import glulam
from glulam.bench import cases
from glulam.bench.decode import cases as decoding
from glulam.bench.run import Run
from glulam.bench.timing import Card


class TimedCall:
    """A CPU has no CUDA graphs, so one call by the wall clock stands in for a `Replay`."""

    def __init__(self, calls):
        start = time.perf_counter()
        with torch.no_grad():
            self.result = calls[-1]()
        self._microseconds = 1e6 * (time.perf_counter() - start)

    def time(self):
        return self._microseconds


def shrink_blocks(monkeypatch):
    """Each suite keeps its schemes and routings, at one small shape and one token count."""

    def small(case):
        sizes = {"experts": min(case.experts, 4), "top_k": min(case.top_k, 2)}
        return replace(case, hidden=256, ffn=256, tokens=(3,), **sizes)

    suites = cases.SUITES | {"experts": cases.EXPERTS}
    blocks = {name: list(map(small, suite)) for name, suite in suites.items()}
    monkeypatch.setattr("glulam.cli.bench._BLOCKS", blocks)
    monkeypatch.setattr("glulam.bench.measure.copies_past_l2", lambda _: 2)


def shrink_decoding(monkeypatch):
    """Each model keeps its schemes and kinds of work, with one small layer and a few tokens."""
    for name in ("1b", "8b"):
        monkeypatch.setitem(decoding.MODELS, name, replace(decoding.MODELS["tiny"], layers=1))
    short = [replace(c, prompt=8, new=min(c.new, 6)) for c in decoding.CASES if c.batch == 1]
    for module in ("glulam.cli.bench", "glulam.bench.decode.cases"):
        monkeypatch.setattr(f"{module}.CASES", short)


def allow_a_cpu(monkeypatch):
    """The command asks for no GPU. Its workers are forked, so that they have the patches too."""
    cuda = SimpleNamespace(is_available=lambda: True)
    monkeypatch.setattr("glulam.cli.bench.torch", SimpleNamespace(cuda=cuda))
    forking = SimpleNamespace(
        get_context=lambda _: multiprocessing.get_context("fork"),
        set_start_method=multiprocessing.set_start_method,
    )
    monkeypatch.setattr("glulam.bench.workers.multiprocessing", forking)


def time_blocks_on_a_cpu(monkeypatch):
    """The torch backend stands in for Triton, whose interpreter cannot multiply in bfloat16.

    TensorRT is left out, with the note that any machine gets where it cannot run.
    """

    def mlp(layer, tokens, backend):
        assert backend == "triton"
        return glulam.build(layer, tokens, "torch")

    def experts(layer, backend, **options):
        return glulam.build(layer, backend="torch", **options)

    allow_a_cpu(monkeypatch)
    monkeypatch.setattr(Run, "on_this_machine", lambda: Run({"GPU": "none"}, Card(1, 1, 1)))
    monkeypatch.setattr("glulam.bench.measure.Replay", TimedCall)
    monkeypatch.setattr("glulam.bench.contenders.tensorrt_runs", lambda _: False)
    monkeypatch.setattr("glulam.bench.contenders.build", mlp)
    monkeypatch.setattr("glulam.bench.experts.build", experts)
