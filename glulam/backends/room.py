"""The memory that there is, and refusing a cache that cannot fit before it is allocated."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import torch

from glulam.errors import EngineError

_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
"""Where a container finds its limit, with cgroups of version 2 and of version 1."""


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def host_memory() -> int:
    """The host's bytes, or the container's limit if that is less."""
    memory = _physical_memory()
    for path in _LIMITS:
        with suppress(OSError, ValueError):  # with no limit, the file is absent or says "max"
            memory = min(memory, int(Path(path).read_text()))
    return memory


def check_room(device: torch.device, cache: int) -> None:
    """`cache` is bytes that are yet to be allocated. A host counts all its memory as free."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + spare
    else:
        free = _physical_memory()
    if cache > free:
        raise EngineError(
            f"the cache needs {cache / 2**30:,.1f} GiB, and {device} has "
            f"{free / 2**30:,.1f} GiB; lower max_batch_size or max_seq_len, or use more ranks"
        )
