"""A seeded state machine over the production desk, credit code and store.

After every operation each account is compared with books that this file keeps by its own
arithmetic, straight from the table of endings in docs/billing.md.

    python -m bench.ledger_soak --operations 1000000
"""

import argparse
import logging
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from appliance import clock
from appliance.billing import credit
from appliance.billing.charges import Ending, Outcome
from appliance.billing.price import Rates
from appliance.billing.verification import verify_ledger
from appliance.errors import Conflict
from appliance.gateway import messages
from appliance.gateway.desk.desk import Inbox, Left
from appliance.gateway.desk.moment import Moment
from appliance.protocol.meter import Counts
from appliance.tenants.keys import KeyTerms
from bench.desk_rig import LIST_RATES, Rig

_OUTCOMES: list[Outcome] = ["completed", "completed", "client_left", "engine_failed", "refused"]
_ACCOUNTS = """SELECT name, balance_nano, arrears_nano, held_nano, credit_line_nano,
                   (SELECT coalesce(sum(owed_nano), 0) FROM arrears a
                    WHERE a.tenant_id = t.id AND state = 'owed')
               FROM tenants t JOIN accounts ON tenant_id = t.id"""


@dataclass(frozen=True)
class _Request:
    tenant: str
    worker: int
    rates: Rates
    counted: int
    most_output: int
    counts: Counts = Counts()  # noqa: RUF009

    def cost(self, prompt: int, cached: int, output: int) -> int:
        rates = self.rates
        exact = (prompt - cached) * rates.input_nano + cached * rates.cached_nano
        return math.floor(Fraction(exact + output * rates.output_nano, 10**6) + Fraction(1, 2))

    @property
    def hold(self) -> int:
        return self.cost(self.counted, 0, self.most_output)

    def charge(self, outcome: Outcome) -> int:
        counts = self.counts
        if outcome == "refused" or (outcome == "engine_failed" and not counts.completion):
            return 0
        prompt = self.counted if counts.prompt is None else counts.prompt
        return self.cost(prompt, counts.cached or 0, counts.completion)


class Soak:
    def __init__(self, folder: Path, seed: int) -> None:
        self.rig = rig = Rig(folder)
        self.done: Counter[str] = Counter()
        self._random = random.Random(seed)
        for store in (rig.store, rig.desk_store):
            store.execute("PRAGMA synchronous = OFF")
        limited = KeyTerms(spend_limit_nano=10**8, spend_limit_monthly=True)
        self._keys = {
            "plain": rig.tenant("plain", "0"),
            "invoiced": rig.tenant("invoiced", "0", credit_line_nano=2 * 10**7),
            "budgeted": rig.tenant("budgeted", "0", budget_nano=2 * 10**8),
            "limited": rig.tenant("limited", "0", limited),
        }
        self._prices = [(0, LIST_RATES)]
        # Credits less charges, as the store should have them, and what the desk has yet to add.
        self._net: Counter[str] = Counter()
        self._pending: Counter[str] = Counter()
        self._running: dict[str, _Request] = {}
        self._on_disk: dict[str, _Request] = {}
        self._last_finish: Inbox = []
        self._last_top_up: tuple[str, credit.TopUp] | None = None
        self._outage: ExitStack | None = None

    def run(self, operations: int) -> None:
        anytime: dict[Callable[[], None], int] = {
            self._admit: 30,
            self._progress: 15,
            self._finish: 20,
            self._redeliver: 3,
            self._kill_worker: 1,
            self._kill_desk: 1,
            self._step_clock: 2,
            self._toggle_outage: 1,
        }
        needing_the_store = {self._top_up: 6, self._correct: 3, self._change_price: 1}
        for _ in range(operations):
            weights = anytime | ({self._toggle_outage: 8} if self._outage else needing_the_store)
            [operation] = self._random.choices([*weights], [*weights.values()])
            operation()
            self.done[operation.__name__.strip("_")] += 1
            self._check()
        self._kill_desk()
        self._check()
        assert (mismatch := verify_ledger(self.rig.store).mismatch) is None, mismatch

    def _check(self) -> None:
        held: Counter[str] = Counter()
        for request in self._on_disk.values():
            held[request.tenant] += request.hold
        for name, balance, arrears, on_hold, line, owed in self.rig.store.execute(_ACCOUNTS):
            assert balance - arrears == self._net[name], f"{name}: the ledger equation is broken"
            assert balance >= -line, f"{name}: below its floor"
            assert on_hold == held[name], f"{name}: holds differ"
            assert arrears == owed, f"{name}: arrears differ from their rows"
            self.done["steps in arrears"] += arrears > 0

    def _step(self, inbox: Inbox) -> list[messages.ToWorker]:
        self.rig.pass_time(0.3)
        return [answer for batch in self.rig.step(inbox).to_worker.values() for answer in batch]

    def _commit(self) -> None:
        if self._outage is None:
            self._net.update(self._pending)
            self._pending.clear()
            self._on_disk = dict(self._running)

    def _admit(self) -> None:
        pick = self._random
        tenant, worker, n = pick.choice([*self._keys]), pick.randrange(3), pick.choice([1, 1, 3])
        asked = self.rig.admission(
            self._keys[tenant], pick.randint(1, 900), pick.randint(1, 900), n
        )
        [answer] = self._step([(worker, asked)])
        if isinstance(answer, messages.Dispatched):
            begun = [price for price in self._prices if price[0] <= self.rig.now.at]
            _, rates = max(reversed(begun), key=lambda price: price[0])
            most = n * answer.max_tokens
            self._running[asked.id] = _Request(tenant, worker, rates, asked.prompt_tokens, most)
            self.done["admitted on grace" if self._outage else "admitted"] += 1
        self._commit()

    def _advance(self) -> tuple[str, _Request]:
        pick = self._random
        request_id = pick.choice([*self._running])
        request = self._running[request_id]
        # Now and then the engine counts more than we did, which is how arrears arise.
        prompt = request.counted * pick.choice([1] * 9 + [20])
        output = pick.randint(request.counts.completion, request.most_output)
        counts = Counts(prompt, pick.choice([None, 0, pick.randint(0, prompt)]), output)
        self._running[request_id] = replace(request, counts=counts)
        return request_id, self._running[request_id]

    def _progress(self) -> None:
        if self._running:
            request_id, request = self._advance()
            self._step([(request.worker, messages.Report([(request_id, request.counts)]))])
            self._commit()

    def _finish(self) -> None:
        if not self._running:
            return
        early = self._random.random() < 0.2
        request_id, request = next(iter(self._running.items())) if early else self._advance()
        outcome = self._random.choice(_OUTCOMES)
        finish = messages.Finish(request_id, Ending(outcome, 200), request.counts)
        self._last_finish = [(request.worker, finish)]
        [settled] = self._step(self._last_finish)
        assert isinstance(settled, messages.Settled)
        assert settled.charge.cost_nano == request.charge(outcome)
        self._pending[request.tenant] -= request.charge(outcome)
        del self._running[request_id]
        self._commit()

    def _redeliver(self) -> None:
        self._step(self._last_finish)
        if self._last_top_up and self._outage is None:
            credit.top_up(self.rig.store, self.rig.act, *self._last_top_up)

    def _kill_worker(self) -> None:
        worker = self._random.randrange(3)
        self._step([(worker, Left())])
        for request_id, request in [*self._running.items()]:
            if request.worker == worker:
                self._pending[request.tenant] -= request.charge("gateway_died")
                del self._running[request_id]
        self._commit()

    def _kill_desk(self) -> None:
        self.rig.kill_desk()
        self._running.clear()
        self._pending.clear()
        for request in self._on_disk.values():
            self._pending[request.tenant] -= request.charge("gateway_died")
        self._end_outage()
        self.rig.start_desk()
        self.rig.desk_store.execute("PRAGMA synchronous = OFF")
        self._commit()

    def _toggle_outage(self) -> None:
        if self._outage is None:
            self._outage = ExitStack()
            self._outage.enter_context(self.rig.locked_store())
        else:
            self._end_outage()
            self._step([])
            self._commit()

    def _end_outage(self) -> None:
        if self._outage is not None:
            self._outage.close()
            self._outage = None

    def _step_clock(self) -> None:
        """Mostly forward, often past a month's end. Months close as the controller closes them."""
        rig = self.rig
        jump = round(self._random.uniform(-20, 22) * clock.DAY)
        rig.now = Moment(max(rig.now.at + jump, 365 * clock.DAY), rig.now.seconds)
        if self._outage is None and self._random.random() < 0.3:
            first = f"{clock.day_of(rig.now.at)[:7]}-01"
            rig.store.execute("UPDATE box SET open_from = max(open_from, ?)", [first])

    def _top_up(self) -> None:
        tenant = self._random.choice([*self._keys])
        reference = f"payment-{self.done['top_up']}"
        order = credit.TopUp(amount_nano=self._random.randint(1, 10**7), reference=reference)
        credit.top_up(self.rig.store, self.rig.act, tenant, order)
        self._net[tenant] += order.amount_nano
        self._last_top_up = tenant, order

    def _correct(self) -> None:
        store, act, tenant = self.rig.store, self.rig.act, self._random.choice([*self._keys])
        kind = self._random.randrange(3)
        with suppress(Conflict):
            if kind == 0:
                amount = -self._random.randint(1, 10**7)
                credit.adjust(store, act, tenant, credit.Adjustment(amount_nano=amount, reason="-"))
            elif kind == 1:
                amount = credit.write_off(
                    store, act, tenant, credit.WriteOff(reason="-")
                ).amount_nano
            else:
                last = """SELECT r.id, name FROM requests r JOIN tenants t ON t.id = tenant_id
                          ORDER BY seq DESC LIMIT 1"""
                amount = 0
                for request_id, tenant in store.execute(last).fetchall():  # noqa: B007
                    credit.refund(store, act, credit.Refund(request_id=request_id, amount_nano=7))
                    amount = 7
            self._net[tenant] += amount

    def _change_price(self) -> None:
        pick = self._random
        if len(self._prices) < 200:
            uncached = pick.choice([0, *[pick.randint(1, 3 * 10**9)] * 9])
            rates = Rates(uncached, pick.randint(0, uncached), pick.randint(0, 6 * 10**9))
            starts = self.rig.now.at + pick.choice([0, 10 * clock.SECOND, clock.DAY])
            self.rig.set_price(rates, starts)
            self._prices.append((starts, rates))


def main() -> None:
    parser = argparse.ArgumentParser(description="Keeps the ledger equation at every step.")
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run of 20,000")
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    began, done = time.monotonic(), Counter[str]()
    for run, start in enumerate(range(0, arguments.operations, 20_000)):
        seed = arguments.seed + run
        with tempfile.TemporaryDirectory() as folder:
            soak = Soak(Path(folder), seed)
            try:
                soak.run(min(20_000, arguments.operations - start))
            except AssertionError as error:
                raise SystemExit(f"Seed {seed} fails: {error}") from error
            finally:
                soak.rig.close()
            done += soak.done
    print(f"{arguments.operations:,} operations held, in {time.monotonic() - began:.0f} s")
    for name, count in done.most_common():
        print(f"  {name.replace('_', ' '):<20}{count:>10,}")


if __name__ == "__main__":
    main()
