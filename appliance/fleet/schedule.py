"""Scheduled minimums: "mon-fri 08:00-18:00 4" keeps four replicas through known peaks. All UTC."""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from appliance.clock import MINUTE, SECOND, Micros
from appliance.errors import Invalid, did_you_mean

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_EVERY_DAY = tuple(range(7))
_GROUPS = {"daily": _EVERY_DAY, "weekday": _EVERY_DAY[:5], "weekend": _EVERY_DAY[5:]}
_DAY_MINUTES = 24 * 60
_WEEK_MINUTES = 7 * _DAY_MINUTES
# 1 January 1970 was a Thursday.
_EPOCH_MINUTE_OF_WEEK = 3 * _DAY_MINUTES
_FORM = "Write days, UTC hours and replicas, such as 'mon-fri 08:00-18:00 4'."
_TIME = r"\d{1,2}(?::\d\d)?"
_ENTRY = re.compile(
    rf"(?P<days>[a-z][a-z, -]*?)? ?(?P<start>{_TIME})-(?P<end>{_TIME})(?: ?utc)?"
    r"(?: ?= ?| )(?P<replicas>\d{1,4})",
    re.ASCII,
)


class ScheduledMinimum(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # The days on which it begins. Monday is 0.
    days: tuple[Annotated[int, Meta(ge=0, le=6)], ...]
    # Minutes after midnight. An end before the start is on the next day.
    start: Annotated[int, Meta(ge=0, lt=_DAY_MINUTES)]
    end: Annotated[int, Meta(gt=0, le=_DAY_MINUTES)]
    replicas: Annotated[int, Meta(gt=0)]

    def __str__(self) -> str:
        """As `parse_scheduled_minimum` reads it."""
        return f"{self.period} {self.replicas}"

    @property
    def period(self) -> str:
        hours = "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in (self.start, self.end))
        return f"{_spell_days(self.days)} {hours}"

    def covers(self, at: Micros, lead_seconds: float = 0.0) -> bool:
        """Whether `at` is inside it, or at most `lead_seconds` before it begins."""
        lead = round(lead_seconds * SECOND)
        minutes = (self.end - self.start) % _DAY_MINUTES or _DAY_MINUTES
        for day in self.days:
            begins = (day * _DAY_MINUTES + self.start - _EPOCH_MINUTE_OF_WEEK) * MINUTE - lead
            if (at - begins) % (_WEEK_MINUTES * MINUTE) < minutes * MINUTE + lead:
                return True
        return False


def in_force(
    schedule: Iterable[ScheduledMinimum], at: Micros, lead_seconds: float = 0.0
) -> ScheduledMinimum | None:
    """The highest of those that cover this moment."""
    covering = (entry for entry in schedule if entry.covers(at, lead_seconds))
    return max(covering, key=lambda entry: entry.replicas, default=None)


def parse_scheduled_minimum(text: str) -> ScheduledMinimum:
    """Reads "mon-fri 08:00-18:00 4", "sat,sun 22-2=3", or with no days, "9-17 2" for every day."""
    tidy = re.sub(r" ?[-–—] ?", "-", " ".join(text.lower().split()))
    match = _ENTRY.fullmatch(tidy)
    if not match:
        raise Invalid(f"{text!r} is not a scheduled minimum. {_FORM}")
    start, end = _minute(match["start"]), _minute(match["end"])
    if end in (start, start - _DAY_MINUTES):
        raise Invalid(f"{text!r} ends when it begins. For a whole day, write 00:00-24:00.")
    if int(match["replicas"]) == 0:
        raise Invalid(f"{text!r} keeps no replica. A schedule only raises a pool's minimum.")
    # 24:00 on Monday is the start of Tuesday.
    days_later, start = divmod(start, _DAY_MINUTES)
    return ScheduledMinimum(
        days=tuple(sorted((day + days_later) % 7 for day in _days(match["days"] or "daily"))),
        start=start,
        end=end or _DAY_MINUTES,
        replicas=int(match["replicas"]),
    )


def _minute(text: str) -> int:
    hours, _, minutes = text.partition(":")
    minute = int(hours) * 60 + int(minutes or 0)
    if int(minutes or 0) > 59 or minute > _DAY_MINUTES:
        raise Invalid(f"'{text}' is not a time of day. Use 00:00 to 24:00, in UTC.")
    return minute


def _days(text: str) -> tuple[int, ...]:
    days: set[int] = set()
    for part in re.findall(r"[^, ]+", text):
        if group := _GROUPS.get(part.removesuffix("s")):
            days.update(group)
            continue
        first_name, dash, last_name = part.partition("-")
        first, last = _day(first_name), _day(last_name if dash else first_name)
        days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    return tuple(sorted(days))


def _day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name.removesuffix("s") if len(name) > 3 else name):
            return number
    known = [*(day[:3] for day in _DAYS), *_DAYS, "daily", "weekdays", "weekends"]
    raise Invalid(f"'{name}' is not a day.{did_you_mean(name, known)} {_FORM}")


def _spell_days(days: tuple[int, ...]) -> str:
    if days == _EVERY_DAY:
        return "daily"
    names = [_DAYS[day][:3] for day in days]
    unbroken = len(days) > 2 and days[-1] - days[0] == len(days) - 1
    return f"{names[0]}-{names[-1]}" if unbroken else ",".join(names)
