"""The names that `glulam` itself has."""

from glulam import (
    errors,
    functional,
    layers,
    logger,
    mapping,
    models,
    network,
    ops,
    plugin,
    quantization,
    runtime,
)
from glulam._version import __version__
from glulam.backends.tensorrt.api import str_dtype_to_trt
from glulam.builder import BuildConfig, Builder, BuilderConfig, build
from glulam.checkpoint import load_mlp, load_model, register_family, save_checkpoint
from glulam.checkpoint.peft.adapter import apply_lora
from glulam.distributed.mpi import mpi_rank, mpi_world_size
from glulam.distributed.watchdog import set_timeout
from glulam.functional import Tensor, constant, register_activation
from glulam.generation import LLM, SamplingParams
from glulam.graph.network import Network, default_net, default_trtnet, net_guard
from glulam.hf.inputs import mlp_inputs
from glulam.hf.swap import accelerate
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.parameter import Parameter
from glulam.runtime import Engine, load_engine
from glulam.transforms.quantize import quantize_model
from glulam.transforms.shard import shard

__all__ = [
    "LLM",
    "BuildConfig",
    "Builder",
    "BuilderConfig",
    "Engine",
    "Mapping",
    "Module",
    "Network",
    "Parameter",
    "SamplingParams",
    "Tensor",
    "__version__",
    "accelerate",
    "apply_lora",
    "build",
    "constant",
    "default_net",
    "default_trtnet",
    "errors",
    "functional",
    "layers",
    "load_engine",
    "load_mlp",
    "load_model",
    "logger",
    "mapping",
    "mlp_inputs",
    "models",
    "mpi_rank",
    "mpi_world_size",
    "net_guard",
    "network",
    "ops",
    "plugin",
    "quantization",
    "quantize_model",
    "register_activation",
    "register_family",
    "runtime",
    "save_checkpoint",
    "set_timeout",
    "shard",
    "str_dtype_to_trt",
]
