"""The longer path to the plugin options, which TensorRT-LLM's build scripts use."""

from glulam.graph.plugin_config import ContextFMHAType, PluginConfig

__all__ = ["ContextFMHAType", "PluginConfig"]
