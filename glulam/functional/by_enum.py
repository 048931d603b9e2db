"""The functions that take a member of one of TensorRT's enumerations, or its name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from glulam.errors import unknown
from glulam.functional import elementwise
from glulam.functional.activations import gelu, gelu_erf, relu, sigmoid, softplus, tanh
from glulam.functional.elementwise import Operand, binary, of_kind, pointwise
from glulam.functional.tensor import Value
from glulam.graph.ops.elementwise import OF_FLOATS


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return torch.where(x > 0, x, alpha * (x.clamp(max=0.0).exp() - 1))


_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "RELU": relu.function,
    "SIGMOID": sigmoid.function,
    "TANH": tanh.function,
    "GELU_ERF": gelu_erf.function,
    "GELU_TANH": gelu.function,
    "SOFTPLUS": softplus.function,
    "SOFTSIGN": lambda x: x / (1 + x.abs()),
    "LEAKY_RELU": lambda x: torch.where(x > 0, x, 0.01 * x),
    "ELU": _elu,
    "SELU": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "HARD_SIGMOID": lambda x: (0.2 * x + 0.5).clamp(0.0, 1.0),
    "THRESHOLDED_RELU": lambda x: torch.where(x <= 1, 0.0, x),
    "SCALED_TANH": tanh.function,
    "CLIP": lambda x: x.clamp(torch.finfo(torch.float32).min, torch.finfo(torch.float32).max),
}
"""Formulas, with the alpha and beta that TensorRT's layer starts with."""

_UNARY: dict[str, Callable[..., Any]] = {
    **{kind.upper(): partial(of_kind, kind) for kind in OF_FLOATS},
    **{name: getattr(elementwise, name.lower()) for name in ("EXP", "LOG", "SQRT", "ABS", "ROUND")},
    "NOT": elementwise.not_op,
    "NEG": lambda x: -x,
    "RECIP": partial(pointwise, lambda x: 1 / x),
    "ERF": partial(pointwise, lambda x: x.erf()),
    "SIGN": lambda x: elementwise.cast(x > 0, x.dtype) - elementwise.cast(x < 0, x.dtype),
}

_BINARY = {
    **{name: name.lower() for name in ("SUB", "DIV", "POW", "AND", "OR", "XOR")},
    "SUM": "add",
    "PROD": "mul",
    "MAX": "maximum",
    "MIN": "minimum",
    "FLOOR_DIV": "floordiv",
    "EQUAL": "eq",
    "GREATER": "gt",
    "LESS": "lt",
}


def _find(table: Mapping[str, Any], enum: str, member: Any) -> Any:
    if (name := str(getattr(member, "name", member))) not in table:
        raise unknown(enum, member, table)
    return table[name]


def activation(input: Value, act_type: Any) -> Any:
    """The activation that a `trt.ActivationType` names."""
    return pointwise(_find(_ACTIVATIONS, "ActivationType", act_type), input)


def unary(input: Value, op: Any) -> Any:
    """The function that a `trt.UnaryOperation` names."""
    return _find(_UNARY, "UnaryOperation", op)(input)


def elementwise_binary(left: Operand, right: Operand, op: Any) -> Any:
    """The function that a `trt.ElementWiseOperation` names."""
    return binary(_find(_BINARY, "ElementWiseOperation", op), left, right)
