"""A thread that ends the job when this rank waits too long, or for what can no longer come.

A collective cannot be cancelled, so there is no error to raise and catch.
"""

from __future__ import annotations

import faulthandler
import functools
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from glulam.distributed import failures
from glulam.errors import ArgumentError

_TICK = 0.25
_GRACE = 2.0
"""How long a collective may go on after a rank has left it, and exited."""
_FOR_EVER = 1e8

_timeout = 600.0


def set_timeout(seconds: float) -> None:
    """How long this rank waits for the others in a collective before it ends the job.

    The default is 600 seconds, and `math.inf` waits for ever.
    """
    global _timeout
    if not isinstance(seconds, numbers.Real) or not seconds > 0:
        raise ArgumentError(f"the timeout must be a positive number of seconds, not {seconds!r}")
    _timeout = float(seconds) if seconds < _FOR_EVER else math.inf


@dataclass(eq=False)
class Wait:
    """`stuck` tells whether the wait that was there at the last tick is there still.
    `fault` gives the error for which it will never end, if one is known.

    Time is counted in ticks, so a job that was suspended as a whole does not time out.
    """

    what: str
    group: tuple[int, ...]
    stuck: Callable[[], bool] = lambda: True
    fault: Callable[[], str] = lambda: ""
    seconds: float = -_TICK
    deserted: float = 0.0

    def tick(self) -> None:
        if not self.stuck():
            self.seconds = self.deserted = 0.0
            return
        if fault := self.fault():
            failures.end_job(f"waits in {self.what}, but {fault}")
        self.seconds += _TICK
        look = self.seconds > 0 and self.seconds.is_integer()
        if look and (gone := list(filter(failures.has_exited, self.group))):
            self.deserted += 1
            if self.deserted > _GRACE:
                failures.end_job(f"waits in {self.what}, but rank {gone[0]} has exited")
        if self.seconds >= _timeout:
            failures.end_job(
                f"timed out after {_timeout:g} s in {self.what}, which the ranks "
                f"{list(self.group)} must all reach (glulam.set_timeout allows more)"
            )


_waits: set[Wait] = set()


@functools.cache
def _start() -> None:
    def run() -> None:
        while True:
            time.sleep(_TICK)
            for wait in _waits.copy():
                wait.tick()

    threading.Thread(target=run, name="glulam watchdog", daemon=True).start()


def watch(wait: Wait) -> None:
    """Watch from now on."""
    _start()
    _waits.add(wait)


@contextmanager
def waiting(what: str, group: tuple[int, ...]) -> Iterator[None]:
    """Watch a block that waits for the ranks of `group`. It must release the GIL meanwhile."""
    wait = Wait(what, group)
    watch(wait)
    try:
        yield
    finally:
        _waits.remove(wait)


@contextmanager
def deadline() -> Iterator[None]:
    """The timeout for a block that holds the GIL: it prints a traceback and exits with 1."""
    faulthandler.dump_traceback_later(min(_timeout, _FOR_EVER), exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
