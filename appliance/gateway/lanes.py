"""Engines' sockets that the event loop does not watch, and that are read together on a beat."""

import logging
import os
import select
import time
from typing import Protocol, cast

from appliance.gateway.patterns import compiled

log = logging.getLogger(__name__)

MOST_READ = 64 * 1024
# Edge-triggered, since the kernel would otherwise look at each socket again on the next beat.
_WATCHED = select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET


class Writer(Protocol):
    def write(self) -> None: ...
    def send_rest(self, rest: bytes) -> None: ...


class Reader(Protocol):
    @property
    def pattern(self) -> "compiled.Pattern | None":
        """Reads that fit it are carried without a call. Such a reader is a `Writer` too."""

    def on_read(self, data: bytes, now: float) -> Writer | None:
        """Gives what is to be called for its client to get the result. Empty: the socket ended."""

    def leave_lane(self) -> None:
        """More may wait in the socket than one read took, and the lane will not hear of it."""


class Lane:
    """A silent socket costs nothing here."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        # Both by descriptor. A dict would touch its key as well.
        self._readers: list[Reader | None] = []
        self._patterns: list[compiled.Pattern | None] = []
        self._count = 0

    def add(self, descriptor: int, reader: Reader) -> None:
        self._epoll.register(descriptor, _WATCHED)
        more = [None] * (descriptor + 1 - len(self._readers))
        self._readers += more
        self._patterns += more
        self._count += 1
        self.hand_to(descriptor, reader)

    def hand_to(self, descriptor: int, reader: Reader) -> None:
        self._readers[descriptor], self._patterns[descriptor] = reader, reader.pattern

    def remove(self, descriptor: int) -> None:
        self._readers[descriptor] = self._patterns[descriptor] = None
        self._count -= 1
        self._epoll.unregister(descriptor)

    def read(self) -> None:
        if not self._count:
            return
        now = time.monotonic()
        if compiled:
            ready, unsent = compiled.beat(self._epoll.fileno(), self._count, self._patterns, now)
            for descriptor, rest in unsent:
                cast(Writer, self._readers[descriptor]).send_rest(rest)
        else:
            ready = [(*event, b"") for event in self._epoll.poll(0, self._count)]
        if ready:
            self._carry(ready, now)

    def _carry(self, ready: list[tuple[int, int, bytes]], now: float) -> None:
        """All reads, then all wording, then all writes: each keeps its code in the CPU's cache,
        and a proxy in front of us is woken once."""
        readers, reads, writers, unfinished = self._readers, [], [], []
        for descriptor, events, begun in ready:
            if begun and len(begun) < compiled.MOST_BYTES:
                reads.append((readers[descriptor], begun))
                continue
            try:
                data = os.read(descriptor, MOST_READ)
            except BlockingIOError:
                data = b""
                if not begun:
                    continue
            except OSError:
                data = b""
            reads.append((readers[descriptor], begun + data))
            # An end that came after `begun` is an event of its own, on the next beat.
            if events != select.EPOLLIN or len(data) == MOST_READ:
                unfinished.append(descriptor)
        for reader, data in reads:
            assert reader is not None
            try:
                if writer := reader.on_read(data, now):
                    writers.append(writer)
            except Exception:
                # What was read for the others must not be lost with it.
                log.exception("A stream could not be relayed.")
                reader.on_read(b"", now)
        for writer in writers:
            writer.write()
        for descriptor in unfinished:
            if reader := readers[descriptor]:
                reader.leave_lane()
