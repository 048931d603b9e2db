"""A run of any suites: what it is to time, what it found, and its JSON."""

from __future__ import annotations

import functools
import gc
import importlib.metadata
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from glulam._version import __version__
from glulam.backends.tensorrt import api
from glulam.bench.cases import Case
from glulam.bench.contenders import PACKAGES, block_of
from glulam.bench.decode.cases import Case as DecodeCase
from glulam.bench.decode.contenders import PEER, TRANSFORMERS
from glulam.bench.decode.race import Result, race
from glulam.bench.measure import Cell, measure
from glulam.bench.rehearsal import rehearse, trials_for
from glulam.bench.timing import Card, measure_card
from glulam.errors import installed
from glulam.generation.sources import usual_device


@dataclass
class Run:
    """`cells` are of MLPs and experts, and `results` of decoding. A CPU has no `card`.

    `versions` holds the GPU's name and those of the packages that took part, and `notes` say who
    did not.
    """

    versions: dict[str, str]
    card: Card | None
    cells: list[Cell] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def on_this_machine() -> Run:
        gpu = torch.cuda.is_available()
        versions = {"GPU": torch.cuda.get_device_name() if gpu else "none", "glulam": __version__}
        return Run(versions, measure_card() if gpu else None)

    @property
    def ours(self) -> str:
        """The backend that the ratios are of."""
        return "triton" if self.card else "torch"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"card": self.card and self.card._asdict()}

    @staticmethod
    def from_json(data: Any) -> Run:
        versions, card = dict(data["versions"]), Card(**data["card"]) if data["card"] else None
        cells, results = [Cell(**cell) for cell in data["cells"]], data.get("results", ())
        results = [Result(**x | {"case": DecodeCase(**x["case"])}) for x in results]
        return Run(versions, card, cells, results, list(data.get("notes", ())))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass
class Plan:
    """`patience` is in seconds, and `say` is told of the progress."""

    blocks: Sequence[Case]
    decoding: Sequence[DecodeCase]
    skip: Collection[str]
    workers: int
    patience: float
    say: Callable[[str], None]

    def fill(self, run: Run) -> Generator[str, None, None]:
        """Time all into `run`. After each new figure it gives a line that tells of it."""
        if self.blocks and run.card:
            yield from self._time_blocks(run, run.card)
        if self.decoding:
            yield from self._time_decoding(run)

    def _time_blocks(self, run: Run, card: Card) -> Iterator[str]:
        start, fatal = time.monotonic(), {}
        if self.workers:
            torch.cuda.empty_cache()
            self.say(f"compiling in {self.workers} processes")
            fatal = rehearse(trials_for(self.blocks, self.skip), self.workers, self.patience)
            self.say(f"compiled after {time.monotonic() - start:.0f} s")
        for case in self.blocks:
            for cell in measure(block_of(case, usual_device()), card, self.skip, fatal, run.note):
                run.cells.append(cell)
                for package in ("triton", "tensorrt", "tensorrt_rtx", *PACKAGES):
                    if package in sys.modules:
                        run.versions[package] = _version_of(package)
                yield f"{case}, {cell.tokens} tokens: {cell.times[run.ours]:.1f} us"

    def _time_decoding(self, run: Run) -> Iterator[str]:
        names, tensorrt = [], api.installed_name() if run.card else None
        packages = {run.ours: run.ours, PEER: "torch", TRANSFORMERS: TRANSFORMERS}
        for name, package in (packages | {"tensorrt": tensorrt}).items():
            if name in self.skip:
                continue
            if package and installed(package):
                names.append(name)
                run.versions[package] = _version_of(package)
            else:
                run.note(f"{name} is left out of decoding: it cannot run here")
        gc.collect()
        torch.cuda.empty_cache()
        results = race(self.decoding, names, usual_device(), self.patience, self.say, self.workers)
        with closing(results):
            for result in results:
                run.results.append(result)
                outcome = result.failure or f"{result.milliseconds:.3f} ms"
                yield f"{result.case}: {result.name}: {outcome}"


@functools.cache
def _version_of(package: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):  # the search below is slow
        return importlib.metadata.version(package)
    if distributions := _distributions().get(package):
        return importlib.metadata.version(distributions[0])
    return str(getattr(sys.modules.get(package), "__version__", "unknown"))


_distributions = functools.cache(importlib.metadata.packages_distributions)
