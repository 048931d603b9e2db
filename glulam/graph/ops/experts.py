"""Choosing experts for each token, and multiplying it by the weights of those alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from glulam.dtypes import FLOATS, working_dtype
from glulam.graph.ops.products import SAMPLED
from glulam.graph.ops.record import (
    OPS,
    Draw,
    N,
    Op,
    Sample,
    define,
    every_axis,
    expect,
    last_axis,
    last_two_axes,
    sample,
)
from glulam.graph.shapes import Dim, Spec, may_equal
from glulam.quantization.formats import FP8_PER_TENSOR, INT8_PER_ROW, Format
from glulam.quantization.rounding import rounded

SCORES = ("softmax", "sigmoid")

LOWEST = torch.finfo(torch.float32).min
"""What an expert counts for in the choice if its group is out, or if its score is NaN."""

LEAST_SUM = 1e-20
"""Added to the sum of a token's scores, which may all have underflowed, before dividing by it."""


def _route_rule(
    logits: Spec,
    correction: Spec | None,
    *,
    top_k: int,
    score: str,
    groups: int,
    kept_groups: int,
    best_in_group: int,
    renormalize: bool,
    factor: float,
) -> list[Spec]:
    """The float32 shares and the int32 numbers of each token's experts. See `Routing`.

    Of equal experts the first is chosen. A NaN gives NaN shares, and still `top_k` valid experts.
    """
    fits = logits.dtype in FLOATS and bool(logits.shape) and not isinstance(logits.shape[-1], Dim)
    expect(fits and score in SCORES, "routing needs a float logit for each expert", logits)
    count: Any = logits.shape[-1]
    expect(correction in (None, (torch.float32, (count,))), "expected a float32 each", correction)
    fits = 1 <= kept_groups <= groups and count % groups == 0
    fits = fits and 1 <= best_in_group <= count // groups
    fits = fits and 1 <= top_k <= kept_groups * (count // groups)
    expect(fits, f"the top {top_k} in {kept_groups} of {groups} groups need more experts", logits)
    shape = *logits.shape[:-1], top_k
    return [Spec(torch.float32, shape), Spec(torch.int32, shape)]


def _best(keys: torch.Tensor, count: int) -> torch.Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _route(
    logits: torch.Tensor,
    correction: torch.Tensor | None,
    *,
    top_k: int,
    score: str,
    groups: int,
    kept_groups: int,
    best_in_group: int,
    renormalize: bool,
    factor: float,
) -> list[torch.Tensor]:
    logits = logits.float()
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    corrected = scores if correction is None else scores + correction
    # Logits are in the order of their scores, and stay apart where those round to 0 or 1.
    keys = logits if correction is None and groups == 1 else corrected
    keys = torch.where(keys > LOWEST, keys, LOWEST)
    if kept_groups < groups:
        grouped = keys.unflatten(-1, (groups, -1))
        merits = grouped.topk(best_in_group).values.sum(-1)
        kept = torch.zeros_like(merits, dtype=torch.bool).scatter(-1, _best(merits, kept_groups), 1)
        keys = torch.where(kept[..., None], grouped, LOWEST).flatten(-2)
    experts = _best(keys, top_k)
    shares = torch.where(corrected.isnan().any(-1, True), torch.nan, scores.gather(-1, experts))
    if renormalize:
        shares = shares / (shares.sum(-1, True) + LEAST_SUM)
    return [shares * factor, experts.int()]


def _route_samples(draw: Draw) -> Iterator[Sample]:
    plain = {"top_k": 3, "score": "softmax", "renormalize": False, "factor": 1.0}
    plain |= {"groups": 1, "kept_groups": 1, "best_in_group": 1}
    logits = (draw(N, 2, 12).argsort() / 4 - 2).to(draw().dtype)  # which has no near ties
    logits[1, 0] = torch.nan
    yield sample(logits, None, **plain)
    yield sample(logits, None, **plain | {"groups": 4, "kept_groups": 2, "renormalize": True})
    grouped = {"score": "sigmoid", "groups": 3, "kept_groups": 2, "best_in_group": 2, "factor": 2.5}
    yield sample(logits, draw(12).float() / 4 - 1, **plain | grouped)


def _of_one(stacked: Spec | None) -> Spec | None:
    return stacked and Spec(stacked.dtype, stacked.shape[1:])


def _grouped_rule(
    x: Spec,
    experts: Spec,
    shares: Spec | None,
    weight: Spec,
    bias: Spec | None,
    x_scale: Spec | None,
    weight_scale: Spec | None,
    *others: Spec,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
    wide: bool,
) -> Spec:
    """A linear of `x` [..., 1 or k, in] for each of a token's distinct `experts` [..., k].

    The weight's parts and the bias have a first axis of experts. A number outside that axis is
    another rank's expert, and gives zeros. The result is [..., k, out], or with `shares` [..., k]
    the weighted sum of those, which stays in float32 if it is `wide`.
    """
    fits = experts.dtype == torch.int32 and len(x.shape) == len(experts.shape) + 1 > 1
    fits = fits and all(map(may_equal, x.shape[:-2], experts.shape))
    fits = fits and isinstance(experts.shape[-1], int) and x.shape[-2] in (1, experts.shape[-1])
    expect(fits, "expected [..., 1 or k, in], and int32 experts of [..., k]", x, experts)
    expect(shares in (None, (torch.float32, experts.shape)), "an expert has one share", shares)
    stacked = [part for part in (weight, bias, weight_scale, *others) if part]
    alike = len({part.shape[:1] for part in stacked}) == 1 and (shares or not wide)
    expect(bool(alike), "the weights need one number of experts, and a wide sum shares", *stacked)
    formats = {"x_format": x_format, "weight_format": weight_format, "dtype": dtype}
    operands = x, _of_one(weight), _of_one(bias), x_scale, _of_one(weight_scale)
    y: Any = OPS["linear"].rule(*operands, *map(_of_one, others), **formats)
    leading = experts.shape[:-1] if shares else experts.shape
    return Spec(torch.float32 if wide else dtype, (*leading, y.shape[-1]))


def _grouped(
    x: torch.Tensor,
    experts: torch.Tensor,
    shares: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor | None,
    *others: torch.Tensor,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
    wide: bool,
) -> torch.Tensor:
    """Only the chosen experts run, except in a CUDA graph, which cannot ask which those are."""
    x = x_format.decode(x, x_scale) if x_format else x
    x = x.expand(*experts.shape, x.shape[-1])
    y = x.new_zeros(*experts.shape, weight.shape[1], dtype=torch.float32 if wide else dtype)

    def product(rows: torch.Tensor, expert: int) -> Any:
        stacked = weight, bias, weight_scale, *others
        own: Any = [part if part is None else part[expert] for part in stacked]
        formats = {"x_format": None, "weight_format": weight_format, "dtype": dtype, "wide": wide}
        late = wide and bias is not None  # a wide product of floats takes no bias
        sums = OPS["linear"].compute(
            rows, own[0], None if late else own[1], None, *own[2:], **formats
        )
        return (sums + own[1] if late else sums).to(y.dtype)

    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        for expert in range(len(weight)):
            y = torch.where(experts[..., None] == expert, product(x, expert), y)
    else:
        for expert in (n for n in experts.unique().tolist() if 0 <= n < len(weight)):
            y[experts == expert] = product(x[experts == expert], expert)
    if shares is None:
        return y
    return (y.to(working_dtype(y.dtype)) * shares[..., None]).sum(-2).to(y.dtype)


def _grouped_samples(draw: Draw) -> Iterator[Sample]:
    x, each, weight, bias = draw(N, 1, 32), draw(N, 2, 32), draw(5, 24, 32), draw(5, 24)
    experts, shares = draw(N, 8).argsort()[:, :2].int() - 1, draw(N, 2).float()
    floats = {"x_format": None, "weight_format": None, "dtype": x.dtype, "wide": False}
    yield sample(x, experts, None, weight, bias, None, None, **floats)
    yield sample(each, experts, shares, weight, bias, None, None, **floats)
    signs = each.sign(), experts, shares, weight.sign()  # whose sums are exact in 8 bits
    yield sample(*signs, bias.sign(), None, None, **floats | {"wide": True})
    x_scale = INT8_PER_ROW.scale_for(each)
    for format in (INT8_PER_ROW, FP8_PER_TENSOR):
        scales = torch.stack([format.scale_for(matrix) for matrix in weight])
        codes = torch.stack(list(map(format.encode, weight, scales)))
        yield sample(
            x, experts, None, codes, None, None, scales, **floats | {"weight_format": format}
        )
        if format is INT8_PER_ROW:
            operands = format.encode(each, x_scale), experts, shares, codes, bias, x_scale, scales
            yield sample(*operands, **floats | {"x_format": format, "weight_format": format})
    for packed in SAMPLED:
        parts = zip(*(rounded(matrix, packed).values() for matrix in weight), strict=True)
        codes, *rest = map(torch.stack, parts)
        attrs = floats | {"weight_format": packed}
        yield sample(each, experts, shares, codes, bias, None, *rest, **attrs)


define(
    Op(
        name="route",
        rule=_route_rule,
        compute=_route,
        mixes=[last_axis, every_axis],
        samples=_route_samples,
    ),
    Op(
        name="grouped_linear",
        rule=_grouped_rule,
        compute=_grouped,
        mixes=[
            last_two_axes,
            last_axis,
            last_axis,
            every_axis,
            every_axis,
            last_two_axes,
            every_axis,
        ],
        samples=_grouped_samples,
    ),
)
