"""TensorRT-LLM's functions and layers that quantize a tensor."""

import numpy as np
import pytest
import torch
from support.cases import MODES, assert_same, check

import glulam
from glulam.errors import ArgumentError
from glulam.quantization.functional import quantize_tensor
from glulam.quantization.layers import Dequantize, Quantize, QuantizePerToken

SCALES = torch.tensor([1, 2, 4, 8]) / 64


def with_scale(layer, scale):
    layer.scaling_factor.value = scale
    return layer


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_codes_are_rounded_and_saturated(mode, dtype):
    by_channel = with_scale(Quantize(in_channels=4, axis=1), SCALES)
    there, back = (with_scale(cls(), np.array([0.25])) for cls in (Quantize, Dequantize))
    check(
        lambda x: [quantize_tensor(x, torch.tensor([128.0])), by_channel(x), back(there(x))],
        lambda x: [
            (128 * x).round().clamp(-128, 127).to(torch.int8),
            (x.float() / SCALES[:, None]).round().clamp(-127, 127).to(torch.int8),
            ((4 * x).round() / 4).half(),
        ],
        mode,
        dtype,
    )


def test_each_token_gets_its_own_scale():
    codes, scales = QuantizePerToken()(torch.tensor([[[254.0, -100], [0.5, -2]]]))
    assert codes.dtype == torch.int8 and codes.tolist() == [[[127, -50], [32, -127]]]
    assert_same(scales, torch.tensor([[[2], [2 / 127]]]))


def test_a_scale_is_read_at_the_build():
    builder, layer = glulam.Builder(), Quantize()
    with glulam.net_guard(builder.create_network()) as network:
        layer(glulam.Tensor("x", "float32", [2])).mark_output("y")
    config = builder.create_builder_config(backend="torch")
    with pytest.raises(ArgumentError, match="scaling_factor was never set"):
        builder.build_engine(network, config)
    with_scale(layer, np.float32(0.5))
    session = glulam.runtime.Session.from_serialized_engine(builder.build_engine(network, config))
    assert session._debug_run({"x": torch.tensor([1.0, -4])})["y"].tolist() == [2, -8]
