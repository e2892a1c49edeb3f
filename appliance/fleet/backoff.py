"""A pool's run of failures: when it may start an engine again, and when it gives up. Pure.

Only a failure of an engine that was launched after the last counted one lengthens the run, so
eight engines that die together are one failure, not a crash loop.
"""

from appliance.fleet.diagnosis import EngineFault
from appliance.fleet.tuning import EngineSettings

_LONGEST_WAIT = 300.0
_FULL_DISK_WAIT = 5.0
# A bad flag or missing weights is tried once more, in case it was misread.
_TRIES_OF_A_LASTING_FAULT = 2
# Requests can crash an engine that has served, so they must not be able to end a pool for good.
_FOR_NOW = f"; it tries again after {_LONGEST_WAIT:g} s"


class Backoff:
    def __init__(self, settings: EngineSettings, gave_up: str | None = None) -> None:
        self._settings = settings
        self._failures = 0
        self._failed_at = self._disk_full_at = float("-inf")
        self._cause = ""
        # Why it starts no more engines, in plain words.
        self.gave_up = gave_up

    def note_failure(
        self, now: float, fault: EngineFault, launched_at: float | None, *, served: bool = False
    ) -> None:
        if self.gave_up or (self._failures and not self._is_a_retry(launched_at)):
            return
        self._failures += 1
        self._failed_at, self._cause = now, fault.cause
        tries = self._settings.crash_loop_failures
        if self._failures >= (min(tries, _TRIES_OF_A_LASTING_FAULT) if fault.lasting else tries):
            self.gave_up = f"gave up after {self._failures} failures in a row: {fault.cause}"
            self.gave_up += _FOR_NOW if served else ""

    def note_full_disk(self, now: float) -> None:
        """No engine can start on one. That is not the pool's failure, and passes without it."""
        self._disk_full_at = now

    def note_time(self, now: float) -> None:
        """The stored words say whether it tries again, so a new controller does so too, at once."""
        if (self.gave_up or "").endswith(_FOR_NOW) and now >= self._failed_at + _LONGEST_WAIT:
            self.gave_up = None

    def note_ready(self, now: float, launched_at: float | None, ready_since: float) -> None:
        if self._is_a_retry(launched_at) and now - ready_since >= self._settings.stable_seconds:
            self._failures = 0

    def hold(self, now: float) -> str | None:
        """Why no engine may start just now. The first failure is followed by no wait."""
        if now < self._disk_full_at + _FULL_DISK_WAIT:
            return "the home folder's disk is full"
        if self._failures < 2 or self.gave_up:
            return None
        wait = min(_LONGEST_WAIT, self._settings.backoff_seconds * 2 ** min(self._failures - 2, 30))
        if now >= self._failed_at + wait:
            return None
        return f"waiting {wait:g} s after {self._failures} failures in a row: {self._cause}"

    def _is_a_retry(self, launched_at: float | None) -> bool:
        return launched_at is not None and launched_at >= self._failed_at
