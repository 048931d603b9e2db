"""Checkpoints as they are published, and the transformers models that they hold."""

from glulam.checkpoint.files import HubUnreachableError
from glulam.checkpoint.load import load_mlp

__all__ = ["HubUnreachableError", "load_mlp"]
