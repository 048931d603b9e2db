"""A model without its weights, as a TensorRT-LLM checkpoint's config.json describes it."""

from __future__ import annotations

import copy
import dataclasses
import json
from collections import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from glulam.dtypes import DTypeLike, as_float_dtype, dtype_name
from glulam.errors import ArgumentError, whole_number
from glulam.functional.enums import Choice, PositionEmbeddingType
from glulam.layers.arguments import refuse
from glulam.layers.sharded import MOST_FEATURES
from glulam.mapping import Mapping
from glulam.quantization.mode import QuantAlgo, QuantMode
from glulam.quantization.schemes import WHOLE_ROW, Scheme, algo_of, as_scheme, by_algo
from glulam.safe_folder import CONFIG, PathLike

MOST_LAYERS = 100_000
OUR_KEYS = "row_scale_modules", "module_options"


@dataclass
class QuantConfig:
    """`quant_algo` is a `QuantAlgo` or a scheme's name. `exclude_modules` stay in floats.

    `row_scale_modules` have a weight scale for each row, as they were joined from several linears.
    `group_size` and `has_zero_point` are for INT4. `module_options` has the `Scheme.options` of
    each linear in which those differ. `smoothquant_val` and `use_meta_recipe` mean nothing here.
    """

    quant_algo: QuantAlgo | str | None = None
    kv_cache_quant_algo: QuantAlgo | str | None = None
    group_size: int = 128
    smoothquant_val: float = 0.5
    clamp_val: list[float] | None = None
    use_meta_recipe: bool = False
    has_zero_point: bool = False
    pre_quant_scale: bool = False
    exclude_modules: list[str] | None = None
    row_scale_modules: list[str] | None = None
    module_options: dict[str, dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        refuse("8-bit cache", kv_cache_quant_algo=self.kv_cache_quant_algo)
        refuse("such scheme", clamp_val=self.clamp_val)
        for name in ("has_zero_point", "pre_quant_scale"):
            if getattr(self, name) and not (self.scheme and self.scheme.is_packed):
                raise ArgumentError(f"{name} is for 4-bit weights, not for {self.quant_algo}")
        options = self.module_options or {}
        if not isinstance(options, dict) or not all(isinstance(x, dict) for x in options.values()):
            raise ArgumentError(
                f"module_options must have a dict for each path, not {options!r:.80}"
            )

    @classmethod
    def of(cls, schemes: abc.Mapping[str, Scheme | None]) -> Self:
        """For linears in these schemes, by path. The first that is not in floats names all."""
        used = {path: scheme for path, scheme in schemes.items() if scheme}
        first = next(iter(used.values()))
        config = cls(algo_of(first), exclude_modules=[x for x in schemes if x not in used])
        if first.is_packed:
            config.group_size = first.weight.columns or WHOLE_ROW
            config.has_zero_point = first.options.get("zero_points", False)
            config.pre_quant_scale = first.pre_quant_scale
        usual = config.scheme if algo_of(first) in by_algo() else first
        assert usual
        alike = {path: x for path, x in used.items() if x.name == usual.name}
        joined = [path for path, x in alike.items() if x.weight.rows == 1 != usual.weight.rows]
        options = {
            path: {key: value for key, value in x.options.items() if value != usual.options[key]}
            for path, x in alike.items()
            if x.options != usual.options
        }
        config.row_scale_modules, config.module_options = joined or None, options or None
        return config

    @property
    def scheme(self) -> Scheme | None:
        """In a checkpoint, a scheme that TensorRT-LLM lacks goes by its own name in capitals."""
        scheme = by_algo().get(str(self.quant_algo)) or as_scheme(self.quant_algo)
        if scheme is None or not scheme.is_packed:
            return scheme
        options: dict[str, Any] = {"zero_points": True} if self.has_zero_point else {}
        if "group_size" in scheme.options and scheme.weight.columns:
            options["group_size"] = self.group_size
        return scheme.varied(pre_quant_scale=self.pre_quant_scale, **options)

    def scheme_of(self, path: str) -> Scheme | None:
        """That of the linear at `path`, unless it is excluded."""
        if (scheme := self.scheme) is None:
            return None
        scheme = scheme.varied(**(self.module_options or {}).get(path, {}))
        return by_row(scheme) if path in (self.row_scale_modules or ()) else scheme

    @property
    def quant_mode(self) -> QuantMode:
        return QuantMode.from_quant_algo(self.scheme.algo if self.scheme else None)

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        if odd := config.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise ArgumentError(f"a QuantConfig has no {min(odd)!r}")
        return cls(**config)

    def to_dict(self) -> dict[str, Any]:
        """Our own keys are there only if they are set, since TensorRT-LLM would refuse them."""
        settings = dataclasses.asdict(self)
        return {key: x for key, x in settings.items() if x or key not in OUR_KEYS}


def by_row(scheme: Scheme) -> Scheme:
    """The same scheme, in which each row of a weight has scales of its own."""
    return dataclasses.replace(scheme, weight=dataclasses.replace(scheme.weight, rows=1))


class PretrainedConfig:
    """Sizes and options, as attributes. Any other keyword becomes an attribute too.

    `eos_token_id`, an id or a list of them, ends a generated text. `model_type` is transformers'
    name for the family.
    """

    def __init__(
        self,
        *,
        architecture: str,
        dtype: DTypeLike,
        hidden_size: int,
        num_hidden_layers: int,
        num_attention_heads: int,
        vocab_size: int | None = None,
        hidden_act: str = "gelu",
        logits_dtype: DTypeLike = "float32",
        norm_epsilon: float = 1e-5,
        position_embedding_type: PositionEmbeddingType | str = "learned_absolute",
        max_position_embeddings: int | None = None,
        rotary_embedding_dim: int | None = None,
        num_key_value_heads: int | None = None,
        intermediate_size: int | None = None,
        mapping: Mapping | dict[str, Any] | None = None,
        quantization: QuantConfig | dict[str, Any] | None = None,
        use_parallel_embedding: bool = False,
        embedding_sharding_dim: int = 0,
        head_size: int | None = None,
        qk_layernorm: bool = False,
        runtime_defaults: Any = None,
        eos_token_id: int | list[int] | None = None,
        model_type: str | None = None,
        **others: Any,
    ) -> None:
        def size(name: str, given: int | None, default: Any = None) -> Any:
            return default if given is None else whole_number(name, given, MOST_FEATURES)

        self.architecture, self.hidden_act = architecture, hidden_act
        self.dtype = dtype_name(as_float_dtype(dtype))
        self.logits_dtype = dtype_name(as_float_dtype(logits_dtype))
        self.num_hidden_layers = whole_number("num_hidden_layers", num_hidden_layers, MOST_LAYERS)
        self.hidden_size = hidden = whole_number("hidden_size", hidden_size, MOST_FEATURES)
        self.num_attention_heads = heads = whole_number("num_attention_heads", num_attention_heads)
        self.num_key_value_heads: int = size("num_key_value_heads", num_key_value_heads, heads)
        self.head_size: int = size("head_size", head_size, hidden // heads)
        self.intermediate_size: int = size("intermediate_size", intermediate_size, 4 * hidden)
        self.vocab_size = size("vocab_size", vocab_size)
        self.max_position_embeddings = size("max_position_embeddings", max_position_embeddings)
        self.rotary_embedding_dim = size("rotary_embedding_dim", rotary_embedding_dim)
        self.position_embedding_type = PositionEmbeddingType.from_string(position_embedding_type)
        self.norm_epsilon, self.qk_layernorm = norm_epsilon, qk_layernorm
        self.mapping = mapping if isinstance(mapping, Mapping) else Mapping.from_dict(mapping or {})
        if not isinstance(quantization, QuantConfig):
            quantization = QuantConfig.from_dict(quantization or {})
        self.quantization = quantization
        self.use_parallel_embedding = use_parallel_embedding
        self.embedding_sharding_dim = whole_number(
            "embedding_sharding_dim", embedding_sharding_dim, 1, 0
        )
        self.runtime_defaults, self.eos_token_id = runtime_defaults, eos_token_id
        self.model_type = model_type
        for name in others:
            if callable(getattr(PretrainedConfig, name, None)):
                raise ArgumentError(f"{name} is a method of a config, so it cannot be a setting")
        vars(self).update(others)

    @property
    def quant_mode(self) -> QuantMode:
        return self.quantization.quant_mode

    @property
    def kv_dtype(self) -> str:
        return self.dtype

    def set_if_not_exist(self, key: str, value: Any) -> None:
        vars(self).setdefault(key, value)

    def set_rank(self, rank: int) -> None:
        self.mapping = dataclasses.replace(self.mapping, rank=rank)

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def to_dict(self) -> dict[str, Any]:
        """JSON data, which is the same on every rank."""
        config = {k: str(v) if isinstance(v, Choice) else v for k, v in vars(self).items()}
        mapping = {key: size for key, size in self.mapping.to_dict().items() if key != "rank"}
        return copy.deepcopy(config) | {
            "mapping": mapping,
            "quantization": self.quantization.to_dict(),
        }

    @classmethod
    def from_json_file(cls, config_file: PathLike) -> Self:
        return cls.from_dict(json.loads(Path(config_file).expanduser().read_bytes()))

    @classmethod
    def from_checkpoint(cls, ckpt_dir: PathLike) -> Self:
        return cls.from_json_file(Path(ckpt_dir, CONFIG))

    def to_json_file(self, config_file: PathLike) -> None:
        Path(config_file).expanduser().write_text(json.dumps(self.to_dict(), indent=2) + "\n")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"
