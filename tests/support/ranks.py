"""One real job of two ranks for many tests, since starting it takes longer than most of them.

A test that needs new processes, or that changes its ranks for good, calls `run_on_ranks` itself.
"""

import atexit
import functools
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
import time
from pathlib import Path

import torch

import glulam
from glulam.testing import run_on_ranks
from glulam.testing.ranks import _import
from support import interpreter

PAUSE, TIMEOUT = 0.02, 240


def on_shared_ranks(function, size, *arguments):
    """As `run_on_ranks`. Larger jobs are too rare to keep, and on a GPU idle ranks hold memory."""
    if size != 2 or torch.cuda.is_available():
        return run_on_ranks(function, size, *arguments)
    try:
        return job().call(function, arguments)
    except BaseException:
        job().end()
        job.cache_clear()
        raise


class Job:
    """It is handed calls, and hands back results, as files in a folder."""

    def __init__(self):
        self.folder, self.numbers = Path(tempfile.mkdtemp()), itertools.count()
        self.failure = RuntimeError("the ranks left before they had answered")
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()
        atexit.register(self.end)

    def run(self):
        try:
            run_on_ranks(serve, 2, self.folder, os.getpid(), timeout=24 * 3600)
        except Exception as error:
            self.failure = error

    def call(self, function, arguments):
        number, source = next(self.numbers), str(Path(inspect.getfile(function)).resolve())
        call = function.__module__, source, function.__name__, pickle.dumps(arguments)
        post(call, self.folder / f"call{number}")
        results = [self.folder / f"result{number}-{rank}" for rank in range(2)]
        while self.thread.is_alive() and not all(result.exists() for result in results):
            self.thread.join(PAUSE)
        for output in sorted(self.folder.glob(f"output{number}-*")):
            print(output.read_text(errors="replace"), end="")
        if not self.thread.is_alive():
            raise self.failure
        return [torch.load(result, weights_only=False) for result in results]

    def end(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.thread.join()


job = functools.cache(Job)


def post(value, path):
    """The file appears whole or not at all."""
    torch.save(value, draft := path.with_suffix(".draft"))
    draft.rename(path)


def serve(folder, owner):
    """A rank's side, until the folder or its owner is gone. A call that fails ends the job."""
    interpreter.drop_idle_work()
    rank = glulam.mpi_rank()
    for number in itertools.count():
        while not (call := folder / f"call{number}").exists():
            if not folder.exists():
                return
            os.kill(owner, 0)  # sends nothing, but raises if there is no such process
            time.sleep(PAUSE)
        signal.alarm(TIMEOUT)
        with (folder / f"output{number}-{rank}").open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        module, source, name, arguments = torch.load(call, weights_only=False)
        function = getattr(_import(module, source), name)
        torch.seed()  # as in new processes, the ranks draw different numbers
        with torch.enable_grad():  # which also undoes a function's own setting
            result = function(*pickle.loads(arguments))
        sys.stdout.flush()
        post(result, folder / f"result{number}-{rank}")
        signal.alarm(0)
        gc.collect()
        gc.freeze()
