"""Real jobs of two and of four ranks for many tests, since a start takes longer than most tests.

A test that needs new processes, or that changes its ranks for good, calls `run_on_ranks` itself.
"""

import atexit
import gc
import inspect
import itertools
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import torch

import glulam
from glulam.testing import run_on_ranks
from glulam.testing.ranks import _import
from support import interpreter

PAUSE, TIMEOUT = 0.02, 240
JOBS = {}


def on_shared_ranks(function, size, *arguments):
    """As `run_on_ranks`. Other sizes are too rare to keep, and on a GPU idle ranks hold memory."""
    if size not in (2, 4) or torch.cuda.is_available():
        return run_on_ranks(function, size, *arguments)
    if size not in JOBS:
        JOBS[size] = Job(size)
    try:
        return JOBS[size].call(function, arguments)
    except BaseException:
        JOBS.pop(size).end()
        raise


class Job:
    """It is handed calls, and hands back results, as files in a folder.

    Between calls a rank sleeps on a named pipe, its bell. A byte there announces the next call.
    """

    def __init__(self, size):
        self.size, self.folder, self.numbers = size, Path(tempfile.mkdtemp()), itertools.count()
        self.bells = []
        for rank in range(size):
            os.mkfifo(path := self.folder / f"bell{rank}")
            self.bells.append(path.open("r+b", buffering=0))
        self.failure = RuntimeError("the ranks left before they had answered")
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()
        atexit.register(self.end)

    def run(self):
        try:
            run_on_ranks(serve, self.size, self.folder, timeout=None)  # a timeout would poll
        except Exception as error:
            self.failure = error

    def call(self, function, arguments):
        number, source = next(self.numbers), str(Path(inspect.getfile(function)).resolve())
        call = function.__module__, source, function.__name__, pickle.dumps(arguments)
        post(call, self.folder / f"call{number}")
        for bell in self.bells:
            bell.write(b".")
        results = [self.folder / f"result{number}-{rank}" for rank in range(self.size)]
        while self.thread.is_alive() and not all(result.exists() for result in results):
            self.thread.join(PAUSE)
        for output in sorted(self.folder.glob(f"output{number}-*")):
            print(output.read_text(errors="replace"), end="")
        if not self.thread.is_alive():
            raise self.failure
        return [torch.load(result, weights_only=False) for result in results]

    def end(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        while self.bells:
            with self.bells.pop() as bell:
                bell.write(b".")  # closing would not do while a fork of this process has it open
        self.thread.join()


def post(value, path):
    """The file appears whole or not at all."""
    torch.save(value, draft := path.with_suffix(".draft"))
    draft.rename(path)


def serve(folder):
    """A rank's side, until the folder or its owner is gone. A call that fails ends the job."""
    interpreter.drop_idle_work()
    rank = glulam.mpi_rank()
    bell = os.open(folder / f"bell{rank}", os.O_RDONLY | os.O_NONBLOCK)  # the owner may be gone
    os.set_blocking(bell, True)
    for number in itertools.count():
        if not os.read(bell, 1) or not folder.exists():
            return
        signal.alarm(TIMEOUT)
        with (folder / f"output{number}-{rank}").open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        module, source, name, arguments = torch.load(folder / f"call{number}", weights_only=False)
        function = getattr(_import(module, source), name)
        torch.seed()  # as in new processes, the ranks draw different numbers
        with torch.enable_grad():  # which also undoes a function's own setting
            result = function(*pickle.loads(arguments))
        sys.stdout.flush()
        post(result, folder / f"result{number}-{rank}")
        signal.alarm(0)
        gc.collect()
        gc.freeze()
