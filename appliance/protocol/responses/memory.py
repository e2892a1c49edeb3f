"""What one worker remembers of its responses. It is handed its clock.

A conversation is a chain of links, each named by a digest of all before it. So turns share their
common beginning, whether a client names it or sends it again, and memory grows with what is new.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from appliance.protocol.responses.ids import Address

# Python's own cost of a link and of an entry, rounded up.
_LINK_BYTES = 256
_ENTRY_BYTES = 512

# A step of a conversation, encoded, after the digest that names it.
Chained = list[tuple[bytes, bytes]]


def chained(after: bytes, steps: Iterable[bytes]) -> Chained:
    """A conversation starts after its scope, so that two scopes share nothing."""
    return [(after := hashlib.sha256(after + step).digest(), step) for step in steps]


@dataclass(slots=True)
class _Link:
    digest: bytes
    step: bytes
    before: "_Link | None"
    users: int = 0


@dataclass(slots=True)
class _Entry:
    scope: bytes
    last: _Link | None
    used_at: float
    # None until its answer has ended.
    outputs: int | None = None


@dataclass(slots=True)
class _Shelf:
    """One tenant's, with the least recently used entry first."""

    entries: OrderedDict[str, _Entry] = field(default_factory=OrderedDict)
    links: dict[bytes, _Link] = field(default_factory=dict)
    size: int = 0


class Memory:
    def __init__(self, most_bytes: int, most_bytes_a_tenant: int, seconds: float) -> None:
        self._most_bytes = most_bytes
        self._most_bytes_a_tenant = min(most_bytes, most_bytes_a_tenant)
        self._seconds = seconds
        self._shelves: dict[int, _Shelf] = {}
        self.size = 0

    def begin(self, now: float, tenant: int, scope: bytes, stem: str, asked: Chained) -> bool:
        """Holds a response's input, within the bounds, while it is answered."""
        if _alone(step for _, step in asked) > self._most_bytes_a_tenant:
            return False
        shelf = self._shelves.setdefault(tenant, _Shelf())
        entry = shelf.entries[stem] = _Entry(scope, None, now)
        self._resize(shelf, _ENTRY_BYTES)
        return self._extend(tenant, stem, entry, asked)

    def finish(self, now: float, tenant: int, stem: str, outputs: list[bytes]) -> bool:
        """False if the response is not remembered after all."""
        if (entry := self._use(now, tenant, stem)) is None:
            return False
        entry.outputs = len(outputs)
        after = entry.last.digest if entry.last else entry.scope
        return self._extend(tenant, stem, entry, chained(after, outputs))

    def recall(self, now: float, tenant: int, scope: bytes, address: Address) -> list[bytes] | None:
        shelf = self._shelves.get(tenant)
        entry = shelf.entries.get(address.stem) if shelf else None
        if entry is None or entry.outputs is None or entry.scope != scope:
            return None
        if self._expired(now, entry) or (address.item or 0) >= entry.outputs:
            return None
        self._use(now, tenant, address.stem)
        wanted = None if address.item is None else entry.outputs - address.item
        steps: list[bytes] = []
        link = entry.last
        while link is not None and len(steps) != wanted:
            steps.append(link.step)
            link = link.before
        return steps[::-1] if wanted is None else steps[-1:]

    def forget(self, tenant: int, stem: str) -> None:
        shelf = self._shelves.get(tenant)
        if shelf is None or (entry := shelf.entries.pop(stem, None)) is None:
            return
        freed, link = _ENTRY_BYTES, entry.last
        while link is not None:
            link.users -= 1
            if link.users:
                break
            del shelf.links[link.digest]
            freed += _LINK_BYTES + len(link.step)
            link = link.before
        self._resize(shelf, -freed)
        if not shelf.entries:
            del self._shelves[tenant]

    def sweep(self, now: float, may_keep: Callable[[int], bool]) -> None:
        """Frees what has expired, and all of a tenant that may keep nothing."""
        for tenant, shelf in [*self._shelves.items()]:
            keeps = may_keep(tenant)
            while shelf.entries:
                stem, entry = next(iter(shelf.entries.items()))
                if keeps and not self._expired(now, entry):
                    break
                self.forget(tenant, stem)

    def _expired(self, now: float, entry: _Entry) -> bool:
        return now - entry.used_at >= self._seconds

    def _use(self, now: float, tenant: int, stem: str) -> _Entry | None:
        shelf = self._shelves.get(tenant)
        if shelf is None or (entry := shelf.entries.get(stem)) is None:
            return None
        entry.used_at = now
        shelf.entries.move_to_end(stem)
        return entry

    def _extend(self, tenant: int, stem: str, entry: _Entry, steps: Chained) -> bool:
        """A link's users are the entries that end at it, and the links that follow it."""
        shelf = self._shelves[tenant]
        for digest, step in steps:
            if (link := shelf.links.get(digest)) is None:
                link = shelf.links[digest] = _Link(digest, step, entry.last)
                self._resize(shelf, _LINK_BYTES + len(step))
            elif entry.last is not None:
                entry.last.users -= 1
            link.users += 1
            entry.last = link
        while shelf.size > self._most_bytes_a_tenant:
            self._forget_oldest(tenant)
        while self.size > self._most_bytes:
            # The largest gives way, so that a busy tenant cannot push out a modest one.
            self._forget_oldest(max(self._shelves, key=lambda other: self._shelves[other].size))
        return stem in shelf.entries

    def _forget_oldest(self, tenant: int) -> None:
        self.forget(tenant, next(iter(self._shelves[tenant].entries)))

    def _resize(self, shelf: _Shelf, change: int) -> None:
        shelf.size += change
        self.size += change


def _alone(steps: Iterable[bytes]) -> int:
    return _ENTRY_BYTES + sum(_LINK_BYTES + len(step) for step in steps)
