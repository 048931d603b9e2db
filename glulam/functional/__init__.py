"""The operations that layers are written in. Each takes a network's `Tensor` or a torch tensor."""

from glulam.functional.activations import (
    clamped_swiglu,
    gegelu,
    geglu,
    gelu,
    gelu_erf,
    glu,
    identity,
    qgeglu,
    quick_gelu,
    reglu,
    relu,
    sigmoid,
    silu,
    softplus,
    squared_relu,
    sreglu,
    swiglu,
    tanh,
)
from glulam.functional.collectives import allgather, allreduce
from glulam.functional.elementwise import cast
from glulam.functional.indexing import topk
from glulam.functional.products import linear, matmul
from glulam.functional.registry import (
    ACT2FN,
    is_gated_activation,
    non_gated_version,
    register_activation,
)
from glulam.functional.shapes import chunk, concat, permute, split, transpose, view
from glulam.functional.tensor import Tensor, constant

__all__ = [
    "ACT2FN",
    "Tensor",
    "allgather",
    "allreduce",
    "cast",
    "chunk",
    "clamped_swiglu",
    "concat",
    "constant",
    "gegelu",
    "geglu",
    "gelu",
    "gelu_erf",
    "glu",
    "identity",
    "is_gated_activation",
    "linear",
    "matmul",
    "non_gated_version",
    "permute",
    "qgeglu",
    "quick_gelu",
    "register_activation",
    "reglu",
    "relu",
    "sigmoid",
    "silu",
    "softplus",
    "split",
    "squared_relu",
    "sreglu",
    "swiglu",
    "tanh",
    "topk",
    "transpose",
    "view",
]
