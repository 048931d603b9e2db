"""Each contender, as a function from prompts and a count to that many new tokens for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from glulam.bench.cases import FLOAT
from glulam.bench.decode.cases import EPSILON, MODELS, ROTARY_BASE, TOP_P, Case, Model, capacity_of
from glulam.bench.decode.peer import Peer
from glulam.errors import require
from glulam.generation import LLM, SamplingParams
from glulam.models import LLaMAConfig, LLaMAForCausalLM
from glulam.transforms.quantize import quantize_model

PEER, TRANSFORMERS = "torch.compile", "transformers"

Generate = Callable[[list[list[int]], int], list[list[int]]]


class Contender(Protocol):
    def prepare(self, case: Case) -> Generate: ...


def contender(name: str, case: Case, device: torch.device) -> Contender:
    """One for the model and the scheme of `case`. Any name but a peer's is a backend of ours."""
    if name in (PEER, TRANSFORMERS):
        return (Peer if name == PEER else _Transformers)(case.model, device)
    return _Ours(case.model, case.scheme, name, device)


def takes_part(name: str, case: Case) -> bool:
    """The peers are greedy and in bfloat16. TensorRT runs the plain steps in any scheme."""
    kinds = {PEER: ("step", "prompt"), TRANSFORMERS: ("step",), "tensorrt": ("step",)}
    in_scheme = case.scheme == FLOAT or name not in (PEER, TRANSFORMERS)
    return in_scheme and case.kind in kinds.get(name, (case.kind,))


def _sizes(model: Model) -> dict[str, Any]:
    return {
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": 8192,
    }


def our_model(shape: Model, device: torch.device) -> LLaMAForCausalLM:
    options: dict[str, Any] = {"rotary_base": ROTARY_BASE, "norm_epsilon": EPSILON, "dtype": FLOAT}
    with torch.device("meta"):
        model: Any = LLaMAForCausalLM(LLaMAConfig(**_sizes(shape) | options))
    body = model.requires_grad_(False).transformer
    body.vocab_embedding.weight.adopt(shape.table("embedding", device))
    body.ln_f.weight.adopt(shape.last_norm(device))
    model.lm_head.weight.adopt(shape.table("head", device))
    for index, layer in enumerate(body.layers):
        w, attention, mlp = shape.layer(index, device), layer.attention, layer.mlp
        parts = layer.input_layernorm, attention.qkv, attention.dense, layer.post_layernorm
        values = *w[:4], *w.up.chunk(2), w.down
        for part, value in zip((*parts, mlp.fc, mlp.gate, mlp.proj), values, strict=True):
            part.weight.value = value
    return model


class _Ours:
    def __init__(self, name: str, scheme: str, backend: str, device: torch.device) -> None:
        model, (slots, positions) = our_model(MODELS[name], device), capacity_of(name)
        if scheme != FLOAT:
            model = quantize_model(model, scheme, report=False)
        self._llm = LLM(model, backend=backend, max_batch_size=slots, max_seq_len=positions)

    def prepare(self, case: Case) -> Generate:
        sampling: dict[str, Any] = {"top_p": TOP_P, "seed": 0} if case.kind == "top-p" else {}

        def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
            params = SamplingParams(max_tokens=count, ignore_eos=True, **sampling)
            return [result.outputs[0].token_ids for result in self._llm.generate(prompts, params)]

        return generate


class _Transformers:
    """On a GPU, `generate` compiles the steps by itself when it is given a static cache."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._library = library = require("transformers", "this peer", "'glulam[hf]'")
        shape, rope = MODELS[name], {"rope_type": "default", "rope_theta": ROTARY_BASE}
        options = {"rope_parameters": rope, "rms_norm_eps": EPSILON, "eos_token_id": None}
        config = library.LlamaConfig(**_sizes(shape) | options)
        with device:
            self._model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        body, keys = (
            self._model.eval().requires_grad_(False).model,
            shape.kv_heads * shape.head_size,
        )
        body.embed_tokens.weight.copy_(shape.table("embedding", device))
        body.norm.weight.copy_(shape.last_norm(device))
        self._model.lm_head.weight.copy_(shape.table("head", device))
        for index, layer in enumerate(body.layers):
            w, own, mlp = shape.layer(index, device), layer.self_attn, layer.mlp
            parts = [layer.input_layernorm, own.q_proj, own.k_proj, own.v_proj, own.o_proj]
            parts += [layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
            qkv = w.qkv.split([len(w.qkv) - 2 * keys, keys, keys])
            values = w.attention_norm, *qkv, w.dense, w.mlp_norm, *w.up.chunk(2), w.down
            for part, value in zip(parts, values, strict=True):
                part.weight.copy_(value)

    def prepare(self, case: Case) -> Generate:
        cache = self._library.StaticCache(self._model.config, max_cache_len=case.prompt + case.new)
        options = {"past_key_values": cache, "do_sample": False, "pad_token_id": 0}
        if self._model.device.type == "cuda":
            options["compile_config"] = self._library.CompileConfig(dynamic=False)

        def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
            cache.reset()
            ids = torch.tensor(prompts, device=self._model.device)
            mask = torch.ones_like(ids)
            rows = self._model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)
            return rows[:, case.prompt :].tolist()

        return generate
