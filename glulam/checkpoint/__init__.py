"""Reading and writing checkpoints as they are published."""

from typing import TYPE_CHECKING

from glulam import _lazy
from glulam.checkpoint.decoders import register_family
from glulam.checkpoint.hub import HubUnreachableError
from glulam.checkpoint.load import load_mlp, load_model, read_as
from glulam.checkpoint.save import save_checkpoint

if TYPE_CHECKING:
    from glulam.hf.swap import accelerate
else:  # its released import path
    __getattr__, __dir__ = _lazy.attributes(__name__, "glulam.hf.swap")

__all__ = [
    "HubUnreachableError",
    "accelerate",
    "load_mlp",
    "load_model",
    "read_as",
    "register_family",
    "save_checkpoint",
]
