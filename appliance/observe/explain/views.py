"""What `explain` answers."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

# What can be to blame.
Cause = Literal[
    "rollout",
    "change",
    "gpu",
    "engine",
    "gateway",
    "queue",
    "prefill",
    "decode",
    "kv",
    "tenant",
    "demand",
    "limit",
    "host",
]


class Finding(Struct, frozen=True, kw_only=True):
    cause: Cause
    text: str
    # What to do about it, with the command.
    advice: str
    # How much of the trouble it can account for, from 0 to 1.
    weight: float


class Step(Struct, frozen=True, kw_only=True):
    """One question of the runbook, and what the records say."""

    title: str
    verdict: Literal["suspect", "clear", "unknown"]
    lines: list[str]


class Explanation(Struct, frozen=True, kw_only=True):
    # What is explained, in one line, and some facts about it.
    title: str
    facts: list[str]
    pool: str | None
    # The stretch of time that was examined.
    since: datetime
    until: datetime
    # The likeliest first. Empty where nothing stands out.
    causes: list[Finding]
    # In the runbook's order.
    steps: list[Step]
    # Empty where none applies.
    runbook: str
