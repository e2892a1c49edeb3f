from collections.abc import Sequence

MOST_BYTES: int

class Pattern:
    """Of one stream. Texts are the insides of JSON strings."""

    # The client's, or -1 to leave every read to Python.
    socket: int
    # Of the last read that it carried.
    output: int
    heard_at: float

    def __new__(
        cls,
        socket: int,
        before_text: bytes,
        before_total: bytes,
        before_output: bytes,
        after_output: bytes,
        opening: bytes,
        closing: bytes,
        /,
    ) -> Pattern: ...

def beat(
    epoll: int, most: int, patterns: Sequence[Pattern | None], now: float, /
) -> tuple[list[tuple[int, int, bytes]], list[tuple[int, bytes]]]:
    """Carries what it can of up to `most` ready sockets. `patterns` is a list, by descriptor.

    Gives the others, each with its events and what has been read of it. Then come those whose
    client took less than the whole chunk, each with the rest.
    """
