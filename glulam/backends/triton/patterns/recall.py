"""Attention through a cache, with the write to it and the rotary embeddings before that."""

from __future__ import annotations

from glulam.backends.interpreter import Call
from glulam.graph.node import Graph, Node
from glulam.kernels.recall import WIDEST, Recall


def match(graph: Graph, node: Node) -> Call | None:
    if node.op != "recall" or not 0 < node.shape[3] <= WIDEST:
        return None
    q, cache, *rows, slopes, sinks = (*node.inputs, None)[:6]
    nodes, fused, interleaved = [node], [], False
    assert q and cache

    def is_own(x: Node, op: str) -> bool:
        return x.op == op and len(graph.users[x]) == 1

    if is_own(cache, "write") and list(cache.inputs[2:]) == rows:
        state, update = cache.operands[:2]
        half = q.shape[0], state.shape[1] // 2, *q.shape[2:]
        if is_own(update, "concat") and [x.shape for x in update.operands] == [half, half]:
            k, v = fused = update.operands
            nodes, cache = [update, cache, node], state
            alike = (q.inputs[1:], q.attrs) == (k.inputs[1:], k.attrs)
            if is_own(q, "rotary") and is_own(k, "rotary") and alike:
                nodes, interleaved = [q, k, *nodes], q.attrs["interleaved"]
                q, fused = q.operands[0], [k.operands[0], v, *k.operands[1:]]
    function = Recall(**node.attrs, interleaved=interleaved)
    inputs = q, cache, *rows, slopes, sinks, *fused
    return Call(function, inputs, (node,), tuple(nodes), "Triton attention")
