"""The money's invariants, from books of the checker's own and raw SQL. It uses no billing code."""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from math import floor

from appliance.gateway import messages
from appliance.host.settings import Settings
from bench.whole_box.calls import Call, Usage
from bench.whole_box.disk import Disk
from bench.whole_box.layouts import LIST_RATES, MODELS, Layout
from bench.whole_box.world import MONTH_ENDS_AT, World

Rates = tuple[int, ...]

# How soon the gateway must notice a change, and how much output a crash may cost.
_NOTICE_SECONDS, _CHECKPOINT_SECONDS = 0.1, 1.5
_RECORDS = """
    SELECT seq, id, tenant_id, outcome, prompt_tokens, cached_tokens, completion_tokens, cost_nano,
        input_nano, cached_nano, output_nano
    FROM requests WHERE seq > ? ORDER BY seq"""
_SUMS = {
    "the daily totals": "SELECT tenant_id, sum(cost_nano) FROM totals GROUP BY 1",
    "the months' sums": "SELECT tenant_id, sum(spent_nano) FROM spend WHERE key_id = '' GROUP BY 1",
    "the keys' sums": "SELECT tenant_id, sum(spent_nano) FROM spend WHERE key_id > '' GROUP BY 1",
}


@dataclass(frozen=True)
class PriceChange:
    model: str
    # None for the list price.
    tenant_id: int | None
    made_at: float
    starts_at: float
    rates: Rates


class LedgerChecker:
    def __init__(self, world: World, disk: Disk, layout: Layout, settings: Settings) -> None:
        self._world, self._disk, self._settings = world, disk, settings
        self._customers = {customer.id: customer for customer in layout.customers}
        # Told by clients, the operator and the gateway.
        self.calls: dict[str, Call] = {}
        self.credits: Counter[int] = Counter()
        self.prices = [PriceChange(model, None, -1, -1, LIST_RATES) for model in MODELS]
        self.barred_since: dict[str, float] = {}
        self.dead_desks: dict[str, float] = {}
        self.had_handover = False
        self.costs: dict[str, int] = {}
        self._charges: Counter[int] = Counter()
        self._spent: Counter[object] = Counter()
        self._open: dict[str, int] = {}
        self._last_seq = 0

    def look(self) -> None:
        """After every commit."""
        require, read = self._world.require, self._disk.raw.execute
        for seq, call_id, tenant_id, outcome, *numbers in read(_RECORDS, [self._last_seq]):
            self._last_seq = seq
            self._take_record(self.calls[call_id], tenant_id, outcome, numbers)
        held: Counter[int] = Counter()
        admitted, before, self._open = set(), self._open, {}
        for call_id, tenant_id, hold in read("SELECT id, tenant_id, hold_nano FROM open_requests"):
            require(call_id not in self.costs, "a settled request holds nothing", call_id)
            self._open[call_id] = hold
            held[tenant_id] += hold
            if call_id not in before and self.calls[call_id].asked_at == self._world.now:
                admitted.add(tenant_id)
        accounts = "SELECT tenant_id, balance_nano, arrears_nano, held_nano FROM accounts"
        for tenant_id, balance, arrears, its_holds in read(accounts):
            line = self._customers[tenant_id].terms.credit_line_nano
            left = self.credits[tenant_id] - self._charges[tenant_id]
            facts = tenant_id, left, balance, arrears, its_holds
            require(left == balance - arrears, "credits - charges = balance - arrears", *facts)
            require(balance >= -line, "a balance stays above its floor", *facts)
            require(its_holds == held[tenant_id], "only open requests hold money", *facts)
            if tenant_id in admitted:
                require(its_holds <= left + line, "a hold is covered when it is taken", *facts)

    def desk_hears(self, desk: str, message: object, informed_at: float) -> None:
        if isinstance(message, messages.Admit):
            call = self.calls[message.id]
            call.desk, call.asked_at, call.informed_at = desk, self._world.now, informed_at
        elif isinstance(message, messages.Report):
            for call_id, counts in message.progress:
                self.calls[call_id].checkpoints.append((self._world.now, counts.completion))

    def desk_says(self, message: messages.ToWorker) -> None:
        world = self._world
        is_kept = self._disk.worked(world.now, world.now)
        if isinstance(message, messages.Dispatched):
            call = self.calls[message.id]
            world.require(call.id in self._open or not is_kept, "what runs is on disk", call)
            if not (call.was_dispatched or is_kept):
                world.note("request: dispatched in an outage", call.id)
            barred = self.barred_since.get(call.key_id, float("inf")) + _NOTICE_SECONDS
            world.require(call.informed_at <= barred, "a revoked key is refused", call)
            world.require(0 < message.max_tokens <= call.max_tokens, "max_tokens only falls", call)
            if message.max_tokens < call.max_tokens:
                world.note("request: max_tokens lowered", call.id)
                world.require(message.lowered_by, "the client is told of a shorter answer", call)
            call.was_dispatched, call.has_waited = True, call.asked_at != world.now
        elif isinstance(message, messages.Settled | messages.Refused):
            call = self.calls[message.id]
            told = message.charge.cost_nano if isinstance(message, messages.Settled) else 0
            call.closed_at, call.told_nano = call.closed_at or world.now, told
            if is_kept:
                world.require(call.id not in self._open, "an ended request holds nothing", call)
                billed = self.costs.get(call.id, 0)
                world.require(billed == told, "who saw the end has been billed", billed, call)

    def unfinished(self) -> str | None:
        if self._open:
            return f"requests still hold money: {[*self._open]}"
        waiting = [call.id for call in self.calls.values() if call.ending is None]
        return f"clients still wait: {waiting}" if waiting else None

    def conclude(self) -> None:
        require, read = self._world.require, self._disk.raw.execute
        for what, sql in _SUMS.items():
            found = +Counter(dict(read(sql).fetchall()))
            require(found == +self._charges, f"{what} equal the charges", found, self._charges)
        require(not read("SELECT 1 FROM spend WHERE held_nano").fetchall(), "no budget stays held")
        lost: Counter[tuple[str, int]] = Counter()
        for call in self.calls.values():
            if call.id not in self.costs and (call.usage or call.told_nano):
                self._world.note("request: lost with its desk in an outage", call.id)
                excused = call.desk in self.dead_desks and not self._worked_at(call.asked_at)
                require(excused, "each request that ran is charged", call)
                lost[call.desk, call.customer.id] += call.told_nano or 0
        grace = self._settings.outage.grace_budget * 10**9
        require(max(lost.values(), default=0) <= grace, "an outage loses at most the grace", lost)

    def _take_record(self, call: Call, tenant_id: int, outcome: str, numbers: list[int]) -> None:
        require = self._world.require
        usage, cost, rates = Usage(*numbers[:3]), numbers[3], tuple(numbers[4:])
        require(call.id not in self.costs, "each request is charged once", call)
        self.costs[call.id] = cost
        self._world.note(f"record: {outcome}", (call.id, cost))
        if call.is_shadow:
            require(not tenant_id and not cost, "a shadow is billed to nobody", call)
            return
        require(tenant_id == call.customer.id, "a request is billed to its tenant", call)
        require(rates in self._rates_for(call), "the price is that of the admission", rates, call)
        require(cost == _cost(usage, rates), "a cost is rounded once, half up", cost, usage, rates)
        if outcome == "gateway_died":
            self._judge_orphan(call, usage)
        else:
            require(usage == (call.owed or Usage()), "the charge is the table's", usage, call)
            require(call.told_nano in (None, cost), "the client was told the cost", cost, call)
        self._charges[tenant_id] += cost
        self._spend(call, cost)

    def _judge_orphan(self, call: Call, usage: Usage) -> None:
        require, disk = self._world.require, self._disk
        died = call.orphaned_at or self.dead_desks.get(call.desk)
        require(died, "only a dead process's requests are swept", call)
        if call.closed_at is not None and call.told_nano:
            require(not self._worked_at(call.closed_at), "a settlement is not lost", call)
        if call.is_batch:
            require(usage == Usage(), "an unanswered line of a batch is free", usage, call)
            return
        safe = [
            output
            for at, output in call.checkpoints
            if at + _CHECKPOINT_SECONDS < (died or 0) and disk.worked(at, at + _CHECKPOINT_SECONDS)
        ]
        made = (call.usage or Usage()).output
        fits = max(safe, default=0) <= usage.output <= made and usage.prompt in (0, call.prompt)
        require(fits, "an orphan pays up to its last checkpoint", usage, call)

    def _spend(self, call: Call, cost: int) -> None:
        if self.had_handover and not self._worked_at(call.asked_at):
            return  # Neither desk can see what the other admits on grace.
        customer = call.customer
        month = customer.id, (call.asked_at or 0) >= MONTH_ENDS_AT
        self._spent.update({month: cost, call.key_id: cost})
        if (budget := customer.terms.budget_nano) is not None:
            self._world.require(self._spent[month] <= budget, "a budget is kept", call)
        if call.key_id == customer.first_key and (limit := customer.key_limit_nano) is not None:
            self._world.require(self._spent[call.key_id] <= limit, "a key's limit is kept", call)

    def _rates_for(self, call: Call) -> list[Rates]:
        """The desk may or may not know yet of a change that was made a moment ago."""
        at = call.asked_at or 0.0
        own = [
            price
            for price in self.prices
            if price.model == call.model and price.tenant_id in (None, call.customer.id)
        ]
        sure = call.informed_at - _NOTICE_SECONDS
        found = []
        for known_until in (sure, *(p.made_at for p in own if sure < p.made_at <= at)):
            begun = [p for p in own if p.made_at <= known_until and p.starts_at <= at]
            found.append(max(begun, key=lambda p: (p.tenant_id is not None, p.starts_at)).rates)
        if call.is_batch:
            share = 100 - self._settings.batches.discount_percent
            return [tuple(rate * share // 100 for rate in rates) for rates in found]
        return found

    def _worked_at(self, moment: float | None) -> bool:
        return moment is None or self._disk.worked(moment, moment)


def _cost(usage: Usage, rates: Rates) -> int:
    tokens = usage.prompt - usage.cached, usage.cached, usage.output
    exact = Fraction(sum(count * rate for count, rate in zip(tokens, rates, strict=True)), 10**6)
    return floor(exact + Fraction(1, 2))
