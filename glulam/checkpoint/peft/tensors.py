"""The tensors of a PEFT adapter, as edits of our layers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from glulam.checkpoint.assemble import listed, own_tensors
from glulam.checkpoint.huggingface_experts import CORRECTION
from glulam.checkpoint.peft.config import AdapterConfig
from glulam.checkpoint.peft.names import Target
from glulam.errors import CheckpointError
from glulam.layers.adapting import Edit

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<path>.+?)"
    r"(?P<wrappers>(?:\.(?:base_layer|original_module|modules_to_save|token_adapter))*)"
    r"\.(?P<leaf>lora_\w+(?:\.weight|\.bias)?|\w+)"
)
_ORIGINAL = re.compile(r"base_layer|original_module")
_TOKENS, _NORMS = "trainable_tokens_delta", "lora_magnitude_vector"


@dataclass
class Saved:
    """What an adapter holds of the module at `path`. Each tensor is taken out as it is used.

    `original` tensors are the module's own, which a tied one shares. `copied` ones replace those
    for this module alone. `lora` has the tensors of each wrapper, by the number around that one.
    """

    path: str
    original: dict[str, torch.Tensor] = field(default_factory=dict)
    copied: dict[str, torch.Tensor] = field(default_factory=dict)
    tokens: torch.Tensor | None = None
    lora: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)


def by_module(tensors: dict[str, torch.Tensor]) -> dict[str, Saved]:
    modules: dict[str, Saved] = {}
    for name, data in tensors.items():
        if not (match := _KEY.fullmatch(name)):
            raise unmatched([name])
        path, wrappers, leaf = match.groups()
        if leaf == CORRECTION:  # which the router holds, or else its block
            path = f"{path.removesuffix('.gate')}.gate"
        saved = modules.setdefault(path, Saved(path))
        if leaf == _TOKENS:
            saved.tokens = data
            continue
        if leaf.startswith("lora_"):
            kept = saved.lora.setdefault(wrappers.count("base_layer"), {})
            leaf = leaf.removesuffix(".weight")
        else:
            kept = saved.original if _ORIGINAL.search(wrappers) else saved.copied
        if not kept.setdefault(leaf, data).equal(data):
            raise CheckpointError(f"it holds {name} under two names, with different values")
    return modules


def unmatched(names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"it has tensors that match nothing in the model, or that glulam does not implement: "
        f"{listed(names)}"
    )


def replacements(path: str, tensors: dict[str, torch.Tensor], target: Target) -> Iterator[Edit]:
    for leaf, data in tensors.items():
        source, name = f"{path}.{leaf}", "correction_bias" if leaf == CORRECTION else leaf
        held, shape = own_tensors(target.layer).get(name), target.shape
        is_scale = shape and name not in ("weight", "bias", "correction_bias")
        if held is None or not held.dim() or is_scale:
            raise unmatched([source])
        wanted = tuple(held.shape) if shape is None else shape if name == "weight" else shape[:1]
        turned = target.transposed and len(wanted) == 2
        _check_shape(source, data, wanted[::-1] if turned else wanted)
        yield _at(target, Edit(source, name, data.T if turned else data))


def trained_tokens(saved: Saved, target: Target, config: AdapterConfig) -> Iterator[Edit]:
    """Despite their name, the deltas take the place of their rows."""
    if saved.tokens is None:
        return
    source, rows = f"{saved.path}.{_TOKENS}", config.token_indices(saved.path)
    if not target.shape or target.transposed:
        raise unmatched([source])
    _check_shape(source, saved.tokens, (len(rows), target.shape[1]))
    if max(rows, default=0) >= target.shape[0]:
        raise CheckpointError(
            f"trainable_token_indices has {max(rows)}, and {saved.path} has {target.shape[0]} rows"
        )
    for row, data in zip(rows, saved.tokens, strict=True):
        yield _at(target, Edit(source, "weight", data[None], first=row))


def low_rank(saved: Saved, target: Target, config: AdapterConfig) -> Iterator[Edit]:
    """The factors of a linear, a router or an embedding."""
    path = saved.path
    for depth, given in saved.lora.items():
        tensors, is_embedding = dict(given), hasattr(target.layer, "num_embeddings")
        if depth or not target.shape:
            raise unmatched([f"{path}{'.base_layer' * depth}.{leaf}" for leaf in tensors])
        key = f"{path}.weight" if config.targets_parameter(f"{path}.weight") else path
        follows = config.ties_weights and path.endswith("lm_head")
        if key == path and config.targets_module(path) is False and not follows:
            raise CheckpointError(f"it has factors for {path}, which its config does not target")
        if is_embedding and config.use_dora:
            raise CheckpointError(f"use_dora is not implemented for an embedding, as {path} is")
        (rows, columns), rank, scaling = target.shape, config.rank(key), config.scaling(key)
        if is_embedding:
            b = _take(path, tensors, "lora_embedding_A", rank, rows).T
            a = _take(path, tensors, "lora_embedding_B", columns, rank).T
        else:
            a = _take(path, tensors, "lora_A", rank, columns)
            b = _take(path, tensors, "lora_B", rows, rank)
        norms = _take(path, tensors, _NORMS, rows) if config.use_dora else None
        yield _at(target, Edit(path, "weight", scaling * b, True, a, norms))
        if config.lora_bias and not is_embedding:
            bias = _take(path, tensors, "lora_B.bias", rows)
            yield _at(target, Edit(path, "bias", scaling * bias, True))
        if tensors:
            raise unmatched([f"{path}.{leaf}" for leaf in tensors])


def of_all_experts(
    saved: Saved, stacks: dict[str, Target], config: AdapterConfig
) -> Iterator[tuple[Target, Edit]]:
    """PEFT wraps the module once for each parameter that is targeted, so the last is outermost."""
    paths = [path for path in reversed(stacks) if config.targets_parameter(path)]
    if others := [*saved.original, *saved.copied, *[_TOKENS] * (saved.tokens is not None)]:
        raise unmatched([f"{saved.path}.{leaf}" for leaf in others])
    if sorted(saved.lora) != list(range(len(paths))):
        raise CheckpointError(
            f"it has factors for {len(saved.lora)} of the parameters of {saved.path}, and "
            f"target_parameters names {len(paths)} of their two weights"
        )
    for depth, path in enumerate(paths):
        tensors, target = dict(saved.lora[depth]), stacks[path]
        assert target.shape
        count, rank, (rows, columns) = target.experts, config.rank(path), target.shape
        turned = _is_turned(tensors, target, config)
        a = _take(path, tensors, "lora_A", count * rank, rows if turned else columns)
        b = _take(path, tensors, "lora_B", columns if turned else rows, rank * count)
        a, b = a.unflatten(0, (count, rank)), b.unflatten(1, (rank, count)).permute(2, 0, 1)
        a, b = (b.mT, a.mT) if turned else (a, b)
        b = config.scaling(path) * b
        yield from (
            (target, Edit(path, "weight", b[i], True, a[i], expert=i)) for i in range(count)
        )
        if tensors:
            raise unmatched([f"{path}.{leaf}" for leaf in tensors])


def _is_turned(tensors: dict[str, torch.Tensor], target: Target, config: AdapterConfig) -> bool:
    """Whether A spans the outputs. Before 0.19, PEFT took all experts' weights for [in, out].

    0.19.0 took each layout for the other. The version decides only where the shapes cannot.
    """
    assert target.shape
    (rows, columns), version = target.shape, config.version
    if rows != columns:
        return "lora_A" in tensors and tensors["lora_A"].shape[-1:] == (rows,)
    return version == (0, 19, 0) or (version < (0, 19) and not target.transposed)


def _at(target: Target, edit: Edit) -> Edit:
    return replace(edit, first=target.first + edit.first, expert=target.expert)


def _take(path: str, tensors: dict[str, torch.Tensor], leaf: str, *shape: int) -> torch.Tensor:
    if leaf not in tensors:
        raise CheckpointError(f"the tensor {path}.{leaf} is missing")
    _check_shape(f"{path}.{leaf}", tensors[leaf], shape)
    return tensors.pop(leaf).float()


def _check_shape(name: str, data: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tuple(data.shape) != shape:
        raise CheckpointError(
            f"{name} has the shape {list(data.shape)}, but the model and the adapter's config ask "
            f"for {list(shape)}; was it trained on this model?"
        )
