"""Each op as TensorRT's layers, in the same families as `glulam.graph.ops`."""

from glulam.backends.tensorrt.lowerings import (  # noqa: F401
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
from glulam.backends.tensorrt.lowerings.table import LOWERINGS, lowering
from glulam.graph.ops import OPS

__all__ = ["LOWERINGS", "lowering"]

if _missing := [name for name, op in OPS.items() if op.is_built_in and name not in LOWERINGS]:
    raise TypeError(f"the ops {_missing} have no TensorRT lowering")
