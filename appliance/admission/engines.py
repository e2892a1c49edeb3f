"""How full one engine is: our own counts, corrected by the figures that it reports."""

from collections import OrderedDict
from math import exp, inf

from appliance.admission.jobs import EngineInfo, Failure, Ticket
from appliance.admission.prefixes import stable_hash

_FRESH_SECONDS = 5.0
_BUSY_SECONDS = 0.25
_FIRST_OUTAGE_SECONDS = 1.0
_LONGEST_OUTAGE_SECONDS = 8.0
# Prompts that an engine has yet to read are a queue in which we cannot choose the order. It may
# hold about as many tokens as it has read in the last `_PREFILL_SECONDS`, or this floor.
_PREFILL_FLOOR_TOKENS = 32_768
_PREFILL_SECONDS = 2.0
# A job can be silent while it writes, so one that is older than this is taken to have been read.
_PREFILL_PATIENCE_SECONDS = 10.0


class Engine:
    def __init__(self, info: EngineInfo) -> None:
        self.id = info.id
        self.info = info
        # Odd, so that multiplying by it shuffles trust groups' hashes without losing any.
        self.mark = stable_hash(str(info.id)) | 1
        self.tickets: dict[str, Ticket] = {}
        # Those that give way, in the order of their starts.
        self.lines: dict[str, Ticket] = {}
        self.last_given_at = self.live_given_at = self.line_given_at = self.next_line_at = -inf
        # Every dispatch reads these of every engine, so they are kept ready.
        self.free_slots = info.slots
        self.load = self.kv_use = 0.0
        # Our own slots, and those of others: an older desk, probes, aborts not yet acted on.
        self.slots = 0
        self._foreign_slots = self._elsewhere = 0
        self._peak_slots = self._earlier_peak_slots = 0
        # Prompts that share a prefix share its blocks, so begun jobs take less than their sum.
        self._new_kv = self._begun_kv = 0
        self._kv_sharing = 1.0
        self._foreign_kv = 0.0
        self._reported_kv_use: float | None = None
        self._reported_at = -inf
        self._unread: OrderedDict[str, tuple[float, int]] = OrderedDict()
        self._unread_tokens = 0
        self._read_tokens = self._read_at = 0.0
        # After an outage, one job at a time tests the engine until one is answered.
        self._out_until = -inf
        self._outage_seconds = 0.0

    def resize(self, info: EngineInfo) -> None:
        self.info = info
        self._add_up()

    def count_elsewhere(self, slots: int) -> None:
        self._elsewhere = slots
        self._add_up()

    def reported_kv_use(self, now: float) -> float | None:
        return self._reported_kv_use if now - self._reported_at <= _FRESH_SECONDS else None

    def is_down(self, now: float) -> bool:
        return now < self._out_until and self._outage_seconds > 0

    def live_kv_use(self, now: float) -> float | None:
        """The reported use, less the lines' part of it."""
        if (use := self.reported_kv_use(now)) is None or not self.lines:
            return use
        tokens = sum(ticket.kv_tokens for ticket in self.lines.values())
        return use * (1 - tokens / max(1, self._new_kv + self._begun_kv))

    def can_make_room(self, now: float) -> bool:
        return bool(self.lines) and now >= self._out_until and not self._outage_seconds

    def unread_tokens_of(self, ticket: Ticket) -> int:
        return self._unread[ticket.job.id][1]

    def is_open(self, now: float, kv_limit: float) -> bool:
        """Whether it may take another job, of any size.

        A large job may overfill it. That keeps one job waiting in the engine, where holding the
        job back would either starve it or idle the engine until there was room.
        """
        if self._reported_kv_use is not None and now - self._reported_at > _FRESH_SECONDS:
            self._reported_kv_use = None
            self._foreign_slots, self._foreign_kv, self._kv_sharing = 0, 0.0, 1.0
            self._add_up()
        if self.free_slots <= 0 or now < self._out_until:
            return False
        if not self.tickets:
            return True
        if self._outage_seconds and any(map(self._is_trial, self.tickets.values())):
            return False
        return self.kv_use <= kv_limit and (
            self._unread_tokens < _PREFILL_FLOOR_TOKENS or not self._is_reading(now)
        )

    def start(self, now: float, ticket: Ticket, cached_tokens: int) -> None:
        job = ticket.job
        ticket.engine_id, ticket.dispatched_at, ticket.begun = self.id, now, False
        self.tickets[job.id] = ticket
        self.last_given_at = now
        if job.gives_way:
            self.lines[job.id] = ticket
        elif job.tier != "batch":
            self.live_given_at = now
        self.slots += job.sequences
        self._peak_slots = max(self._peak_slots, self.slots)
        self._new_kv += ticket.kv_tokens
        unread = max(0, job.prompt_tokens - cached_tokens)
        self._unread[job.id] = (now, unread)
        self._unread_tokens += unread
        self._add_up()

    def begin(self, now: float, ticket: Ticket) -> None:
        """The job has been answered, so its prompt has been read and the engine is alive."""
        ticket.begun = True
        self._new_kv -= ticket.kv_tokens
        self._begun_kv += ticket.kv_tokens
        self._add_up()
        self._mark_read(now, ticket.job.id)
        if self._is_trial(ticket):
            self._outage_seconds = 0.0

    def grow(self, tokens: int) -> None:
        self._begun_kv += tokens
        self._add_up()

    def end(self, ticket: Ticket) -> None:
        ticket.engine_id = None
        del self.tickets[ticket.job.id]
        self.lines.pop(ticket.job.id, None)
        self.slots -= ticket.job.sequences
        if ticket.begun:
            self._begun_kv -= ticket.kv_tokens
        else:
            self._new_kv -= ticket.kv_tokens
        if unread := self._unread.pop(ticket.job.id, None):
            self._unread_tokens -= unread[1]
        self._add_up()

    def fail(self, now: float, ticket: Ticket, failure: Failure) -> None:
        if failure == "busy":
            self._out_until = max(self._out_until, now + _BUSY_SECONDS)
        elif failure == "unreachable" and (not self._outage_seconds or self._is_trial(ticket)):
            self._outage_seconds = min(
                2 * self._outage_seconds or _FIRST_OUTAGE_SECONDS, _LONGEST_OUTAGE_SECONDS
            )
            self._out_until = now + self._outage_seconds

    def observe(self, now: float, running: int, waiting: int, kv_use: float) -> None:
        # The reading is a little old, so it is set against the most that we have lately had open.
        ours = max(self._peak_slots, self._earlier_peak_slots)
        self._foreign_slots = max(0, running + waiting - ours)
        self._earlier_peak_slots, self._peak_slots = self._peak_slots, self.slots
        tokens = kv_use * self.info.kv_tokens
        self._kv_sharing = min(1.0, tokens / self._begun_kv) if self._begun_kv else 1.0
        self._foreign_kv = max(0.0, tokens - self._begun_kv - self._new_kv)
        if not waiting:
            self._mark_read_before(now, self._reported_at)
        self._reported_kv_use, self._reported_at = kv_use, now
        self._add_up()

    def _add_up(self) -> None:
        info, slots = self.info, self.slots + max(self._foreign_slots, self._elsewhere)
        self.free_slots, self.load = info.slots - slots, slots / info.slots
        tokens = self._new_kv + self._begun_kv * self._kv_sharing + self._foreign_kv
        self.kv_use = tokens / info.kv_tokens

    def _is_trial(self, ticket: Ticket) -> bool:
        return ticket.dispatched_at >= self._out_until

    def _is_reading(self, now: float) -> bool:
        self._mark_read_before(now, now - _PREFILL_PATIENCE_SECONDS)
        return self._unread_tokens >= max(_PREFILL_FLOOR_TOKENS, self._lately_read(now))

    def _lately_read(self, now: float) -> float:
        return self._read_tokens * exp(min(0.0, self._read_at - now) / _PREFILL_SECONDS)

    def _mark_read(self, now: float, job_id: str) -> None:
        if unread := self._unread.pop(job_id, None):
            self._unread_tokens -= unread[1]
            self._read_tokens, self._read_at = self._lately_read(now) + unread[1], now

    def _mark_read_before(self, now: float, moment: float) -> None:
        while self._unread:
            job_id, (dispatched_at, _) = next(iter(self._unread.items()))
            if dispatched_at >= moment:
                return
            self._mark_read(now, job_id)
