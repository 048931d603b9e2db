"""Arithmetic on dynamic lengths, against the same arithmetic on numbers."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from glulam.graph.ops import OPS
from glulam.graph.shapes import Dim, Spec, bind, broadcast
from glulam.runtime.storage import format2

A, B = Dim.of("a"), Dim.of("b")
LEAVES = st.sampled_from(["a", "b", 1, 2, 6])
BY_POSITIVE = st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv])
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(BY_POSITIVE, inner, LEAVES)
        | st.tuples(st.sampled_from([operator.add, operator.mul]), inner, inner)
    ),
    max_leaves=5,
)


def value(tree, names):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    return tree[0](value(tree[1], names), value(tree[2], names))


@given(TREES, st.integers(1, 9), st.integers(1, 9))
def test_a_length_has_the_value_of_its_arithmetic_and_can_be_stored(tree, a, b):
    length = value(tree, {"a": A, "b": B})
    assert bind(length, {"a": a, "b": b}) == value(tree, {"a": a, "b": b})
    assert format2._read_value(int | Dim, format2._write_value(length)) == length


def test_a_view_cancels_the_lengths_that_it_is_given():
    def viewed(shape, *lengths):
        return OPS["view"].rule(Spec(None, shape), shape=lengths).shape

    assert viewed((A * B, 768), A, B, 12, -1) == (A, B, 12, 64)
    assert viewed((A, B + 1, 4, 8), A, B + 1, -1) == (A, B + 1, 32)
    assert viewed((A, B + 1, 8), -1, 8) == (A * B + A, 8)


def test_broadcasting_does_not_grow_from_layer_to_layer():
    either = broadcast(A, B)
    assert broadcast(broadcast(either, A), B, 1) == either
    assert [bind(either, {"a": a, "b": b}) for a, b in ((1, 5), (5, 1), (0, 1))] == [5, 5, 0]
    assert (broadcast(A, 1), broadcast(A, 3), broadcast(1, 1)) == (A, 3, 1)
