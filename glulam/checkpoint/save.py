"""`save_checkpoint`: MLPs as a TensorRT-LLM checkpoint, at any TP size."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from glulam import logger, safe_folder
from glulam.checkpoint.config import MOST_RANKS, Config, as_size, parse_json
from glulam.checkpoint.files import CONFIG, Files, Location, naming, reading
from glulam.checkpoint.load import open_checkpoint
from glulam.checkpoint.tensorrt_llm import TensorRTLLMCheckpoint, is_ours
from glulam.checkpoint.tensors import read_header
from glulam.checkpoint.writing import config_of, encoded, write_rank
from glulam.distributed import job, mpi
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping
from glulam.transforms.copying import copied, layers_with

_is_rank_file = safe_folder.ranks_from(0, "safetensors")


def save_checkpoint(
    model: torch.nn.Module | list[MLP] | Location, folder: Location, tp_size: int | None = None
) -> None:
    """Write the MLPs of `model` to `folder`, as config.json and one rank<N>.safetensors a rank.

    `model` is a module, a list of MLPs, or a checkpoint that `load_mlp` reads, which converts or
    re-shards it. Whole MLPs are divided among `tp_size` ranks. Given one rank's parts, it writes
    that rank's file, so every rank must call it. Nothing but the MLPs is written. The folder
    changes in one step, so a save that fails or is killed leaves what was there.
    """
    target = Path(folder).expanduser()
    with _explained(target):
        if target.exists() and not target.is_dir():
            raise ArgumentError(f"{target} is a file; choose a folder")
    size = 1 if tp_size is None else as_size("tp_size", tp_size, MOST_RANKS, ArgumentError)
    ranks = [Mapping(size, rank, tp_size=size) for rank in range(size)]
    if isinstance(model, str | os.PathLike):
        _convert(model, target, ranks)
        return
    mlps = _mlps_of(model)
    config = config_of(mlps)
    if mlps[0].tp_size == 1:
        config["mapping"] |= {"world_size": size, "tp_size": size}
        with _staging(target) as stage:
            for rank in ranks:
                _write(stage, rank.rank, [_part(x, rank) if size > 1 else x for x in mlps], config)
            _replace(stage, config)
    elif tp_size not in (None, mlps[0].tp_size):
        raise ArgumentError(
            f"these MLPs are one of {mlps[0].tp_size} shards, not of tp_size={tp_size}; "
            "save them as they are, then pass that folder as the model"
        )
    else:
        _save_own_part(target, mlps, config)


def _part(mlp: MLP, rank: Mapping) -> MLP:
    """`shard` would try the hooks again, on a copy that they may not know."""
    with copied(mlp) as part:
        part.divide_(rank)
    return part


def _convert(model: Location, target: Path, ranks: list[Mapping]) -> None:
    if Path(model).expanduser().resolve() == target.resolve():
        raise ArgumentError(f"{target} cannot be written while it is read; choose another folder")
    with reading(model) as files:
        open_checkpoint(files)  # so that a refusal leaves no empty folder
    with _staging(target) as stage:
        with reading(model) as files:
            source = open_checkpoint(files)
            for rank in ranks:
                mlps = [source.read(layer, None, rank) for layer in range(source.layers)]
                _write(stage, rank.rank, mlps, config := config_of(mlps))
        _replace(stage, config)
    if isinstance(source, TensorRTLLMCheckpoint) and not source.is_ours:
        logger.warning("%s has the MLPs of %s, and none of its other tensors", target, model)


def _mlps_of(model: Any) -> list[MLP]:
    """A layer that is twice in a list is two layers. One that has a second name is not."""
    mlps: list[Any] = []
    for item in model if isinstance(model, list | tuple) else [model]:
        linears = layers_with("quantize_", item, "save")
        found, homes = [], dict[Any, str]()
        for path, module in item.named_modules(remove_duplicate=False):
            if hasattr(module, "check_savable"):
                module.check_savable()
            home = re.sub(r"\b\d+\b", "", path)
            if hasattr(module, "as_config") and homes.setdefault(module, home) == home:
                found.append(module)
        inside = {linear for mlp in found for linear in mlp.named_linears().values()}
        for path in (path for path, linear in linears.items() if linear not in inside):
            raise ArgumentError(f"{path or 'a linear'} is not in an MLP, so it has no place")
        mlps += found
    if not mlps:
        raise ArgumentError("the list has no glulam layer to save")
    return mlps


def _save_own_part(target: Path, mlps: list[MLP], config: Config) -> None:
    group = tuple(mlps[0].tp_group or ())
    live = job.launched() and mpi.mpi_rank() in group and max(group) < mpi.mpi_world_size()
    mappings = [mlp.proj.mapping for mlp in mlps]
    if not (any(mappings) or live):
        raise ArgumentError("cannot tell which rank these shards are for; make them with shard()")
    ranks = {x.tp_rank for x in mappings if x} or {group.index(mpi.mpi_rank())}
    if len(ranks) > 1:
        raise ArgumentError(
            f"these MLPs are parts for the ranks {sorted(ranks)}; save each rank's in its own call"
        )
    if live:
        _save_together(target, ranks.pop(), mlps, config, group)
        return
    with _staging(target) as stage:
        _write(stage, ranks.pop(), mlps, config)
        _add(stage, config)


def _save_together(
    target: Path, rank: int, mlps: list[MLP], config: Config, group: tuple[int, ...]
) -> None:
    """Ranks that see the same folder write into the stage of the first of them.

    The others make none: where locks do not reach across hosts, they would take that one for
    abandoned.
    """
    together, me = partial(mpi.together, group, "save_checkpoint"), group.index(mpi.mpi_rank())
    configs = together(lambda: _content(config))
    if any(other != configs[0] for other in configs):
        raise ArgumentError("the ranks hold parts of different models, so nothing was saved")
    with ExitStack() as stack:

        def new_stage(wanted: bool) -> str:
            return stack.enter_context(_staging(target)).name if wanted else ""

        seen: dict[int, Path] = {}
        for turn in range(len(group)):
            name = together(partial(new_stage, turn == me and not seen))[turn]
            if name and (target / name).is_dir():
                seen[turn] = target / name
        stage = seen[min(seen)]
        places = together(lambda: (rank, stage.name))
        writes = places.index(places[me]) == me  # several processes may bring the same rank
        together(lambda: _write(stage, rank, mlps, config) if writes else None)
        publish = _replace if len(dict(places)) == len(group) else _add
        together(lambda: publish(stage, config) if me in seen else None)


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    with _explained(target), safe_folder.staging(target, _check_is_ours) as stage:
        yield stage


def _explained(target: Path) -> AbstractContextManager[None]:
    return safe_folder.explained(CheckpointError, f"save the checkpoint in {target}")


def _check_is_ours(target: Path) -> None:
    with naming(target):
        if (files := Files(target)).find(CONFIG):
            if not is_ours(files.config()):
                raise CheckpointError("this folder holds another model; choose an empty one")
        elif others := sorted(x for x in _rank_files(target) if not _holds_only_mlps(target / x)):
            raise CheckpointError(f"saving would remove {others[0]}; choose an empty folder")


def _holds_only_mlps(path: Path) -> bool:
    """So do the files that a killed save of an earlier version has left without a config."""
    try:
        names = read_header(path)
    except CheckpointError:
        return False
    return bool(names) and all(re.match(r"transformer\.layers\.\d+\.mlp\.", x) for x in names)


def _write(stage: Path, rank: int, mlps: list[MLP], config: Config) -> None:
    with _explained(stage.parent):
        write_rank(stage, rank, mlps, config)


def _replace(stage: Path, config: Config) -> None:
    """Make the ranks in `stage` the folder's only ones.

    Empty files take the others' places, so that no older rank is read with these if the save is
    killed before it has removed them.
    """
    with _explained(stage.parent):
        written = _rank_files(stage)

        def blank_out_the_others(target: Path) -> None:
            _check_is_ours(target)
            for name in _rank_files(target) - written:
                (stage / name).touch()

        def is_stale(name: str) -> bool:
            return _is_rank_file(name) and name not in written

        safe_folder.publish(stage, encoded(config), is_stale, blank_out_the_others)


def _add(stage: Path, config: Config) -> None:
    """Add the ranks in `stage` to those of the same checkpoint that were saved before."""

    def check(target: Path) -> None:
        _check_is_ours(target)
        files, older = Files(target), _rank_files(target)
        same = _content(files.config()) == _content(config) if files.find(CONFIG) else not older
        if not same or older & _rank_files(stage):
            raise ArgumentError(
                f"{target} holds a checkpoint, whose other ranks would be mixed with this one; "
                "choose an empty folder, or save the whole MLPs with tp_size"
            )

    with _explained(stage.parent):
        safe_folder.publish(stage, encoded(config), lambda name: False, check)


def _rank_files(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if _is_rank_file(path.name)}


def _content(config: Config) -> Config:
    """What a config says of the model, whichever version wrote it and however it is laid out."""
    return parse_json(CONFIG, encoded(config | {"producer": None}))
