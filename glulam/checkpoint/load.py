"""`load_mlp`: one layer's MLP from a checkpoint."""

from __future__ import annotations

from numbers import Real

from glulam.checkpoint.config import MOST_RANKS, as_size
from glulam.checkpoint.files import Files, Location, reading
from glulam.checkpoint.huggingface import HuggingFaceCheckpoint
from glulam.checkpoint.tensorrt_llm import TensorRTLLMCheckpoint
from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping
from glulam.runtime.storage.config import FORMAT as ENGINE_FORMAT


def load_mlp(
    model: Location,
    layer: int = 0,
    dtype: DTypeLike = None,
    mapping: Mapping | None = None,
    *,
    revision: str | None = None,
) -> MLP:
    """The MLP of one layer of `model`: a hub id, or a Hugging Face or TensorRT-LLM folder.

    It keeps the checkpoint's float dtype unless given another, and a quantized checkpoint's codes
    and scales. With a `mapping`, only that rank's part is read. A decoder's layers are numbered
    after its encoder's. `revision` is a hub id's branch, tag or commit.
    """
    kept = None if dtype is None else as_float_dtype(dtype)
    if not isinstance(mapping, Mapping | None):
        raise ArgumentError(f"mapping must be a glulam.Mapping, not {mapping!r}")
    as_size("tp_size", mapping.tp_size if mapping else 1, MOST_RANKS, ArgumentError)
    with reading(model, revision) as files:
        checkpoint = open_checkpoint(files)
        return checkpoint.read(check_layer(layer, checkpoint.layers), kept, mapping)


def open_checkpoint(files: Files) -> HuggingFaceCheckpoint | TensorRTLLMCheckpoint:
    config = files.config()
    if config.get("format") == ENGINE_FORMAT:
        raise CheckpointError("this is a built engine, not a checkpoint; open it with load_engine")
    sharded = "mapping" in config or ("architecture" in config and "model_type" not in config)
    return (TensorRTLLMCheckpoint if sharded else HuggingFaceCheckpoint)(files, config)


def check_layer(layer: int, layers: int) -> int:
    if not (hasattr(layer, "__index__") or isinstance(layer, Real)) or layer not in range(layers):
        raise CheckpointError(
            f"there is no layer {layer!r}; it has {layers}, so choose from 0 to {layers - 1}"
        )
    return int(layer)
