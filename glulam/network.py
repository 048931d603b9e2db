"""TensorRT-LLM's import path for `Network` and `net_guard`."""

from glulam.graph.network import Network, net_guard

__all__ = ["Network", "net_guard"]
