"""The formats of quantized Hugging Face checkpoints: which scheme a config gives each linear."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from glulam.checkpoint.config import Config, section
from glulam.errors import CheckpointError
from glulam.quantization.schemes import SCHEMES, Scheme
from glulam.transforms.quantize import matches

MODELOPT_CONFIG = "hf_quant_config.json"

_IGNORE_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
_MODELOPT = {"FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8_rowwise"}
_COMPRESSED = {
    ("8-bit float per tensor", "8-bit float per tensor"): "fp8",
    ("8-bit float per channel", "dynamic 8-bit float per token"): "fp8_rowwise",
    ("8-bit float per block of 128x128", "dynamic 8-bit float per group of 128"): "fp8_block",
    ("8-bit float per group of 32", "dynamic 8-bit float per group of 32"): "mxfp8",
    ("8-bit int per channel", "dynamic 8-bit int per token"): "int8",
    ("8-bit int per channel", "unquantized"): "int8_weight_only",
}


@dataclass(frozen=True)
class Quantization:
    """`targets` pairs patterns for linears, the most specific first, with a scheme's name.

    In place of a name there may be a description of a scheme that we lack, which matters only
    if one of our linears has it.
    """

    targets: list[tuple[str, str]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    scale_name: str = "weight_scale"

    def scheme(self, path: str, cls: str, has_scale: bool) -> Scheme | None:
        """The scheme of a linear of the class `cls`. One that has a scale was not ignored."""
        if not has_scale and any(_names(pattern, path, cls) for pattern in self.ignored):
            return None
        name = next((name for target, name in self.targets if _names(target, path, cls)), None)
        if name is not None and name not in SCHEMES:
            raise CheckpointError(
                f"{path} has {name}, which is none of glulam's schemes: {', '.join(SCHEMES)}"
            )
        return SCHEMES[name] if name else None


def _names(pattern: str, path: str, cls: str) -> bool:
    if not pattern.startswith("re:"):
        return pattern == cls or matches(path, pattern)
    try:
        return re.match(pattern.removeprefix("re:"), path) is not None
    except re.error as error:
        raise CheckpointError(f"{pattern!r} is not a regular expression ({error})") from error


def patterns_in(settings: Config, *keys: str) -> list[str]:
    """The lists of module names under these keys, as one."""
    found = [settings.get(key, []) for key in keys]
    for key, names in zip(keys, found, strict=True):
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise CheckpointError(f"{key} must be a list of names, not {names!r}")
    return [name for names in found for name in names]


def quantization_of(config: Config) -> Quantization:
    """What a config says of its checkpoint's quantization."""
    settings = section(config, "quantization_config") or section(config, "compression_config")
    if not settings:
        return Quantization()
    method = settings.get("quant_method", "compressed-tensors" * ("config_groups" in settings))
    if not isinstance(method, str) or method not in _READERS:
        bits = f" with {settings['bits']}-bit weights" if "bits" in settings else ""
        raise CheckpointError(
            f"quant_method is {method!r}{bits}, which glulam does not read; "
            f"it reads {', '.join(_READERS)}"
        )
    return _READERS[method](settings)


def _everywhere(scheme: str, settings: Config, scale_name: str) -> Quantization:
    return Quantization([("*", scheme)], patterns_in(settings, *_IGNORE_KEYS), scale_name)


def _expect(settings: Config, key: str, *known: Any) -> Any:
    """The value of `key`, which must be one of `known`; the first of them if it is unset."""
    value = settings.get(key, known[0])
    if value not in known:
        listed = " or ".join(repr(choice) for choice in known if choice is not None)
        raise CheckpointError(f"{key} is {value!r}, which glulam does not read; it reads {listed}")
    return value


def _fp8(settings: Config) -> Quantization:
    """DeepSeek's and Qwen's blocks, whose scale multiplies despite its name; or one scale."""
    _expect(settings, "fmt", "e4m3")
    if "weight_block_size" not in settings and settings.get("activation_scheme") == "static":
        return _everywhere("fp8", settings, "weight_scale")
    _expect({"weight_block_size": None, **settings}, "weight_block_size", [128, 128])
    _expect(settings, "activation_scheme", "dynamic")
    return _everywhere("fp8_block", settings, "weight_scale_inv")


def _mxfp8(settings: Config) -> Quantization:
    _expect(settings, "weight_block_size", [1, 32])
    _expect(settings, "activation_scheme", "dynamic")
    return _everywhere("mxfp8", settings, "weight_scale_inv")


def modelopt(settings: Config) -> Quantization:
    """ModelOpt's settings, from the config or from its own file."""
    settings = settings | section(settings, "quantization")
    algo = _expect(settings, "quant_algo", None, *_MODELOPT)
    if algo is None:  # only the KV cache is quantized, or the groups say how
        return _compressed_tensors(settings)
    return _everywhere(_MODELOPT[algo], settings, "weight_scale")


def _compressed_tensors(settings: Config) -> Quantization:
    if section(settings, "transform_config"):
        raise CheckpointError("transform_config rotates activations, which glulam does not do")
    groups = section(settings, "config_groups")
    targets = [
        (target, _compressed_scheme(section(groups, name)))
        for name in groups
        for target in patterns_in(section(groups, name), "targets")
    ]
    # A name comes before a regular expression, and that before a class.
    targets.sort(key=lambda row: 1 if row[0].startswith("re:") else 0 if "." in row[0] else 2)
    return Quantization(targets, patterns_in(settings, "ignore"))


def _compressed_scheme(group: Config) -> str:
    keys = "weights", "input_activations", "output_activations"
    weights, inputs, outputs = (_describe(section(group, key)) for key in keys)
    if outputs == "unquantized" and (weights, inputs) in _COMPRESSED:
        return _COMPRESSED[weights, inputs]
    return f"weights: {weights}; inputs: {inputs}; outputs: {outputs}"


def _describe(arguments: Config) -> str:
    """compressed-tensors' arguments for one operand, in words."""
    if not arguments:
        return "unquantized"
    strategy = arguments.get("strategy", "tensor")
    size = arguments.get({"group": "group_size", "block": "block_structure"}.get(str(strategy), ""))
    words = [
        "dynamic" if arguments.get("dynamic") else "",
        f"{arguments.get('num_bits', 8)}-bit {arguments.get('type', 'int')} per {strategy}",
        "of " + "x".join(re.findall(r"\d+", str(size))) if size else "",
        "" if arguments.get("symmetric", True) else "with zero points",
    ]
    return " ".join(filter(None, words))


_READERS: dict[str, Callable[[Config], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": modelopt,
    "mxfp8": _mxfp8,
}
