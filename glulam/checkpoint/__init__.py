"""Checkpoints as they are published, and the transformers models that they hold."""

from glulam.checkpoint.files import HubUnreachableError
from glulam.checkpoint.load import load_mlp
from glulam.checkpoint.save import save_checkpoint
from glulam.hf.swap import accelerate

__all__ = ["HubUnreachableError", "accelerate", "load_mlp", "save_checkpoint"]
