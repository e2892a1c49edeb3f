"""What a worker notes of each request's end: a log line, and for a refusal a count for the desk."""

import asyncio
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec

from appliance.gateway import messages
from appliance.protocol.errors import Fault

# Ids that are kept for `explain`, of one tenant and cause in one report.
_MOST_SAMPLES = 10
_MOST_FIELD_NAMES = 32
# Anything else that stands where a field's name should is not stored.
_FIELD_NAME = re.compile(r"[A-Za-z_][\w.-]{0,39}", re.ASCII)
_MOST_UNWRITTEN = 100_000


class Line(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """No field holds content."""

    at: float = 0.0
    request_id: str
    endpoint: str
    status: int
    error_code: str | None = None
    tenant: str | None = None
    key_id: str | None = None
    model: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    cost_nano: int | None = None
    first_token_us: int | None = None
    duration_us: int | None = None


class Tally:
    def __init__(self, *, logs_requests: bool) -> None:
        self._logs_requests = logs_requests
        self._lines: list[Line] = []
        self._writer = ThreadPoolExecutor(1, "request-log")
        self._writing: asyncio.Future[None] | None = None
        self._refusals: Counter[tuple[int, str]] = Counter()
        self._samples: list[tuple[str, int, str]] = []
        self._unknown_fields: Counter[str] = Counter()

    def log(self, line: Line) -> None:
        if self._logs_requests and len(self._lines) < _MOST_UNWRITTEN:
            line.at = round(time.time(), 3)
            self._lines.append(line)

    def refused(self, request_id: str, tenant_id: int, fault: Fault) -> None:
        who = tenant_id, fault.code
        times = self._refusals[who] = self._refusals[who] + 1
        if times <= _MOST_SAMPLES:
            self._samples.append((request_id, tenant_id, fault.code))
        if fault.code == "unknown_field" and _FIELD_NAME.fullmatch(name := fault.param or ""):
            known = self._unknown_fields
            if name in known or len(known) < _MOST_FIELD_NAMES:
                known[name] += 1

    def take_refusals(self) -> messages.Refusals | None:
        if not self._refusals:
            return None
        counts = [(*who, times) for who, times in self._refusals.items()]
        taken = messages.Refusals(counts, self._samples, dict(self._unknown_fields))
        self._refusals, self._samples, self._unknown_fields = Counter(), [], Counter()
        return taken

    def flush_soon(self) -> None:
        """In a thread, since a full pipe to the journal must not stop the streams."""
        if self._lines and (self._writing is None or self._writing.done()):
            lines, self._lines = self._lines, []
            self._writing = asyncio.wrap_future(self._writer.submit(_write, lines))

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        self._writer.submit(_write, lines).result()


def _write(lines: list[Line]) -> None:
    text = msgspec.json.Encoder().encode_lines(lines).decode()
    try:
        # A name can hold what a terminal would obey, and JSON escapes only the first 32 such.
        sys.stderr.write(text if text.isascii() else _NOT_ASCII.sub(_escape, text))
        sys.stderr.flush()
    except OSError:
        pass  # A full disk costs log lines, and nothing more.


_NOT_ASCII = re.compile(r"[^\x00-\x7e]")


def _escape(found: re.Match[str]) -> str:
    units = found[0].encode("utf-16-be").hex()
    return "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))
