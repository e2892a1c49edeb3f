"""A commit costs as much as three requests, so when messages come thick they share one."""

from collections import deque

# Messages wait this long for others, once the last `_THICK` have come closer together than that.
_GATHER_SECONDS, _THICK = 0.002, 16


class Rush:
    def __init__(self) -> None:
        self._came_at: deque[float] = deque(maxlen=_THICK)

    def note(self, now: float, messages: int, *, waiting: int, open_requests: int) -> None:
        """One client that sends request after request has nobody to share with, however fast."""
        if waiting + messages > 1 or open_requests > 1:
            self._came_at += [now] * messages

    def seconds_to_wait(self, now: float) -> float:
        thick = len(self._came_at) == _THICK and now - self._came_at[0] < _THICK * _GATHER_SECONDS
        return _GATHER_SECONDS if thick else 0.0
