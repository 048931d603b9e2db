"""What the two linears share: one rank's part of a weight, in any scheme."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeAlias

import torch

from glulam.backward_guard import without_gradient
from glulam.distributed import mpi
from glulam.distributed.split import Split
from glulam.dtypes import FLOATS, DTypeLike, as_float_dtype, dtype_name
from glulam.errors import ArgumentError, whole_number
from glulam.functional.collectives import as_group
from glulam.functional.elementwise import cast, pointwise
from glulam.functional.products import product
from glulam.functional.quantized import quantize_to
from glulam.functional.tensor import Tensor, Value, lift
from glulam.graph.node import Node
from glulam.graph.shapes import Spec
from glulam.layers import weights
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.parameter import PackedWeight, Parameter, QuantizedWeight, Scale, check_finite
from glulam.quantization.formats import Format, Part, Quantized
from glulam.quantization.packed import Packed
from glulam.quantization.rounding import rounded
from glulam.quantization.schemes import Scheme, SchemeLike, as_scheme

Group: TypeAlias = Sequence[int] | None

MOST_FEATURES, MOST_WEIGHTS = 2**24, 2**36

WEIGHT_SCALE, INPUT_SCALE = "weights_scaling_factor", "activation_scaling_factor"
PRE_QUANT_SCALE, SMOOTHER = "prequant_scaling_factor", "smoother"
PARAMETERS = {"codes": "weight", "scale": WEIGHT_SCALE} | {
    part: part for part in ("zero_points", "group_index", "global_scale")
}
"""The parameter that holds each part of the weight's format."""

_BY_CHANNEL = {PRE_QUANT_SCALE: operator.mul, SMOOTHER: operator.truediv}
"""The parameters that have a number for each channel of the input, and what they do to it."""


class ShardedLinear(Module):
    """A weight [out, in] whose axis `_axis` is divided among `tp_size` ranks.

    `in_features` and `out_features` are this rank's. A quantized layer adds
    `weights_scaling_factor`, any other part of its format, and the scales that its scheme has for
    the input. `mapping` is the rank whose part it holds, where `shard` or `load_mlp` made it, and
    otherwise None.
    """

    _axis: ClassVar[int]
    _preset: ClassVar[SchemeLike] = None
    _tie: object = None

    weight: Parameter
    bias: Parameter | None
    weights_scaling_factor: Scale
    activation_scaling_factor: Scale

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        dtype: DTypeLike,
        tp_group: Group,
        tp_size: int,
        quant_mode: SchemeLike,
    ) -> None:
        super().__init__()
        in_features = whole_number("in_features", in_features, MOST_FEATURES)
        out_features = whole_number("out_features", out_features, MOST_FEATURES)
        tp_size = whole_number("tp_size", tp_size, MOST_FEATURES)
        if in_features * out_features > MOST_WEIGHTS:
            raise ArgumentError(
                f"a weight of {out_features:,} x {in_features:,} is above 2**36 values"
            )
        if tp_size > 1 and tp_group is not None and len(as_group(tp_group)) != tp_size:
            raise ArgumentError(f"tp_group={list(tp_group)} must list tp_size={tp_size} ranks")
        self._whole = out_features, in_features
        self._dtype, self._has_bias = as_float_dtype(dtype), bool(bias)
        self.tp_group = None if tp_group is None else list(tp_group)
        self.mapping: Mapping | None = None
        scheme = as_scheme(self._preset if quant_mode is None else quant_mode)
        self._allocate(Split(self._whole[self._axis], tp_size), scheme)

    def _allocate(self, split: Split, scheme: Scheme | None) -> None:
        """Give this layer new parameters, for one rank's part of `split` in `scheme`."""
        granule = math.lcm(split.granule, scheme.granule if scheme else 1)
        self._split = replace(split, granule=granule)
        self.scheme, self.tp_size = scheme, split.ranks
        shape = tuple(self._split.local_size if a == self._axis else self._whole[a] for a in (0, 1))
        (self.out_features, self.in_features), each = shape, self._leading
        for name in ("bias", INPUT_SCALE, *_BY_CHANNEL, *PARAMETERS.values()):
            self._parameters.pop(name, None)
        if scheme is None:
            self.weight = Parameter(shape=(*each, *shape), dtype=self._dtype)
        elif scheme.is_packed:
            packed = scheme.weight.parts["codes"].shape(shape)
            self.weight = PackedWeight(shape=(*each, *packed), dtype=scheme.weight.dtype)
        else:
            self.weight = QuantizedWeight.random((*each, *shape), self._dtype, scheme.weight.dtype)
        bias = Parameter(shape=(*each, shape[0]), dtype=self._dtype) if self._has_bias else None
        self.register_parameter("bias", bias)
        if scheme:
            self._allocate_scales(scheme.weight.bounds(self._whole[1]))
            self.requires_grad_(False)

    def _allocate_scales(self, bounds: dict[str, tuple[float, float]]) -> None:
        """All are unset, except a smoother, which starts as ones."""
        bounds = {PARAMETERS[part]: pair for part, pair in bounds.items()}
        for name, part in self._parts().items():
            if name not in self._parameters:
                columns = self._whole[1] if part.undivided else self.in_features
                shape = *self._leading, *part.shape((self.out_features, columns))
                setattr(self, name, Scale.unset(name, shape, part.dtype, bounds.get(name)))
        if SMOOTHER in self._parameters:
            getattr(self, SMOOTHER).data.fill_(1)

    @property
    def _leading(self) -> tuple[int, ...]:
        """The axes that each parameter has before those of one linear."""
        return ()

    def _reallocate(self, split: Split, scheme: Scheme | None) -> None:
        """Like `_allocate`, for a layer that already has parameters."""
        self._dtype, self._has_bias = self.dtype, self.bias is not None
        trainable = self.weight.requires_grad
        self._allocate(split, scheme)
        if not trainable:
            self.requires_grad_(False)

    def _parts(self, of_whole: bool = False) -> dict[str, Part]:
        """How each parameter lies over the weight: on this rank, or `of_whole` layer."""
        format = self.scheme and (self.scheme.weight if of_whole else self._format)
        parts = format.parts if format else {"codes": Part.of(self._dtype, 1, 1)}
        found = {PARAMETERS[name]: part for name, part in parts.items()}
        if self.bias is not None:
            found["bias"] = Part.of(self._dtype, 1, None)
        if self.scheme and self.scheme.static:
            found[INPUT_SCALE] = Part.of(torch.float32, None, None)
        if self.scheme and self.scheme.pre_quant_scale:
            found[PRE_QUANT_SCALE] = Part.for_each_column(torch.float32, 1)
        if self.scheme and self.scheme.smoother and self._axis == 1:
            found[SMOOTHER] = Part.for_each_column(torch.float32, 1)
        return found

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the input and the output."""
        return self._dtype if self.scheme else self.weight.dtype

    @property
    def whole_shape(self) -> tuple[int, int]:
        """That of the weight, before it was divided."""
        return self._whole

    @property
    def division(self) -> tuple[int, Any]:
        """The weight's axis that the ranks divide, and how."""
        return self._axis, self._split

    @property
    def divides_alone(self) -> bool:
        """Whether its neighbours see the same input and output when it is divided."""
        return False

    def shard_(self, mapping: Mapping) -> None:
        """Keep only `mapping.rank`'s part."""
        tensors = weights.gather(self)
        self.mapping, self.tp_group = mapping, mapping.tp_group
        self._become(
            replace(self._split, ranks=mapping.tp_size), self.scheme, tensors, mapping.tp_rank
        )

    def quantize_(self, scheme: Scheme, input_maximum: torch.Tensor | None) -> None:
        """Hold the weight as codes. A static scheme needs the largest magnitude of the inputs."""
        tensors = weights.gather(self)
        ones = tensors["weight"].new_ones(1, self._whole[1], dtype=torch.float32)
        parts = rounded(tensors["weight"], scheme.weight)
        tensors |= {PARAMETERS[name]: x for name, x in parts.items()}
        tensors |= dict.fromkeys(_BY_CHANNEL, ones)
        if scheme.activation and input_maximum is not None:
            tensors[INPUT_SCALE] = scheme.activation.scale_from(input_maximum)
        self._become(self._split, scheme, tensors, self._tp_rank())

    def allocate_(self, scheme: Scheme | None) -> None:
        """Make room for a weight in `scheme`, and its scales, which are then loaded."""
        self._reallocate(self._split, scheme)

    def check_quantizable(self, name: str) -> None:
        """Refuse now what `quantize_` could not do after calibration."""
        self._tp_rank()
        if self.scheme:
            raise ArgumentError(f"{name} is already in {self.scheme.name}; quantize a float one")
        check_finite(name, self.weight)

    def unpadded(self, x: torch.Tensor) -> torch.Tensor:
        """An input without its padding, on which an activation need not be zero."""
        return x[..., : self._split.real_channels(self._tp_rank())] if self._axis == 1 else x

    def _pad_to(self, granule: int) -> None:
        split = replace(self._split, granule=granule)
        if split.local_size != self._split.local_size:
            self._become(split, self.scheme, weights.gather(self), self._tp_rank())
        self._split = split

    def _become(self, split: Split, scheme: Scheme | None, tensors: Any, rank: int) -> None:
        with torch.device("meta"):
            self._reallocate(split, scheme)
        self.load_whole(tensors, rank)

    def load_whole(self, tensors: Any, rank: int) -> None:
        """Set the parameters to `rank`'s part of the whole layer's tensors, which go by name.

        They are only sliced, so they may still be in a file.
        """
        weights.take(self, tensors, rank)
        if isinstance(format := self._format, Packed):
            parts = {name: getattr(self, PARAMETERS[name]).data for name in format.parts}
            real = self._split.real_channels(rank) if self._axis else self.in_features
            format.clear_padding(parts, real)

    def join_ranks(self, ranks: Sequence[Any]) -> dict[str, Any]:
        """The whole layer's tensors, for `load_whole`, from those that each rank holds."""
        return weights.join(self, ranks)

    def stored_tensors(self) -> dict[str, torch.Tensor]:
        """The parameters as a file holds them: scales checked, and a quantized weight as codes."""
        found = {name: getattr(self, name) for name in self._parts()}
        found = {name: x.checked() if isinstance(x, Scale) else x for name, x in found.items()}
        return {name: x.detach() for name, x in (found | {"weight": self._codes()}).items()}

    def dequantized(self) -> torch.Tensor:
        """This rank's weight in float32, without the scales that a scheme has for the input."""
        held = self.stored_tensors()
        if self._format is None:
            return held["weight"].float()
        parts = (held[PARAMETERS[name]] for name in self._format.parts)
        return self._format.decode(*parts)[:, : self.in_features]

    def _tp_rank(self) -> int:
        """This process's place in the layer's group, which must be live."""
        if self.tp_size == 1:
            return 0
        rank, group = mpi.mpi_rank(), self.tp_group or []
        holder = self.mapping.rank if self.mapping else rank
        if holder != rank or rank not in group or max(group) >= mpi.mpi_world_size():
            raise ArgumentError(
                f"quantizing one of {self.tp_size} shards needs the maxima of all of them, and "
                "their ranks are not running; quantize before you shard, or run under mpirun"
            )
        return group.index(rank)

    @property
    def _format(self) -> Format | None:
        """The weight's format. A block that lies across two runs gives its scale to each row."""
        if self.scheme is None:
            return None
        format = self.scheme.weight
        return replace(format, rows=1) if self._split.straddles(format.rows or 1) else format

    def _codes(self) -> torch.Tensor:
        if self._format is None or self.weight.dtype not in FLOATS:
            return self.weight
        if not torch.compiler.is_compiling() and not self.weight.isfinite().all():
            raise ArgumentError("the weight holds a NaN or an infinity, which has no code")
        return self._encoded(self._format)

    def _encoded(self, format: Format) -> torch.Tensor:
        return format.encode(self.weight, self.weights_scaling_factor.checked())

    def _product(self, x: Value, bias: Parameter | None, wide: bool = False) -> Any:
        """x W^T + bias on this rank, in float32 if `wide`."""
        self._check(x)
        if self.scheme is None:
            if wide and self._is_autocast(x):  # which would narrow the sums with the operands
                operands = cast(x, torch.float16), cast(self.weight, torch.float16)
                with torch.autocast(self.weight.device.type, enabled=False):
                    return product(*operands, bias, torch.float16, wide)
            return product(x, self.weight, bias, self.dtype, wide)
        (weight, scale), format = self._quantized_for(x), self.scheme.activation
        input = self._by_channel(x, lambda factors: factors[0])
        input = quantize_to(input, format, scale) if format else input
        return without_gradient(
            product(input, weight, bias, self.dtype, wide), x, "a quantized linear"
        )

    def _by_channel(self, x: Value, arranged: Callable[[Any], Value]) -> Any:
        """`x` after its scheme's number for each channel, which is `arranged` to broadcast."""
        for name in filter(self._parameters.__contains__, _BY_CHANNEL):
            factors = self._scale_for(x, name)
            factors = lift(factors, x.network) if isinstance(x, Tensor) else factors
            x = cast(pointwise(_BY_CHANNEL[name], x, arranged(factors)), x.dtype)
        return x

    def _scale_for(self, x: Value, name: str) -> Any:
        """The parameter `name`, if there is one. A network reads it when the engine is built."""
        scale: Any = self._parameters.get(name)
        return scale if scale is None or isinstance(x, Tensor) else scale.checked()

    def _quantized_for(self, x: Value) -> tuple[Quantized[Any], Any]:
        """The weight, and a static scheme's scale for the input, as a call on `x` takes them."""
        codes: Value
        format: Any = self._format
        scale, *others = (self._scale_for(x, PARAMETERS[name]) for name in [*format.parts][1:])
        if isinstance(x, Tensor):  # the weight is read when the engine is built
            attrs = {"value": self.weight, "read": self._codes}
            spec = Spec(format.dtype, tuple(self.weight.shape))
            codes = Tensor._of(Node("constant", (), attrs, spec, x.network._path), x.network)
        else:
            codes = self._codes()
        return Quantized(codes, scale, format, tuple(others)), self._scale_for(x, INPUT_SCALE)

    def _check(self, x: Value) -> None:
        if not isinstance(x, Tensor | torch.Tensor):
            raise ArgumentError(f"expected a torch tensor or a Tensor, not {type(x).__name__}")
        if tuple(x.shape[-1:]) != (self.in_features,):
            raise ArgumentError(
                f"the input needs a last axis of {self.in_features}, not {list(x.shape)}"
            )
        if isinstance(x, torch.Tensor) and x.device != self.weight.device:
            raise ArgumentError(
                f"the input is on {x.device} and the weight on {self.weight.device}; "
                "move one of them with .to()"
            )
        if x.dtype != self.dtype and not self._is_autocast(x):
            raise ArgumentError(
                f"the input is {dtype_name(x.dtype)} and the layer {dtype_name(self.dtype)}; "
                "cast the input, or give the layer that dtype"
            )

    def _is_autocast(self, x: Value) -> bool:
        eager = isinstance(x, torch.Tensor) and x.dtype in FLOATS
        return eager and torch.is_autocast_enabled(self.weight.device.type)

    def _dtype_for(self, x: Value) -> torch.dtype:
        """That of the product of `x`. Autocast decides it for a layer in floats."""
        autocast = self.scheme is None and self._is_autocast(x)
        return torch.get_autocast_dtype(self.weight.device.type) if autocast else self.dtype

    def _apply(self, fn: Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        self._dtype = as_float_dtype(fn(self.weight.new_empty(0, dtype=self.dtype)).dtype)
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        parts = (
            f"{self.in_features} -> {self.out_features}",
            dtype_name(self.dtype),
            self.bias is not None and "bias",
            self.scheme and self.scheme.name,
            self.tp_size > 1 and f"tp_size={self.tp_size}",
        )
        return ", ".join(part for part in parts if part)
