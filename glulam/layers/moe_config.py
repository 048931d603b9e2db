"""How many experts a block has, and how it chooses among them."""

from __future__ import annotations

import dataclasses
import enum
from collections import abc
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from glulam.errors import ArgumentError, unknown, whole_number
from glulam.functional.experts import Routing

MOST_EXPERTS = 2**12


@dataclass
class MoeConfig:
    """TensorRT-LLM's. A `routing`, or a dict of its fields, takes the place of the mode.

    `tp_mode` and `sparse_mixer_epsilon` change nothing: a `Mapping` says how experts are divided.
    """

    class ExpertScaleNormalizationMode(enum.IntEnum):
        NONE = 0
        RENORMALIZE = 1
        SPARSE_MIXER = 2
        DEVICE_LIMITED = 3
        DEVICE_LIMITED_RENORM = 4

    num_experts: int = 0
    shared_expert_intermediate_size: int = 0
    top_k: int = 0
    normalization_mode: int | None = ExpertScaleNormalizationMode.RENORMALIZE
    sparse_mixer_epsilon: float = 0.01
    tp_mode: int = 0
    device_limited_n_group: int = 0
    device_limited_topk_group: int = 0
    device_limited_routed_scaling_factor: float = 1.0
    _: KW_ONLY
    routing: Routing | abc.Mapping[str, Any] | None = None

    def has_moe(self) -> bool:
        return self.num_experts > 1

    def validate(self) -> Self:
        """Refuse sizes that do not fit together. With no experts and no `top_k`, it is unused."""
        experts = whole_number("num_experts", self.num_experts, MOST_EXPERTS, 0)
        top_k = whole_number("top_k", self.top_k, MOST_EXPERTS, 0)
        if bool(experts) != bool(top_k):
            raise ArgumentError(f"num_experts={experts} and top_k={top_k} must both be set")
        if not experts:
            return self
        routing = self.as_routing()
        size, left = divmod(experts, routing.groups)
        fits = routing.best_in_group <= size and routing.kept_groups <= routing.groups
        if left or not fits or top_k > size * routing.kept_groups:
            raise ArgumentError(f"{top_k} of {experts} experts cannot be chosen by {routing}")
        return self

    def as_routing(self) -> Routing:
        if isinstance(self.routing, Routing):
            return self.routing
        if self.routing is not None:
            return _made(Routing, self.routing)
        modes = self.ExpertScaleNormalizationMode
        if self.normalization_mode not in list(modes):
            choices = [f"{mode.value} ({mode.name})" for mode in modes]
            raise unknown("normalization_mode", self.normalization_mode, choices)
        if self.normalization_mode == modes.SPARSE_MIXER:
            raise ArgumentError("glulam has no SPARSE_MIXER routing")
        if self.normalization_mode in (modes.NONE, modes.RENORMALIZE):
            return Routing(renormalize=self.normalization_mode == modes.RENORMALIZE)
        renormalize = self.normalization_mode == modes.DEVICE_LIMITED_RENORM
        return Routing(
            groups=whole_number("device_limited_n_group", self.device_limited_n_group),
            kept_groups=whole_number("device_limited_topk_group", self.device_limited_topk_group),
            renormalize=renormalize,
            factor=1.0 if renormalize else self.device_limited_routed_scaling_factor,
        )

    @classmethod
    def from_dict(cls, config: abc.Mapping[str, Any]) -> Self:
        made: Self = _made(cls, config)
        return made

    def to_dict(self) -> dict[str, Any]:
        """JSON data. Our own key is there only if it is set, since TensorRT-LLM would refuse it."""
        settings = dataclasses.asdict(self)
        return {key: x for key, x in settings.items() if x is not None or key != "routing"}


def _made(record: Any, fields: Any) -> Any:
    known = [field.name for field in dataclasses.fields(record)]
    if not isinstance(fields, abc.Mapping):
        raise ArgumentError(f"a {record.__name__} is made of a dict, not of {fields!r:.80}")
    for name in fields:
        if name not in known:
            raise unknown(f"field of {record.__name__}", name, known)
    return record(**fields)
