"""One round of the usage folder's upkeep: sample, export, compact, prune."""

import logging
from collections.abc import Callable

from appliance.analytics import duck
from appliance.analytics.export import compact, export
from appliance.analytics.pruning import prune
from appliance.analytics.sampling import Sampler
from appliance.analytics.tuning import UsageSettings
from appliance.clock import MINUTE, Micros
from appliance.errors import StoreUnavailable
from appliance.host.home import Home
from appliance.observe import events
from appliance.store.database import Store

log = logging.getLogger(__name__)

_PRUNE_EVERY = 10 * MINUTE
# Whatever else follows `requests` gets time to catch up after a long stop.
_FIRST_PRUNE_AFTER = 2 * MINUTE
_RETRY_AFTER = MINUTE
# An alert that an event raised resolves after 15 minutes, unless the event comes again.
_TELL_EVERY = 10 * MINUTE


class UsageKeeper:
    def __init__(self, home: Home, settings: UsageSettings) -> None:
        self._home, self._settings = home, settings
        self.sampler = Sampler()
        self._prune_at: Micros | None = None
        self._failed_at: dict[str, Micros] = {}
        self._told_at: dict[str, Micros] = {}

    def round(self, store: Store, now: Micros) -> bool:
        """Says whether the next round can wait."""
        home = self._home
        self._attempt(store, "sampling", now, lambda: self.sampler.sample(store, now))
        exported = self._attempt(store, "export", now, lambda: export(home, store, now))
        if not exported:
            return exported is None
        if not self._rests("compaction", now):
            self._attempt(store, "compaction", now, lambda: compact(home, now))
        # The second is a clock that was set back.
        if self._prune_at is None or self._prune_at > now + _PRUNE_EVERY:
            self._prune_at = now + _FIRST_PRUNE_AFTER
        if now >= self._prune_at and not self._rests("pruning", now):
            done = self._attempt(
                store, "pruning", now, lambda: prune(home, store, self._settings, now)
            )
            self._prune_at = now + _PRUNE_EVERY if done else now
        return True

    def _rests(self, step: str, now: Micros) -> bool:
        return step in self._failed_at and abs(now - self._failed_at[step]) < _RETRY_AFTER

    def _attempt(
        self, store: Store, step: str, now: Micros, work: Callable[[], bool | None]
    ) -> bool | None:
        """None when it fails, which is told while it lasts and holds up no other step."""
        try:
            result = work()
        except StoreUnavailable:
            raise
        except Exception as error:
            if step not in self._failed_at:
                log.exception("The usage folder's %s failed, and will be tried again.", step)
            if step not in self._failed_at or abs(now - self._told_at[step]) >= _TELL_EVERY:
                message = f"Its {step} fails, and is being tried again. {duck.first_line(error)}"
                events.record(store, events.Event(now, "alert", "usage_stalled", "usage", message))
                self._told_at[step] = now
            self._failed_at[step] = now
            return None
        if self._failed_at.pop(step, None) is not None:
            message = f"Its {step} works again."
            events.record(store, events.Event(now, "info", "usage_resumed", "usage", message))
        return result
