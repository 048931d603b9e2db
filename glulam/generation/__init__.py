"""Generating text with a decoder's engine."""

from glulam.generation.llm import LLM
from glulam.generation.params import SamplingParams
from glulam.generation.request import CompletionOutput, RequestOutput

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]
