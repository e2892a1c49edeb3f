"""How fast a worker's streams go, which is what its gathering follows."""

from collections import Counter, defaultdict

# Of all of an engine's sequences together. In less, two frames that came close would mislead.
_LEAST_SECONDS = 0.2


class Pace:
    """By engine: the sequences that were watched, for how long in all, and what they made."""

    def __init__(self) -> None:
        self._sequences: Counter[str] = Counter()
        self._made: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def add(self, engine: str, sequences: int, tokens: int, seconds: float) -> None:
        self._sequences[engine] += sequences
        self._made[engine] += tokens
        self._seconds[engine] += sequences * seconds

    def gaps(self) -> dict[str, float]:
        """Between the tokens of one sequence, for each engine where that is known."""
        return {
            engine: seconds / self._made[engine]
            for engine, seconds in self._seconds.items()
            if self._made[engine] > 0 and seconds >= _LEAST_SECONDS
        }

    def tokens_a_second(self) -> float:
        return sum(self._sequences[engine] / gap for engine, gap in self.gaps().items())
