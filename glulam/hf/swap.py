"""`accelerate`: a transformers model whose MLPs are ours."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NoReturn, Self

import torch

from glulam.backends.choice import choose_backend
from glulam.builder import build
from glulam.distributed.mpi import mpi_rank, mpi_world_size
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, ParallelError, installed
from glulam.hf.blocks import HostMLP, mlps_of
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.quantization.schemes import Scheme, SchemeLike, as_scheme
from glulam.runtime.engine import Engine
from glulam.transforms.copying import M, copied
from glulam.transforms.quantize import included, observe
from glulam.transforms.report import Report, layer_error
from glulam.transforms.shard import shard

__all__ = ["accelerate"]


def accelerate(
    model: M,
    scheme: SchemeLike = None,
    calibration: Iterable[Any] | None = None,
    mapping: Mapping | None = None,
    *,
    exclude: Iterable[str] = (),
    backend: str | None = None,
    report: bool | None = None,
) -> M:
    """Swap every MLP of a transformers model for ours, in place, and return the model.

    `scheme`, `calibration` (token ids, or a tokenizer's output), `exclude` and `report` are as in
    `quantize_model`. With a `mapping`, this rank keeps its part of each MLP. On a GPU each MLP
    becomes an engine, on Triton unless `backend` names another; on a CPU it stays a torch module.
    A model that is refused is left as it was.
    """
    chosen = as_scheme(scheme)
    hosts = mlps_of(model)
    if any(isinstance(module, AcceleratedMLP) for module in model.modules()):
        raise ArgumentError("the model is accelerated already; load it again to change its scheme")
    _check_running(mapping)
    if backend is not None:
        choose_backend(backend)
    for host in hosts:
        host.check()
    wanted = included([path for host in hosts for path in host.paths.values()], exclude)
    layers: Iterable[tuple[HostMLP, MLP]] = ((host, host.layer()) for host in hosts)
    if chosen:
        layers = _quantized(model, hosts, wanted, chosen, calibration, report)
    for host, mlp in layers:
        host.install(AcceleratedMLP(shard(mlp, mapping) if mapping else mlp, backend))
        if host is hosts[0]:
            _forbid_save_pretrained(model)
    return model


def _check_running(mapping: Mapping | None) -> None:
    if mapping is None:
        return
    if not isinstance(mapping, Mapping) or mapping.has_pp():
        raise ArgumentError(f"mapping must be a glulam.Mapping with pp_size=1, not {mapping!r}")
    if mapping.has_tp() and (mapping.rank, mapping.world_size) != (mpi_rank(), mpi_world_size()):
        raise ParallelError(
            f"the mapping is for rank {mapping.rank} of {mapping.world_size}, but this is rank "
            f"{mpi_rank()} of {mpi_world_size()}; start `mpirun -n {mapping.world_size}`, and "
            "pass rank=glulam.mpi_rank()"
        )


def _quantized(
    model: torch.nn.Module,
    hosts: list[HostMLP],
    wanted: list[str],
    scheme: Scheme,
    calibration: Iterable[Any] | None,
    report: bool | None,
) -> Iterable[tuple[HostMLP, MLP]]:
    """Each host's layer in `scheme`, one at a time, after calibrating on the float model."""
    maxima, samples = observe(model, (host.linears for host in hosts), wanted, scheme, calibration)
    errors = Report(scheme.name, calibration is not None, report)
    for host, sample in errors.track(list(zip(hosts, samples, strict=True))):
        mlp = host.layer()
        own = {name: maxima[path] for name, path in host.paths.items() if path in maxima}
        if own:
            with copied(original := mlp) as mlp:
                for name, maximum in own.items():
                    mlp.named_linears()[name].quantize_(scheme, maximum)
            errors.add(host.path, layer_error(original, mlp, sample))
        yield host, mlp


def _forbid_save_pretrained(model: torch.nn.Module) -> None:
    """`from_pretrained` would not know our tensors' names, and would leave the MLPs random."""
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise ArgumentError(
        "transformers could not load an accelerated model's MLPs again; call save_pretrained "
        "before accelerate, or save the MLPs with glulam.save_checkpoint"
    )


class AcceleratedMLP(Module):
    """One of our MLPs inside another library's model: either the layer `mlp`, or its `engine`.

    The engine is built once the layer is on a GPU, and the layer is then dropped. What would need
    the weights after that (moving, casting, `state_dict`) raises.
    """

    def __init__(self, mlp: MLP, backend: str | None) -> None:
        super().__init__()
        self.mlp: MLP | None = mlp
        self.engine: Engine | None = None
        if backend or mlp.fc.weight.is_cuda:
            self._build(mlp, backend)

    def _build(self, mlp: MLP, backend: str | None) -> None:
        self._device = device = mlp.fc.weight.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            engine = build(mlp, backend=backend or ("triton" if installed("triton") else "auto"))
            if engine.device not in (None, device):
                raise ArgumentError(
                    f"the model is on {device}, but its {engine.backend} engine runs on "
                    f"{engine.device}; move the model there first"
                )
        self.engine = engine
        del self.mlp
        self.mlp = None

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self.mlp is not None and not self.mlp.fc.weight.is_cuda:
            return self.mlp(hidden_states.to(self.mlp.dtype))
        if torch.compiler.is_compiling():  # the engine is compiled already
            return torch.compiler.disable(self._run_engine)(hidden_states)
        return self._run_engine(hidden_states)

    def _run_engine(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self.mlp is not None:
            with torch.inference_mode(False), torch.no_grad():
                self._build(self.mlp, None)
        engine: Any = self.engine
        return engine(hidden_states.to(engine.dtype))

    def _apply(self, fn: Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        if self.engine is not None:
            probe = fn(torch.empty(0, dtype=self.engine.dtype, device=self._device))
            if (probe.dtype, probe.device) != (self.engine.dtype, self._device):
                raise self._refusal(f"become {dtype_name(probe.dtype)} on {probe.device}")
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.engine is not None:
            raise self._refusal("give its weights to state_dict")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.engine is not None:
            raise self._refusal("take other weights")

    def _refusal(self, what: str) -> ArgumentError:
        return ArgumentError(
            f"an accelerated MLP is an engine on {self._device}, which cannot {what}; "
            "do that before glulam.accelerate"
        )

    def extra_repr(self) -> str:
        return repr(self.engine) if self.engine else ""
