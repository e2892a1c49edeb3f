"""Ids of responses and their items. Each names the worker that can recall it."""

import re
from typing import NamedTuple
from uuid import UUID

_RESPONSE = re.compile(r"resp_([0-9a-f]{40})")
_ITEM = re.compile(r"[a-z]{2,3}_([0-9a-f]{40})([0-9]{1,6})")


class Address(NamedTuple):
    """Of one output item or, without `item`, of the whole conversation up to a response."""

    stem: str
    item: int | None = None

    @property
    def request_id(self) -> str:
        return str(UUID(self.stem[:32]))

    @property
    def worker(self) -> str:
        return self.stem[32:]


def stem_of(request_id: str, worker: str) -> str:
    """`worker` is eight hex digits."""
    return request_id.replace("-", "") + worker


def response_address(response_id: str) -> Address | None:
    found = _RESPONSE.fullmatch(response_id)
    return Address(found[1]) if found else None


def item_address(item_id: str) -> Address | None:
    found = _ITEM.fullmatch(item_id)
    return Address(found[1], int(found[2])) if found else None
