"""`save_checkpoint`: a whole model, or MLPs, as a TensorRT-LLM checkpoint, at any TP size."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from glulam import logger, safe_folder
from glulam.checkpoint.config import MOST_RANKS, Config, as_size, parse_json, section
from glulam.checkpoint.files import CONFIG, Files, Location, naming, reading
from glulam.checkpoint.load import open_checkpoint
from glulam.checkpoint.model_config import model_config
from glulam.checkpoint.quantized import patterns_in
from glulam.checkpoint.ranks import TOKENIZER, is_our_model, is_ours
from glulam.checkpoint.tensorrt_llm import EXPERTS, TensorRTLLMCheckpoint
from glulam.checkpoint.tensorrt_llm_model import read_decoder, refuse_other_classes
from glulam.checkpoint.tensors import read_header
from glulam.checkpoint.writing import Part, config_of, encoded, write_rank
from glulam.distributed import job, mpi
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.moe import Block
from glulam.mapping import Mapping
from glulam.models.pretrained import PretrainedModel
from glulam.runtime.storage.language import TOKENIZER_FILES
from glulam.transforms.copying import copied, layers_with
from glulam.transforms.shard import shard

_is_rank_file = safe_folder.ranks_from(0, "safetensors")


def save_checkpoint(
    model: torch.nn.Module | Sequence[Block] | Location,
    folder: Location,
    tp_size: int | None = None,
    *,
    moe_ep_size: int | None = None,
) -> None:
    """Write `model` to `folder`, as config.json and one rank<N>.safetensors a rank.

    A `PretrainedModel` is written whole, with its tokenizer's files, and so is a checkpoint that
    was saved from one. Of any other module, list of MLPs, or checkpoint that `load_mlp` reads, only
    the MLPs and the blocks of experts are written. What is whole is divided among `tp_size` ranks,
    with `moe_ep_size` as in `Mapping`. Given one rank's part, it writes that rank's file, so every
    rank must call it. The folder changes in one step, so a save that fails or is killed leaves
    what was there.
    """
    target = Path(folder).expanduser()
    with _explained(target):
        if target.exists() and not target.is_dir():
            raise ArgumentError(f"{target} is a file; choose a folder")
    size = 1 if tp_size is None else as_size("tp_size", tp_size, MOST_RANKS, ArgumentError)
    if isinstance(model, str | os.PathLike):
        _convert(model, target, _ranks(size, moe_ep_size))
        return
    part = model if isinstance(model, PretrainedModel) else _mlps_of(model)
    shards, by_expert = _division(part)
    ranks = _ranks(size, moe_ep_size) if shards == 1 else _ranks(shards, by_expert)
    config = _config(part, ranks[0])
    if shards == 1:
        with _staging(target) as stage:
            for rank in ranks:
                _write(stage, rank.rank, _divided(part, rank) if size > 1 else part, config)
            _replace(stage, config, part)
    elif tp_size not in (None, shards) or moe_ep_size not in (None, by_expert):
        asked = f"tp_size={tp_size}" if moe_ep_size in (None, by_expert) else f"{moe_ep_size=}"
        subject = "these MLPs are" if isinstance(part, list) else "this model is"
        raise ArgumentError(
            f"{subject} one of {shards} shards, not of {asked}; "
            "save them as they are, then pass that folder as the model"
        )
    else:
        _save_own_part(target, part, config)


def _ranks(size: int, moe_ep_size: int | None) -> list[Mapping]:
    by_expert = -1 if moe_ep_size is None else moe_ep_size
    return [Mapping(size, rank, tp_size=size, moe_ep_size=by_expert) for rank in range(size)]


def _division(part: Part) -> tuple[int, int]:
    """Its `tp_size` and its `moe_ep_size`."""
    if isinstance(part, PretrainedModel):
        return part.config.mapping.tp_size, part.config.mapping.moe_ep_size
    return part[0].tp_size, max(getattr(block, "moe_ep_size", 1) for block in part)


def _config(part: Part, first: Mapping) -> Config:
    if isinstance(part, PretrainedModel):
        return model_config(part, first)
    config = config_of(part)
    config["mapping"] |= {"world_size": first.tp_size, "tp_size": first.tp_size}
    if EXPERTS in config:
        config["mapping"]["moe_ep_size"] = first.moe_ep_size
    return config


def _divided(whole: Part, rank: Mapping) -> Part:
    if isinstance(whole, PretrainedModel):
        return shard(whole, rank)
    return [_part(mlp, rank) for mlp in whole]


def _part(mlp: Block, rank: Mapping) -> Block:
    """A rank's part. Unlike `shard`, this does not probe the hooks, which may not know the copy."""
    with copied(mlp) as part:
        part.divide_(rank)
    return part


def _convert(model: Location, target: Path, ranks: list[Mapping]) -> None:
    if Path(model).expanduser().resolve() == target.resolve():
        raise ArgumentError(f"{target} cannot be written while it is read; choose another folder")
    with reading(model) as files:
        _parts(files)  # so that a refusal leaves no empty folder
    with _staging(target) as stage:
        with reading(model) as files:
            read, loses_tensors = _parts(files)
            for rank in ranks:
                part = read(rank)
                _write(stage, rank.rank, part, config := _config(part, ranks[0]))
        _replace(stage, config, part)
    if loses_tensors:
        logger.warning("%s has the MLPs of %s, and none of its other tensors", target, model)


def _parts(files: Files) -> tuple[Callable[[Mapping], Part], bool]:
    """What reads a rank's part, and whether that is less than a TensorRT-LLM folder holds."""
    if is_our_model(config := files.config()):
        refuse_other_classes(config)
        return partial(read_decoder, files, None), False
    source = open_checkpoint(files)

    def read(rank: Mapping) -> Part:
        return [source.read(layer, None, rank) for layer in range(source.layers)]

    return read, isinstance(source, TensorRTLLMCheckpoint) and not source.is_ours


def _mlps_of(model: Any) -> list[Block]:
    """The MLPs and the blocks of experts in a module or a list, one for each layer.

    A block that is twice in a list counts twice. One that has a second name counts once.
    """
    mlps: list[Any] = []
    for item in model if isinstance(model, list | tuple) else [model]:
        linears = layers_with("quantize_", item, "save")
        found, homes = list[Any](), dict[Any, str]()
        for path, module in item.named_modules(remove_duplicate=False):
            if hasattr(module, "check_savable"):
                module.check_savable()
            home = re.sub(r"\b\d+\b", "", path)
            is_shared = any(module is getattr(block, "shared_expert", None) for block in found)
            is_block = hasattr(module, "as_config") and not is_shared
            if is_block and homes.setdefault(module, home) == home:
                found.append(module)
        inside = {linear for mlp in found for linear in mlp.named_linears().values()}
        for path, linear in linears.items():
            if linear not in inside:
                raise ArgumentError(f"{path or 'a linear'} is not in an MLP, so it has no place")
        mlps += found
    if not mlps:
        raise ArgumentError("the list has no glulam layer to save")
    return mlps


def _save_own_part(target: Path, part: Part, config: Config) -> None:
    mappings: list[Mapping | None]
    if isinstance(part, PretrainedModel):
        group, mappings = tuple(part.config.mapping.tp_group), [part.config.mapping]
    else:
        group, mappings = tuple(part[0].tp_group or ()), [mlp.proj.mapping for mlp in part]
    live = job.launched() and mpi.mpi_rank() in group and max(group) < mpi.mpi_world_size()
    if not (any(mappings) or live):
        raise ArgumentError("cannot tell which rank these shards are for; make them with shard()")
    ranks = {x.tp_rank for x in mappings if x} or {group.index(mpi.mpi_rank())}
    if len(ranks) > 1:
        raise ArgumentError(
            f"these MLPs are parts for the ranks {sorted(ranks)}; save each rank's in its own call"
        )
    if live:
        _save_together(target, ranks.pop(), part, config, group)
        return
    with _staging(target) as stage:
        _write(stage, ranks.pop(), part, config)
        _add(stage, config, part)


def _save_together(
    target: Path, rank: int, part: Part, config: Config, group: tuple[int, ...]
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
        together(lambda: _write(stage, rank, part, config) if writes else None)
        publish = _replace if len(dict(places)) == len(group) else _add
        together(lambda: publish(stage, config, part) if me in seen else None)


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
    """Whether a rank file with no config may be ours: an older glulam's killed save left such."""
    try:
        names = read_header(path)
    except CheckpointError:
        return False
    return bool(names) and all(re.match(r"transformer\.layers\.\d+\.mlp\.", x) for x in names)


def _write(stage: Path, rank: int, part: Part, config: Config) -> None:
    with _explained(stage.parent):
        write_rank(stage, rank, part, config)


def _replace(stage: Path, config: Config, part: Part | None = None) -> None:
    """Make the ranks in `stage`, and the tokenizer of `part`, the folder's only ones.

    Empty files take the others' places, so that no older one is read with these if the save is
    killed before it has removed them.
    """
    with _explained(stage.parent):
        written, stale = _rank_files(stage) | _write_tokenizer(stage, part), set[str]()

        def blank_out_the_others(target: Path) -> None:
            _check_is_ours(target)
            stale.update((_rank_files(target) | _saved_tokenizer(target)) - written)
            for name in stale:
                (stage / name).touch()

        safe_folder.publish(stage, encoded(config), stale.__contains__, blank_out_the_others)


def _write_tokenizer(stage: Path, part: Part | None) -> set[str]:
    files = part.tokenizer_files if isinstance(part, PretrainedModel) else {}
    for name, data in files.items():
        safe_folder.write_file(stage / name, [data])
    return set(files)


def _saved_tokenizer(folder: Path) -> set[str]:
    """The files that the last save put there, or left empty. Any other is the user's own."""
    if not (files := Files(folder)).find(CONFIG):
        return set()
    listed = patterns_in(section(files.config(), "producer"), TOKENIZER)
    found = {name: path for name in TOKENIZER_FILES if (path := files.find(name))}
    return {name for name, path in found.items() if name in listed or not path.stat().st_size}


def _add(stage: Path, config: Config, part: Part | None = None) -> None:
    """Add the ranks in `stage` to those of the same checkpoint that were saved before."""

    def check(target: Path) -> None:
        _check_is_ours(target)
        files, older = Files(target), _rank_files(target)
        same = _content(files.config()) == _content(config) if files.find(CONFIG) else not older
        if not same or older & _rank_files(stage):
            raise ArgumentError(
                f"{target} holds a checkpoint, whose other ranks would be mixed with this one; "
                "choose an empty folder, or save the whole model with tp_size"
            )

    with _explained(stage.parent):
        _write_tokenizer(stage, part)
        safe_folder.publish(stage, encoded(config), lambda name: False, check)


def _rank_files(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if _is_rank_file(path.name)}


def _content(config: Config) -> Config:
    """What a config says of the model, whichever version wrote it and however it is laid out."""
    return parse_json(CONFIG, encoded(config | {"producer": None}))
