"""What an operator does, through the functions behind the admin API, and tells the checker."""

from collections.abc import Callable
from functools import partial

from appliance import clock
from appliance.billing import credit
from appliance.billing.price_changes import NewPrice, set_price
from appliance.billing.running import cancel_request
from appliance.errors import Conflict, Invalid, NotFound, StoreUnavailable
from appliance.fleet import gpu_orders, pool_changes
from appliance.fleet.pool_orders import PoolChange, Restart
from appliance.registry.rollouts import moves, starting
from appliance.registry.rollouts.orders import Abort, Move, Start
from appliance.store.database import Store
from appliance.tenants.audit import Act
from appliance.tenants.keys import KeyTerms, add_key, revoke_key
from bench.whole_box.gateway import Site
from bench.whole_box.layouts import CHAT, LIST_RATES, MODELS, TYPICAL_NANO, Customer, Layout
from bench.whole_box.ledger_checks import PriceChange

_CHAMPION = "SELECT model_id FROM offers WHERE name = 'chat'"
_ASKS_FOR_RESTART = """
    SELECT name, trouble FROM pool_status s JOIN pools p ON p.id = pool_id
    WHERE enabled AND s.generation = p.generation
        AND (failed OR trouble LIKE '%--allow-downtime%')"""


class Operator:
    def __init__(self, site: Site, layout: Layout) -> None:
        self._site, self._layout = site, layout
        self._world, self._dice, self._ledger = site.world, site.world.dice, site.ledger
        self._store = Store(site.home.store)
        self.keys = {customer.id: customer.first_key for customer in layout.customers}
        self.orders: dict[Callable[[], object], float] = {
            self.top_up: 4,
            self.take_credit_away: 1,
            self.refund: 1,
            self.change_price: 3,
            self.revoke_key: 1.5,
            self.cancel_request: 1,
            self.start_rollout: 3,
            self.abort_rollout: 0.7,
            self.restart_pool: 1,
            self.resize_pool: 1,
            self.drain_gpu: 1,
        }

    @property
    def _act(self) -> Act:
        return Act("operator", self._world.wall())

    def give(self, order: Callable[[], object], name: str = "") -> None:
        try:
            order()
        except StoreUnavailable:
            self._world.note("order: refused in an outage")
        except (Conflict, Invalid, NotFound) as refusal:
            self._world.note("order: refused with a reason", refusal)
        else:
            self._world.note(f"order: {name or order.__name__.replace('_', ' ')}")

    def top_up(self, customer: Customer | None = None, requests: int | None = None) -> None:
        customer = customer or self._dice.choice(self._layout.customers)
        amount = (requests or self._dice.choice([1, 3, 10, 100])) * TYPICAL_NANO
        order = credit.TopUp(amount_nano=amount, reference=self._world.token_hex(8))
        book = partial(credit.top_up, self._store, self._act, customer.terms.name, order)
        self._book(customer, amount, book)
        if self._world.chance(0.2):
            # As a payment's webhook that comes twice.
            book()

    def take_credit_away(self) -> None:
        customer = self._dice.choice(self._layout.customers)
        sql = "SELECT balance_nano FROM accounts WHERE tenant_id = ?"
        amount = -max(1, self._store.value(sql, [customer.id]))
        order = credit.Adjustment(amount_nano=amount, reason="a chargeback")
        name = customer.terms.name
        self._book(customer, amount, partial(credit.adjust, self._store, self._act, name, order))

    def refund(self) -> None:
        paid = [call_id for call_id, cost in self._ledger.costs.items() if cost]
        if not paid:
            raise NotFound("Nothing has been charged.")
        call = self._ledger.calls[self._dice.choice(paid)]
        book = partial(credit.refund, self._store, self._act, credit.Refund(request_id=call.id))
        self._book(call.customer, self._ledger.costs[call.id], book)

    def change_price(self) -> None:
        dice, now = self._dice, self._world.now
        customer = dice.choice([None, None, *self._layout.customers])
        model, ahead = dice.choice(MODELS), dice.choice([0, 0, 2])
        rates = tuple(round(rate * dice.uniform(0.9, 1.1)) for rate in LIST_RATES)
        new = NewPrice(
            model=model,
            tenant=customer.terms.name if customer else None,
            input_nano=rates[0],
            cached_nano=rates[1],
            output_nano=rates[2],
            effective_at=clock.to_datetime(self._act.at + ahead * clock.SECOND),
            sole_operator=True,
        )
        set_price(self._store, self._act, new, self._site.settings.billing)
        tenant_id = customer.id if customer else None
        self._ledger.prices.append(PriceChange(model, tenant_id, now, now + ahead, rates))

    def revoke_key(self) -> None:
        """Its clients get a new one a little later."""
        customer = self._dice.choice(self._layout.customers)
        revoke_key(self._store, self._act, self.keys[customer.id])
        self._ledger.barred_since.setdefault(self.keys[customer.id], self._world.now)
        self._world.after(2, lambda: self.give(partial(self.issue_key, customer), "issue key"))

    def issue_key(self, customer: Customer) -> None:
        self.keys[customer.id] = add_key(self._store, self._act, customer.terms.name, KeyTerms()).id

    def cancel_request(self) -> None:
        running = self._store.execute("SELECT id FROM open_requests").fetchall() or [("none",)]
        cancel_request(self._store, self._act, self._dice.choice(running)[0])

    def start_rollout(self) -> None:
        dice, machine, champion = self._dice, self._site.machine, self._store.value(_CHAMPION)
        others = [each for each in self._layout.version_ids.items() if each[1] != champion]
        version, version_id = dice.choice(others)
        model, shadow = f"{CHAT}@{version}", dice.choice([0, 0, 50])
        order = Start(model=model, steps=dice.choice([(50,), (25, 50)]), shadow_percent=shadow)
        if self._world.chance(0.15):
            order = Start(model=model, replace=True)
        starting.start(self._store, self._act, order, self._site.settings.rollouts)
        if self._world.chance(0.3):
            dice.choice([machine.versions_that_crash, machine.versions_that_err]).add(version_id)
            self._world.note("fault: a bad version")
        for _ in range(dice.randrange(4)):
            self._world.after(dice.uniform(2, 10), lambda: self.give(self.advance_rollout))

    def advance_rollout(self) -> None:
        moves.advance(self._store, self._act, Move(model=CHAT, force="no time"))

    def abort_rollout(self) -> None:
        moves.abort(self._store, self._act, Abort(model=CHAT))

    def restart_pool(self) -> None:
        order = Restart(allow_downtime=self._world.chance(0.5))
        pool_changes.restart_pool(self._store, self._act, self._dice.choice(MODELS), order)

    def resize_pool(self) -> None:
        """Never above what the box began with, which is known to fit."""
        least = self._dice.randint(1, self._layout.minimums[CHAT])
        pool_changes.change_pool(self._store, self._act, CHAT, PoolChange(min_replicas=least))
        self._site.fleet.minimums[CHAT] = least

    def drain_gpu(self) -> None:
        uuid, gpus = self._dice.choice(self._layout.gpus).uuid, self._site.settings.gpus
        terms = gpu_orders.HoldTerms()
        gpu_orders.hold_gpu(self._store, self._act, gpus, uuid, "evacuate", terms)
        self._site.machine.cards[uuid].is_suspect = True

    def answer_alerts(self) -> None:
        """Does what the box asks for, and nothing else: the rest it must mend by itself."""
        store, gpus = self._store, self._site.settings.gpus
        held = "SELECT uuid FROM gpus WHERE standing IN ('cordoned', 'evacuate')"
        for (uuid,) in store.execute(held).fetchall():
            self.give(partial(gpu_orders.uncordon_gpu, store, self._act, gpus, uuid), "uncordon")
        for name, trouble in store.execute(_ASKS_FOR_RESTART).fetchall():
            order = Restart(allow_downtime=True, new_golden="--new-golden" in trouble)
            restart = partial(pool_changes.restart_pool, store, self._act, name, order)
            self.give(restart, "restart a pool that asks for it")
        if store.value("SELECT 1 FROM splits"):
            self.give(self.abort_rollout if self._world.chance(0.4) else self.advance_rollout)

    def _book(self, customer: Customer, amount: int, book: Callable[[], object]) -> None:
        """The checker looks as soon as it is committed, so it is told first."""
        self._ledger.credits[customer.id] += amount
        try:
            book()
        except BaseException:
            self._ledger.credits[customer.id] -= amount
            raise
