"""Judging generated tokens by the same weights in float32, with no cache and no compiler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.nn.functional import linear

from glulam.bench.cases import FLOAT
from glulam.bench.decode.cases import MODELS, TOP_P, Case, Layer, Model
from glulam.bench.decode.peer import angles_of, normed, prompt_layer
from glulam.errors import EngineError

Rows = Sequence[Sequence[int]]

_FLOAT_LIMIT, _QUANTIZED_LIMIT = 0.03, 0.25
"""Over 32 layers bfloat16 gives about 0.001, FP8 0.06, wrong rotary angles 0.3 and chance 4."""

_MOST_TOKENS = 2**14


def checked_shortfall(case: Case, prompts: Rows, tokens: Rows, device: torch.device) -> float:
    """How far a chosen token's logit lies below the best, or below top-p's last, on average.

    The reference reads the contender's own tokens, so one near tie does not spoil all after it.
    """
    if [len(row) for row in tokens] != [case.new] * len(prompts):
        raise EngineError(f"it gave other than {case.new} tokens for each prompt")
    rows = torch.tensor([[*a, *b] for a, b in zip(prompts, tokens, strict=True)], device=device)
    rows = rows[:: -(-rows.numel() // _MOST_TOKENS)]
    shortfalls = []
    with _in_tf32():
        each = _logits(MODELS[case.model], rows[:, :-1], case.new)
        for logits, chosen in zip(each, rows[:, -case.new :, None], strict=True):
            least = _last_of_top_p(logits) if case.kind == "top-p" else logits.amax(-1, True)
            shortfalls.append((least - logits.gather(1, chosen)).clamp(min=0))
    shortfall = float(torch.cat(shortfalls).mean())
    if not shortfall <= (_FLOAT_LIMIT if case.scheme == FLOAT else _QUANTIZED_LIMIT):
        raise EngineError(f"its tokens are wrong: their logits fall short by {shortfall:.3g}")
    return shortfall


def _logits(model: Model, ids: torch.Tensor, last: int) -> Iterator[torch.Tensor]:
    """Those of each row's `last` positions. Only one layer's weights exist at a time."""
    device, angles = ids.device, angles_of(model, ids.shape[1], ids.device)
    rows = model.table("embedding", device)[ids].float().split(max(1, 2048 // ids.shape[1]))
    for index in range(model.layers):
        weights = Layer(*(weight.float() for weight in model.layer(index, device)))
        rows = tuple(prompt_layer(model, x, weights, angles, None) for x in rows)
    head, norm = model.table("head", device).float(), model.last_norm(device).float()
    return (linear(normed(x[-last:], norm), head) for part in rows for x in part)


def _last_of_top_p(logits: torch.Tensor) -> torch.Tensor:
    ordered = logits.sort(descending=True).values
    return ordered.gather(1, (ordered.softmax(-1).cumsum(-1) < TOP_P).sum(-1, keepdim=True))


@contextmanager
def _in_tf32() -> Iterator[None]:
    """On a GPU that is several times as quick, and still eight times as fine as bfloat16."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
