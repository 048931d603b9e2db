"""The same code, run on torch tensors and recorded, gives the same dtype, shape and values."""

import math

import numpy as np
import pytest
import torch
from support.backends import GPU, HERE
from support.launches import Function

import glulam
from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.testing import assert_close

WEIGHT = torch.randn(5, 8, generator=torch.Generator().manual_seed(0)).half()


def kept_and_changed(x):
    h = kept = 2 * x
    h += x
    h *= torch.ones(8)
    return kept - x


def part_changed(x):
    left, right = (2 * x).split(4, -1)
    left -= 1
    return left * right


def data_changed(x):
    total = torch.zeros(4, 8).half()
    total += fn.matmul(fn.view(x, [-1, 8]).transpose(0, 1), fn.view(x, [-1, 8])).split(4)[0]
    return total + x


# Each takes float16 [tokens, 4, 8].
CASES = {
    "view with a placeholder": lambda x: fn.view(x, [0, 2, -1]),
    "view as torch spells it": lambda x: x.view(-1, 8),
    "view by its own sizes": lambda x: x.view(x.size(0) * 4, 8).view(x.size(0), 2, -1),
    "permute": lambda x: fn.permute(x, [2, 0, -2]) + x.permute(2, 0, 1),
    "transpose": lambda x: fn.transpose(x, 0, -1),
    "concat of two dtypes": lambda x: fn.concat([x, fn.cast(x, "float32")], 1),
    "concat with integers": lambda x: fn.concat([x, fn.cast(x, "int32")], -1),
    "times no axes": lambda x: x * torch.tensor(0.3),
    "times float64 of no axes": lambda x: torch.tensor(0.3, dtype=torch.float64) * x,
    "times one element": lambda x: x * torch.tensor([0.3]),
    "times numpy's scalar": lambda x: x * np.float64(0.3),
    "over its length": lambda x: x / x.size(0),
    "times a float of its length": lambda x: x * (0.5 * x.size(0)) + 1 / x.shape[0],
    "arithmetic on its length": lambda x: x * ((x.size(0) + 3) // 2 - x.size(0) % 2),
    "a mask": lambda x: x * (x != x * x) + (x >= 0.5) * 2 - ((x <= 0) & ~(x == -1) | (x > 1)) * x,
    "integers": lambda x: fn.cast(4 * x, "int32") * 3 // 2 % 5 - fn.cast(x, "int64") ** 2,
    "integers divided": lambda x: fn.cast(4 * x, "int32") / 2,
    "powers": lambda x: abs(x) ** 0.5 + x**2 + (x * x + 1) ** -0.5 + 2**x + (x * x) ** 1.25,
    "floats divided": lambda x: x // 0.5 + x % 0.5,
    "the matrix operator": lambda x: WEIGHT[:4, :4] @ x @ WEIGHT.T,
    "in place": kept_and_changed,
    "in place on a part": part_changed,
    "in place on data": data_changed,
    "a sure comparison of its length": lambda x: x + 1 if x.size(0) <= 16 else x,
    "a product of masks": lambda x: fn.elementwise.pointwise(lambda v: v * ((v > 0) * (v < 1)), x),
    "a sum of masks": lambda x: fn.elementwise.pointwise(lambda v: v * ((v > 0) + (v < 1)), x),
    "linear": lambda x: fn.linear(x, WEIGHT, WEIGHT[:, 0]),
    "matrix times vector": lambda x: fn.matmul(x, WEIGHT[0]),
    "vector times matrix": lambda x: fn.matmul(WEIGHT[0, :4], x),
}


@HERE
@pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])
@pytest.mark.parametrize("case", CASES)
def test_a_recording_gives_the_eager_result(case, backend):
    module, x = Function(CASES[case]), torch.randn(5, 4, 8).half()
    engine = glulam.build(module, 64, backend, example=x[:2])
    if backend != "tensorrt" or GPU:
        y, expected = engine(x.to(engine.device or "cpu")), module(x)
        assert y.dtype == expected.dtype
        assert_close(y, expected, dtype=y.dtype if y.is_floating_point() else "float64")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: fn.view(x, [7, -1]),
        lambda x: fn.permute(x, [0, 0]),
        lambda x: fn.concat([x, fn.transpose(x, 0, 1)]),
        lambda x: fn.matmul(x, x),
        lambda x: fn.add(x, x.T),
        lambda x: fn.linear(x, WEIGHT),
        lambda x: fn.topk(x, 9, -1),
    ],
)
def test_a_mistake_gets_the_same_words_in_both(mistake):
    x, messages = torch.zeros(4, 8), []
    for run in (mistake, lambda x: glulam.build(Function(mistake), backend="torch", example=(x,))):
        with pytest.raises(ArgumentError) as raised:
            run(x)
        messages.append(raised.value.args)
    assert messages[0] == messages[1]


def changed_through_a_view(x):
    h = 2 * x
    turned = h.transpose(0, 1)
    turned += 1
    return h


def data_kept_and_changed(x):
    total = kept = torch.zeros(4, 8)
    total += x
    return kept + x


def data_changed_by_a_method(x):
    total = torch.zeros(4, 8)
    total.add_(x)
    return total + x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (changed_through_a_view, "written to in place"),
        (data_kept_and_changed, "in place"),
        (data_changed_by_a_method, "in place"),
        (lambda x: x / math.sqrt(x.size(0)), "not known until"),
        (lambda x: sum(x for _ in range(x.size(0))), "not known until"),
        (lambda x: x if x.size(0) > 2 else -x, "depends on the call"),
        (lambda x: x if x != 0 else -x, "cannot branch"),
        (lambda x: x * float(x), "cannot become a number"),
        (lambda x: x / int(x.size(0)), "differs from the module on the example"),
        (lambda x: x if x.size(0) == 4 else -x, "differs from the module on the example"),
        (lambda x: x + torch.randn(8), "differs from the module on the example"),
    ],
)
def test_what_cannot_be_recorded_rightly_is_refused(function, message):
    with pytest.raises(ArgumentError, match=message):
        glulam.build(Function(function), backend="torch", example=torch.randn(4, 8))


def test_with_a_builder_the_old_name_of_what_changed_in_place_is_refused():
    """TensorRT-LLM would give its old value, and torch its new one."""
    with glulam.net_guard(glulam.Builder().create_network()):
        h = kept = glulam.Tensor("x", "float32", [4])
        h += 1
        h.mark_output("y")
        assert h != None and {h: 1, kept: 2}[h] == 1  # noqa: E711
        with pytest.raises(ArgumentError, match="written to in place"):
            kept.mark_output("kept")
