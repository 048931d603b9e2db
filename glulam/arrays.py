"""torch data as numpy's, in TensorRT-LLM's way."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from glulam.dtypes import FP8

# numpy has neither of these types, so their values travel as raw bytes with a tag.
np_bfloat16 = np.dtype("V2", metadata={"dtype": "bfloat16"})
np_float8 = np.dtype("V1", metadata={"dtype": "float8"})
TAGGED = {torch.bfloat16: np_bfloat16, FP8: np_float8}


def torch_to_numpy(x: torch.Tensor) -> Any:
    """The same bits as a numpy array on the CPU."""
    x = x.detach().cpu()
    if x.dtype not in TAGGED:
        return x.numpy()
    return x.view(torch.int8 if x.dtype == FP8 else torch.int16).numpy().view(TAGGED[x.dtype])
