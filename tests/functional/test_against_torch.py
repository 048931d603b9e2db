"""Functions that are composed of ops, each beside the same thing in torch, on [n, 4, 6]."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import MODES, check
from support.launches import Function

import glulam
from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.functional import concat, shape
from glulam.functional.attention import attention

PLACES = torch.tensor([[[2, 0], [1, 1]], [[3, 2], [0, 3]]])
PAIRS = torch.tensor([[2, 3], [0, 1]])


def ints(x):
    return fn.cast(4 * x, "int32")


def heads(x):
    """[1, 2, n, 8]"""
    return fn.permute(fn.view(x, [1, -1, 3, 8]), [0, 2, 1, 3]).split(2, 1)[0]


def late_queries(q):
    return fn.slice(q, [0, 0, 2, 0], concat([1, 2, shape(q, 2) - 2, 8]))


SHAPES = {
    "shape": (
        lambda x: [shape(x), shape(x, 0), shape(x, -1), shape(x, None, "int32", (4, 5))],
        lambda x: [
            *map(torch.tensor, (x.shape, len(x), 6)),
            torch.tensor(x.shape).clamp(4, 5).int(),
        ],
    ),
    "concat of lengths": (
        lambda x: concat([shape(x, 0) * 2, 1, np.int64(3), x.shape[0], fn.constant(np.array([7]))]),
        lambda x: torch.tensor([2 * len(x), 1, 3, len(x), 7]),
    ),
    "view by a shape tensor": (
        lambda x: fn.view(x, concat([shape(x, 0) * shape(x, 1), 2, -1])),
        lambda x: x.view(-1, 2, 3),
    ),
    "lengths from arithmetic": (
        lambda x: fn.arange(
            fn.where(shape(x, 0) > 4, 0, fn.div(2 - shape(x, 0), 2) + fn.select(shape(x), 0, 1)),
            fn.prod(shape(x), 0) % 7 + fn.gather(shape(x), 0, 2),
            "int32",
        ),
        lambda x: torch.arange(0 if len(x) > 4 else 4, x.numel() % 7 + 6).int(),
    ),
    "new axes": (
        lambda x: [fn.expand_dims(x, [0, -1, 2]), fn.unsqueeze(x, -2), fn.stack([x, -x], 1)],
        lambda x: [x[None, :, None, ..., None], x.unsqueeze(-2), torch.stack([x, -x], 1)],
    ),
    "fewer axes": (
        lambda x: [fn.squeeze(fn.unsqueeze(x, 1), [1, 2]), fn.flatten(x, 0, 1), *fn.unbind(x, 1)],
        lambda x: [x, x.flatten(0, 1), *x.unbind(1)],
    ),
    "expand": (
        lambda x: [
            fn.expand(fn.unsqueeze(x, 1), concat([shape(x, 0), shape(x, 0), 4, 6])),
            fn.expand(x, [2, -1, 4, -1]),
            *fn.broadcast_helper(2.0, x),
        ],
        lambda x: [
            x[:, None].expand(-1, len(x), 4, 6),
            x.expand(2, -1, 4, -1),
            torch.full([1, 1, 1], 2.0),
            x,
        ],
    ),
    "flip and repeat": (
        lambda x: [fn.flip(x, [0, -1]), fn.repeat_interleave(x, 3, 0)],
        lambda x: [x.flip(0, -1), x.repeat_interleave(3, 0)],
    ),
    "chunks of a dynamic axis": (
        lambda x: fn.chunk(fn.flatten(x), 3),
        lambda x: x.flatten().chunk(3),
    ),
}
INDEXING = {
    "slice": (
        lambda x: fn.slice(x, concat([1, 3, 0]), concat([shape(x, 0) - 1, 2, 3]), [1, -2, 2]),
        lambda x: x[1:, [3, 1], ::2],
    ),
    "slice from a value": (
        lambda x: fn.slice(x, [0, 0, fn.argmax(fn.flatten(x), 0) % 3], [1, 4, 2]),
        lambda x: x[:1, :, x.argmax() % 3 :][..., :2],
    ),
    "slice with a mode": (
        lambda x: fn.slice(x, [-1, 0, 0], [8, 4, 6], mode="FILL", fill_value=2.0),
        lambda x: F.pad(x, (0, 0, 0, 0, 1, 7 - len(x)), value=2.0),
    ),
    "pad": (
        lambda x: [
            fn.pad(x, (1, -2, 0, 0, 2, 1), value=-1.5),
            *(fn.pad(x, (2, 3, 1, 0), mode) for mode in ("reflect", "replicate", "circular")),
            fn.pad(x, (-1, 2, 1, -1), "circular"),
        ],
        lambda x: [
            F.pad(x, (1, -2, 0, 0, 2, 1), value=-1.5),
            *(F.pad(x, (2, 3, 1, 0), mode) for mode in ("reflect", "replicate", "circular")),
            F.pad(x, (-1, 2, 1, -1), "circular"),
        ],
    ),
    "select": (
        lambda x: [
            fn.select(x, 0, -1),
            fn.select(x, 1, fn.constant(np.array([2]))),
            fn.select(x, 0, shape(x, 0) - 2),
            fn.index_select(x, 2, PAIRS[0]),
        ],
        lambda x: [x[-1], x[:, 2], x[-2], x[..., PAIRS[0]]],
    ),
    "gather and scatter": (
        lambda x: [fn.gather(x, 1, PLACES), fn.scatter(x, 2, PLACES[:, :1], -x)],
        lambda x: [x.gather(1, PLACES), x.scatter(2, PLACES[:, :1], -x)],
    ),
    "positions on several axes": (
        lambda x: [
            fn.gather_nd(x, PAIRS, 0),
            fn.gather_nd(x, fn.expand(PAIRS, [shape(x, 0), 2, 2])),
            fn.scatter_nd(x, PAIRS, fn.select(x, 0, 0).split(2)[0]),
        ],
        lambda x: [
            x[[2, 0], [3, 1]],
            x[:, [2, 0], [3, 1]],
            x.index_put(tuple(PAIRS.T), x[0, :2]),
        ],
    ),
    "lengths from values": (
        lambda x: [fn.nonzero(x > 1), fn.masked_select(x, PLACES.flatten()[:6] > 1)],
        lambda x: [(x > 1).nonzero().T.int(), x.masked_select(PLACES.flatten()[:6] > 1)],
    ),
    "masked_scatter": (
        lambda x: fn.masked_scatter(x, x > 0, -x),
        lambda x: x.masked_scatter(x > 0, -x),
    ),
}
NUMBERS = {
    "functions": (
        lambda x: [fn.sqrt(fn.abs(x)), fn.exp(x), fn.log(x), fn.sin(x), fn.cos(x), fn.round(2 * x)],
        lambda x: [x.abs().sqrt(), x.exp(), x.log(), x.sin(), x.cos(), (2 * x).round()],
    ),
    "clips": (
        lambda x: [fn.clip(x, 0, 0.5), fn.int_clip(ints(x), -1, 2), fn.abs(ints(x))],
        lambda x: [x.clip(0, 0.5), ints(x).clip(-1, 2), ints(x).abs()],
    ),
    "reductions": (
        lambda x: [
            *(fn.sum(x, (0, 2)), fn.mean(x, -1, True), fn.prod(x, 1), fn.max(x, 0)),
            *(fn.min(x, None), fn.sum(x > 0, 1), fn.max(x > 1, 2), fn.cumsum(x > 0, 0)),
        ],
        lambda x: [
            *(x.sum((0, 2)), x.mean(-1, True), x.float().prod(1).to(x.dtype), x.amax(0)),
            *(x.min(), (x > 0).sum(1), (x > 1).any(2), (x > 0).cumsum(0)),
        ],
    ),
    "argmax takes the first, or a NaN": (
        lambda x: [fn.argmax(ints(x) // 4, 0), fn.argmax(fn.log(x + 1), -1, True)],
        lambda x: [(ints(x) // 4).argmax(0).int(), (x + 1).log().argmax(-1, True).int()],
    ),
    "softmax": (
        lambda x: [fn.softmax(x), fn.log_softmax(100 * x, 0)],
        lambda x: [x.softmax(-1), (100 * x).float().log_softmax(0).to(x.dtype)],
    ),
    "bytes": (
        lambda x: fn.cast(ints(x), "int8") + 1,
        lambda x: ints(x).to(torch.int8) + 1,
    ),
    "attentions that share a query": (
        lambda x: [attention(heads(x), heads(k), heads(-k)) for k in (x * x, x + 1)],
        lambda x: [
            F.scaled_dot_product_attention(heads(x), heads(k), heads(-k)) for k in (x * x, x + 1)
        ],
    ),
    "causal attention ends at the last key": (
        lambda x: attention(late_queries(heads(x)), heads(x), heads(-x), causal=True),
        lambda x: F.scaled_dot_product_attention(heads(x), heads(x), heads(-x), is_causal=True)[
            :, :, 2:
        ],
    ),
}
CASES = SHAPES | INDEXING | NUMBERS


@pytest.mark.parametrize(("mode", "dtype"), MODES)
@pytest.mark.parametrize("case", CASES)
def test_a_function_gives_torchs_result(case, mode, dtype):
    check(*CASES[case], mode, dtype)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fn.view(x, fn.cast(fn.sum(x, (0, 1)), "int32")), "cannot depend on an input's"),
        (lambda x: fn.view(x, fn.sum(x, (0, 1))), "lengths are integers"),
        (lambda x: fn.assertion(fn.max(x, None) > 0), "cannot depend on an input's values"),
        (lambda x: fn.assertion(shape(x, 1) == 5, "five rows"), "five rows"),
        (lambda x: fn.squeeze(x), "cannot tell if a dynamic axis"),
        (lambda x: fn.slice(x, [0, 0], [1, 1]), "needs 3 starts"),
        (lambda x: fn.slice(x, [0, 3, 0], [1, 2, 6]), "must fit axis 1"),
        (lambda x: fn.select(x, 2, 6), "must fit axis 2"),
        (lambda x: fn.sum(x, (1, -2)), "twice"),
        (lambda x: fn.gather(x, 0, PAIRS), "indices of its own rank"),
        (lambda x: fn.pad(x, (1, 1), "edge"), "unknown padding mode"),
        (lambda x: fn.arange(3, 1, "int32"), "cannot end 2 before"),
        (lambda x: x if x.size(0) % 2 == 0 else -x, "not known until the engine is called"),
    ],
)
def test_a_mistake_is_refused_as_it_is_recorded(function, message):
    with pytest.raises(ArgumentError, match=message):
        glulam.build(Function(function), backend="torch", example=torch.randn(5, 4, 6))


def test_an_assertion_on_a_dynamic_length_is_checked_at_the_call():
    module = Function(lambda x: fn.assertion(shape(x, 0) % 2 == 1, "odd rows") or -x)
    engine = glulam.build(module, backend="torch", example=torch.ones(5, 4))
    assert engine(torch.ones(3, 4)).sum() == -12
    with pytest.raises(ArgumentError, match="odd rows"):
        engine(torch.ones(2, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fn.index_select(x, 1, torch.tensor([4])),
        lambda x: fn.gather(x, 2, -PLACES),
        lambda x: fn.gather_nd(x, torch.tensor([[0, 4]]), 0),
        lambda x: fn.masked_scatter(x, x == x, torch.ones(7)),
    ],
)
def test_an_index_outside_its_axis_raises_on_a_cpu(function):
    with pytest.raises(ArgumentError, match="is outside an axis"):
        function(torch.randn(5, 4, 6))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fn.index_select(x, 1, torch.tensor([4])),
        lambda x: fn.index_select(x, 0, [8]),
        lambda x: fn.gather(x, 2, -PLACES),
        lambda x: fn.scatter(x, 1, PLACES + 1, x),
        lambda x: fn.gather_nd(x, torch.tensor([[0, 4]]), 0),
        lambda x: fn.embedding(fn.arange(0, 3, "int32") * 2, x[0]),
        lambda x: x[:, [-5]],
    ],
)
def test_a_constant_index_outside_its_axis_raises_when_it_is_recorded(function):
    with glulam.net_guard(glulam.Builder().create_network()):
        x = fn.Tensor("x", "float32", [-1, 4, 6], {"n": [(1, 2, 8)], "rows": [4], "columns": [6]})
        fn.index_select(x, 0, [7])
        fn.embedding(torch.nn.Parameter(torch.tensor([4]), requires_grad=False), x[0])
        with pytest.raises(ArgumentError, match="is outside an axis"):
            function(x)
