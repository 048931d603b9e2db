"""Refusing a cache that cannot fit, before anything is allocated for it."""

from __future__ import annotations

import os

import torch

from glulam.errors import EngineError


def check_room(device: torch.device, cache: int) -> None:
    """`cache` is bytes that are yet to be allocated. A host counts all its memory as free."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + spare
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if cache > free:
        raise EngineError(
            f"the cache needs {cache / 2**30:,.1f} GiB, and {device} has "
            f"{free / 2**30:,.1f} GiB; lower max_batch_size or max_seq_len, or use more ranks"
        )
