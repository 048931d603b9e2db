"""Seeded random graphs of our functions, saved and loaded, against the same in eager mode."""

import random
from typing import Any, NamedTuple

import pytest
import torch
from support.backends import GPU
from support.cases import MODES, check
from support.launches import Function

import glulam
from glulam import functional as fn
from glulam.errors import ArgumentError

SHAPES = [(1, 2, 6), (3, 4, 6), (7, 5, 6)]
STEPS, LARGEST, MOST_VALUES = 20, 32, 4000


def last(x):
    return len(x.shape) - 1


def rows(x, count):
    return [*x.shape[:-1], count]


def inside(i, length):
    return fn.modulo(fn.cast(i, "int32"), length)


def all_but_one(x, axis):
    starts = [int(a == axis) for a in range(len(x.shape))]
    return fn.slice(x, starts, [n - start for n, start in zip(x.shape, starts, strict=True)])


# Each takes an axis of its first operand, and then operands of these kinds: "f" is any float and
# "e" one with no rounding error, "i" an integer, "b" a bool, "n" is "e" or "i", and "a" anything.
# Only what has no rounding error may decide a discrete result.
EXACT = {
    "permute": ("a", lambda axis, x: fn.transpose(x, axis, -1)),
    "flatten": ("a", lambda axis, x: fn.flatten(x, max(axis - 1, 0), axis)),
    "halve": ("a", lambda axis, x: fn.view(x, [*rows(x, 2), -1]) if last(x) < 3 else x),
    "flip": ("a", lambda axis, x: fn.flip(x, [axis])),
    "slice": ("a", lambda axis, x: all_but_one(x, axis)),
    "select": ("a", lambda axis, x: fn.select(x, axis, -1)),
    "pad": ("a", lambda axis, x: fn.pad(x, [1, 2], ("constant", "replicate")[axis % 2])),
    "repeat": ("a", lambda axis, x: fn.repeat_interleave(x, 2, axis)),
    "concat": ("aa", lambda axis, x, y: fn.concat([x, y], axis)),
    "stack": ("aa", lambda axis, x, y: fn.stack([x, y], axis)),
    "where": ("aab", lambda axis, x, y, b: fn.where(b, x, y)),
    "gather": ("ai", lambda axis, x, i: fn.gather(x, axis, inside(i, x.shape[axis]))),
    "take": (
        "ai",
        lambda axis, x, i: fn.index_select(x, axis, inside(fn.flatten(i), x.shape[axis])),
    ),
    "max": ("a", lambda axis, x: fn.max(x, axis, True)),
    "minimum": ("aa", lambda axis, x, y: fn.minimum(x, y)),
    "add": ("aa", lambda axis, x, y: fn.add(x, y)),
    "sub": ("nn", lambda axis, x, y: fn.sub(fn.abs(x), y)),
    "sum": ("a", lambda axis, x: fn.sum(x, axis)),
    "cumsum": ("a", lambda axis, x: fn.cumsum(x, axis)),
    "clip": ("n", lambda axis, x: fn.clip(x, -1, 2)),
    "length": ("a", lambda axis, x: x + fn.shape(x, axis)),
    "arange": ("a", lambda axis, x: fn.arange(0, fn.shape(x, axis), "int32")),
    "compare": ("nn", lambda axis, x, y: (fn.gt, fn.eq)[axis % 2](x, y)),
    "logic": ("bb", lambda axis, x, y: (fn.op_and, fn.op_or)[axis % 2](fn.not_op(x), y)),
    "argmax": ("n", lambda axis, x: fn.argmax(x, axis, True)),
    "to integers": ("n", lambda axis, x: fn.cast(x, ("int32", "int64")[axis % 2])),
    "to floats": ("n", lambda axis, x: fn.cast(fn.cast(x, "float16"), "float32")),
    "round": ("e", lambda axis, x: fn.round(x)),
    "whole quotient": ("ii", lambda axis, x, y: (fn.div, fn.floordiv)[axis % 2](x, y * y + 1)),
    "whole product": ("ii", lambda axis, x, y: fn.mul(x, y) % 7),
}
ROUNDED = {
    "mul": ("fa", lambda axis, x, y: fn.mul(x, y)),
    "div": ("ff", lambda axis, x, y: fn.div(x, y * y + 1)),
    "activation": ("f", lambda axis, x: (fn.gelu, fn.silu, fn.tanh)[axis % 3](x)),
    "function": ("f", lambda axis, x: fn.sin(x) + fn.log(fn.sqrt(x * x + 1))),
    "mean": ("f", lambda axis, x: fn.mean(x, axis, True)),
    "softmax": ("f", lambda axis, x: (fn.softmax, fn.log_softmax)[axis % 2](x, axis)),
    "norm": ("f", lambda axis, x: (fn.layer_norm, fn.rms_norm)[axis % 2](x, x.shape[-1], eps=1.0)),
    "matmul": ("ff", lambda axis, x, y: fn.matmul(x, y, transb=True) / 4),
    "linear": ("f", lambda axis, x: fn.linear(x, torch.arange(36.0).view(6, 6).sin() / 2)),
}
FUNCTIONS = EXACT | ROUNDED


class Step(NamedTuple):
    name: str
    axis: int
    operands: list[int]

    def __call__(self, values: list[Any]) -> Any:
        return FUNCTIONS[self.name][1](self.axis, *(values[at] for at in self.operands))


def inputs_of(shape):
    """Floats in quarters, so that their sums are exact; integers; and bools."""
    generator = torch.Generator().manual_seed(sum(shape))
    x, y, i = (torch.randint(-8, 9, shape, generator=generator) for _ in range(3))
    return [x / 4, y[0] / 4, i.int(), (x + y)[:, :1] > 0]


def kinds_of(x, exact):
    if x.is_floating_point():
        return "afen" if exact else "af"
    return "ab" if x.dtype == torch.bool else "ain"


def is_tame(x):
    return 0 < x.dim() < 5 and 0 < x.numel() <= MOST_VALUES and x.double().abs().max() <= LARGEST


def random_steps(seed, shapes):
    """Steps that eager mode takes for each of the shapes."""
    chance, steps = random.Random(seed), []
    runs, exact = [inputs_of(shape) for shape in shapes], [True] * 4
    while len(steps) < STEPS:
        name, kinds = chance.choice(list(FUNCTIONS)), list(map(kinds_of, runs[0], exact))
        operands = [
            chance.choice([at for at, fits in enumerate(kinds) if kind in fits][-6:])
            for kind in FUNCTIONS[name][0]
        ]
        step = Step(name, chance.randrange(runs[0][operands[0]].dim()), operands)
        try:
            results = [step(values) for values in runs]
        except ArgumentError:  # the operands do not go together
            continue
        if all(map(is_tame, results)):
            steps.append(step)
            exact.append(name in EXACT and all(exact[at] for at in operands))
            for values, result in zip(runs, results, strict=True):
                values.append(result)
    return steps


def module_of(steps):
    """It gives each value that no step reads."""

    def function(*inputs):
        values, read = list(inputs), {at for step in steps for at in step.operands}
        for step in steps:
            values.append(step(values))
        return [x for at, x in enumerate(values) if at not in read]

    return Function(function)


def cases(backend, count):
    marks = [pytest.mark.gpu] * (GPU and backend != "torch")
    return [pytest.param(backend, seed, marks=marks) for seed in range(count)]


@pytest.mark.parametrize(
    ("backend", "seed"), [*cases("torch", 60), *cases("triton", 12), *cases("tensorrt", 12)]
)
def test_a_random_graph_gives_its_eager_result(backend, seed, tmp_path):
    """One graph in three has fixed shapes. With no GPU, TensorRT only builds."""
    shapes = SHAPES if seed % 3 else SHAPES[1:2]
    module = module_of(steps := random_steps(seed, shapes))
    n, m = torch.export.Dim("n", max=7), torch.export.Dim("m", min=2, max=5)
    dims = ({0: n, 1: m}, {0: m}, {0: n, 1: m}, {0: n}) if seed % 3 else None
    example = tuple(inputs_of(SHAPES[1]))
    engine = glulam.build(module, backend=backend, example=example, dynamic_shapes=dims)
    engine.save(tmp_path / "engine")
    if backend == "tensorrt" and not GPU:
        assert engine.backend == backend
        return
    loaded = glulam.load_engine(tmp_path / "engine")
    for run, shape in ((engine, shapes[0]), *((loaded, shape) for shape in shapes)):
        inputs = inputs_of(shape)
        results = [y.cpu() for y in run(*(x.to(run.device or "cpu") for x in inputs))]
        torch.testing.assert_close(
            results, module(*inputs), rtol=1e-4, atol=1e-4, msg=lambda fault: f"{fault}\n{steps}"
        )


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_a_softmax_of_one_axis(mode, dtype):
    check(fn.softmax, lambda x: x.softmax(0), mode, dtype, shapes=[(5,), (3,)])


def test_the_graphs_of_every_backend_have_every_function():
    graphs = (random_steps(seed, SHAPES if seed % 3 else SHAPES[1:2]) for seed in range(12))
    assert {step.name for steps in graphs for step in steps} == FUNCTIONS.keys()
