"""Compiles the kernels that a function launches, with no GPU, and runs none of them.

Triton chooses between its interpreter and its compiler on import, so this takes another process.
That one pays for the imports once, and forks for each call, so that no call sees another's changes.
"""

import atexit
import functools
import gc
import inspect
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


def compile_launches(function, *arguments, sm=90):
    """For each launch by module-level `function`: the kernel's name, PTX and shared memory."""
    process = compiler()
    with tempfile.TemporaryDirectory() as folder:
        call = [folder, inspect.getfile(function), function.__name__, arguments, sm]
        try:
            print(json.dumps(call), file=process.stdin, flush=True)
            status = int(process.stdout.readline())
        except BaseException:  # after a timeout, the next call would get this one's answer
            compiler.cache_clear()
            os.killpg(process.pid, signal.SIGKILL)
            raise
        assert status == 0, Path(folder, "output").read_text()[-4000:]
        return json.loads(Path(folder, "kernels").read_text())


@functools.cache
def compiler():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only takes time
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", __name__]
    process = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
    atexit.register(process.communicate)
    return process


class Driver:
    """Tells Triton's compiler which GPU to compile for."""

    def __init__(self, sm):
        self.sm = sm

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.sm, 32)


def compile_only(sm):
    """From now on a launch compiles its kernel, and adds it to the list that this returns."""
    import triton

    from glulam.kernels import target

    kernels, run = [], triton.JITFunction.run

    def compile_kernel(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        kernels.append(kernel)
        return kernel

    triton.runtime.driver.set_active(Driver(sm))
    triton.JITFunction.run = compile_kernel
    target.runs_on_cpu = lambda: True
    target.target_of = lambda device: target.Target(divmod(sm, 10), 132)
    return kernels


def answer(folder, path, name, arguments, sm):
    """A fork's whole life."""
    try:
        output = os.open(Path(folder, "output"), os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        done = compile_only(sm)
        runpy.run_path(path)[name](*arguments)
        rows = [{"name": k.name, "ptx": k.asm["ptx"], "shared": k.metadata.shared} for k in done]
        Path(folder, "kernels").write_text(json.dumps(rows))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def serve():
    import pytest  # noqa: F401
    from triton.runtime import cache

    import glulam._exports  # noqa: F401

    if hasattr(cache, "triton_key"):
        cache.triton_key()  # a hash of the whole compiler, which it remembers
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            answer(*json.loads(line))
        print(os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    serve()
