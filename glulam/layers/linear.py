"""The two tensor-parallel linears: y = x W^T + b, with W of shape [out, in]."""

from __future__ import annotations

from typing import Any

import torch

from glulam.backward_guard import without_gradient
from glulam.distributed.split import Split
from glulam.dtypes import DTypeLike
from glulam.errors import ArgumentError
from glulam.functional.collectives import (
    AllReduceParams,
    after_sum,
    allgather,
    allreduce,
    check_workspace,
    is_fused,
)
from glulam.functional.elementwise import cast, pointwise
from glulam.functional.tensor import Value, apply
from glulam.layers.branch import AdaptableLinear
from glulam.layers.lora import refuse_lora
from glulam.layers.sharded import Group, ShardedLinear
from glulam.parameter import Parameter
from glulam.quantization.schemes import Scheme, SchemeLike

__all__ = ["ColumnLinear", "Linear", "RowLinear"]


class ColumnLinear(AdaptableLinear):
    """Each rank holds some of the outputs and their bias.

    With `gather_output` the result is [..., out_features]; without, this rank's part of it.
    `share_weight` is another layer's weight, to use in place of one of its own. `strict_dtype`,
    `prefer_managed_weight` and `is_qkv` are hints to TensorRT-LLM that change no result.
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
        strict_dtype: bool = False,
        pad_lda: int = 0,
        pad_ldc: int = 0,
        prefer_managed_weight: bool = True,
        is_qkv: bool = False,
        *,
        quant_mode: SchemeLike = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, dtype, tp_group, tp_size, quant_mode)
        _refuse_padding(pad_lda=pad_lda, pad_ldc=pad_ldc)
        self.gather_output, self.is_qkv = gather_output, is_qkv
        if share_weight is not None:
            self.weight._dtype_for(share_weight)  # which raises unless it fits this layer
            if not isinstance(share_weight, Parameter):  # a stock one would ignore `.value = ...`
                share_weight.__class__ = Parameter
            self._parameters["weight"] = share_weight  # as it is, whatever this layer's scheme

    @property
    def divides_alone(self) -> bool:
        return self.gather_output

    def _reallocate(self, split: Split, scheme: Scheme | None) -> None:
        super()._reallocate(split, scheme)
        _follow_scheme(self, ColumnLinear, FP8Linear)

    def forward(
        self, x: Value, lora_runtime_params: Any = None, lora_hidden_state: Any = None
    ) -> Any:
        refuse_lora(lora_runtime_params=lora_runtime_params, lora_hidden_state=lora_hidden_state)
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


class RowLinear(AdaptableLinear):
    """Each rank holds some of the inputs. The products are summed, then the bias is added once.

    `instance_id` and `workspace` served TensorRT-LLM's own all-reduce; NCCL needs neither.
    `strict_dtype`, which may stand in the place of `instance_id`, and `prefer_managed_weight`
    change no result. With `is_expert` the caller sums, and each rank adds its share of the bias.
    """

    _axis = 1
    is_expert = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: DTypeLike = None,
        tp_group: Group = None,
        tp_size: int = 1,
        instance_id: int = 0,
        pad_lda: int = 0,
        prefer_managed_weight: bool = True,
        is_expert: bool = False,
        *,
        strict_dtype: bool = False,
        quant_mode: SchemeLike = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, dtype, tp_group, tp_size, quant_mode)
        _refuse_padding(pad_lda=pad_lda)
        self.instance_id, self.is_expert = instance_id, is_expert

    def _reallocate(self, split: Split, scheme: Scheme | None) -> None:
        super()._reallocate(split, scheme)
        _follow_scheme(self, RowLinear, FP8RowLinear)

    def forward(
        self,
        x: Value,
        workspace: Any = None,
        lora_hidden_state: Any = None,
        *,
        lora_runtime_params: Any = None,
        all_reduce_params: AllReduceParams | None = None,
    ) -> Any:
        check_workspace(workspace)
        refuse_lora(lora_runtime_params=lora_runtime_params, lora_hidden_state=lora_hidden_state)
        if self.is_expert and is_fused(all_reduce_params):
            raise ArgumentError(
                "with is_expert the all-reduce is the caller's, and so is its fusion"
            )
        return after_sum(self._sum(x), all_reduce_params)

    def _sum(self, x: Value) -> Any:
        if self.tp_group is None or self.tp_size == 1:
            return self._product(x, self.bias)
        if self.is_expert:
            y, share = self._product(x, None), 1 / self.tp_size
            return y if self.bias is None else pointwise(lambda a, b: a + share * b, y, self.bias)
        dtype = self._dtype_for(x)
        wide = dtype == torch.float16  # which may hold the sum, and not one rank's part of it
        y = allreduce(self._product(x, None, wide), self.tp_group)
        y = y if self.bias is None else pointwise(lambda a, b: a + b, y, self.bias)
        return cast(y, dtype) if wide else y

    plain_forward = forward


class FP8Linear(ColumnLinear):
    """A `ColumnLinear` in the "fp8" scheme, with one scale for its input and one for its weight."""

    _preset = "fp8"


class FP8RowLinear(RowLinear):
    """A `RowLinear` in the "fp8" scheme, with one scale for its input and one for its weight."""

    _preset = "fp8"


def _refuse_padding(**paddings: int) -> None:
    for name, padding in paddings.items():
        if padding:
            raise ArgumentError(
                f"{name} must be 0; pad or slice the tensor beside the linear instead"
            )


def _follow_scheme(linear: ShardedLinear, general: type, fp8: type) -> None:
    """Give a linear the class that goes with its scheme. A user's subclass stays what it is."""
    if type(linear) in (general, fp8):
        linear.__class__ = fp8 if linear.scheme and linear.scheme.name == "fp8" else general
