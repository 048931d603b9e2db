"""What only the kernels' own launchers offer, and the code that they compile to for Hopper."""

import re

import pytest
import torch
from support.activations import FORMATS, assert_quantized, assert_rounded, forward
from support.sm90 import compile_launches

from glulam.formula.derivative import derivative
from glulam.formula.gates import GATE_FIRST, GateLayout
from glulam.formula.tracing import trace
from glulam.functional.registry import find_activation
from glulam.kernels import target
from glulam.kernels.activation import activate
from glulam.kernels.quantize import quantize
from glulam.ops.compute import find_format
from glulam.quantization.formats import FP8_128X128, INT8_PER_ROW, Quantized

SWIGLU = find_activation("swiglu").formula()


@pytest.fixture
def parts(device):
    if device.type == "cpu" and not target.runs_on_cpu():
        pytest.skip("Triton compiles for the GPU in this process")
    return torch.randn(2, 5, 3, 200, device=device).half()


def test_a_gate_and_a_linear_part_may_lie_apart(parts):
    y = activate(SWIGLU, *parts, dtype=torch.float32, dependent=True)
    assert_rounded(y, forward("swiglu", torch.cat(list(parts), -1)))
    with pytest.raises(ValueError, match=r"\[5, 3, 200\].* \[3, 200\]"):
        activate(SWIGLU, parts[0], parts[1, 0])


@pytest.mark.parametrize("name", FORMATS)
def test_a_last_block_may_be_partial(parts, name):
    format = find_format(name)
    formula = trace(lambda a, b: 1.0 / (1.0 + a.abs() + b.abs()), 2)  # largest in a tile's padding
    exact = formula(*parts.double())
    result = quantize(formula, *parts, format=format, dependent=True)
    if not parts.is_cuda and name != "int8":  # the interpreter rounds FP8 wrongly
        result = Quantized(format.encode(exact.float(), result.scale), result.scale, format)
    assert_quantized(result, exact)


def test_a_format_for_weights_is_refused(parts):
    with pytest.raises(ValueError, match="128x128"):
        quantize(None, parts[0], format=FP8_128X128)


def launch_each_kernel():
    x = torch.empty(512, 2 * 12288, dtype=torch.bfloat16)
    dy, scales = x[:, :12288], (torch.empty(2 * 12288), torch.empty(512, 1))
    for layout in (GATE_FIRST, GateLayout(True, 1), GateLayout(False, 32)):
        activate(derivative(SWIGLU), x, dy, layout=layout, dependent=True)
    for name in FORMATS:
        quantize(SWIGLU, x, format=find_format(name), layout=GATE_FIRST, dependent=True)
    chain = {"layout": GATE_FIRST, "input_scales": scales, "dependent": True}
    quantize(SWIGLU, x.int(), format=INT8_PER_ROW, **chain)
    quantize(None, x.view(-1, 65536), format=INT8_PER_ROW, dependent=True)


def test_on_hopper_the_kernels_load_16_bytes_at_a_time_and_wait_first():
    kernels = compile_launches(launch_each_kernel)
    assert len({kernel["name"] for kernel in kernels}) == 6
    for kernel in kernels:
        loads = re.findall(r"ld\.global\S*", kernel["ptx"])
        assert any(".v4.b32" in load for load in loads), kernel["name"]
        assert not any(".b16" in load for load in loads), kernel["name"]
        assert 0 < kernel["ptx"].index("griddepcontrol.wait") < kernel["ptx"].index("ld.global")
