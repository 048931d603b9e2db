"""The same code, run on torch tensors and recorded, gives the same dtype, shape and values."""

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
        assert_close(y, expected)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: fn.view(x, [7, -1]),
        lambda x: fn.permute(x, [0, 0]),
        lambda x: fn.concat([x, fn.transpose(x, 0, 1)]),
        lambda x: fn.matmul(x, x),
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
