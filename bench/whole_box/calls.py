"""A request as its client, its worker and its engine saw it. The checker's evidence."""

from dataclasses import dataclass, field

from bench.whole_box.layouts import Customer


@dataclass(frozen=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    output: int = 0


@dataclass(eq=False)
class Call:
    id: str
    customer: Customer = field(repr=False)
    key_id: str
    model: str
    prompt: int
    max_tokens: int
    sequences: int = 1
    is_batch: bool = False
    is_shadow: bool = False
    # It crashes every engine that reads it.
    is_poison: bool = False
    conversation: bytes = field(default=b"", repr=False)

    version_id: int = 0
    # When the desk read its admission, and when that desk had last been able to read the store.
    asked_at: float | None = None
    informed_at: float = 0.0
    was_dispatched: bool = False
    has_waited: bool = False
    # What the engine made of it. None until its first token.
    usage: Usage | None = None
    # When the desk was told how much output there was.
    checkpoints: list[tuple[float, int]] = field(default_factory=list)
    # The worker's own account of the end, with what the table of charges makes that cost.
    outcome: str | None = None
    owed: Usage | None = None
    # When the desk said that it was done with it, and the cost that it named.
    closed_at: float | None = None
    told_nano: int | None = None
    # When its worker or desk died before the end.
    orphaned_at: float | None = None
    desk: str = ""
    # What the client was left with.
    ending: str | None = None
