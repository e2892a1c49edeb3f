"""The status line and headers of an answer."""

import time
from collections.abc import Sequence
from email.utils import formatdate
from functools import lru_cache
from http.client import responses

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


def head(status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Raises on a line break in a header, with which its value could pose as another."""
    lines = b"\r\n".join(map(b": ".join, headers))
    if not lines.count(b"\n") == lines.count(b"\r") == len(headers) - 1:
        raise ValueError("A header holds a line break.")
    return b"%b%b\r\n\r\n" % (_opening(status, int(time.time())), lines)


@lru_cache(16)
def _opening(status: int, second: int) -> bytes:
    reason, date = responses.get(status, ""), formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {reason}\r\ndate: {date}\r\n".encode()
