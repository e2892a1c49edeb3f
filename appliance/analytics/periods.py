"""Times as analysts type them, always in UTC."""

import re
from datetime import UTC, date, datetime, timedelta

from appliance.errors import Invalid

_SPAN = re.compile(r"([0-9]{1,5})([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

Moment = str | date | datetime | timedelta


def is_span(moment: Moment | None) -> bool:
    if isinstance(moment, str):
        return _SPAN.fullmatch(moment.strip()) is not None
    return isinstance(moment, timedelta)


def to_utc(moment: Moment) -> datetime:
    """Without a zone, as in the views. A span, such as `7d`, is that long ago."""
    try:
        if isinstance(moment, str):
            span = _SPAN.fullmatch(text := moment.strip())
            moment = (
                timedelta(**{_UNITS[span[2]]: int(span[1])})
                if span
                else datetime.fromisoformat(f"{text}-01" if len(text) == len("2031-01") else text)
            )
        if isinstance(moment, timedelta):
            moment = datetime.now(UTC) - moment
        if not isinstance(moment, datetime):
            return datetime.combine(moment, datetime.min.time())
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError, TypeError):
        raise Invalid(
            f"{str(moment)[:40]!r} is not a time. Write 2031-01-31, 2031-01-31T09:00 (UTC unless "
            "it has an offset), or how long ago, such as 90m, 12h or 7d."
        ) from None
