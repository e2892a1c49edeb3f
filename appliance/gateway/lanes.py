"""Engines' sockets that the event loop does not watch, and that are read together on a beat."""

import logging
import os
import select
import time
from typing import Protocol

log = logging.getLogger(__name__)

MOST_READ = 64 * 1024
# Edge-triggered, since the kernel would otherwise look at each socket again on the next beat.
_WATCHED = select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET


class Writer(Protocol):
    def write(self) -> None: ...


class Reader(Protocol):
    def on_read(self, data: bytes, now: float) -> Writer | None:
        """Gives what is to be called for its client to get the result. Empty: the socket ended."""

    def leave_lane(self) -> None:
        """More may wait in the socket than one read took, and the lane will not hear of it."""


class Lane:
    """A silent socket costs nothing here."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        # By descriptor. A dict would touch its key as well.
        self._readers: list[Reader | None] = []
        self._count = 0

    def add(self, descriptor: int, reader: Reader) -> None:
        self._epoll.register(descriptor, _WATCHED)
        self._readers += [None] * (descriptor + 1 - len(self._readers))
        self._readers[descriptor] = reader
        self._count += 1

    def hand_to(self, descriptor: int, reader: Reader) -> None:
        self._readers[descriptor] = reader

    def remove(self, descriptor: int) -> None:
        self._readers[descriptor] = None
        self._count -= 1
        self._epoll.unregister(descriptor)

    def read(self) -> None:
        """All reads, then all wording, then all writes: each keeps its code in the CPU's cache,
        and a proxy in front of us is woken once."""
        if not self._count:
            return
        readers, reads, writers, unfinished = self._readers, [], [], []
        for descriptor, events in self._epoll.poll(0, self._count):
            try:
                data = os.read(descriptor, MOST_READ)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            reads.append((readers[descriptor], data))
            if events != select.EPOLLIN or len(data) == MOST_READ:
                unfinished.append(descriptor)
        now = time.monotonic()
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
