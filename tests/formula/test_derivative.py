import pytest
import torch

from glulam.formula.derivative import RULES, derivative
from glulam.formula.tracing import ARITY, PRIMITIVES, Formula, trace
from glulam.functional.registry import ACT2FN, find_activation


def check(formula, *inputs):
    inputs = [x.double().requires_grad_() for x in inputs]
    dy = torch.randn_like(inputs[0])
    exact = torch.autograd.grad(formula(*inputs), inputs, dy, materialize_grads=True)
    torch.testing.assert_close(derivative(formula).evaluate(PRIMITIVES, [*inputs, dy]), list(exact))


def test_every_primitive_has_a_rule():
    assert RULES.keys() == PRIMITIVES.keys()


@pytest.mark.parametrize("op", sorted(PRIMITIVES.keys() - {"gt", "ge", "where"}))
def test_each_rule_agrees_with_autograd(op):
    inputs = torch.randn(ARITY[op], 50)
    if op in ("log", "log1p", "sqrt"):
        inputs = inputs.abs()
    elif ARITY[op] == 1:
        inputs[0, 0] = 0.0
    check(Formula(ARITY[op], ((op, tuple(range(ARITY[op]))),), (ARITY[op],)), *inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.where(a > b, a * a, b.exp()),
        lambda a, b: torch.where(a >= 0.5, 1.0, 2 / b - a),
        lambda a, b: (a > 0) * b + a**3,
        lambda a, b: 1 - a,
        lambda a, b: b,
    ],
)
def test_branches_constants_and_unused_inputs(function):
    check(trace(function, 2), *torch.randn(2, 50))


@pytest.mark.parametrize("name", sorted({find_activation(name).name for name in ACT2FN}))
def test_every_activation(name):
    formula = find_activation(name).formula()
    check(formula, *torch.randn(formula.arity, 50) * 12)


def test_steps_that_no_gradient_needs_are_dropped():
    assert derivative(trace(lambda x: x * 3.0 + 1.0, 1)).steps == (("mul", (1, 3.0)),)
