"""Giving a module of another library our methods, while it stays the object that others hold."""

from __future__ import annotations

import functools
from typing import Any, Self

import torch


class Graft(torch.nn.Module):
    """A class whose methods come before those of the module that it is put `onto`."""

    @classmethod
    def onto(cls, module: torch.nn.Module) -> Self:
        grafted: Any = module
        bases: tuple[type, ...] = cls, type(module)
        grafted.__class__ = _joined(bases)
        vars(grafted).pop("forward", None)  # a patch would keep ours from running
        return grafted

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()


@functools.cache
def _joined(bases: tuple[type, ...]) -> type:
    return type(f"Accelerated{bases[1].__name__}", bases, {})


def _blank(*bases: type) -> object:
    return object.__new__(_joined(bases))
