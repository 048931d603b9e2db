"""Recording and running small networks through Builder and Session."""

import pytest
import torch

import glulam
from glulam.backends.tensorrt import api
from glulam.runtime import Session

needs_tensorrt = pytest.mark.skipif(not api.installed_name(), reason="needs TensorRT")
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "tensorrt")]
BACKENDS = ["torch", *ON_GPU]


def device_of(backend):
    return "cpu" if backend == "torch" else "cuda"


def record(module, dtype="float32", tokens=((1, 4, 16),)):
    """A builder and the network y = module(x), with one profile for each range of tokens."""
    builder = glulam.Builder()
    network, hidden = builder.create_network(), module.hidden_size
    with glulam.net_guard(network):
        network.set_named_parameters(module.named_parameters())
        ranges = {"tokens": list(tokens), "hidden": [hidden] * len(tokens)}
        module(glulam.Tensor("x", dtype, [-1, hidden], ranges)).mark_output("y", dtype)
    return builder, network


def plan_of(builder, network, backend, **options):
    return builder.build_engine(network, builder.create_builder_config(backend=backend, **options))


def run_plan(plan, backend, **inputs):
    inputs = {name: x.to(device_of(backend)) for name, x in inputs.items()}
    return Session.from_serialized_engine(plan)._debug_run(inputs)


def gated(mlp, x):
    """A float gated SiLU MLP, in float64 torch."""

    def linear(layer, x):
        return torch.nn.functional.linear(x, layer.weight.double(), layer.bias.double())

    x = x.cpu().double()
    return linear(mlp.proj, torch.nn.functional.silu(linear(mlp.fc, x)) * linear(mlp.gate, x))
