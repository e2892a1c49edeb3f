from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.clock import from_datetime
from appliance.errors import Invalid
from appliance.fleet.schedule import ScheduledMinimum, in_force, parse_scheduled_minimum


def at(text):
    return from_datetime(datetime.fromisoformat(text))


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("mon-fri 08:00-18:00 4", "mon-fri 08:00-18:00 4"),
        (" Weekdays  8:30 – 18 UTC = 4 ", "mon-fri 08:30-18:00 4"),
        ("Saturday, Sundays 22-2=3", "sat,sun 22:00-02:00 3"),
        ("tues,thurs 9-17 1", "tue,thu 09:00-17:00 1"),
        ("fri-mon 18-0 2", "mon,fri,sat,sun 18:00-24:00 2"),
        ("0-24 2", "daily 00:00-24:00 2"),
        ("fri,sun 24:00-02:00 2", "mon,sat 00:00-02:00 2"),
    ],
)
def test_what_operators_type(typed, read):
    assert str(parse_scheduled_minimum(typed)) == read


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "such as 'mon-fri 08:00-18:00 4'"),
        ("mon-fri 08:00-18:00", "is not a scheduled minimum"),
        ("mon 9am-5pm 2", "is not a scheduled minimum"),
        ("mon 9-17 CET 2", "UTC hours"),
        ("mon 9-17 -2", "is not a scheduled minimum"),
        ("firday 9-17 2", "Did you mean 'friday'"),
        ("mon- 9-17 2", "is not a day"),
        ("mon 9-25 2", "'25' is not a time of day"),
        ("mon 9:60-17 2", "'9:60' is not a time of day"),
        ("mon 9-9 2", "ends when it begins"),
        ("mon 24-0 2", "ends when it begins"),
        ("mon 9-17 0", "keeps no replica"),
    ],
)
def test_a_mistake_is_named(typed, cause):
    with pytest.raises(Invalid, match=cause):
        parse_scheduled_minimum(typed)


@given(st.sets(st.integers(0, 6), min_size=1), st.integers(0, 1439), st.integers(1, 1439))
def test_an_entry_reads_back_as_it_is_shown(days, start, minutes):
    end = (start + minutes) % 1440 or 1440
    entry = ScheduledMinimum(days=tuple(sorted(days)), start=start, end=end, replicas=3)
    assert parse_scheduled_minimum(str(entry)) == entry


@pytest.mark.parametrize(
    ("moment", "lead", "covered"),
    [
        ("2026-12-27 21:59:59", 0, False),
        ("2026-12-27 21:57:30", 150, True),
        ("2026-12-27 22:00", 0, True),
        ("2026-12-28 01:59:59", 150, True),
        ("2026-12-28 02:00", 150, False),
        ("2026-12-28 23:00", 0, False),
        ("2026-12-27 01:00", 0, False),
    ],
)
def test_a_sunday_night_runs_into_monday(moment, lead, covered):
    assert parse_scheduled_minimum("sun 22-2 3").covers(at(moment), lead) is covered


def test_the_highest_entry_in_force_wins():
    schedule = [parse_scheduled_minimum(text) for text in ("8-18 2", "fri 12-13 5")]
    assert in_force(schedule, at("2026-12-25 12:30")).replicas == 5
    assert in_force(schedule, at("2026-12-25 13:00")).replicas == 2
    assert in_force(schedule, at("2026-12-25 19:00")) is None
