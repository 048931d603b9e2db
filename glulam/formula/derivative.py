"""The backward of a formula, as another formula, from one rule for each primitive."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from glulam.formula.tracing import Formula, Term, trace

_where: Any = torch.where  # on terms

RULES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "abs": lambda g, y, x: (_where(x > 0.0, g, _where(x < 0.0, -g, y)),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * (-x * x).exp(),),
    "exp": lambda g, y, x: (g * y,),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (1.0 + x),),
    "neg": lambda g, y, x: (-g,),
    "relu": lambda g, y, x: (_where(x > 0.0, g, y),),
    "sigmoid": lambda g, y, x: (g * (y * (-x).sigmoid()),),
    "sqrt": lambda g, y, x: (0.5 * g / y,),
    "tanh": lambda g, y, x: (g * (4.0 * (2.0 * x).sigmoid() * (-2.0 * x).sigmoid()),),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "gt": lambda g, y, a, b: (None, None),
    "ge": lambda g, y, a, b: (None, None),
    "clamp_min": lambda g, y, x, low: (_where(x < low, 0.0, g), _where(x < low, g, 0.0)),
    "clamp_max": lambda g, y, x, high: (_where(x > high, 0.0, g), _where(x > high, g, 0.0)),
    "where": lambda g, y, holds, a, b: (None, _where(holds, g, 0.0), _where(holds, 0.0, g)),
}
"""The gradient of each operand, given the gradient `g` of the result `y`.

Relu and abs have slope 0 at 0. They take that zero from `y`, so that a NaN stays one.
A clamp passes the gradient at the limit itself. The usual y (1 - y) for sigmoid and 1 - y^2 for
tanh would cancel to nothing in the tails.
"""


@functools.cache
def derivative(formula: Formula) -> Formula:
    """Takes `formula`'s inputs and then its result's gradient; gives each input's gradient."""

    def backward(*terms: Term) -> tuple[Term, ...]:
        *values, seed = terms
        steps = []
        for op, operands in formula.steps:
            arguments = [values[x] if type(x) is int else x for x in operands]
            steps.append((len(values), op, operands, arguments))
            values.append(seed.step(op, *arguments))
        gradients = {formula.results[0]: seed}
        for position, op, operands, arguments in reversed(steps):
            if position not in gradients:
                continue
            shares = RULES[op](gradients[position], values[position], *arguments)
            for x, share in zip(operands, shares, strict=True):
                if type(x) is int and share is not None:
                    gradients[x] = gradients[x] + share if x in gradients else share
        zero = _where(seed > seed, seed, 0.0)
        return tuple(gradients.get(position, zero) for position in range(formula.arity))

    return trace(backward, formula.arity + 1).pruned()
