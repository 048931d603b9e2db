"""TensorRT-LLM's import path for the plugin options."""

from glulam.plugin.plugin import ContextFMHAType, PluginConfig

__all__ = ["ContextFMHAType", "PluginConfig"]
