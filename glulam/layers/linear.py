"""The two tensor-parallel linears: y = x W^T + b, with W of shape [out, in]."""

from __future__ import annotations

from typing import Any

import torch

from glulam.backward_guard import without_gradient
from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike
from glulam.functional.collectives import allgather, allreduce, check_workspace
from glulam.functional.elementwise import cast, pointwise
from glulam.functional.tensor import Value, apply
from glulam.layers.sharded import Group, ShardedLinear
from glulam.parameter import Parameter
from glulam.quantization.schemes import Scheme, SchemeLike

__all__ = ["ColumnLinear", "Linear", "RowLinear"]


class ColumnLinear(ShardedLinear):
    """Each rank holds some of the outputs and their bias.

    With `gather_output` the result is [..., out_features]; without, this rank's part of it.
    `share_weight` is another layer's weight, to use in place of one of its own.
    """

    _axis = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: DTypeLike = None,
        tp_group: Group = None,
        tp_size: int = 1,
        gather_output: bool = True,
        share_weight: Parameter | None = None,
        *,
        quant_mode: SchemeLike = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, dtype, tp_group, tp_size, quant_mode)
        self.gather_output = gather_output
        if share_weight is not None:
            self.weight._dtype_for(share_weight)
            if not isinstance(share_weight, Parameter):  # a stock one would ignore `.value = ...`
                share_weight.__class__ = Parameter
            self._parameters["weight"] = share_weight  # as it is, whatever this layer's scheme

    @property
    def divides_alone(self) -> bool:
        return self.gather_output

    def _reallocate(self, split: Split, scheme: Scheme | None) -> None:
        super()._reallocate(split, scheme)
        _follow_scheme(self, ColumnLinear, FP8Linear)

    def forward(self, x: Value) -> Any:
        y = self._product(x, self.bias)
        if self.tp_group is None or self.tp_size == 1:
            return y
        if not self.gather_output:  # the input's gradient would be this rank's share alone
            return without_gradient(y, x, "a column-parallel linear")
        y = allgather(y, self.tp_group, gather_dim=-1)
        if y.shape[-1] == self._split.size:
            return y
        return apply("slice", y, axis=len(y.shape) - 1, start=0, length=self._split.size)

    plain_forward = forward


Linear = ColumnLinear


class RowLinear(ShardedLinear):
    """Each rank holds some of the inputs. The products are summed, then the bias is added once.

    `instance_id` and `workspace` served TensorRT-LLM's own all-reduce; NCCL needs neither.
    """

    _axis = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: DTypeLike = None,
        tp_group: Group = None,
        tp_size: int = 1,
        instance_id: int = 0,
        *,
        quant_mode: SchemeLike = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, dtype, tp_group, tp_size, quant_mode)
        self.instance_id = instance_id

    def _reallocate(self, split: Split, scheme: Scheme | None) -> None:
        super()._reallocate(split, scheme)
        _follow_scheme(self, RowLinear, FP8RowLinear)

    def forward(self, x: Value, workspace: Any = None) -> Any:
        check_workspace(workspace)
        if self.tp_group is None or self.tp_size == 1:
            return self._product(x, self.bias)
        wide = self.dtype == torch.float16  # which may hold the sum, and not one rank's part of it
        y = allreduce(self._product(x, None, wide), self.tp_group)
        y = y if self.bias is None else pointwise(lambda a, b: a + b, y, self.bias)
        return cast(y, self.dtype) if wide else y

    plain_forward = forward


class FP8Linear(ColumnLinear):
    """A `ColumnLinear` in the "fp8" scheme, with one scale for its input and one for its weight."""

    _preset = "fp8"


class FP8RowLinear(RowLinear):
    """A `RowLinear` in the "fp8" scheme, with one scale for its input and one for its weight."""

    _preset = "fp8"


def _follow_scheme(linear: ShardedLinear, general: type, fp8: type) -> None:
    """Give a linear the class that goes with its scheme. A user's subclass stays what it is."""
    if type(linear) in (general, fp8):
        linear.__class__ = fp8 if linear.scheme and linear.scheme.name == "fp8" else general
