"""The formats of quantized Hugging Face checkpoints: which scheme a config gives each linear."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from glulam.checkpoint import packings
from glulam.checkpoint.config import Config, flag_in, section, size_in
from glulam.errors import CheckpointError
from glulam.layers.sharded import WEIGHT_SCALE
from glulam.quantization.schemes import SCHEMES, WHOLE_ROW, Scheme

MODELOPT_CONFIG, GPTQ_CONFIG = "hf_quant_config.json", "quantize_config.json"

_NO_EXPRESSION = (re.error, OverflowError, RecursionError)
_IGNORE_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
_MODELOPT = {"FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8_rowwise", "MXFP8": "mxfp8"}
_MODELOPT |= dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), "nvfp4_weight_only")
_MODELOPT |= {"W4A16_AWQ": "int4_weight_only"}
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
    """`targets` pairs patterns for linears, the most specific first, with a scheme or its name.

    In place of a name there may be a description of a scheme that we lack, which matters only
    if one of our linears has it. `by_transformers` is whether its conventions apply. `packing` is
    how 4-bit linears are stored, and `has_fp4_inputs` whether some ask for inputs in FP4.
    """

    targets: Sequence[tuple[str, Scheme | str]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    by_transformers: bool = False
    packing: packings.Packing | None = None
    has_fp4_inputs: bool = False

    @property
    def leaves(self) -> dict[str, str]:
        """What the parameters of a 4-bit linear are called."""
        return self.packing.leaves if self.packing else {}

    @property
    def scale_names(self) -> tuple[str, ...]:
        """What a weight's scale may be called. It multiplies the codes, whatever its name."""
        if self.by_transformers:
            return "weight_scale_inv", "weight_scale", "scale", "qscale_weight"
        return (self.leaves.get(WEIGHT_SCALE, "weight_scale"),)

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
        if not isinstance(name, str):
            return name
        if name not in SCHEMES:
            raise CheckpointError(
                f"{path} has {name}, which is none of glulam's schemes: {', '.join(SCHEMES)}"
            )
        return SCHEMES[name]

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
    layers = {"*": settings}
    if algo == "MIXED_PRECISION":
        layers = section(settings, "quantized_layers")
    targets = [(path, _modelopt_scheme(section(layers, path))) for path in layers]
    fp4 = any(x.get("quant_algo") in ("NVFP4", "NVFP4_AWQ") for x in layers.values())
    return Quantization(
        targets, patterns_in(settings, *_IGNORE_KEYS), False, packings.MODELOPT, fp4
    )


def _modelopt_scheme(settings: Config) -> Scheme | str:
    """In config.json, the size of a group is only among the `config_groups`."""
    algo, groups = str(settings.get("quant_algo")), section(settings, "config_groups")
    name = _MODELOPT.get(algo, f"the quant_algo {algo}")
    if name not in SCHEMES or not SCHEMES[name].is_packed:
        return name
    if groups:
        settings = section(section(groups, min(groups)), "weights") | settings
    _expect(settings, "has_zero_point", False)
    if name == "int4_weight_only":
        return _int4(settings)
    _expect(settings, "group_size", 16)
    return name


def _int4(settings: Config, zero_points: bool = False, ordered: bool = False) -> Scheme:
    is_row = settings.get("group_size") == WHOLE_ROW
    size = WHOLE_ROW if is_row else size_in(settings, "group_size") or 128
    return SCHEMES["int4_weight_only"].varied(
        group_size=size, zero_points=zero_points, ordered=ordered
    )


def _gptq(settings: Config) -> Quantization:
    """Only the tensors tell which linears are quantized. `dynamic` has settings for some."""
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    layout = _expect(_lowered(settings, key), key, *packings.GPTQ)
    _expect(settings, "is_marlin_format", False)
    _expect(settings, "pack_dtype", "int32", "torch.int32")
    _expect(settings, "bits", 4)
    dynamic, targets = section(settings, "dynamic"), list[tuple[str, Scheme | str]]()
    for pattern in dynamic:
        if not pattern.startswith("-:"):
            own = _gptq_scheme(settings | section(dynamic, pattern))
            targets.append((f"re:{pattern.removeprefix('+:')}", own))
    targets.append(("*", _gptq_scheme(settings)))
    return Quantization(targets, ["*"], packing=packings.GPTQ[layout])


def _gptq_scheme(settings: Config) -> Scheme | str:
    if settings.get("bits", 4) != 4:
        return f"GPTQ's weights of {settings['bits']!r:.80} bits"
    ordered = flag_in(settings, "desc_act") and not flag_in(settings, "static_groups")
    return _int4(settings, not flag_in({"sym": True} | settings, "sym"), ordered)


def _awq(settings: Config) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        _expect(_lowered(settings, key), key, "gemm")
    if "llm" in str(settings.get("backend")):  # whose files say "gemm" too
        raise CheckpointError(
            f"backend is {settings['backend']!r:.80}, whose layout glulam does not read"
        )
    _expect(settings, "bits", 4)
    return Quantization([("*", _int4(settings, zero_points=True))], ["*"], packing=packings.AWQ)


def _mxfp4(settings: Config) -> Quantization:
    return Quantization([("*", "mxfp4_weight_only")], ["*"], packing=packings.GPT_OSS)


def _lowered(settings: Config, key: str) -> Config:
    return {key: str(settings[key]).lower()} if key in settings else {}


def _compressed_tensors(settings: Config) -> Quantization:
    if section(settings, "transform_config"):
        raise CheckpointError("transform_config rotates activations, which glulam does not do")
    named = section(settings, "config_groups")
    groups = [{"format": settings.get("format")} | section(named, name) for name in named]
    targets = {
        x: _compressed_scheme(group) for group in groups for x in patterns_in(group, "targets")
    }
    fp4 = any(_is_fp4(section(group, "input_activations")) for group in groups)
    # A name comes before a regular expression, and that before a class. Ties go by the alphabet.
    order = sorted(targets, key=lambda x: (1 if x.startswith("re:") else 0 if "." in x else 2, x))
    ignored, packing = patterns_in(settings, "ignore"), packings.COMPRESSED_TENSORS
    return Quantization([(x, targets[x]) for x in order], ignored, False, packing, fp4)


def _compressed_scheme(group: Config) -> Scheme | str:
    keys = "weights", "input_activations", "output_activations"
    weights, inputs, outputs = (_describe(section(group, key)) for key in keys)
    if outputs == "unquantized" and (weights, inputs) in _COMPRESSED:
        return _COMPRESSED[weights, inputs]
    own = section(group, "weights")
    floats = inputs == "unquantized" or (_is_fp4(own) and _is_fp4(group["input_activations"]))
    if outputs == "unquantized" and floats and (found := _four_bits(weights, own)):
        if group["format"] in (None, "mixed-precision", found[0]):
            return found[1]
        return f"{weights} in the format {group['format']!r:.80}"
    return f"weights: {weights}; inputs: {inputs}; outputs: {outputs}"


def _is_fp4(arguments: Config) -> bool:
    return (arguments.get("num_bits"), arguments.get("type")) == (4, "float")


def _four_bits(described: str, weights: Config) -> tuple[str, Scheme] | None:
    """The format and the scheme of these weights, if they are of four bits."""
    if described == "4-bit float per tensor_group of 16":
        return "nvfp4-pack-quantized", SCHEMES["nvfp4_weight_only"].varied(global_divides=True)
    if described == "4-bit float per group of 32":
        return "mxfp4-pack-quantized", SCHEMES["mxfp4_weight_only"]
    if not described.startswith(("4-bit int per group", "4-bit int per channel")):
        return None
    sizes = weights if weights["strategy"] == "group" else {"group_size": WHOLE_ROW}
    ordered = weights.get("actorder") in ("group", "dynamic", True)
    return "pack-quantized", _int4(sizes, not weights.get("symmetric", True), ordered)


def _describe(arguments: Config) -> str:
    """compressed-tensors' arguments for one operand, in words."""
    if not arguments:
        return "unquantized"
    strategy = arguments.get("strategy", "tensor")
    keys = {"group": "group_size", "tensor_group": "group_size", "block": "block_structure"}
    size = arguments.get(keys.get(str(strategy), ""))
    words = [
        "dynamic" if arguments.get("dynamic") else "",
        f"{arguments.get('num_bits', 8)}-bit {arguments.get('type', 'int')} per {strategy}",
        "of " + "x".join(re.findall(r"\d+", str(size))) if size else "",
        "" if arguments.get("symmetric", True) else "with zero points",
    ]
    return " ".join(filter(None, words))


_READERS: dict[str, Callable[[Config], Quantization]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _fp8,
}
