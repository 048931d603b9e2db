"""The path from which TensorRT-LLM's model files import."""

from glulam.models.config import PretrainedConfig, QuantConfig
from glulam.models.decoder import DecoderLayerList, DecoderModelForCausalLM
from glulam.models.pretrained import PretrainedModel

__all__ = [
    "DecoderLayerList",
    "DecoderModelForCausalLM",
    "PretrainedConfig",
    "PretrainedModel",
    "QuantConfig",
]
