"""torch's functions and methods on a network's tensors. Each family adds rows to one table."""

from glulam.functional.from_torch import (  # noqa: F401
    attention,
    creation,
    elementwise,
    images,
    layers,
    reductions,
    shapes,
    subscripts,
)
from glulam.functional.from_torch.calls import SizesInTorch, method, record

__all__ = ["SizesInTorch", "method", "record"]
