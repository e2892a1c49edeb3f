"""One step of the desk: decide a batch, commit it in one transaction, and only then answer.

It is handed its clock and its messages, so a test can drive it.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from appliance.billing.books import Books
from appliance.billing.grace import Grace
from appliance.billing.money import parse_amount
from appliance.errors import StoreUnavailable
from appliance.gateway import messages
from appliance.gateway.catalog import Catalog
from appliance.gateway.desk import faults
from appliance.gateway.desk.catalog_reader import read_update
from appliance.gateway.desk.clerk import Clerk
from appliance.gateway.desk.elsewhere import OtherDesks
from appliance.gateway.desk.moment import Moment
from appliance.gateway.desk.outbox import Outbox
from appliance.gateway.desk.pools import Pools
from appliance.gateway.desk.reports import Identity, Reports
from appliance.host.settings import Settings
from appliance.protocol.errors import GATEWAY_RESTARTING
from appliance.store.database import Store

log = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0
_OUTAGE_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Joined:
    """A worker has connected."""


@dataclass(frozen=True)
class Left:
    """A worker's connection has ended."""


Inbox = Sequence[tuple[int, messages.ToDesk | Joined | Left]]


class Desk:
    def __init__(
        self, store: Store, settings: Settings, me: Identity, is_alive: Callable[[str], bool]
    ) -> None:
        self._store = store
        self._lock_wait_ms: int = store.value("PRAGMA busy_timeout")
        self._grace_seconds = settings.outage.grace_seconds
        self._grace_nano = parse_amount(settings.outage.grace_budget)
        self._catalog = Catalog(settings.limits)
        self._books = Books(store)
        self._pools = Pools(settings.queue)
        self._reports = Reports(store, me, is_alive)
        self._clerk = Clerk(
            me.id,
            self._catalog,
            self._books,
            self._pools,
            self._reports,
            settings.queue.wait_seconds,
            settings.batches.discount_percent,
        )
        self._others = OtherDesks(store, me.id, is_alive)
        self._report_due = self._chores_due = self._retry_due = -math.inf
        # The revision that workers have been sent, and the one that the store says so of.
        self._sent_revision = self._reported_revision = 0
        self._stopping = self._retiring = False

    @property
    def pending_settlements(self) -> int:
        return self._books.pending_settlements

    def step(self, now: Moment, inbox: Inbox) -> Outbox:
        # An admission reads the balance under the write lock. Nothing else needs it to decide.
        admissions = [message.id for _, message in inbox if isinstance(message, messages.Admit)]
        decided = False

        def decide() -> None:
            nonlocal decided
            if not decided:
                decided = True
                self._decide(now, inbox)

        if not admissions:
            decide()
        if admissions or self._books.has_changes or self._must_report(now):
            committed = self._commit(now, decide)
            decide()
            if not committed:
                self._admit_on_grace(now, admissions)
        self._sent_revision = self._catalog.revision
        return self._clerk.announce(now)

    def stand_by(self, now: Moment, joined: Sequence[int]) -> Outbox:
        """Until it may admit: keeps workers informed, and writes nothing."""
        self._decide(now, [(worker, Joined()) for worker in joined])
        self._sent_revision = self._catalog.revision
        return self._clerk.announce(now)

    def retire(self) -> None:
        """Workers are to take no new work. What they have begun is still admitted and settled."""
        self._retiring = True
        self._clerk.outbox.to_all.append(messages.Retiring())

    def cut_everything(self) -> None:
        """The time for draining is over."""
        self._stopping = True

    def _decide(self, now: Moment, inbox: Inbox) -> None:
        clerk = self._clerk
        with contextlib.suppress(StoreUnavailable):
            self._follow_store(now)
            self._count_other_desks(now, inbox)
        for worker, message in inbox:
            match message:
                case messages.Admit():
                    clerk.admit(now, worker, message)
                case messages.Finish():
                    clerk.finish(now, worker, message)
                case messages.Report():
                    clerk.report(now, message)
                case messages.Refusals():
                    self._reports.refusals.add(now, message)
                case messages.Retry():
                    clerk.retry(now, message)
                case Joined():
                    clerk.outbox.to_worker[worker].append(self._catalog.whole())
                    if self._retiring:
                        clerk.outbox.to_worker[worker].append(messages.Retiring())
                case Left():
                    clerk.worker_died(now, worker)
        clerk.schedule(now)
        if self._stopping:
            for ticket in clerk.tickets.values():
                clerk.cut(ticket, GATEWAY_RESTARTING)

    def _follow_store(self, now: Moment) -> None:
        if self._store.revision() != self._catalog.revision:
            update = read_update(self._store, self._catalog.revision)
            self._catalog.apply(update)
            self._clerk.outbox.to_all.append(update)
            if update.offer is not None:
                self._pools.configure(now, update.offer)
            self._clerk.catalog_changed(now, update)
            cancelled = self._store.execute("SELECT id FROM open_requests WHERE cancelled")
            for (request_id,) in cancelled.fetchall():
                self._clerk.cancel(request_id)
        if now.seconds >= self._chores_due:
            self._chores_due = now.seconds + _REPORT_SECONDS
            self._clerk.limiter.forget_idle(now.seconds)
            self._pools.observe(now, self._store)

    def _count_other_desks(self, now: Moment, inbox: Inbox) -> None:
        admitting = any(isinstance(message, messages.Admit) for _, message in inbox)
        if elsewhere := self._others.recount(now, admitting=admitting):
            self._clerk.limiter.elsewhere = elsewhere.streams
            self._pools.count_elsewhere(elsewhere.by_engine)

    def _must_report(self, now: Moment) -> bool:
        return now.seconds >= self._report_due or self._sent_revision != self._reported_revision

    def _commit(self, now: Moment, decide: Callable[[], None]) -> bool:
        if now.seconds < self._retry_due:
            return False
        reporting = self._must_report(now)
        try:
            with self._store.write():
                decide()
                # SQLite may roll back by itself when a read in the transaction fails.
                if not self._store.connection.in_transaction:
                    raise StoreUnavailable("The store had an I/O error.")
                self._books.write()
                if reporting:
                    self._reports.write(now, self._sent_revision, self._pools)
        except StoreUnavailable as error:
            self._store_failed(now, error)
            return False
        settled = self._books.pending_settlements
        self._books.committed()
        if reporting:
            self._reports.committed()
            self._report_due = now.seconds + _REPORT_SECONDS
            self._reported_revision = self._sent_revision
        if self._clerk.grace is not None:
            self._store_returned(now, self._clerk.grace, settled)
        return True

    def _store_failed(self, now: Moment, error: StoreUnavailable) -> None:
        self._retry_due = now.seconds + _OUTAGE_RETRY_SECONDS
        # Only a commit that writes something shows that a full disk has room again.
        self._report_due = -math.inf
        if self._clerk.grace is None:
            self._clerk.grace = Grace(now.seconds, self._grace_seconds, self._grace_nano)
            self._wait_for_lock(0)
            message = f"{error} Admitting on grace for up to {self._grace_seconds:g} s."
            self._reports.event(now, "alert", "store_failed", "store", message)

    def _store_returned(self, now: Moment, grace: Grace, settled: int) -> None:
        self._clerk.grace = None
        self._wait_for_lock(self._lock_wait_ms)
        message = (
            f"The store works again after {now.seconds - grace.began:.0f} s. "
            f"Admitted {grace.admitted} requests on grace, and applied {settled} settlements."
        )
        self._reports.event(now, "info", "store_returned", "store", message)

    def _wait_for_lock(self, milliseconds: int) -> None:
        self._store.connection.execute(f"PRAGMA busy_timeout = {milliseconds}")

    def _admit_on_grace(self, now: Moment, admissions: list[str]) -> None:
        """These are not on disk, so each counts against its tenant's grace, or is turned away."""
        clerk = self._clerk
        assert clerk.grace is not None
        for request_id in admissions:
            if ticket := clerk.tickets.get(request_id):
                tenant_id, hold = ticket.request.tenant_id, ticket.request.hold_nano
                if clerk.grace.admit(now.seconds, tenant_id, request_id, hold):
                    line = "admitted on grace: request %s, tenant %d, hold %d nano"
                    log.warning(line, request_id, tenant_id, hold)
                else:
                    clerk.refuse(now, ticket, faults.STORE_AWAY)
