"""Every member of TensorRT's enumerations, and the functions that exist only to be imported."""

import pytest
import torch
import torch.nn.functional as F
from support.cases import MODES, assert_same, check

from glulam import functional as fn
from glulam.backends.tensorrt import api
from glulam.errors import ArgumentError
from glulam.functional import plugins
from glulam.functional.by_enum import activation, elementwise_binary, unary

X = torch.linspace(-3, 3, 25)

ACTIVATIONS = {
    "CLIP": lambda x: x,
    "HARD_SIGMOID": lambda x: F.hardsigmoid(1.2 * x),
    "SCALED_TANH": torch.tanh,
    "THRESHOLDED_RELU": lambda x: F.threshold(x, 1, 0),
    "GELU_ERF": F.gelu,
    "GELU_TANH": lambda x: F.gelu(x, approximate="tanh"),
}
IN_TORCH = {
    "RECIP": "reciprocal",
    "SUM": "add",
    "PROD": "mul",
    "FLOOR_DIV": "floor_divide",
    "EQUAL": "eq",
    **{name: f"logical_{name.lower()}" for name in ("NOT", "AND", "OR", "XOR")},
}


def members(enum):
    return getattr(api.library(), enum).__members__.values()


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_activation_has_tensorrts_default_parameters(mode, dtype):
    kinds = members("ActivationType")
    theirs = [ACTIVATIONS.get(kind.name) or getattr(F, kind.name.lower()) for kind in kinds]
    check(
        lambda x: [activation(x, kind) for kind in kinds],
        lambda x: [function(x.float()).to(x.dtype) for function in theirs],
        mode,
        dtype,
    )


@pytest.mark.parametrize(
    ("function", "enum", "operands"),
    [(unary, "UnaryOperation", [X]), (elementwise_binary, "ElementWiseOperation", [X, X.round()])],
)
def test_every_operation_is_torchs(function, enum, operands):
    for op in members(enum):
        name = IN_TORCH.get(op.name, op.name.lower())
        given = [x > 0 for x in operands] if "logical" in name else operands
        assert_same(function(*given, op), getattr(torch, name)(*given))


def test_a_member_of_another_enumeration_is_refused():
    with pytest.raises(ArgumentError, match="unknown UnaryOperation"):
        unary(X, api.library().ActivationType.RELU)


def test_an_activation_takes_its_tensor_by_either_name():
    assert_same([fn.softplus(input=X, beta=2), fn.softplus(x=X, beta=2)], [F.softplus(X, 2)] * 2)


@pytest.mark.parametrize("name", ["send", "recv", "gpt_attention", "bert_attention", "lora_plugin"])
def test_a_plugin_is_refused_by_name(name):
    with pytest.raises(ArgumentError, match=f"{name} is a plugin"):
        getattr(plugins, name)(X, 1)
