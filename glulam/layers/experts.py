"""A linear for each of a rank's experts, held as one layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from glulam.backward_guard import without_gradient
from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike
from glulam.errors import ArgumentError
from glulam.functional.elementwise import clip
from glulam.functional.experts import grouped_linear
from glulam.functional.indexing import take
from glulam.functional.quantized import quantize_to
from glulam.functional.shapes import expand
from glulam.functional.tensor import Value
from glulam.layers.branch import AdaptableLinear
from glulam.layers.linear import ColumnLinear, RowLinear
from glulam.layers.sharded import ShardedLinear
from glulam.mapping import Mapping
from glulam.quantization.formats import Format
from glulam.quantization.schemes import Scheme


class Routed(NamedTuple):
    """Inputs [..., 1 or k, in], and for each token the int32 numbers [..., k] of its experts."""

    x: Value
    experts: Value


class ExpertLinear(AdaptableLinear):
    """Each parameter is that of a plain linear, with a first axis for this rank's experts.

    Quantizing and dividing are done by that plain linear, expert by expert. Where the experts do
    not divide evenly, the last ranks are filled up with copies of the last, which no token gets.
    """

    def __init__(
        self, experts: int, inputs: int, outputs: int, bias: bool, dtype: DTypeLike, axis: int
    ) -> None:
        self._axis, self._experts = axis, Split(experts)  # type: ignore[misc]
        super().__init__(inputs, outputs, bias, dtype, None, 1, None)

    @property
    def num_experts(self) -> int:
        """On all the ranks together."""
        return self._experts.size

    @property
    def _leading(self) -> tuple[int, ...]:
        return (self._experts.local_size,)

    def _allocate(self, split: Split, scheme: Scheme | None) -> None:
        super()._allocate(split, scheme)
        self.tp_size = split.ranks * self._experts.ranks

    @property
    def division(self) -> tuple[int, Any]:
        return self._axis, (self._split, self._experts)

    def place_(self, mapping: Mapping, split: Split, scheme: Scheme | None) -> None:
        """Make room for `mapping.rank`'s experts, whose channels are divided as in `split`."""
        self.mapping, self.tp_group = mapping, mapping.tp_group
        self._experts = replace(self._experts, ranks=mapping.moe_ep_size)
        self._reallocate(replace(split, ranks=mapping.moe_tp_size), scheme)

    def _plain(self) -> ShardedLinear:
        """One expert's linear, with no data."""
        kind = RowLinear if self._axis else ColumnLinear
        with torch.device("meta"):
            linear = kind(*self._whole[::-1], self.bias is not None, self.dtype)
            linear._allocate(self._split, self.scheme)
        if self.mapping:
            linear.mapping, linear.tp_group = self.mapping, self.mapping.moe_tp_group
        return linear

    def experts(self) -> Iterator[ShardedLinear]:
        """Each of this rank's experts as a plain linear, on the same memory."""
        for index in range(len(self.weight)):
            linear = self._plain()
            for name in self._parts():
                getattr(linear, name).adopt(getattr(self, name).detach()[index])
            yield linear

    def _hold(self, experts: Iterable[ShardedLinear]) -> None:
        """Become these, which may be made one at a time."""
        stacks: dict[str, torch.Tensor] = {}
        for index, linear in enumerate(experts):
            for name in linear._parts():
                own = getattr(linear, name).detach()
                if not index:
                    stacks[name] = own.new_empty(*self._leading, *own.shape)
                stacks[name][index] = own
        if (linear._split, linear.scheme) != (self._split, self.scheme):
            with torch.device("meta"):
                self._reallocate(linear._split, linear.scheme)
        for name, stack in stacks.items():
            getattr(self, name).adopt(stack)

    def load_whole(self, tensors: Any, rank: int) -> None:
        """`tensors[name][expert]` is a whole expert's. Only this rank's experts are asked for."""
        channel_rank, expert_rank = divmod(rank, self._experts.ranks)
        count, last = self._experts.local_size, self.num_experts - 1

        def load(expert: int) -> ShardedLinear:
            linear, expert = self._plain(), min(expert, last)
            linear.load_whole({name: tensors[name][expert] for name in self._parts()}, channel_rank)
            return linear

        self._hold(map(load, range(expert_rank * count, (expert_rank + 1) * count)))

    def join_ranks(self, ranks: Sequence[Any]) -> dict[str, Any]:
        def joined(expert: int) -> dict[str, Any]:
            first, index = divmod(expert, self._experts.local_size)
            holders = ranks[first :: self._experts.ranks]
            return self._plain().join_ranks([{n: x[n][index] for n in x} for x in holders])

        return by_expert(joined, ranks[0])

    def shard_(self, mapping: Mapping) -> None:
        whole = {name: getattr(self, name).detach() for name in self._parts()}
        with torch.device("meta"):
            self.place_(mapping, self._split, self.scheme)
        if not whole["weight"].is_meta:
            self.load_whole(whole, mapping.tp_rank)

    def quantize_(self, scheme: Scheme, input_maximum: torch.Tensor | None) -> None:
        """`input_maximum` has a row for each expert."""

        def quantized(index: int, linear: ShardedLinear) -> ShardedLinear:
            linear.quantize_(scheme, None if input_maximum is None else input_maximum[index])
            return linear

        self._hold(quantized(*each) for each in enumerate(self.experts()))

    def _pad_to(self, granule: int) -> None:
        def padded(linear: ShardedLinear) -> ShardedLinear:
            linear._pad_to(granule)
            return linear

        split = replace(self._split, granule=granule)
        if split.local_size != self._split.local_size:
            self._hold(map(padded, self.experts()))
        self._split = split

    def unpadded(self, x: torch.Tensor) -> torch.Tensor:
        rank = self._tp_rank() // self._experts.ranks
        return x[..., : self._split.real_channels(rank)] if self._axis else x

    def dequantized(self) -> torch.Tensor:
        return torch.stack([linear.dequantized() for linear in self.experts()])

    def _encoded(self, format: Format) -> torch.Tensor:
        scales = self.weights_scaling_factor.checked()
        return torch.stack(list(map(format.encode, self.weight, scales)))

    def forward(self, routed: Routed, shares: Value | None = None, wide: bool = False) -> Any:
        """Experts are numbered from this rank's first. With `shares`, their results are summed."""
        x, experts = routed
        self._check(x)
        if x.dtype != self.dtype:
            raise ArgumentError("experts do not run under autocast; give the layer that dtype")
        bias: Any = self.bias
        if bias is not None and self._axis and self.mapping and self.mapping.has_moe_tp():
            bias = bias * (self.mapping.moe_tp_rank == 0)  # so that the ranks' sum has it once
        if self.scheme is None:
            return grouped_linear(x, experts, shares, self.weight, bias, self.dtype, wide)
        weight, scale = self._quantized_for(x)

        def of_chosen(scales: Value) -> Any:
            return take(scales, clip(experts, 0, len(self.weight) - 1), 0)

        input = self._by_channel(x, lambda factors: of_chosen(factors[:, 0]))
        format = self.scheme.activation
        if format and scale is not None:  # each expert has its own, so each needs its own codes
            scale, format = of_chosen(scale), replace(format, rows=1)
            if input.shape[-2] != experts.shape[-1]:
                input = expand(input, [*experts.shape, self.in_features])
        codes = quantize_to(input, format, scale) if format else input
        y = grouped_linear(codes, experts, shares, weight, bias, self.dtype, wide)
        return without_gradient(self._adapted(y, x, wide, experts, shares), x, "a quantized linear")

    plain_forward = forward

    def extra_repr(self) -> str:
        return f"{len(self.weight)} x {super().extra_repr()}"


def by_expert(read: Callable[[int], dict[str, Any]], names: Iterable[str]) -> dict[str, Any]:
    """Tensors for `load_whole`, which `read` gives for an expert only when that is asked for."""
    read = functools.lru_cache(1)(read)
    return {name: _ByExpert(read, name) for name in names}


class _ByExpert:
    def __init__(self, read: Callable[[int], dict[str, Any]], name: str) -> None:
        self._read, self._name = read, name

    def __getitem__(self, expert: int) -> Any:
        return self._read(expert)[self._name]
