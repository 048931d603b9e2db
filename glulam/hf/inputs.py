"""The inputs that one layer of a checkpoint is given when the whole model reads a text."""

from __future__ import annotations

import torch

from glulam.checkpoint.files import Location, reading
from glulam.checkpoint.load import load_mlp, open_checkpoint
from glulam.checkpoint.tensorrt_llm import TensorRTLLMCheckpoint
from glulam.dtypes import DTypeLike, dtype_name
from glulam.errors import ArgumentError, whole_number
from glulam.hf.pretrained import Pretrained
from glulam.hf.texts import CALIBRATION_TOKENS, calibration_text


def mlp_inputs(
    model: Location,
    layer: int = 0,
    dtype: DTypeLike = None,
    *,
    text: str | None = None,
    tokens: int = CALIBRATION_TOKENS,
) -> torch.Tensor:
    """Real inputs for `load_mlp(model, layer, dtype)`, as [tokens, hidden] in that layer's dtype.

    transformers runs `model`, a hub id or a Hugging Face folder, in float32 on the CPU. It reads
    the first `tokens` tokens of `text`, or all if there are fewer. The default text is the one on
    which the command line calibrates.
    """
    tokens = whole_number("tokens", tokens)
    if not isinstance(text, str | None):
        raise ArgumentError(f"text must be one string, not a {type(text).__name__}")
    if saved_ranks(model):
        raise ArgumentError(
            "a TensorRT-LLM checkpoint cannot read a text; name the Hugging Face model that it "
            "was made from"
        )
    kept = load_mlp(model, layer, dtype).dtype
    text = calibration_text().content if text is None else text
    return inputs_from(Pretrained(model), layer, kept, text, tokens)


def inputs_from(
    model: Pretrained, layer: int, dtype: torch.dtype, text: str, tokens: int
) -> torch.Tensor:
    """`mlp_inputs` of a model that is loaded already."""
    return rounded(model.mlp_inputs(layer, text, tokens), dtype, f"the input of layer {layer}")


def saved_ranks(model: Location) -> int | None:
    """The TP size of a TensorRT-LLM checkpoint, and None for a Hugging Face one."""
    with reading(model) as files:
        checkpoint = open_checkpoint(files)
    return checkpoint.tp_size if isinstance(checkpoint, TensorRTLLMCheckpoint) else None


def rounded(x: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """`x` in `dtype`, unless that would turn a number into an infinity."""
    y = x.to(dtype)
    if x.dtype != dtype and len(lost := x[y.isinf() & x.isfinite()]):
        raise ArgumentError(
            f"{name} holds {float(lost[0]):g}, and {dtype_name(dtype)} ends at "
            f"{torch.finfo(dtype).max:g}; scale it down, or choose a wider dtype"
        )
    return y
