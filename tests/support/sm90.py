"""Compiles the kernels that a function launches, with no GPU, and runs none of them.

Triton chooses between its interpreter and its compiler on import, so this takes a new process.
"""

import inspect
import json
import os
import runpy
import subprocess
import sys


def compile_launches(function, *arguments, sm=90):
    """For each launch by module-level `function`: the kernel's name, PTX and shared memory."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    call = [inspect.getfile(function), function.__name__, json.dumps(arguments), str(sm)]
    command = [sys.executable, "-m", __name__, *call]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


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


if __name__ == "__main__":
    path, name, arguments, sm = sys.argv[1:]
    compiled = compile_only(int(sm))
    runpy.run_path(path)[name](*json.loads(arguments))
    rows = [{"name": k.name, "ptx": k.asm["ptx"], "shared": k.metadata.shared} for k in compiled]
    print(json.dumps(rows))
