"""Processes that run functions for us, so that many compile at once and a crash ends only one."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from glulam import logger
from glulam.errors import EngineError


def cause_of(name: str, error: Exception) -> str:
    """A failure in one line, for the report. The whole of it is logged."""
    logger.warning("%s failed", name, exc_info=error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _serve(pipe: Connection) -> None:
    os.dup2(2, 1)  # the command's stdout is for its results
    multiprocessing.set_start_method("fork", force=True)  # whose locks a kill does not leak
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with suppress(EOFError):
        while True:
            pipe.send(pipe.recv()())


class Worker:
    """It is asked one thing at a time. If it crashes or is late, it is stopped for good."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end,))
        self._process.start()
        other_end.close()

    def ask(self, function: Callable[[], Any], patience: float) -> Worker:
        self._patience, self._deadline = patience, time.monotonic() + patience
        with suppress(OSError):  # `answer` tells of it
            self.pipe.send(function)
        return self

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def answer(self) -> Any:
        try:
            if self.pipe.poll(self.seconds_left):
                return self.pipe.recv()
            cause = f"it gave no answer in {self._patience:g} s"
        except (EOFError, OSError):
            self._process.join(5)
            cause = f"its process ended with status {self._process.exitcode}"
        self.stop()
        raise EngineError(cause)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def first_done(workers: Collection[Worker]) -> Worker:
    """Wait until one has answered, has crashed or is late."""
    most_urgent = min(workers, key=lambda worker: worker.seconds_left)
    ready = wait([worker.pipe for worker in workers], most_urgent.seconds_left)
    return next((worker for worker in workers if worker.pipe in ready), most_urgent)
