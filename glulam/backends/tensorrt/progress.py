"""How far TensorRT has come with a build."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from glulam.backends.tensorrt import api

Report: TypeAlias = Callable[[float], None]
"""Takes the share of the whole build that is done."""

_report: ContextVar[Report | None] = ContextVar("report", default=None)


@contextmanager
def reporting(report: Report) -> Iterator[None]:
    """Tell `report` of each step of the builds in this block."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


@contextmanager
def monitored(config: Any) -> Iterator[None]:
    """Around a build with `config`. TensorRT drops what a callback raises, even Ctrl-C."""
    interrupts: list[KeyboardInterrupt] = []
    if report := _report.get():
        config.progress_monitor = _kept_alive = _monitor(report, interrupts)
    yield
    if interrupts:
        raise interrupts[0]


def _monitor(report: Report, interrupts: list[KeyboardInterrupt]) -> Any:
    phases: dict[str, list[int]] = {}  # the steps done and to do, outermost first

    class Monitor(api.library().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            phases[phase] = [0, max(1, steps)]

        def phase_finish(self, phase: str) -> None:
            phases.pop(phase, None)

        def step_complete(self, phase: str, step: int) -> bool:
            try:
                phases[phase][0] = step + 1
                share = 0.0
                for done, steps in reversed(list(phases.values())):
                    share = min(1.0, (done + share) / steps)
                report(share)
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)
            return not interrupts

    return Monitor()
