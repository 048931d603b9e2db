"""Counting what a call launches: by the profiler on a GPU, and by watching the interpreter here."""

from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def events_of(call):
    """The names of the GPU's kernels during `call`, and of the host's calls to CUDA."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recording:
        call()
        torch.cuda.synchronize()
    events = [(event.device_type.name, event.name) for event in recording.events()]
    kernels = [n for where, n in events if where == "CUDA" and not n.lower().startswith("mem")]
    return kernels, [name for where, name in events if where == "CPU"]


def kernels_of(engine, *inputs):
    """The names of the kernels, torch's included, that one call of a warm engine runs."""
    inputs = [x.to(engine.device) for x in inputs]
    if inputs[0].is_cuda:
        engine(*inputs)
        return events_of(lambda: engine(*inputs))[0]
    from triton.runtime.interpreter import InterpretedFunction

    names, run = [], InterpretedFunction.run

    def launch(kernel, *arguments, **options):
        names.append(kernel.fn.__name__)
        with _disable_current_modes():
            return run(kernel, *arguments, **options)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.extend([] if op.is_view or "empty" in op.__name__ else [op.__name__])
            return op(*args, **kwargs or {})

    with mock.patch.object(InterpretedFunction, "run", launch), Watch():
        engine(*inputs)
    return names


class Function(torch.nn.Module):
    """`function(*inputs, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)
