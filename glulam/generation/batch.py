"""Running any number of requests through an engine's slots."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from glulam.generation.request import Request
from glulam.generation.slots import Slots, Tokens

_STEPS_AHEAD = {"cuda": 1}


class Batch:
    """A slot that is free goes to the next request at once.

    On a GPU the host queues a step before it reads the one before, so the GPU never waits for it. A
    request that has ended meanwhile gets one token too many, which is dropped.

    With LongRoPE, a sequence that grows past `reread_after` tokens needs other rotary angles. It
    gives up its slot there, and goes to the front of the queue to be read again as a prompt.
    """

    def __init__(self, slots: Slots, requests: Sequence[Request]) -> None:
        self._slots, self._requests = slots, requests
        self._ahead = _STEPS_AHEAD.get(slots.device.type, 0)
        self._reread_after = slots.engine.language.reread_after
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}
        self._left: dict[int, int] = {}  # by slot, the tokens to queue before it is freed
        self._unread: deque[tuple[Tokens, dict[int, Request]]] = deque()

    def __iter__(self) -> Iterator[Request]:
        """Each request whenever it has advanced. Others may use the engine in between."""
        while True:
            with self._slots.engine.taken_by(self) as intact:
                if not intact:
                    self._start_over()
                if not (self._waiting or self._running or self._unread):
                    return
                advanced = self._advance()
            yield from advanced

    def _start_over(self) -> None:
        self._slots.clear()
        self._waiting = deque(request for request in self._requests if not request.finish_reason)
        self._running, self._left, self._unread = {}, {}, deque()

    def _advance(self) -> list[Request]:
        """Start one waiting request, or else step all that run. Give those that got a token."""
        ahead, count = 0, self._slots.engine.max_batch_size
        if self._waiting and len(self._running) < count:
            slot = next(slot for slot in range(count) if slot not in self._running)
            request = self._running[slot] = self._waiting.popleft()
            end = request.longest
            if request.length <= self._reread_after:
                end = min(end, self._reread_after + 1)
            self._left[slot] = end - request.length
            self._queued(self._slots.start(slot, request), {slot: request})
        elif self._running:
            ahead = self._ahead
            self._queued(self._slots.step(), dict(self._running))
        advanced = []
        while len(self._unread) > ahead:
            advanced += self._read(*self._unread.popleft())
        return advanced

    def _queued(self, tokens: Tokens, requests: dict[int, Request]) -> None:
        self._unread.append((tokens, requests))
        for slot in requests:
            self._left[slot] -= 1
            if not self._left[slot]:
                self._free(slot)

    def _read(self, tokens: Tokens, requests: dict[int, Request]) -> list[Request]:
        chosen = tokens()
        requests = {slot: x for slot, x in requests.items() if not x.finish_reason}
        for slot, request in requests.items():
            request.add(chosen[slot])
            if request.finish_reason and self._running.get(slot) is request:
                self._free(slot)
            elif not request.finish_reason and request.length == self._reread_after + 1:
                self._waiting.appendleft(request)
        return list(requests.values())

    def _free(self, slot: int) -> None:
        del self._running[slot]
        self._slots.stop(slot)
