"""What every part of one run shares: its time, its dice, its tallies and its verdict."""

import random
from collections import Counter
from datetime import UTC, datetime

from appliance import clock
from appliance.simulator.virtual.timeline import Timeline

# So that budgets start afresh in the middle of the traffic.
MONTH_ENDS_AT = 10
EPOCH = clock.from_datetime(datetime(2027, 2, 1, tzinfo=UTC)) - MONTH_ENDS_AT * clock.SECOND
_UPTIME = 1000.0


class World(Timeline):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.dice = random.Random(seed)
        self.tally: Counter[str] = Counter()
        self.story: list[tuple[float, str]] = []
        self.violation: str | None = None
        # While a killed process's coroutines unwind, nothing that they do may have an effect.
        self.is_killing = False

    def note(self, kind: str, detail: object = "") -> None:
        self.tally[kind] += 1
        self.story.append((self.now, f"{kind} {detail}"))

    def tell(self, at: clock.Micros, line: str) -> None:
        self.story.append(((at - EPOCH) / clock.SECOND, line))

    def told(self) -> str:
        in_order = sorted(self.story, key=lambda line: round(line[0], 5))
        return "\n".join(f"{at:8.3f} {line}" for at, line in in_order)

    def require(self, holds: object, rule: str, *facts: object) -> None:
        """Does not raise, since the product would catch that and carry on."""
        if not holds and self.violation is None:
            self.violation = f"at {self.now:.3f} s, {rule}: {', '.join(map(str, facts))}"
            self.note("violation", self.violation)

    def chance(self, share: float) -> bool:
        return self.dice.random() < share

    def wall(self) -> clock.Micros:
        return EPOCH + round(self.now * clock.SECOND)

    # These three stand in for `time` and `secrets` in the product's modules.

    def monotonic(self) -> float:
        return _UPTIME + self.now

    def time_ns(self) -> int:
        return self.wall() * 1000

    def token_hex(self, size: int) -> str:
        return self.dice.randbytes(size).hex()
