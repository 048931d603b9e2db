"""TensorRT-LLM's record of adapters, which its models pass on even where there are none."""

from __future__ import annotations

from typing import Any

from glulam.layers.arguments import refuse

__all__ = ["LoraParams"]

_PLUGIN = "LoRA plugin; give the model its adapter with glulam.apply_lora before the build"


class LoraParams:
    """It must be empty: adapters that arrive as an engine's inputs need TensorRT-LLM's plugin."""

    def __init__(
        self, lora_ranks: Any = None, lora_weights_pointers_list: Any = None, **later: Any
    ) -> None:
        self.lora_ranks, self.lora_weights_pointers_list = lora_ranks, lora_weights_pointers_list
        vars(self).update(later)
        refuse(_PLUGIN, **vars(self))


def refuse_lora(**arguments: Any) -> None:
    """Each of `arguments` must be None or a `LoraParams`, which is empty."""
    given = {name: x for name, x in arguments.items() if not isinstance(x, LoraParams)}
    refuse(_PLUGIN, **given)
