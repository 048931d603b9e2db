"""From an example call of a module, and `torch.export`'s dynamic shapes, to an engine's inputs."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.graph.ports import Port, ShapeRange
from glulam.graph.shapes import DYNAMIC, LONGEST_AXIS
from glulam.runtime.signature import CONSTANTS, FIXED, Tree, describe, fill


@dataclass(frozen=True)
class Example:
    """One call. `arguments` are all that an engine takes, and `given` those that the call had.

    The first `positional` arguments may go by position, and the call passed `passed` that way.
    """

    arguments: dict[str, Tree]
    positional: int
    given: list[str]
    passed: int
    tensors: dict[str, torch.Tensor]

    @staticmethod
    def of(module: torch.nn.Module, example: Any) -> Example:
        """`example` is a tensor, a tuple of arguments, or a dict of keywords."""
        keywords = dict(example) if isinstance(example, Mapping) else {}
        args = () if keywords else example if isinstance(example, tuple | list) else (example,)
        signature = inspect.signature(module.forward)
        try:
            signature.bind(*args, **keywords)
        except TypeError as error:
            raise ArgumentError(f"the example does not fit forward{signature}: {error}") from None
        parameters = signature.parameters.values()
        order = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        order += [f"args{index}" for index in range(len(args) - len(order))]
        given = dict(zip(order, args, strict=False)) | keywords
        defaults = {p.name: p.default for p in parameters if type(p.default) in CONSTANTS}
        values = defaults | given
        leading = list(itertools.takewhile(values.__contains__, order))
        tensors: dict[str, torch.Tensor] = {}

        def leaf(path: str, value: Any) -> bool:
            if isinstance(value, torch.Tensor):
                tensors[path] = value
            return path in tensors

        arguments = {name: describe(values[name], name, leaf) for name in (*leading, *values)}
        for name, default in defaults.items():
            if arguments[name] == ["value", default]:
                arguments[name] = ["default", default]
        if not tensors:
            raise ArgumentError("the example must hold at least one torch tensor")
        return Example(arguments, len(leading), list(given), len(args), tensors)

    def call(self, module: torch.nn.Module, tensors: Mapping[str, Any]) -> Any:
        """The same call with other tensors."""
        values = {name: fill(self.arguments[name], tensors) for name in self.given}
        return module(*[values.pop(name) for name in self.given[: self.passed]], **values)

    def ports(self, dynamic_shapes: Any, longest: int) -> list[Port]:
        """A `Dim` that has no maximum goes up to `longest`. TensorRT tunes for the example."""
        dims: dict[str, Any] = {}
        _match(["dict", {name: self.arguments[name] for name in self.given}], dynamic_shapes, dims)
        ports = [_port(name, x, dims.get(name), longest) for name, x in self.tensors.items()]
        seen: dict[str, tuple[int, ...]] = {}
        for port in ports:
            dynamic = (n[1:] for n in zip(port.shape, *port.ranges[0], strict=True) if n[0] < 0)
            for axis, bounds in zip(port.axes, dynamic, strict=True):
                if seen.setdefault(axis, bounds) != bounds:
                    raise ArgumentError(
                        f"the Dim {axis!r} has two (min, example, max): {seen[axis]} and, in "
                        f"{port.name}, {bounds}; axes that may differ need Dims of their own"
                    )
        return ports


def _match(tree: Tree, shapes: Any, dims: dict[str, Any]) -> None:
    """Give each port its entry of `shapes`, which is nested as the arguments are."""
    if isinstance(tree, str):
        dims[tree] = shapes
    elif shapes is not None:
        children = {} if tree[0] in FIXED else tree[1]
        if isinstance(shapes, tuple | list) and len(shapes) == len(children):
            shapes = dict(zip(children, shapes, strict=True))
        if not isinstance(shapes, Mapping) or shapes.keys() - children.keys():
            raise ArgumentError(
                f"dynamic_shapes needs an entry for each of {list(children)}, in a tuple or by "
                f"name, not {shapes!r}"
            )
        for key, entry in shapes.items():
            _match(children[key], entry, dims)


def _port(name: str, x: torch.Tensor, dims: Any, longest: int) -> Port:
    dims = dict(enumerate(dims)) if isinstance(dims, Sequence) else dims or {}
    if not isinstance(dims, Mapping) or any(axis not in range(-x.dim(), x.dim()) for axis in dims):
        raise ArgumentError(
            f"dynamic_shapes must map axes of {name} {list(x.shape)} to Dims: {dims}"
        )
    dims = {axis % x.dim(): dim for axis, dim in dims.items()}
    shape, bounds, axes = list(x.shape), [(n, n, n) for n in x.shape], []
    for axis, dim in sorted(dims.items()):
        hint = getattr(getattr(dim, "type", None), "name", None)  # of Dim.AUTO and its like
        if dim is None or hint == "STATIC" or (type(dim) is int and dim == shape[axis]):
            continue
        if not hint and not isinstance(dim, torch.export.Dim):
            raise ArgumentError(f"axis {axis} of {name} needs a torch.export.Dim, not {dim!r}")
        least = max(1, dim.min or 0)
        most = min(dim.max, LONGEST_AXIS) if type(dim.max) is int else longest
        if not least <= shape[axis] <= most:
            raise ArgumentError(
                f"axis {axis} of the example's {name} is {shape[axis]}, outside {least}..{most}"
            )
        axes.append(f"{name}.{axis}" if hint else dim.__name__)
        shape[axis], bounds[axis] = DYNAMIC, (least, shape[axis], most)
    extremes = (tuple(each[index] for each in bounds) for index in range(3))
    return Port(name, x.dtype, tuple(shape), (ShapeRange(*extremes),), tuple(axes))
