"""Our layers in TensorRT's hands, and TensorRT's layers in ours."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support.networks import gated, needs_tensorrt, plan_of, record, run_plan

import glulam
from glulam.backends.tensorrt import api
from glulam.errors import ArgumentError
from glulam.layers import FusedGatedMLP, GatedMLP
from glulam.quantization import QuantMode
from glulam.testing import assert_close, check_module

pytestmark = needs_tensorrt

RANGES = {"tokens": [(1, 4, 16)], "hidden": [16]}


@pytest.mark.parametrize("fp8", [False, True], ids=["float32", "fp8"])
@pytest.mark.parametrize("kind", [GatedMLP, FusedGatedMLP])
def test_a_layer_test_in_upstreams_manner(kind, fp8, device):
    polygraphy = pytest.importorskip("polygraphy.backend.trt")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(hidden_size=8, intermediate_size=20, num_attention_heads=1)
    oracle, x = llama.LlamaMLP(config).requires_grad_(False), torch.randn(2, 3, 5, 8)
    inputs = {"fc": x, "gate": x, "proj": oracle.act_fn(oracle.gate_proj(x)) * oracle.up_proj(x)}
    theirs = {"fc": oracle.gate_proj, "gate": oracle.up_proj, "proj": oracle.down_proj}

    builder = glulam.Builder()
    net = builder.create_network()
    with glulam.net_guard(net):
        network, float32 = glulam.default_trtnet(), glulam.str_dtype_to_trt("float32")
        mode = QuantMode(0).set_fp8_qdq() if fp8 else QuantMode(0)
        mlp = kind(8, 20, hidden_act="silu", bias=False, dtype=float32, quant_mode=mode)
        for name, source in theirs.items():
            linear, weight = getattr(mlp, name), source.weight.numpy()
            linear.weight.value = weight
            if fp8:
                linear.weights_scaling_factor.value = np.array([abs(weight).max() / 448])
                linear.activation_scaling_factor.value = inputs[name].abs().max() / 448
        output = mlp.forward(glulam.Tensor(name="x", shape=x.shape, dtype=float32)).trt_tensor
        output.name = "output"
        network.mark_output(output)

    raw = builder.trt_builder, net.trt_network
    if device.type == "cpu":
        assert polygraphy.engine_bytes_from_network(raw).nbytes
        return
    with polygraphy.TrtRunner(polygraphy.EngineFromNetwork(raw)) as runner:
        y = runner.infer(feed_dict={"x": x.numpy()})["output"]
        assert_close(y, oracle(x), scheme="fp8" if fp8 else None)
        assert (torch.from_numpy(y) - mlp(x)).norm() < 0.03 * mlp(x).norm()


def raw_tanh(tensor):
    trt = api.library()
    layer = glulam.default_trtnet().add_activation(tensor.trt_tensor, trt.ActivationType.TANH)
    return glulam.Tensor(trt_tensor=layer.get_output(0))


def test_a_module_may_mix_our_layers_with_tensorrts(device):
    class Mixed(GatedMLP):
        def forward(self, x):
            return 2 * raw_tanh(super().forward(raw_tanh(x)))

    mlp, x = Mixed(16, 32, "silu"), torch.randn(4, 16)
    check_module(mlp, x.to(device), 2 * gated(mlp, x.tanh()).tanh(), backends=["tensorrt"])
    engine = glulam.build(mlp)
    assert engine.backend == "tensorrt" and "Mixed.proj" in engine.explain()


def test_our_mlp_goes_into_a_network_of_tensorrts_own_builder(device):
    trt, mlp, x = api.library(), GatedMLP(16, 32, "silu"), torch.randn(4, 16)
    trt_builder = trt.Builder(api.trt_logger())
    network = api.create_network(trt_builder)
    first = network.add_unary(network.add_input("x", trt.float32, (4, 16)), trt.UnaryOperation.ABS)
    with glulam.net_guard(glulam.Builder().create_network(network)):
        inner = mlp(glulam.Tensor(trt_tensor=first.get_output(0))).trt_tensor
    gc.collect()  # our network is gone, and theirs still points at its weights
    y = network.add_unary(inner, trt.UnaryOperation.NEG).get_output(0)
    y.name = "y"
    network.mark_output(y)
    plan = trt_builder.build_serialized_network(network, api.create_config(trt_builder))
    assert plan is not None
    if device.type == "cuda":
        assert_close(run_plan(plan, "tensorrt", x=x)["y"], -gated(mlp, x.abs()))


def test_weights_live_exactly_as_long_as_the_tensorrt_network():
    network = record(GatedMLP(16, 32, "silu"))[1]
    raw = network.trt_network
    data = [weakref.ref(weight.data) for weight in network._translator.weights.values()]
    del network
    gc.collect()
    assert len(data) == 6 and all(reference() is not None for reference in data)
    del raw
    gc.collect()
    assert all(reference() is None for reference in data)


@pytest.mark.parametrize("how", ["dim_range", "own profile"])
def test_an_input_added_by_hand_gets_its_range(how, device):
    builder, mlp, x = glulam.Builder(), GatedMLP(16, 32, "silu"), torch.randn(7, 16)
    config = builder.create_builder_config()
    with glulam.net_guard(builder.create_network()) as network:
        raw = network.trt_network.add_input("x", api.library().float32, (-1, 16))
        ranges = RANGES if how == "dim_range" else None
        mlp(glulam.Tensor(trt_tensor=raw, dim_range=ranges)).mark_output("y")
    if how == "own profile":
        with pytest.raises(ArgumentError, match="give its Tensor a dim_range"):
            builder.build_engine(network, config)
        profile = builder.trt_builder.create_optimization_profile()
        profile.set_shape("x", (1, 16), (4, 16), (16, 16))
        config.trt_builder_config.add_optimization_profile(profile)
    mlp.fc.bias.value = torch.ones(32)  # after its layer was added
    plan = builder.build_engine(network, config)
    if device.type == "cuda":
        assert_close(run_plan(plan, "tensorrt", x=x)["y"], gated(mlp, x))


@pytest.mark.parametrize("part", ["nothing", "layer", "input", "output", "wrapped"])
def test_another_backend_refuses_whatever_was_added_by_hand(part):
    builder, mlp = glulam.Builder(), GatedMLP(16, 32, "silu")
    with glulam.net_guard(builder.create_network()) as network:
        y = mlp(glulam.Tensor("x", "float32", [-1, 16], RANGES))
        raw, other = network.trt_network, (y * 2).trt_tensor
        if part == "layer":
            raw.add_identity(other)
        elif part == "input":
            raw.add_input("z", other.dtype, (1,))
        elif part == "output":
            raw.mark_output(other)
        (glulam.Tensor(trt_tensor=other) if part == "wrapped" else y).mark_output("y")
    if part == "nothing":
        x = torch.randn(4, 16)
        assert_close(run_plan(plan_of(builder, network, "torch"), "torch", x=x)["y"], gated(mlp, x))
    else:
        with pytest.raises(ArgumentError, match="added by hand"):
            plan_of(builder, network, "torch")
