"""When a trouble becomes an alert, and when that resolves. Pure: it is handed the time."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from appliance.clock import Micros
from appliance.observe.alerts.views import Urgency


class Key(NamedTuple):
    name: str
    subject: str
    urgency: Urgency


class Trouble(NamedTuple):
    """Something that is wrong at this moment."""

    key: Key
    summary: str
    pool: str | None = None
    # How long it must last before it fires.
    patience: Micros = 0


class Changes(NamedTuple):
    fire: list[Trouble]
    resolve: list[Key]


class Watcher:
    """What fires is in the store. A restart only makes these waits begin again."""

    def __init__(self, resolve_after: Micros) -> None:
        self._resolve_after = resolve_after
        self._present_since: dict[Key, Micros] = {}
        self._absent_since: dict[Key, Micros] = {}

    def look(
        self,
        now: Micros,
        troubles: Iterable[Trouble],
        firing: Collection[Key],
        unseen: Collection[tuple[str, str | None]] = (),
    ) -> Changes:
        """What cannot be seen has not ended: `unseen` has names with a subject, or None for all."""
        present = {trouble.key: trouble for trouble in troubles}
        absent = [
            key
            for key in firing
            if key not in present and key[:2] not in unseen and (key.name, None) not in unseen
        ]
        # No later than now, so that a clock that steps back does not lengthen a wait.
        self._present_since = {key: min(now, self._present_since.get(key, now)) for key in present}
        self._absent_since = {key: min(now, self._absent_since.get(key, now)) for key in absent}
        return Changes(
            fire=[
                trouble
                for key, trouble in present.items()
                if key not in firing and now - self._present_since[key] >= trouble.patience
            ],
            resolve=[key for key in absent if now - self._absent_since[key] >= self._resolve_after],
        )
