"""Requests that were refused before admission: counts of all, and the ids of the latest."""

import sqlite3
from collections import Counter

from appliance import clock
from appliance.gateway import messages
from appliance.gateway.desk.moment import Moment

# In one report: of one tenant and cause, and in all.
_MOST_ALIKE, _MOST_SAMPLES = 10, 200
_SAMPLES_KEPT = 10_000
_FIELD_NAMES_KEPT = 200


class Refusals:
    def __init__(self) -> None:
        self._counts: Counter[tuple[clock.Micros, int, int, str]] = Counter()
        self._samples: list[tuple[str, clock.Micros, int, int, str]] = []
        self._unknown_fields: Counter[str] = Counter()

    def count(self, now: Moment, request_id: str, tenant: int, pool: int, code: str) -> None:
        where = _minute(now), tenant, pool, code
        self._counts[where] += 1
        if self._counts[where] <= _MOST_ALIKE and len(self._samples) < _MOST_SAMPLES:
            self._samples.append((request_id, now.at, tenant, pool, code))

    def add(self, now: Moment, made: messages.Refusals) -> None:
        for tenant, code, times in made.counts:
            self._counts[_minute(now), tenant, 0, code] += times
        room = max(0, _MOST_SAMPLES - len(self._samples))
        self._samples += [
            (id_, now.at, tenant, 0, code) for id_, tenant, code in made.samples[:room]
        ]
        if len(self._unknown_fields) < _FIELD_NAMES_KEPT:
            self._unknown_fields.update(made.unknown_fields)

    def write(self, db: sqlite3.Connection, now: Moment) -> None:
        """Inside a transaction. Everything stays pending until `committed`."""
        db.executemany(
            """INSERT INTO refusals (minute_at, tenant_id, pool_id, code, count)
               VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count""",
            [(*where, count) for where, count in self._counts.items()],
        )
        if self._samples:
            db.executemany(
                """INSERT INTO recent_refusals (id, at, tenant_id, pool_id, code)
                   VALUES (?, ?, ?, ?, ?)""",
                self._samples,
            )
            db.execute(
                """DELETE FROM recent_refusals
                   WHERE seq <= (SELECT max(seq) FROM recent_refusals) - ?""",
                (_SAMPLES_KEPT,),
            )
        if self._unknown_fields:
            self._write_unknown_fields(db, now)

    def committed(self) -> None:
        self._counts.clear()
        self._samples.clear()
        self._unknown_fields.clear()

    def _write_unknown_fields(self, db: sqlite3.Connection, now: Moment) -> None:
        db.executemany(
            """INSERT INTO unknown_fields (name, count, last_at) VALUES (?1, ?2, ?3)
               ON CONFLICT DO UPDATE SET count = count + ?2, last_at = ?3""",
            [(name, count, now.at) for name, count in self._unknown_fields.items()],
        )
        db.execute(
            """DELETE FROM unknown_fields WHERE name NOT IN
               (SELECT name FROM unknown_fields ORDER BY count DESC, last_at DESC LIMIT ?)""",
            (_FIELD_NAMES_KEPT,),
        )


def _minute(now: Moment) -> clock.Micros:
    return now.at - now.at % clock.MINUTE
