"""How an engine is called: which argument holds which port, and what the result looks like."""

from __future__ import annotations

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from glulam.errors import ArgumentError

Tree: TypeAlias = Any
"""A nest of values as JSON data: a port's name, ["value", constant], or [kind, {key: Tree}].

The kind is "tuple", "list", "dict", or the name of a named tuple's class after a colon. An argument
that is a constant has "default" in place of "value" if it may be left out.
"""

CONSTANTS, FIXED = (type(None), bool, int, float, str), ("value", "default")


def describe(value: Any, path: str, leaf: Callable[[str, Any], bool]) -> Tree:
    """The tree of `value`. `leaf` takes each part and its dotted path, and tells a port."""
    if leaf(path, value):
        return path
    if type(value) in CONSTANTS:
        return ["value", value]
    kind, children = _children(value)
    if not kind or not all(isinstance(key, str) for key in children):
        raise ArgumentError(
            f"{path} is a {type(value).__name__}, but an engine takes and gives tensors, numbers "
            "and text, in tuples, lists and dicts with text keys; define others with Builder"
        )
    return [kind, {key: describe(x, f"{path}.{key}", leaf) for key, x in children.items()}]


def _children(value: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(value, Mapping):
        return "dict", dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return f":{type(value).__name__}", value._asdict()
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return kind, {str(index): x for index, x in enumerate(value)}
    return "", {}


def fill(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    """The inverse of `describe`."""
    if isinstance(tree, str):
        return tensors[tree]
    kind, content = tree
    if kind in FIXED:
        return content
    children = {key: fill(child, tensors) for key, child in content.items()}
    if kind.startswith(":"):
        return _named_tuple(kind[1:], tuple(children))(**children)
    return children if kind == "dict" else {"tuple": tuple, "list": list}[kind](children.values())


@functools.cache
def _named_tuple(name: str, keys: tuple[str, ...]) -> Any:
    return namedtuple(name, keys)


def _collect(tree: Tree, value: Any, path: str, tensors: dict[str, Any]) -> None:
    if isinstance(tree, str):
        tensors[tree] = value
        return
    (kind, content), (given, children) = tree, _children(value)
    if kind in FIXED:
        if type(value) not in CONSTANTS or value != content:
            raise ArgumentError(f"the engine was built with {path}={content!r}; build it again")
    elif not given or children.keys() != content.keys():
        raise ArgumentError(f"{path} must hold {list(content)}, as when the engine was built")
    for key in children:
        _collect(content[key], children[key], f"{path}.{key}", tensors)


@dataclass(frozen=True)
class Signature:
    """The first `positional` of the `arguments` may be given by position.

    A `tokenwise` engine computes each row of its one input alone, so it takes any leading shape.
    """

    arguments: dict[str, Tree]
    positional: int
    result: Tree
    tokenwise: bool = False

    @staticmethod
    def of_ports(inputs: Sequence[str], outputs: Sequence[str]) -> Signature:
        result = outputs[0] if len(outputs) == 1 else ["dict", {name: name for name in outputs}]
        return Signature({name: name for name in inputs}, len(inputs), result)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """What a call gives each input."""
        given = dict(zip(list(self.arguments)[: self.positional], args, strict=False))
        needed = {name for name, tree in self.arguments.items() if tree[0] != "default"}
        surplus = len(args) > self.positional or given.keys() & kwargs.keys()
        if surplus or not needed <= (given | kwargs).keys() <= self.arguments.keys():
            raise ArgumentError(
                f"the engine takes ({', '.join(self.arguments)}), and was given {len(args)} "
                f"arguments and the keywords {list(kwargs)}"
            )
        tensors: dict[str, Any] = {}
        for name, value in (given | kwargs).items():
            _collect(self.arguments[name], value, name, tensors)
        return tensors
