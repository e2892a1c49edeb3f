"""The life of each request at the desk, from admission to settlement. All of it is in memory:
`Desk` commits what this leaves in the books before any answer goes out."""

from dataclasses import dataclass

from appliance import clock
from appliance.admission.jobs import PRIORITY
from appliance.admission.limiter import Caller, Grant, Limiter, Refusal
from appliance.admission.limits import Limits
from appliance.admission.scheduler import Abort, Dispatch, Failure, Job, PoolScheduler, Shed
from appliance.billing.books import Books
from appliance.billing.charges import (
    GATEWAY_DIED,
    THE_BOX,
    Charge,
    Ending,
    OpenRequest,
    Outcome,
    charge_for,
    take_counts,
)
from appliance.billing.grace import Grace
from appliance.billing.holds import Hold
from appliance.gateway import messages
from appliance.gateway.catalog import (
    CANARIES,
    Catalog,
    CatalogUpdate,
    KeyEntry,
    TenantEntry,
    account_stopped,
    trust_group,
)
from appliance.gateway.desk import faults
from appliance.gateway.desk.moment import Moment
from appliance.gateway.desk.outbox import Outbox
from appliance.gateway.desk.pools import Pools
from appliance.gateway.desk.quotes import Quoter
from appliance.gateway.desk.reports import Reports
from appliance.protocol.errors import (
    CANCELLED,
    GAVE_WAY,
    MODEL_DISABLED,
    ApiError,
    Fault,
    as_early_refusal,
)
from appliance.protocol.meter import Counts

# A bar on streams is lifted when one ends. This only bounds how long a lost one could stand.
_STREAMS_BAR_SECONDS = 1.0
_THE_BOX = Caller(THE_BOX, Limits(), "", Limits())
_CANARIES = {key.id: (tenant, key) for tenant, key in CANARIES}


@dataclass(slots=True)
class Ticket:
    request: OpenRequest
    worker: int
    # Whose prompt it is, even where the box and not the tenant pays.
    key_id: str
    caller: Caller
    grant: Grant
    hold: Hold
    scheduler: PoolScheduler
    admitted: float
    # What the model's limits allow an engine to report.
    most_tokens: int
    # A count of its engine's was set aside.
    doubted: bool = False
    retried: bool = False


class Clerk:
    def __init__(
        self,
        desk_id: str,
        catalog: Catalog,
        books: Books,
        pools: Pools,
        reports: Reports,
        wait_seconds: float,
        batch_discount: int = 0,
    ) -> None:
        self._quoter = Quoter(desk_id, catalog, books, pools, batch_discount)
        self._catalog = catalog
        self._books = books
        self._pools = pools
        self._reports = reports
        self._wait_seconds = wait_seconds
        self._barred: set[int] = set()
        self._barred_on_streams: set[int] = set()
        self._dispatches: list[Dispatch] = []
        self._doubted_engines: set[int | None] = set()
        self.limiter = Limiter()
        self.tickets: dict[str, Ticket] = {}
        self.outbox = Outbox()
        self.grace: Grace | None = None

    def admit(self, now: Moment, worker: int, asked: messages.Admit) -> None:
        """The cheapest checks run first, and nothing is taken until all have passed."""
        catalog = self._catalog
        tenant, key = self._owner(asked.key_id)
        # A batch runs in spare capacity, so it takes nothing from its tenant's live allowance.
        is_live, caller = asked.is_billed and asked.batch_id is None, _THE_BOX
        if is_live:
            limits = catalog.tenant_limits[tenant.id]
            caller = Caller(tenant.id, limits, key.id, catalog.key_limits[key.id])
        try:
            if asked.engine_id is None and (fault := catalog.why_barred(key, now.at)):
                raise ApiError(fault)
            if refusal := self.limiter.precheck(now.seconds, caller):
                raise ApiError(self._bar(now, caller, refusal))
            quote = self._quoter.quote(now, tenant, key, asked)
            output_tokens = asked.sequences * quote.hold.max_tokens
            grant = self.limiter.take(now.seconds, caller, asked.prompt_tokens, output_tokens)
            if isinstance(grant, Refusal):
                raise ApiError(faults.over_limit(grant, asked.prompt_tokens))
        except ApiError as error:
            if is_live:
                self._reports.refusals.count(now, asked.id, tenant.id, 0, error.fault.code)
            self._say_refused(now, worker, asked.id, caller, error.fault)
            return
        scheduler = self._pools.schedulers[quote.pool.id]
        most_tokens = quote.pool.profile.context_length * asked.sequences
        self.tickets[asked.id] = Ticket(
            quote.request,
            worker,
            key.id,
            caller,
            grant,
            quote.hold,
            scheduler,
            now.seconds,
            most_tokens,
        )
        self._books.hold(quote.request)
        if asked.engine_id is not None:
            # Past the queue: it must get through a full pool, and must not count as demand.
            self._dispatch(now, Dispatch(asked.id, asked.engine_id, PRIORITY["dedicated"]))
            return
        wait_seconds = self._wait_seconds if asked.batch_id is None else asked.seconds_left / 2
        job = Job(
            id=asked.id,
            tenant_id=tenant.id,
            tier=tenant.tier if is_live else "batch",
            weight=tenant.weight,
            trust_group=trust_group(tenant, key)[0],
            prompt_tokens=asked.prompt_tokens,
            output_tokens=output_tokens,
            sequences=asked.sequences,
            prefix=asked.prefix,
            fingerprint=asked.fingerprint,
            deadline=now.seconds + min(wait_seconds, asked.seconds_left),
            engines=self._pools.holders_of_adapter.get(asked.adapter_id or 0),
            gives_way=asked.batch_id is not None,
            may_queue=not (is_live and tenant.early_429),
        )
        scheduler.submit(now.seconds, job)

    def retry(self, now: Moment, asked: messages.Retry) -> None:
        if ticket := self.tickets.get(asked.id):
            ticket.request.engine_id, ticket.retried = None, True
            self._books.checkpoint(ticket.request)
            ticket.scheduler.retry(now.seconds, asked.id, asked.failure)

    def report(self, now: Moment, report: messages.Report) -> None:
        for request_id, counts in report.progress:
            if ticket := self.tickets.get(request_id):
                self._take_counts(now, ticket, counts)
                self._books.checkpoint(ticket.request)
                ticket.scheduler.progress(now.seconds, request_id, ticket.request.completion_tokens)

    def finish(self, now: Moment, worker: int, finish: messages.Finish) -> None:
        charge = Charge()
        if ticket := self.tickets.get(finish.id):
            if finish.counts is None:
                ticket.request.engine_id = None
            else:
                self._take_counts(now, ticket, finish.counts)
            charge = self._close(now, ticket, finish.ending, finish.failure)
        self.outbox.to_worker[worker].append(messages.Settled(finish.id, charge))

    def worker_died(self, now: Moment, worker: int) -> None:
        orphans = [ticket for ticket in self.tickets.values() if ticket.worker == worker]
        for ticket in orphans:
            self._close(now, ticket, GATEWAY_DIED)
        if orphans:
            message = f"A worker died. Settled its {len(orphans)} requests at their checkpoints."
            self._reports.event(now, "warning", "worker_died", "gateway", message)

    def catalog_changed(self, now: Moment, update: CatalogUpdate) -> None:
        """What still waits is refused with its key, tenant or model. What runs goes on."""
        catalog = self._catalog
        changed = {tenant.id for tenant in update.tenants} | {key.tenant_id for key in update.keys}
        disabled = {model.name for model in catalog.offer.whole.models if model.disabled}
        for tenant_id in changed:
            self._unbar(tenant_id)
        for ticket in [*self.tickets.values()] if changed or disabled else ():
            request, (tenant, key) = ticket.request, self._owner(ticket.key_id)
            if request.engine_id is None:
                if fault := catalog.why_barred(key, now.at):
                    self.refuse(now, ticket, fault)
                elif request.model in disabled:
                    self.refuse(now, ticket, MODEL_DISABLED)
            elif tenant.state != "active" and request.admitted_at <= (tenant.streams_cut_at or 0):
                self.cut(ticket, account_stopped(tenant.state))

    def cancel(self, request_id: str) -> None:
        if ticket := self.tickets.get(request_id):
            self.cut(ticket, CANCELLED)

    def schedule(self, now: Moment) -> None:
        """Hands out free slots. Workers hear of it in `announce`."""
        for scheduler in self._pools.schedulers.values():
            for decision in scheduler.decide(now.seconds):
                if isinstance(decision, Dispatch):
                    self._dispatch(now, decision)
                elif isinstance(decision, Shed):
                    self.refuse(now, self.tickets[decision.job_id], faults.shed(decision))
                elif isinstance(decision, Abort):
                    self.cut(self.tickets[decision.job_id], GAVE_WAY)
                else:
                    subject = f"tenant {self._catalog.tenants[decision.tenant_id].name}"
                    engines = ", ".join(map(str, decision.engines))
                    message = f"One request was on engines {engines} as each failed. It is refused."
                    self._reports.event(now, "alert", "request_quarantined", subject, message)

    def announce(self, now: Moment) -> Outbox:
        """Everything that there is to say, less the dispatches that were refused meanwhile."""
        for dispatch in self._dispatches:
            if ticket := self.tickets.get(dispatch.job_id):
                dispatched = messages.Dispatched(
                    id=dispatch.job_id,
                    address=self._pools.ready[dispatch.engine_id].address,
                    priority=dispatch.priority,
                    max_tokens=ticket.hold.max_tokens,
                    lowered_by=ticket.hold.lowered_by,
                    allowance=self.limiter.allowance(now.seconds, ticket.caller),
                )
                self.outbox.to_worker[ticket.worker].append(dispatched)
        self._dispatches.clear()
        outbox, self.outbox = self.outbox, Outbox()
        return outbox

    def refuse(self, now: Moment, ticket: Ticket, fault: Fault) -> None:
        """Turns away a request that was admitted, and that no engine is working on."""
        request = ticket.request
        request.engine_id = None
        outcome: Outcome = "engine_failed" if ticket.retried else "refused"
        if self._owner(ticket.key_id)[0].early_429:
            fault = as_early_refusal(fault)
        recorded = ticket.retried or not self._books.withdraw(request)
        if not recorded and ticket.caller is not _THE_BOX:
            self._reports.refusals.count(
                now, request.id, request.tenant_id, request.pool_id, fault.code
            )
        self._close(now, ticket, Ending(outcome, fault.status, fault.code), recorded=recorded)
        self._say_refused(now, ticket.worker, request.id, ticket.caller, fault)

    def cut(self, ticket: Ticket, fault: Fault) -> None:
        self.outbox.to_worker[ticket.worker].append(messages.Cut(ticket.request.id, fault))

    def _owner(self, key_id: str) -> tuple[TenantEntry, KeyEntry]:
        if key := self._catalog.keys.get(key_id):
            return self._catalog.tenants[key.tenant_id], key
        return _CANARIES[key_id]

    def _dispatch(self, now: Moment, dispatch: Dispatch) -> None:
        ticket = self.tickets[dispatch.job_id]
        ticket.request.engine_id = dispatch.engine_id
        ticket.request.queue_us = round((now.seconds - ticket.admitted) * clock.SECOND)
        self._books.checkpoint(ticket.request)
        self._dispatches.append(dispatch)

    def _close(
        self,
        now: Moment,
        ticket: Ticket,
        ending: Ending,
        failure: Failure | None = None,
        *,
        recorded: bool = True,
    ) -> Charge:
        """The one exit: charges, releases the hold, refunds the reservation, frees the slot."""
        request = ticket.request
        del self.tickets[request.id]
        charge = charge_for(request, ending.outcome, doubted=ticket.doubted)
        if recorded:
            self._books.settle(request, ending, charge, now.at)
        if self.grace is not None:
            self.grace.settle(request.tenant_id, request.id, charge.cost_nano)
        if request.engine_id is None and ending.outcome != "client_left":
            self.limiter.cancel(now.seconds, ticket.grant)
            self._unbar(request.tenant_id)
        else:
            used = charge.prompt_tokens + charge.completion_tokens
            self.limiter.settle(now.seconds, ticket.grant, used)
        ticket.scheduler.finish(now.seconds, request.id, request.completion_tokens, failure)
        if request.tenant_id in self._barred_on_streams:
            self._unbar(request.tenant_id)
        return charge

    def _take_counts(self, now: Moment, ticket: Ticket, counts: Counts) -> None:
        request = ticket.request
        if take_counts(request, counts, ticket.most_tokens):
            return
        ticket.doubted = True
        # Once an engine: a faulty one would otherwise raise an alert with every request.
        if request.engine_id not in self._doubted_engines:
            self._doubted_engines.add(request.engine_id)
            message = (
                f"It reported impossible counts for request {request.id} (prompt {counts.prompt}, "
                f"cached {counts.cached}, output {counts.completion}). Such counts are not "
                "charged, and their records are marked estimated. Restart the engine."
            )
            subject = f"engine {request.engine_id}"
            self._reports.event(now, "alert", "counts_set_aside", subject, message)

    def _say_refused(
        self, now: Moment, worker: int, request_id: str, caller: Caller, fault: Fault
    ) -> None:
        allowance = self.limiter.allowance(now.seconds, caller)
        self.outbox.to_worker[worker].append(messages.Refused(request_id, fault, allowance))

    def _bar(self, now: Moment, caller: Caller, refusal: Refusal) -> Fault:
        """Tells workers to refuse the caller themselves, before they read a body."""
        fault = faults.over_limit(refusal, 0)
        seconds = refusal.retry_after if refusal.cap == "rpm" else None
        key_id = caller.key_id if refusal.scope == "key" else None
        allowance = self.limiter.allowance(now.seconds, caller)
        self._barred.add(caller.tenant_id)
        if refusal.cap == "streams":
            self._barred_on_streams.add(caller.tenant_id)
        self.outbox.to_all.append(
            messages.Barred(
                caller.tenant_id, key_id, seconds or _STREAMS_BAR_SECONDS, fault, allowance
            )
        )
        return fault

    def _unbar(self, tenant_id: int) -> None:
        if tenant_id in self._barred:
            self._barred.remove(tenant_id)
            self._barred_on_streams.discard(tenant_id)
            self.outbox.to_all.append(messages.Unbarred(tenant_id))
