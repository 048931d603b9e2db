"""`accelerate`: a transformers model whose MLPs are ours."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

import torch

from glulam.backends.choice import choose_backend
from glulam.distributed.mpi import mpi_rank, mpi_world_size
from glulam.errors import ArgumentError, CheckpointError, ParallelError
from glulam.hf.accelerated import AcceleratedMLP
from glulam.hf.blocks import HostMLP
from glulam.hf.experts import AcceleratedExperts, HostExperts, Inputs
from glulam.hf.hosts import mlps_of
from glulam.hf.inline import AcceleratedInline, HostInline
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping
from glulam.quantization.schemes import Scheme, SchemeLike, as_scheme
from glulam.transforms.copying import M, copied
from glulam.transforms.quantize import included, observe
from glulam.transforms.report import Report, layer_error
from glulam.transforms.shard import shard

__all__ = ["accelerate"]

_GRAFTS = {HostMLP: AcceleratedMLP, HostInline: AcceleratedInline, HostExperts: AcceleratedExperts}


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
    """Swap every MLP and block of experts of a transformers model for ours, and return it.

    `scheme`, `calibration` (token ids, or a tokenizer's output), `exclude` and `report` are as in
    `quantize_model`. With a `mapping`, this rank keeps its part of each MLP. On a GPU each MLP
    becomes an engine, on Triton unless `backend` names another; on a CPU it stays a torch module.
    The modules stay the objects that they were, and a model that is refused is left as it was.
    An MLP that would be refused is skipped instead, if `exclude` names all of it.
    """
    chosen = as_scheme(scheme)
    hosts = mlps_of(model)
    if any(isinstance(module, AcceleratedMLP) for module in model.modules()):
        raise ArgumentError("the model is accelerated already; load it again to change its scheme")
    _check_running(mapping)
    if backend is not None:
        choose_backend(backend)
    wanted = included([path for host in hosts for path in _names(host)], exclude)
    skipped = [host.path for host in hosts if _is_skipped(host, wanted)]
    hosts = [host for host in hosts if host.path not in skipped]
    layers: Iterable[tuple[HostMLP, MLP]] = ((host, host.layer()) for host in hosts)
    if chosen:
        layers = _quantized(model, hosts, wanted, chosen, calibration, report)
    for host, mlp in layers:
        part = shard(mlp, mapping) if mapping and mapping.has_tp() else mlp
        _GRAFTS[type(host)].swap(host, part, backend)
        if host is hosts[0]:
            _forbid_saving(model, skipped)
    return model


def _names(host: HostMLP) -> list[str]:
    """What `exclude` may name. A block of experts that was replaced may have no known linear."""
    return list(host.paths.values()) or [host.path]


def _is_skipped(host: HostMLP, wanted: list[str]) -> bool:
    """Check the MLP. One that fails is refused, unless none of it is `wanted`."""
    try:
        host.check()
    except Exception as error:  # a replaced or offloaded module may raise anything
        if set(_names(host)).isdisjoint(wanted):
            return True
        if isinstance(error, CheckpointError):
            error.args = (f"{error.args[0]}; to leave it as it is, exclude {host.path!r}",)
        raise
    return False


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
    maxima, samples = _observed(model, hosts, wanted, scheme, calibration)
    errors = Report(scheme, calibration is not None, report)
    for host, sample in errors.track(list(zip(hosts, samples, strict=True))):
        mlp = host.layer()
        own = {name: maxima[path] for name, path in host.paths.items() if path in maxima}
        if own:
            with copied(original := mlp) as mlp:
                for name, maximum in own.items():
                    mlp.named_linears()[name].quantize_(scheme, maximum)
            errors.add(host.path, layer_error(original, mlp, sample))
        yield host, mlp


def _observed(
    model: torch.nn.Module,
    hosts: list[HostMLP],
    wanted: list[str],
    scheme: Scheme,
    calibration: Iterable[Any] | None,
) -> tuple[dict[str, torch.Tensor | None], list[torch.Tensor | None]]:
    """As `observe`, in two passes for a static scheme's blocks of experts.

    transformers' experts cannot be hooked one by one. So the first pass keeps each block's inputs,
    and the second runs our own block on them.
    """
    sparse = [host for host in hosts if isinstance(host, HostExperts) and scheme.static]
    inputs = {host.path: Inputs(host.module) for host in sparse}
    later = {path for host in sparse for path in host.paths.values()}
    groups, now = (host.linears for host in hosts), [x for x in wanted if x not in later]
    maxima, samples = observe(model, groups, now, scheme, calibration, inputs)
    for host in sparse:
        moe, paths = host.layer(), host.paths
        linears = {paths[name]: linear for name, linear in moe.named_linears().items()}
        batches = (x.to(moe.fc.weight.device) for x in inputs.pop(host.path).batches)
        maxima |= observe(moe, [linears], linears.keys() & wanted, scheme, batches)[0]
    return maxima, samples


def _forbid_saving(model: torch.nn.Module, skipped: list[str]) -> None:
    """Make `save_pretrained` raise, and `save_checkpoint` too if an MLP was skipped.

    `from_pretrained` would not know our tensors' names, and would leave the MLPs random.
    `save_checkpoint` would give a skipped layer's number to the next one.
    """
    for path in skipped:
        vars(model.get_submodule(path))["check_savable"] = partial(_refuse_a_gap, path)
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _refuse_to_save


def _refuse_a_gap(path: str) -> NoReturn:
    raise ArgumentError(f"accelerate skipped {path}, and a checkpoint cannot leave out a layer")


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise ArgumentError(
        "transformers could not load an accelerated model's MLPs again; call save_pretrained "
        "before accelerate, or save the MLPs with glulam.save_checkpoint"
    )
