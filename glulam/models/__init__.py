"""Whole decoders, made of the public layers."""

from glulam.models.config import PretrainedConfig, QuantConfig
from glulam.models.decoder import DecoderLayerList, DecoderModelForCausalLM
from glulam.models.llama import LLaMAConfig, LLaMAForCausalLM
from glulam.models.pretrained import PretrainedModel

__all__ = [
    "DecoderLayerList",
    "DecoderModelForCausalLM",
    "LLaMAConfig",
    "LLaMAForCausalLM",
    "PretrainedConfig",
    "PretrainedModel",
    "QuantConfig",
]
