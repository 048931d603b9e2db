"""Tensor's methods and the functional ops, against the same steps in float64 torch."""

import numpy as np
import pytest
import torch
from support.networks import BACKENDS, needs_tensorrt, plan_of, run_plan

import glulam
from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.layers import MLP
from glulam.quantization.functional import dequantize, quantize
from glulam.testing import assert_close

ROW = torch.linspace(1, 2, 8)
SCALES = torch.linspace(0.01, 0.04, 4)


def rounded(x, scale):
    return (x / scale).round().clamp(-127, 127) * scale


def fp8(x, scale):
    return (x / scale).clamp(-448, 448).float().to(torch.float8_e4m3fn).double() * scale


# Each case is a function of x [tokens, 4, 8] and w [8, 8], and its twin in torch if that differs.
CASES = {
    "tensors": [lambda x, w: (x + x * x - x / (x * x + 1)) * -x],
    "numbers": [lambda x, w: (2 - x) * 3 + 0.5 * (1 + x) / 4 - 7 / (x * x + 2) - 1],
    "numpy number": [lambda x, w: np.float32(1.5) * x, lambda x, w: 1.5 * x],
    "torch data": [lambda x, w: ROW * x + ROW / (x * x + ROW) - (ROW - x)],
    "numpy data": [lambda x, w: ROW.numpy() - x, lambda x, w: ROW - x],
    "constant": [lambda x, w: x * glulam.constant(ROW.numpy())],
    "broadcast": [lambda x, w: x + w.split([4, 4])[1]],
    "view": [lambda x, w: x.view([0, 2, -1]), lambda x, w: x.view(len(x), 2, 16)],
    "flatten": [lambda x, w: x.view([-1, 8])],
    "permute": [lambda x, w: x.permute([2, 0, -2])],
    "transpose": [lambda x, w: x.transpose(0, -1)],
    "split by size": [lambda x, w: x.split(3, dim=-1)[2]],
    "split by sections": [lambda x, w: fn.split(x, [1, 3], 1)[1], lambda x, w: x[:, 1:]],
    "chunk": [lambda x, w: fn.chunk(x, 4, dim=2)[3], lambda x, w: x[..., 6:]],
    "concat": [lambda x, w: fn.concat([x, -x], 1), lambda x, w: torch.cat([x, -x], 1)],
    "concat tokens": [lambda x, w: fn.concat([x, -x]), lambda x, w: torch.cat([x, -x])],
    "cast": [lambda x, w: x.cast("float16"), lambda x, w: x],
    "cast to int": [
        lambda x, w: fn.cast(4 * x, "int32").cast("float32"),
        lambda x, w: (4 * x).int(),
    ],
    "matmul": [lambda x, w: fn.matmul(x, w), lambda x, w: x @ w],
    "transb": [lambda x, w: fn.matmul(x, w, transb=True), lambda x, w: x @ w.T],
    "transa": [lambda x, w: fn.matmul(x, x, transa=True), lambda x, w: x.mT @ x],
    "swiglu": [
        lambda x, w: fn.swiglu(x),
        lambda x, w: x[..., :4] * torch.nn.functional.silu(x[..., 4:]),
    ],
    "fp8": [
        lambda x, w: dequantize(quantize(x, 2**-8, "fp8"), 2**-8, output_type="float32"),
        lambda x, w: fp8(x, 2**-8),
    ],
    "int8 along an axis": [
        lambda x, w: dequantize(quantize(x, SCALES, "int8", 1), SCALES, 1, "float32"),
        lambda x, w: rounded(x, SCALES[:, None]),
    ],
    "one rank": [lambda x, w: fn.allgather(fn.allreduce(x, [0]), [0]), lambda x, w: x],
}


@pytest.fixture
def network():
    with glulam.net_guard(glulam.Builder().create_network()) as network:
        yield network


def inputs():
    ranges = {"tokens": [(1, 3, 8)], "rows": [4], "columns": [8]}
    return glulam.Tensor("x", "float32", [-1, 4, 8], ranges), glulam.Tensor("w", "float32", [8, 8])


def plan_for(case, backend):
    builder = glulam.Builder()
    with glulam.net_guard(builder.create_network()) as network:
        y = CASES[case][0](*inputs())
        y.mark_output("y")
    return plan_of(builder, network, backend), y


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_op_gives_torchs_result(backend, case):
    x, w = torch.randn(5, 4, 8), torch.randn(8, 8)
    plan, recorded = plan_for(case, backend)
    y = run_plan(plan, backend, x=x, w=w)["y"]
    assert_close(y, CASES[case][-1](x.double(), w.double()))
    assert y.dtype == recorded.dtype
    assert all(n in (-1, m) for n, m in zip(recorded.shape, y.shape, strict=True))


@needs_tensorrt
@pytest.mark.parametrize("case", CASES)
def test_an_op_builds_in_tensorrt_with_the_shape_that_we_gave_it(case):
    plan, y = plan_for(case, "tensorrt")
    assert plan and tuple(y.trt_tensor.shape) == y.shape


def test_a_tensor_knows_its_shape(network):
    x, w = inputs()
    assert (x.shape, x.size(), x.size(-1), x.ndim(), x.rank()) == ((-1, 4, 8), (-1, 4, 8), 8, 3, 3)
    assert x.is_dynamic() and x.is_dynamic(0) and not x.is_dynamic(1) and not w.is_dynamic()
    assert repr(x) == "Tensor(x: float32 [-1, 4, 8])"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, w: x + w, "do not broadcast"),
        (lambda x, w: x.view(torch.int32), "cannot change the dtype"),
        (lambda x, w: x.size(3), "no axis 3"),
        (lambda x, w: w.view([7, -1]), "a view as"),
        (lambda x, w: x.permute([0, 1, 1]), "must order all axes"),
        (lambda x, w: x.split(2), "cannot be split"),
        (lambda x, w: fn.chunk(w, 3), "3 equal chunks"),
        (lambda x, w: fn.concat([x, w]), "concat needs"),
        (lambda x, w: fn.matmul(w, x), "matmul needs"),
        (lambda x, w: x.cast("fp8"), "use quantize"),
        (lambda x, w: fn.relu(x.cast("int32")), "cast it first"),
        (lambda x, w: torch.cumprod(x, 0), "use glulam.functional"),
        (lambda x, w: bool(x > 0), "cannot branch"),
        (lambda x, w: x.mark_output("w"), "a name of its own"),
        (lambda x, w: glulam.Tensor("z", "float32"), "a name and a shape"),
        (lambda x, w: glulam.Tensor("z", "float32", [-1], {"n": [(4, 2, 8)]}), "min <= opt"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(network, mistake, message):
    with pytest.raises(ArgumentError, match=message):
        mistake(*inputs())


def test_the_methods_of_tensorrt_llm():
    builder = glulam.Builder()
    with glulam.net_guard(builder.create_network()) as network:
        x, _ = inputs()
        results = [
            *(x.mean(1), x.mean(dim=(0, 2), keepdim=True), x.max(-1), x.max(dim=1, keepdim=True)),
            *(x.abs().sqrt().log(), x.flatten(), x.flatten(end_dim=1), x.select(1, 2)),
            *(x.unbind(dim=1)[3], x.view([0, -1], zero_is_placeholder=True), x.T, x.mT),
        ]
        for result in results:
            result.mark_output()
    x = torch.randn(5, 4, 8)
    outputs = run_plan(plan_of(builder, network, "torch"), "torch", x=x, w=torch.ones(8, 8))
    expected = [
        *(x.mean(1), x.mean((0, 2), True), x.amax(-1), x.amax(1, True)),
        *(x.abs().sqrt().log(), x.flatten(), x.flatten(0, 1), x[:, 2]),
        *(x[:, 3], x.flatten(1), x.permute(2, 1, 0), x.mT),
    ]
    for result, wanted in zip(results, expected, strict=True):
        assert_close(outputs[result.name], wanted)


def test_what_both_ways_of_writing_ask_of_a_tensor(network):
    x, w = inputs()
    assert (x.ndim, x.ndim(), x.dim(), w.numel(), len(w), len([*w])) == (3, 3, 3, 64, 8, 8)
    assert np.iterable(w) and not np.iterable(x)
    assert x and x.cast("int32") and x.device == torch.device("cpu")
    assert hasattr(x, "softmax") and not hasattr(x, "cumprod") and not hasattr(x, "nothing")


@pytest.mark.parametrize(
    ("name", "same", "other"),
    [
        ("dtype", "float32", "float16"),
        ("shape", [-1, 4, 8], [-1, 32]),
        ("location", "DEVICE", "HOST"),
    ],
)
def test_a_property_can_be_set_only_to_what_it_is(network, name, same, other):
    x, _ = inputs()
    setattr(x, name, same)
    setattr(x, name, getattr(x, name))
    with pytest.raises(ArgumentError, match=r"cannot|can only"):
        setattr(x, name, other)


def renamed_network(builder, translated=False):
    with glulam.net_guard(network := builder.create_network()):
        x = glulam.Tensor("x", "float32", [-1], {"n": [(1, 2, 4)]}, True, "DEVICE", network)
        (y := -x).mark_output("y")
        assert not translated or x.trt_tensor.name == "x"
        x.name, y.name = "given", "taken"
        with pytest.raises(ArgumentError, match="a name of its own"):
            y.name = "given"
    return network


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_name_renames_the_port(backend):
    plan = plan_of(builder := glulam.Builder(), renamed_network(builder), backend)
    assert run_plan(plan, backend, given=torch.ones(3))["taken"].tolist() == [-1, -1, -1]


@needs_tensorrt
def test_a_new_name_reaches_a_network_that_tensorrt_already_has():
    network = renamed_network(builder := glulam.Builder(), translated=True)
    raw = network.trt_network
    assert (raw.get_input(0).name, raw.get_output(0).name, raw.num_outputs) == ("given", "taken", 1)
    result = raw.add_identity(raw.get_input(0)).get_output(0)
    wrapped = glulam.Tensor(is_network_input=False, network=network, trt_tensor=result)
    assert (wrapped.name, wrapped.shape) == (result.name, (-1,))
    assert plan_of(builder, network, "tensorrt")


def test_a_constant_reads_its_bytes_as_it_is_told():
    ones = np.ones(4, np.float32)
    assert fn.constant(value=ones).tolist() == fn.constant(ndarray=ones).tolist() == [1] * 4
    assert fn.constant(ones, "int32", [2, 2]).tolist() == ones.view("i4").reshape(2, 2).tolist()
    with pytest.raises(ArgumentError, match="use cast"):
        fn.constant(ones, "float16")


def test_data_takes_a_size_in_a_builders_network_too():
    builder = glulam.Builder()
    with glulam.net_guard(builder.create_network()) as network:
        n = inputs()[0].size(0)
        (ROW * n + ROW / n + ROW // n + (ROW + n)).mark_output("y")
        with pytest.raises(ArgumentError, match="not known until"):
            ROW[:n]
    x, w = torch.ones(2, 4, 8), torch.ones(8, 8)
    y = run_plan(plan_of(builder, network, "torch"), "torch", x=x, w=w)["y"]
    assert_close(y, ROW * 2 + ROW / 2 + ROW // 2 + (ROW + 2))


def test_tensors_stay_in_their_network():
    with pytest.raises(ArgumentError, match="net_guard"):
        inputs()
    tensors = []
    for _ in range(2):
        with glulam.net_guard(glulam.Builder().create_network()):
            tensors.append(inputs()[0])
    with pytest.raises(ArgumentError, match="two networks"):
        tensors[0] + tensors[1]


def test_registered_inner_values_become_outputs(network):
    class Watched(MLP):
        def forward(self, x):
            inner = self.fc(x)
            self.register_network_output("inner", inner)
            return self.proj(inner)

    layers = glulam.module.ModuleList([Watched(8, 6, "identity")])
    network._mark_output(layers[0](inputs()[1]), "y", "float16")
    for name, value in layers.named_network_outputs():
        value.mark_output(name)
    x, w, fc = torch.randn(1, 4, 8), torch.randn(8, 8), layers[0].fc
    outputs = run_plan(plan_of(glulam.Builder(), network, "torch"), "torch", x=x, w=w)
    assert_close(outputs["0.inner"], w @ fc.weight.T + fc.bias)
    assert outputs["y"].dtype == torch.float16
