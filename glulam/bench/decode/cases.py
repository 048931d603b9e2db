"""What is timed: the models, their seeded weights, the work, and its floor."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from glulam.bench.cases import FLOAT, bits_of
from glulam.bench.timing import Card

T = TypeVar("T")

ROTARY_BASE, EPSILON, TOP_P = 500_000.0, 1e-5, 0.9
FEW_TOKENS = 4
"""A step's time is the difference between a long generation and one of this many tokens."""


class Layer(NamedTuple, Generic[T]):
    """Something for each weight of a layer. `up` has the activated half first."""

    attention_norm: T
    qkv: T
    dense: T
    mlp_norm: T
    up: T
    down: T


@dataclass(frozen=True)
class Model:
    """A Llama's shape. Its weights are made from their names, so every process has the same."""

    hidden: int
    ffn: int
    layers: int
    head_size: int
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256

    @property
    def shapes(self) -> Layer[tuple[int, ...]]:
        hidden, queries = self.hidden, self.heads * self.head_size
        qkv = queries + 2 * self.kv_heads * self.head_size, hidden
        up, down = (2 * self.ffn, hidden), (hidden, self.ffn)
        return Layer((hidden,), qkv, (hidden, queries), (hidden,), up, down)

    @property
    def linear_weights(self) -> int:
        """Those of the layers, which a scheme quantizes."""
        return self.layers * sum(shape[0] * shape[1] for shape in self.shapes if len(shape) == 2)

    @property
    def table_bytes(self) -> int:
        """Those of the embedding, or of the head."""
        return 2 * self.vocabulary * self.hidden

    @property
    def weight_bytes(self) -> int:
        return 2 * self.linear_weights + 2 * self.table_bytes

    @property
    def cache_bytes_a_token(self) -> int:
        return 4 * self.layers * self.kv_heads * self.head_size

    def layer(self, index: int, device: torch.device) -> Layer[torch.Tensor]:
        named = self.shapes._asdict().items()
        return Layer(*(_weight(f"{index}.{name}", shape, device) for name, shape in named))

    def table(self, name: str, device: torch.device) -> torch.Tensor:
        """The "embedding" or the "head"."""
        return _weight(name, (self.vocabulary, self.hidden), device)

    def last_norm(self, device: torch.device) -> torch.Tensor:
        return _weight("norm", (self.hidden,), device)


def _weight(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Each keeps the size of what passes through it, so the logits have a deviation of 1."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    mean, deviation = (1.0, 0.1) if len(shape) == 1 else (0.0, shape[1] ** -0.5)
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    return values.normal_(mean, 1.0 if name == "embedding" else deviation, generator=generator)


MODELS = {
    "1b": Model(2048, 8192, 16, 64),
    "8b": Model(4096, 14336, 32, 128),
    "tiny": Model(256, 512, 2, 64, heads=4, kv_heads=2, vocabulary=1024),
}
"""Llama-3.2-1B, Llama-3.1-8B, and one that only tries the benchmark out."""

KINDS = ("step", "top-p", "long", "prompt")


@dataclass(frozen=True)
class Case:
    """`batch` prompts of `prompt` tokens, each of which gets `new` more."""

    model: str
    scheme: str
    kind: str
    batch: int
    prompt: int
    new: int

    def __str__(self) -> str:
        return f"{self.model} {self.scheme}, {self.work}"

    @property
    def work(self) -> str:
        if self.kind == "prompt":
            return f"a prompt of {self.prompt:,}"
        detail = {"top-p": f", top-p {TOP_P}", "long": f", {self.prompt:,} cached"}
        return f"a step at batch {self.batch}{detail.get(self.kind, '')}"

    def prompts(self, seed: int = 0) -> list[list[int]]:
        generator, shape = torch.Generator().manual_seed(seed), (self.batch, self.prompt)
        return torch.randint(MODELS[self.model].vocabulary, shape, generator=generator).tolist()

    def floor(self, card: Card) -> float:
        """Milliseconds for the weights' and the cache's bytes, or for a prompt's products."""
        model, bits = MODELS[self.model], bits_of(self.scheme)
        cached = self.batch * (self.prompt + (FEW_TOKENS + self.new) // 2)
        moved = model.linear_weights * bits // 8 + model.table_bytes
        moved += cached * model.cache_bytes_a_token
        attention = model.layers * model.heads * model.head_size * self.prompt
        products = 2 * self.prompt * (model.linear_weights + attention) * (self.kind == "prompt")
        rate = card.rate_8_bit if bits == 8 else card.rate_16_bit
        return max(moved / card.bandwidth, products / rate) / 1000


def _steps(model: str, scheme: str, kind: str, prompt: int = 128, new: int = 128) -> list[Case]:
    return [Case(model, scheme, kind, batch, prompt, new) for batch in (1, 16)]


CASES = (
    *_steps("1b", FLOAT, "step"),
    *_steps("1b", FLOAT, "top-p"),
    Case("1b", FLOAT, "prompt", 1, 2048, 1),
    *_steps("8b", FLOAT, "step"),
    *_steps("8b", FLOAT, "top-p"),
    Case("8b", FLOAT, "long", 16, 4096, 128),
    Case("8b", FLOAT, "prompt", 1, 2048, 1),
    *_steps("8b", "fp8_rowwise", "step"),
    *_steps("8b", "int4_weight_only", "step"),
    Case("tiny", FLOAT, "step", 2, 16, 16),
    Case("tiny", FLOAT, "top-p", 2, 16, 16),
    Case("tiny", FLOAT, "long", 2, 48, 16),
    Case("tiny", FLOAT, "prompt", 1, 32, 1),
    Case("tiny", "fp8_rowwise", "step", 2, 16, 16),
    Case("tiny", "int4_weight_only", "step", 2, 16, 16),
)


def capacity_of(model: str) -> tuple[int, int]:
    """The slots and positions of our engine, which are the same whichever cases are chosen."""
    cases = [case for case in CASES if case.model == model]
    longest = max(case.prompt + case.new for case in cases)
    return max(case.batch for case in cases), longest + -longest % 128
