"""Every op of the graph, as one record each, in the same families as `glulam.functional`."""

from glulam.graph.ops import (  # noqa: F401
    attention,
    cache,
    collectives,
    elementwise,
    experts,
    images,
    indexing,
    products,
    quantized,
    reductions,
    shapes,
)
from glulam.graph.ops.record import OPS, Op

__all__ = ["OPS", "Op"]
