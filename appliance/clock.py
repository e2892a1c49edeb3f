"""Stored time: whole microseconds since 1970, and UTC days and months as ISO text."""

import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

Micros = int

SECOND: Micros = 1_000_000
MINUTE: Micros = 60 * SECOND
HOUR: Micros = 60 * MINUTE
DAY: Micros = 86_400 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now() -> Micros:
    return time.time_ns() // 1000


def to_datetime(at: Micros) -> datetime:
    return _EPOCH + timedelta(microseconds=at)


def from_datetime(moment: datetime) -> Micros:
    """A moment without a zone is read as UTC, never as the machine's time."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(microseconds=1)


def day_of(at: Micros) -> str:
    """`2026-12-25`. Its first seven characters are the month."""
    return _day_name(at // DAY)


@lru_cache(maxsize=8)
def _day_name(days: int) -> str:
    return (_EPOCH + timedelta(days=days)).date().isoformat()


def seconds_to_beat(period: float) -> float:
    """Loops that sleep for this long wake together. Waking is most of what an idle one costs."""
    return period - (time.monotonic() + 0.002) % period + 0.002
