"""Judging generated tokens by the same weights in float32, with no cache and no compiler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import linear

from glulam.bench.cases import bits_of
from glulam.bench.decode.cases import MODELS, TOP_P, Case, Layer
from glulam.bench.decode.peer import angles_of, normed, prompt_layer
from glulam.errors import EngineError
from glulam.quantization.rounding import rounded
from glulam.quantization.schemes import SCHEMES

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
        each = _logits(case, rows[:, :-1])
        for logits, chosen in zip(each, rows[:, -case.new :, None], strict=True):
            least = _last_of_top_p(logits) if case.kind == "top-p" else logits.amax(-1, True)
            shortfalls.append((least - logits.gather(1, chosen)).clamp(min=0))
    shortfall = float(torch.cat(shortfalls).mean())
    if not shortfall <= (_QUANTIZED_LIMIT if bits_of(case.scheme) == 8 else _FLOAT_LIMIT):
        raise EngineError(f"its tokens are wrong: their logits fall short by {shortfall:.3g}")
    return shortfall


def _values(weight: torch.Tensor, scheme: str) -> torch.Tensor:
    """Rounding to 4 bits would hide any other fault, so the reference has it too."""
    if weight.dim() == 1 or bits_of(scheme) != 4:
        return weight.float()
    format: Any = SCHEMES[scheme].weight
    return format.decode(*rounded(weight, format).values())


def _logits(case: Case, ids: torch.Tensor) -> Iterator[torch.Tensor]:
    """Those of each row's new tokens. Only one layer's weights exist at a time."""
    model, last = MODELS[case.model], case.new
    device, angles = ids.device, angles_of(model, ids.shape[1], ids.device)
    rows = model.table("embedding", device)[ids].float().split(max(1, 2048 // ids.shape[1]))
    for index in range(model.layers):
        weights = Layer(*(_values(weight, case.scheme) for weight in model.layer(index, device)))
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
