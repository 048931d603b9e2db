"""Session, on tensors, on addresses and on TensorRT's own engines and contexts."""

import pytest
import torch
from support.networks import BACKENDS, device_of, gated, plan_of, record

import glulam
from glulam.errors import ArgumentError, EngineError
from glulam.layers import GatedMLP
from glulam.runtime import Session, TensorInfo
from glulam.testing import assert_close


def make(backend, **options):
    """A session, an input, an empty output, and what belongs in it."""
    mlp, x = GatedMLP(16, 32, "silu"), torch.randn(5, 16, device=device_of(backend))
    plan = plan_of(*record(mlp, **options), backend)
    return Session.from_serialized_engine(bytearray(plan)), x, torch.zeros_like(x), gated(mlp, x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_addresses_take_the_shapes_that_were_last_given(backend):
    session, x, y, expected = make(backend)
    buffers = {"x": x.data_ptr()}, {"y": y.data_ptr()}
    with pytest.raises(ArgumentError, match="call infer_shapes first"):
        session.run(*buffers, 0)
    outputs = session.infer_shapes([TensorInfo("x", "float32", (3, 16))])
    assert outputs == [TensorInfo("y", torch.float32, (3, 16))]
    assert session.run(*buffers, 0) is True
    assert_close(y[:3], expected[:3])
    assert not y[3:].any()
    session.set_shapes({"x": x})
    session.run(*buffers, 0)
    assert_close(y, expected)
    with pytest.raises(ArgumentError, match="address 0"):
        session.run({"x": 0}, {"y": y}, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_wrong_buffers_are_refused_and_the_next_call_works(backend):
    session, x, y, expected = make(backend)
    for inputs, outputs, message in [
        ({"z": x}, {"y": y}, r"buffers for \['x'\]"),
        ({"x": x}, {}, r"buffers for \['y'\]"),
        ({"x": x.half()}, {"y": y}, "x is float16"),
        ({"x": x.cpu().numpy()}, {"y": y}, "must be a torch tensor"),
        ({"x": x}, {"y": y[:4]}, r"must be float32 \[5, 16\]"),
        ({"x": x.repeat(4, 1)}, {"y": y}, r"outside the engine's range: x \[1\.\.16, 16\]"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            session.run(inputs, outputs, 0)
    with pytest.raises(ArgumentError, match="x is float32 in this engine"):
        session.infer_shapes([TensorInfo("x", "float16", (5, 16))])
    assert_close(session._debug_run({"x": x})["y"], expected)


def test_only_a_plan_or_an_engine_makes_a_session():
    with pytest.raises(ArgumentError, match="bytes of a plan, not str"):
        Session.from_serialized_engine("rank0.engine")
    with pytest.raises(ArgumentError, match="from_serialized_engine"):
        Session.from_engine(b"plan")
    with pytest.raises(EngineError, match="torch backend has no TensorRT engine"):
        _ = make("torch")[0].context


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
def test_a_run_follows_the_given_stream_and_refuses_host_memory(backend):
    session, x, y, expected = make(backend)
    session._debug_run({"x": x})
    stream, late = torch.cuda.Stream(), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        late.copy_(x)
    session.run({"x": late}, {"y": y}, stream.cuda_stream)
    stream.synchronize()
    assert_close(y, expected)
    host = x.cpu()
    with pytest.raises(ArgumentError, match="x is on cpu"):
        session.run({"x": host.data_ptr()}, {"y": y}, 0)


@pytest.mark.gpu
def test_an_engine_and_its_contexts_can_be_used_by_hand():
    first, x, y, expected = make("tensorrt", tokens=[(1, 4, 8), (9, 10, 16)])
    session = Session.from_engine(first.engine)
    assert_close(session._debug_run({"x": x})["y"], expected)
    assert session.context.set_input_shape("x", (2, 16))
    session.run({"x": x.data_ptr()}, {"y": y.data_ptr()}, 0)
    assert_close(y[:2], expected[:2])
    assert not y[2:].any()
    assert_close(session._debug_run({"x": x.repeat(2, 1)})["y"], expected.repeat(2, 1))
    assert session.context.active_optimization_profile == 1
    mine = session.engine.create_execution_context()
    assert_close(session._debug_run({"x": x}, mine)["y"], expected)
    assert tuple(mine.get_tensor_shape("y")) == (5, 16)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_inputs_buffer_may_take_an_output(backend):
    builder = glulam.Builder()
    with glulam.net_guard(builder.create_network()) as network:
        x = glulam.Tensor("x", "float32", [64, 64])
        (x.transpose(0, 1) + 1).mark_output("first")
        x.transpose(0, 1).mark_output("second")
    session = Session.from_serialized_engine(plan_of(builder, network, backend))
    x, second = (torch.randn(64, 64, device=device_of(backend)) for _ in range(2))
    expected = x.T.clone()
    session.run({"x": x}, {"first": x, "second": second}, 0)
    assert torch.equal(x, expected + 1) and torch.equal(second, expected)
    with pytest.raises(ArgumentError, match="first and second overlap"):
        session.run({"x": x}, {"first": second, "second": second}, 0)
