"""The config under which a whole model is saved, if that config makes the very model again."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch

from glulam.checkpoint.assemble import holders, own_tensors
from glulam.checkpoint.config import Config, parse_json
from glulam.checkpoint.files import CONFIG
from glulam.checkpoint.likeness import first_change
from glulam.checkpoint.ranks import MLPS, MODEL, TOKENIZER
from glulam.checkpoint.tensorrt_llm_model import class_name, empty
from glulam.checkpoint.writing import config_of, encoded, producer
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError
from glulam.mapping import Mapping
from glulam.models.pretrained import PretrainedModel
from glulam.parameter import QuantizedWeight
from glulam.quantization.schemes import Scheme
from glulam.runtime.storage.language import TOKENIZER_FILES

_RECORDS = "act_params", "gate_layout", "routing"


def model_config(model: PretrainedModel, mapping: Mapping) -> Config:
    """`mapping` is like the model's own, or that to which `shard` is going to divide it."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ArgumentError("the model is on the meta device, so it has no weights to save")
    for name, data in model.tokenizer_files.items():
        if name not in TOKENIZER_FILES or not isinstance(data, bytes):
            raise ArgumentError(
                f"tokenizer_files has {name!r}; it takes the bytes of {', '.join(TOKENIZER_FILES)}"
            )
    config = copy.copy(model.config)
    vars(config).pop("producer", None)  # a config that was read from a file has that file's
    config.quantization = model._quantization()
    _refuse_differences(model, config.to_dict())
    if mapping.tp_size != config.mapping.tp_size:
        config.use_parallel_embedding = True
    config.mapping = mapping
    files = sorted(model.tokenizer_files)
    made = {MODEL: class_name(type(model)), MLPS: _mlps(model), TOKENIZER: files}
    return {"producer": producer() | made} | config.to_dict()


def _mlps(model: PretrainedModel) -> Config | None:
    """What `load_mlp` needs. A user's model may have other MLPs than its config tells of."""
    layers = dict(model.named_modules())
    paths = (f"transformer.layers.{index}.mlp" for index in range(model.config.num_hidden_layers))
    mlps: list[Any] = [layers.get(path) for path in paths]
    try:
        config = config_of(mlps) if all(hasattr(mlp, "as_config") for mlp in mlps) else {}
    except ArgumentError:
        return None
    return {k: v for k, v in config.items() if k not in ("producer", "mapping")} or None


def _refuse_differences(model: PretrainedModel, settings: Config) -> None:
    for module in model.modules():
        if hasattr(module, "check_savable"):
            module.check_savable()  # type: ignore[operator]
    cls, text = type(model), encoded(settings)
    try:
        config = cls.config_class.from_dict(parse_json(CONFIG, text, nulls=True))
        config.mapping = model.config.mapping
        fresh = empty(cls, config)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"nothing was saved, as {cls.__name__}(config) could not make it again: {error}"
        ) from error
    used = {x.scheme.name for x in model._linears().values() if x.scheme}
    if len(used) > 1 and used != {x.scheme.name for x in fresh._linears().values() if x.scheme}:
        raise ArgumentError(f"a checkpoint has one scheme, not {sorted(used)}")
    change = first_change(model, fresh, config.hidden_size) or next(_differences(model, fresh), "")
    if change:
        raise ArgumentError(
            f"{change}, which a checkpoint cannot hold; save its state_dict, or build an engine"
        )


def _differences(model: torch.nn.Module, fresh: torch.nn.Module) -> Iterator[str]:
    """Between two models of the same modules."""
    for path in sorted(holders(model).keys() ^ holders(fresh).keys()):
        yield f"{path} has or shares other weights than the config says"
    for path, layer in model.named_modules():
        mine, made = _settings(layer), _settings(fresh.get_submodule(path))
        for key in mine:
            if mine[key] != made.get(key, mine[key]):
                name = f"{path}.{key}".lstrip(".")
                yield f"{name} is {mine[key]}, where the config makes {made[key]}"


def _settings(layer: torch.nn.Module) -> Config:
    """The numbers, names and dtypes that say what a layer computes."""
    tensors = own_tensors(layer).items()
    found: Config = {
        k: dtype_name(x.dtype) for k, x in tensors if not isinstance(x, QuantizedWeight)
    }
    for key, value in vars(layer).items():
        if key in ("training", "mapping", "quant_mode") or key.startswith(("_", "tp_")):
            continue
        if key == "rotary_table":
            found[key] = value.key
        elif isinstance(value, Scheme):
            found[key] = str(value)
        elif isinstance(value, int | float | str | None) or key in _RECORDS:
            found[key] = value
    return found
