"""A decoder in the style of gpt-fast: merged weights, torch.compile, and one CUDA graph a step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from glulam.bench.decode.cases import EPSILON, MODELS, ROTARY_BASE, Case, Layer, Model
from glulam.runtime.replay import without_collection

Tensor = torch.Tensor
Pair = tuple[Tensor, Tensor]


def angles_of(model: Model, positions: int, device: torch.device) -> Pair:
    """The cosines and sines, [positions, head_size / 2]."""
    rates = ROTARY_BASE ** (-torch.arange(0, model.head_size, 2, device=device) / model.head_size)
    angles = torch.arange(positions, device=device)[:, None] * rates
    return angles.cos(), angles.sin()


def normed(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, EPSILON)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _projected(model: Model, x: Tensor, w: Layer[Tensor], *angles: Tensor) -> list[Tensor]:
    """Queries, keys and values, each [batch, heads, length, head_size]."""
    heads = linear(normed(x, w.attention_norm), w.qkv).view(
        len(x), -1, len(w.qkv) // model.head_size, model.head_size
    )
    q, k, v = heads.transpose(1, 2).split([model.heads, model.kv_heads, model.kv_heads], 1)
    return [_rotated(q, *angles), _rotated(k, *angles), v]


def _after_attention(x: Tensor, context: Tensor, w: Layer[Tensor]) -> Tensor:
    x = x + linear(context, w.dense)
    activated, other = linear(normed(x, w.mlp_norm), w.up).chunk(2, -1)
    return x + linear(silu(activated) * other, w.down)


def prompt_layer(
    model: Model, x: Tensor, w: Layer[Tensor], angles: Pair, cache: Pair | None
) -> Tensor:
    """`x` is [batch, length, hidden], from the first position on."""
    length = x.shape[1]
    q, k, v = _projected(model, x, w, *(table[:length] for table in angles))
    if cache:
        cache[0][:, :, :length], cache[1][:, :, :length] = k, v
    context = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return _after_attention(x, context.transpose(1, 2).flatten(2), w)


def _step_layer(
    model: Model, x: Tensor, w: Layer[Tensor], angles: Pair, cache: Pair, position: Tensor
) -> Tensor:
    """`x` is [batch, hidden]. A group's heads are taken as its queries, so no key is copied."""
    q, k, v = _projected(model, x, w, *(table[position] for table in angles))
    cache[0][:, :, position], cache[1][:, :, position] = k, v
    seen = torch.arange(cache[0].shape[2], device=x.device) <= position
    groups = q.reshape(len(x), model.kv_heads, -1, model.head_size)
    context = scaled_dot_product_attention(groups, *cache, seen.view(1, 1, 1, -1))
    return _after_attention(x, context.reshape(len(x), -1), w)


def _choose(
    x: Tensor, norm: Tensor, head: Tensor, ids: Tensor, kept: Tensor, position: Tensor
) -> None:
    chosen = linear(normed(x, norm), head).argmax(-1)
    ids.copy_(chosen)
    kept[:, position] = chosen[:, None]


class _Graph:
    """It keeps `function`, and so the tensors that the graph points to. A CPU just calls that."""

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self._function = self.replay = function
        function()  # to compile
        if device.type == "cuda":
            with without_collection(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                function()
            self.replay = graph.replay


class Peer:
    """One layer is compiled, with coordinate descent tuning, and serves for all."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._model = model = MODELS[name]
        self._device = device
        self._layers = [model.layer(index, device) for index in range(model.layers)]
        self._embedding, self._head = (model.table(x, device) for x in ("embedding", "head"))
        self._norm = model.last_norm(device)

    def prepare(self, case: Case) -> Callable[[list[list[int]], int], list[list[int]]]:
        """The cache is just long enough. A prompt is compiled only where it is what is timed."""
        model, device, length = self._model, self._device, case.prompt + case.new
        compiled = partial(torch.compile, dynamic=False, fullgraph=True)
        tuned = partial(compiled, options={"coordinate_descent_tuning": True})
        read_layer = tuned(prompt_layer) if case.kind == "prompt" else prompt_layer
        step_layer, choose = tuned(_step_layer), compiled(_choose)
        shape, angles = (
            (case.batch, model.kv_heads, length, model.head_size),
            angles_of(model, length, device),
        )
        caches = [(self._head.new_zeros(shape), self._head.new_zeros(shape)) for _ in self._layers]
        prompts = torch.tensor(case.prompts(), device=device)
        ids, position = prompts.new_zeros(case.batch), prompts.new_zeros(1)
        kept = prompts.new_zeros(case.batch, length)

        def read() -> None:
            x = self._embedding[prompts]
            for weights, cache in zip(self._layers, caches, strict=True):
                x = read_layer(model, x, weights, angles, cache)
            position.fill_(case.prompt - 1)
            finish(x[:, -1].clone(memory_format=torch.contiguous_format))

        def step() -> None:
            x = self._embedding[ids]
            for weights, cache in zip(self._layers, caches, strict=True):
                x = step_layer(model, x, weights, angles, cache, position)
            finish(x)

        def finish(x: Tensor) -> None:
            choose(x, self._norm, self._head, ids, kept, position)
            position.add_(1)

        graphs = [_Graph(function, device) for function in (read, step)[: case.new]]

        def generate(given: list[list[int]], count: int) -> list[list[int]]:
            prompts.copy_(torch.tensor(given))
            graphs[0].replay()
            for _ in range(count - 1):
                graphs[1].replay()
            return kept[:, case.prompt - 1 :][:, :count].tolist()

        return generate
