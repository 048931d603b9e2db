"""`PretrainedModel`: a module that is made from a config, and has a checkpoint."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections import abc
from typing import Any, ClassVar, Self

import torch

from glulam import logger
from glulam.dtypes import as_dtype, as_float_dtype, as_tensor, dtype_name
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.arguments import refuse
from glulam.layers.channels import realign
from glulam.layers.sharded import WEIGHT_SCALE
from glulam.mapping import Mapping
from glulam.models.config import PretrainedConfig, QuantConfig
from glulam.module import Module
from glulam.safe_folder import PathLike
from glulam.transforms.quantize import matches
from glulam.transforms.shard import divide


def checkpoints() -> Any:
    """`glulam.checkpoint`, which imports the models, and so is imported by them only when used."""
    return importlib.import_module("glulam.checkpoint")


class _Completed(type):
    """Calls `__post_init__` once the last subclass's `__init__` has made its layers."""

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        model = super().__call__(*args, **keywords)
        model.__post_init__()
        return model


class PretrainedModel(Module, metaclass=_Completed):
    """A subclass makes float layers. The config's quantization and mapping are applied after that.

    `tokenizer_files` holds the files of the tokenizer that the model came with, by name.
    """

    config_class: ClassVar[type[PretrainedConfig]] = PretrainedConfig

    kept_in_floats: ClassVar[tuple[str, ...]] = ()
    """The linears that `quantize_model` leaves unless it is told to `include` them."""

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        if not isinstance(config, PretrainedConfig):
            raise ArgumentError(
                f"expected a PretrainedConfig, not a {type(config).__name__}; for a model of "
                "transformers, use glulam.load_model"
            )
        refuse("pipeline stages; use tp_size", pp_size=config.mapping.has_pp())
        self.config, self.tokenizer_files = copy.copy(config), dict[str, bytes]()

    def __post_init__(self) -> None:
        config, quantization = self.config, self.config.quantization
        scheme, excluded = quantization.scheme, quantization.exclude_modules
        for path, linear in self._linears().items():
            left = self.kept_in_floats if excluded is None else excluded
            if scheme and not linear.scheme and not any(matches(path, x) for x in left):
                linear.allocate_(quantization.scheme_of(path))
        realign(self)
        whole: list[Any] = [
            x for x in self.modules() if hasattr(x, "sharding_dim") and x.tp_size == 1
        ]
        for embedding in whole:
            embedding.sharding_dim = config.embedding_sharding_dim
        if config.mapping.world_size > 1:
            self._divide(config.mapping, [] if config.use_parallel_embedding else whole)

    def _divide(self, mapping: Mapping, kept_whole: list[Any]) -> None:
        parallel = self.config.use_parallel_embedding
        for embedding in kept_whole:
            embedding.mapping = mapping  # which marks it as done
        divide(self, mapping)
        self.config.use_parallel_embedding = parallel

    def _apply(self, fn: abc.Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        """`half`, `to` and the like keep the config true."""
        converted = fn(torch.empty(0, dtype=as_dtype(self.config.dtype), device="cpu"))
        self.config.dtype = dtype_name(as_float_dtype(converted.dtype))
        return super()._apply(fn, recurse)

    def _linears(self) -> dict[str, Any]:
        return {path: x for path, x in self.named_modules() if hasattr(x, "allocate_")}

    def shard_(self, mapping: Mapping) -> None:
        """The layers divide themselves; this only keeps the config true."""
        refuse("pipeline stages; use tp_size", pp_size=mapping.has_pp())
        self.config.mapping, self.config.use_parallel_embedding = mapping, mapping.has_tp()
        if "mapping" in vars(self):  # as TensorRT-LLM's models keep it
            self.mapping = mapping

    def quantized_(self) -> None:
        """Bring the config up to date with the linears' schemes."""
        self.config.quantization = self._quantization()

    def _quantization(self) -> QuantConfig:
        schemes = {path: linear.scheme for path, linear in self._linears().items()}
        if not any(schemes.values()):
            return self.config.quantization
        kept = {
            x: getattr(self.config.quantization, x) for x in ("smoothquant_val", "use_meta_recipe")
        }
        return dataclasses.replace(QuantConfig.of(schemes), **kept)

    @classmethod
    def from_config(cls, config: PretrainedConfig) -> Self:
        return cls(config)

    @classmethod
    def from_checkpoint(
        cls, ckpt_dir: PathLike, rank: int | None = None, config: PretrainedConfig | None = None
    ) -> Self:
        """One rank of a TensorRT-LLM checkpoint: `rank`, or else the config's."""
        return checkpoints().read_as(cls, ckpt_dir, rank, config)

    def save_checkpoint(self, output_dir: PathLike, save_config: bool = True) -> None:
        """As `glulam.save_checkpoint`. The config is always written, as the ranks must share it."""
        checkpoints().save_checkpoint(self, output_dir)

    def load(self, weights: abc.Mapping[str, Any], from_pruned: bool = False) -> None:
        """Set every parameter from the data of its name. One that is shared needs only one name."""
        refuse("pruned checkpoints", from_pruned=from_pruned)
        names: dict[Any, list[str]] = {}
        for name, parameter in self.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        given = {name.replace("per_channel_scale", WEIGHT_SCALE): x for name, x in weights.items()}
        if missing := [each[0] for each in names.values() if not given.keys() & each]:
            raise CheckpointError(f"{len(missing)} tensors are missing, such as {missing[0]}")
        if spare := given.keys() - {name for each in names.values() for name in each}:
            logger.warning("%d tensors are not the model's, such as %s", len(spare), min(spare))
        accepted: dict[str, Any] = {}
        for target, each in names.items():
            data = as_tensor(next(given[name] for name in each if name in given))
            flat = each[0].endswith(WEIGHT_SCALE) and data.numel() == target.numel()
            accepted |= dict.fromkeys(each, data.reshape(target.shape) if flat else data)
        self._set_parameters(accepted)
