"""A busy worker reads each stream once a window, and not once a token.

What a token costs is system calls and wake-ups, so reading three at a time costs about a third.
Where it can, it has the engine do the gathering, which spares the engine the same work.
"""

import asyncio

from appliance.gateway.lanes import Lane
from appliance.gateway.pacing import Pace

# Tokens a second: below the first every frame goes at once, and from the second the window is full.
_QUIET, _BUSY = 1_000, 3_000
# Streams take turns, so that one beat's work holds up nothing else for long.
_LANES = 10
# An interval lasts as long as its request. This bounds what is held back if the engine slows down.
_LONGEST_INTERVAL = 4


def window_for(tokens_a_second: float, longest: float) -> float:
    """A window that is shorter than a token's gap would save nothing, so it starts at half."""
    if tokens_a_second < _QUIET:
        return 0.0
    return longest * min(1.0, 0.5 + (tokens_a_second - _QUIET) / (_BUSY - _QUIET) / 2)


def interval_for(gap: float, window: float) -> int:
    """The tokens to ask for in a frame, when they come `gap` seconds apart. The oldest waits for
    the others and then for a beat. Where more would fit, reading once a window saves more."""
    fitting = 1 + int(window * (1 - 1 / _LANES) / gap)
    return fitting if fitting <= _LONGEST_INTERVAL else 1


class Gatherer:
    def __init__(self, longest: float) -> None:
        self.window = 0.0
        self._longest = longest
        self._lanes = [Lane() for _ in range(_LANES)]
        # For streams that their engine has gathered already.
        self._every_beat = Lane()
        self._gaps: dict[str, float] = {}
        self._joined = self._beats = 0
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0

    def follow(self, pace: Pace) -> None:
        """Once the window is 0, the caller must take every socket out of its lane."""
        self._gaps = pace.gaps()
        self._open(window_for(pace.tokens_a_second(), self._longest))

    def foresee(self, pace: Pace) -> None:
        """From a shorter look, which can only widen the window."""
        self._gaps |= pace.gaps()
        self._open(max(self.window, window_for(pace.tokens_a_second(), self._longest)))

    def _open(self, window: float) -> None:
        self.window = window
        if self.window and self._timer is None:
            self._due = asyncio.get_running_loop().time()
            self._beat()

    def interval(self, engine: str) -> int:
        """For a request that is about to go there."""
        gap = self._gaps.get(engine)
        return interval_for(gap, self.window) if gap else 1

    def lane(self, interval: int) -> Lane:
        """For one more stream, while there is a window."""
        if interval > 1:
            return self._every_beat
        self._joined += 1
        return self._lanes[self._joined % _LANES]

    def _beat(self) -> None:
        self._beats += 1
        self._timer, loop = None, asyncio.get_running_loop()
        if self.window:
            self._due = max(self._due + self.window / _LANES, loop.time())
            self._timer = loop.call_at(self._due, self._beat)
        self._lanes[self._beats % _LANES].read()
        self._every_beat.read()
