"""Lines of batches, which run in spare capacity only and give way to live work.

An engine's priority displaces nothing that is running, so all of this is decided here.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from math import ceil, inf

from appliance.admission.engines import Engine
from appliance.admission.jobs import Ticket
from appliance.admission.prefixes import BLOCK_TOKENS
from appliance.admission.rotation import Rotation
from appliance.admission.tuning import QueueSettings

# Of an engine's slots, and of its KV cache.
_FREE_SHARE = 0.1
# An engine counts as serving live work for this long after it was last given some.
_LIVE_SECONDS = 60.0
# While short live prompts come, the engines take turns of this length in getting no new lines.
_TURN_SECONDS = 0.4
# About two of an engine's steps: by then it has read a line of ordinary length.
_READ_SECONDS = 0.08
# About one step of an engine, and the longest between the desk's decisions.
_STEP_SECONDS = 0.025
# An engine's own figures can still show a line for this long.
_LINGER_SECONDS = 5.0


class SpareWork:
    def __init__(self, settings: QueueSettings, rotation: Rotation) -> None:
        self._rotation = rotation
        self._kv_limit = settings.kv_limit - _FREE_SHARE
        self._pace = settings.batch_prompt_tokens_per_second
        self._waiting: dict[int, OrderedDict[str, Ticket]] = {}
        self._slots_by_tenant: Counter[int] = Counter()
        self._ran_at = self._short_prompt_at = -inf
        self.waiting = self.running = 0
        # The engine of each line that was told to give way, and has not yet ended.
        self.leaving: dict[str, int] = {}

    def add(self, ticket: Ticket) -> None:
        self._waiting.setdefault(ticket.job.tenant_id, OrderedDict())[ticket.job.id] = ticket
        self.waiting += 1

    def withdraw(self, ticket: Ticket) -> None:
        ticket.queued = False
        self.waiting -= 1
        del self._waiting[ticket.job.tenant_id][ticket.job.id]
        if not self._waiting[ticket.job.tenant_id]:
            del self._waiting[ticket.job.tenant_id]

    def undisturbed(self, now: float, ticket: Ticket, engines: list[Engine]) -> list[Engine]:
        """A short live prompt has little cache to lose, so it avoids engines that read lines."""
        if ticket.job.prompt_tokens >= BLOCK_TOKENS:
            return engines
        self._short_prompt_at = now
        if not self.running:
            return engines
        return [e for e in engines if now - e.line_given_at >= _READ_SECONDS] or engines

    def next(
        self, now: float, engines: list[Engine], allowed: Callable[[Ticket, Engine], bool]
    ) -> tuple[Ticket, list[Engine]] | None:
        """A line that may start, of the tenant that has least running, and where it may."""
        if not self.waiting:
            return None
        resting = self._resting(now)
        engines = [e for e in engines if _takes_lines(now, e) and e not in resting]
        oldest = [next(iter(lines.values())) for lines in self._waiting.values() if engines]
        oldest.sort(key=lambda t: self._slots_by_tenant[t.job.tenant_id] / t.job.weight)
        for ticket in oldest:
            if fitting := [e for e in engines if self._fits(ticket, e) and allowed(ticket, e)]:
                return ticket, fitting
        return None

    def started(self, now: float, ticket: Ticket, engine: Engine) -> None:
        self.withdraw(ticket)
        self.running += 1
        self._slots_by_tenant[ticket.job.tenant_id] += ticket.job.sequences
        engine.line_given_at = now
        # Reading a prompt lengthens the engine's step, and with it every live first token.
        if now - engine.live_given_at < _LIVE_SECONDS:
            since = max(engine.next_line_at, now - _STEP_SECONDS)
            # An engine that rests for some of the time makes up for it in the rest.
            pace = self._pace * (2 if self._resting(now) else 1)
            engine.next_line_at = since + engine.unread_tokens_of(ticket) / pace

    def ended(self, now: float, ticket: Ticket) -> None:
        self.running -= 1
        self._ran_at = now
        self._slots_by_tenant[ticket.job.tenant_id] -= ticket.job.sequences
        if not self._slots_by_tenant[ticket.job.tenant_id]:
            del self._slots_by_tenant[ticket.job.tenant_id]

    def ran_lately(self, now: float) -> bool:
        return bool(self.running) or now - self._ran_at < _LINGER_SECONDS

    def _resting(self, now: float) -> list[Engine]:
        """Turns overlap, so that the next engine is undisturbed when this one's ends."""
        ready = self._rotation.ready
        if len(ready) < 2 or now - self._short_prompt_at >= _LIVE_SECONDS:
            return []
        return [ready[int(at / _TURN_SECONDS) % len(ready)] for at in (now, now + _READ_SECONDS)]

    def _fits(self, ticket: Ticket, engine: Engine) -> bool:
        """A line too large for the spare part gets an idle engine, or it would never run."""
        return not engine.tickets or (
            ticket.job.sequences <= _spare_slots(engine)
            and engine.kv_use + ticket.kv_tokens / engine.info.kv_tokens <= self._kv_limit
        )


def _takes_lines(now: float, engine: Engine) -> bool:
    """Not in the same step as a live prompt, whose first token would wait for both."""
    clear_at = max(engine.next_line_at, engine.live_given_at + _STEP_SECONDS)
    return clear_at <= now and _spare_slots(engine) > 0


def _spare_slots(engine: Engine) -> int:
    slots = engine.info.slots
    return engine.free_slots - min(ceil(slots * _FREE_SHARE), slots - 1)
