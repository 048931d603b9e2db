"""How the watchdog sees a collective that is stuck on the GPU.

The host only queues such work, and may do so by replaying a CUDA graph of the user's. So the
stream itself writes to pinned memory before and after. The watchdog just reads that memory, as a
CUDA call from its thread would break a capture in another.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from glulam import logger

_BUSY_AND_FRESH = 0x0101
"""One byte stays set during the work. The watchdog clears the other, to notice new work."""


@functools.cache
def _write_value() -> Any:
    function = ctypes.CDLL("libcuda.so.1").cuStreamWriteValue32_v2
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint)
    return function


class Beacon:
    """Shows whether the device's streams are inside a `lit` block."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.zeros(4, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._bytes, self._address = self._memory.numpy(), self._memory.data_ptr()
        if status := self._write(0):
            logger.warning("a stall on %s will not time out: CUDA gave error %d", device, status)

    def _write(self, value: int) -> int:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        return int(_write_value()(stream, self._address, value, 0))

    @contextmanager
    def lit(self) -> Iterator[None]:
        """Mark the work that the block queues on the current stream. It can be captured."""
        self._write(_BUSY_AND_FRESH)
        try:
            yield
        finally:
            self._write(0)

    def stuck(self) -> bool:
        """Whether a stream has been in one and the same block since the last call."""
        busy, fresh = self._bytes[:2]
        self._bytes[1] = 0
        return bool(busy and not fresh)
