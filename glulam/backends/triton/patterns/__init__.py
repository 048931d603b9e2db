"""What one kernel can compute. A pattern takes a graph and a node, and may give a `Call`."""

from glulam.backends.triton.patterns import (
    elementwise,
    experts,
    low_rank,
    matmul,
    norm,
    recall,
    take,
)

PATTERNS = (
    recall.match,
    norm.match,
    low_rank.match,
    matmul.match,
    experts.match,
    take.match,
    elementwise.match,
)
"""The first that matches is taken. Each is tried on the last node of what it would compute."""
