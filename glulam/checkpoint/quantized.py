"""The formats of quantized Hugging Face checkpoints: which scheme a config gives each linear."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from glulam.checkpoint.config import Config, section
from glulam.errors import CheckpointError
from glulam.quantization.schemes import SCHEMES, Scheme

MODELOPT_CONFIG = "hf_quant_config.json"

_NO_EXPRESSION = (re.error, OverflowError, RecursionError)
_IGNORE_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
_MODELOPT = {"FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8_rowwise", "MXFP8": "mxfp8"}
_COMPRESSED = {
    ("8-bit float per tensor", "8-bit float per tensor"): "fp8",
    ("8-bit float per channel", "dynamic 8-bit float per token"): "fp8_rowwise",
    ("8-bit float per tensor", "dynamic 8-bit float per token"): "fp8_rowwise",
    ("8-bit float per block of 128x128", "dynamic 8-bit float per group of 128"): "fp8_block",
    ("8-bit float per group of 32", "dynamic 8-bit float per group of 32"): "mxfp8",
    ("8-bit int per channel", "dynamic 8-bit int per token"): "int8",
    ("8-bit int per channel", "unquantized"): "int8_weight_only",
}
_TEXT_MODEL = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
"""What a text model's paths start with. A config may have another of these than the tensors."""


@dataclass(frozen=True)
class Quantization:
    """`targets` pairs patterns for linears, the most specific first, with a scheme's name.

    In place of a name there may be a description of a scheme that we lack, which matters only
    if one of our linears has it. `by_transformers` is whether its conventions apply.
    """

    targets: list[tuple[str, str]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    by_transformers: bool = False

    @property
    def scale_names(self) -> tuple[str, ...]:
        """What a weight's scale may be called. It multiplies the codes, whatever its name."""
        if self.by_transformers:
            return "weight_scale_inv", "weight_scale", "scale", "qscale_weight"
        return ("weight_scale",)

    @property
    def input_scale_names(self) -> tuple[str, ...]:
        return ("activation_scale", "input_scale") if self.by_transformers else ("input_scale",)

    def scheme(self, path: str, cls: str, has_scale: bool) -> Scheme | None:
        """The scheme of a linear of the class `cls`. One that has a scale was not ignored."""
        inner = re.sub(r"^(model\.|language_model\.)*", "", path)
        paths = [path, *(start + inner for start in _TEXT_MODEL if inner != path)]
        if not has_scale and any(self._ignores(x, cls) for x in paths):
            return None
        paths = paths if has_scale else [path]  # another name makes no float layer a target
        names = (name for target, name in self.targets for x in paths if _names(target, x, cls))
        name = next(names, None)
        if name is not None and name not in SCHEMES:
            raise CheckpointError(
                f"{path} has {name}, which is none of glulam's schemes: {', '.join(SCHEMES)}"
            )
        return SCHEMES[name] if name else None

    def _ignores(self, path: str, cls: str) -> bool:
        return any(
            _names(pattern, path, cls) or (self.by_transformers and _skips(pattern, path))
            for pattern in self.ignored
        )


def _names(pattern: str, path: str, cls: str) -> bool:
    """A pattern is a class, whole parts of a path with wildcards, or "re:" and an expression."""
    if not pattern.startswith("re:"):
        return pattern == cls or fnmatchcase(f".{path}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), path) is not None
    except _NO_EXPRESSION as error:
        raise CheckpointError(f"{pattern!r} is not a regular expression ({error})") from None


def _skips(pattern: str, path: str) -> bool:
    """transformers also takes a path's last letters, or an expression for its first parts."""
    with suppress(*_NO_EXPRESSION):
        expression, dots = re.compile(pattern), [i for i, c in enumerate(path) if c == "."]
        if any(expression.fullmatch(path[:end]) for i in (*dots, len(path)) for end in (i, i + 1)):
            return True
    return path.endswith(pattern)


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


def _expect(settings: Config, key: str, *known: Any) -> Any:
    """The value of `key`, which must be one of `known`; the first of them if it is unset."""
    value = settings.get(key, known[0])
    if value not in known:
        listed = " or ".join(repr(choice) for choice in known if choice is not None)
        raise CheckpointError(f"{key} is {value!r}, which glulam does not read; it reads {listed}")
    return value


def _fp8(settings: Config) -> Quantization:
    """transformers' FP8, which is DeepSeek's, Qwen's, Ministral's and MiniMax's too."""
    _expect(settings, "fmt", "e4m3", "float8_e4m3fn")
    inputs = str(settings.get("activation_scheme", "dynamic")).lower()
    _expect({"activation_scheme": inputs}, "activation_scheme", "dynamic", "static")
    blocks = [[1, 32]] if settings["quant_method"] == "mxfp8" else [None, [128, 128], [1, 32]]
    block = _expect(settings, "weight_block_size", *blocks)
    if inputs == "static" and block:
        raise CheckpointError(
            f"activation_scheme is 'static' with weight_block_size {block}, which glulam does not "
            "read; it reads blocks with 'dynamic', and 'static' with one scale for a weight"
        )
    scheme = "fp8" if inputs == "static" else "mxfp8" if block == [1, 32] else "fp8_block"
    never = ["Conv1D", "DenseReluDense.wo"]  # it leaves these in floats without saying so
    return Quantization([("*", scheme)], patterns_in(settings, *_IGNORE_KEYS) + never, True)


def modelopt(settings: Config) -> Quantization:
    """ModelOpt's settings, from the config or from its own file."""
    settings = settings | section(settings, "quantization")
    algo = _expect(settings, "quant_algo", None, *_MODELOPT, "MIXED_PRECISION")
    if algo is None:  # only the KV cache is quantized, or the groups say how
        return _compressed_tensors(settings)
    algos = {"*": algo}
    if algo == "MIXED_PRECISION":
        layers = section(settings, "quantized_layers")
        algos = {path: str(section(layers, path).get("quant_algo")) for path in layers}
    targets = [(path, _MODELOPT.get(x, f"the quant_algo {x}")) for path, x in algos.items()]
    return Quantization(targets, patterns_in(settings, *_IGNORE_KEYS))


def _compressed_tensors(settings: Config) -> Quantization:
    if section(settings, "transform_config"):
        raise CheckpointError("transform_config rotates activations, which glulam does not do")
    groups = section(settings, "config_groups")
    targets = {
        target: _compressed_scheme(section(groups, name))
        for name in groups
        for target in patterns_in(section(groups, name), "targets")
    }
    # A name comes before a regular expression, and that before a class. Ties go by the alphabet.
    order = sorted(targets, key=lambda x: (1 if x.startswith("re:") else 0 if "." in x else 2, x))
    return Quantization([(x, targets[x]) for x in order], patterns_in(settings, "ignore"))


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
    "mxfp8": _fp8,
}
