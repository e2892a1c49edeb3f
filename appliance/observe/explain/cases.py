"""Finds what is to be explained, an alert, a request, a refusal or a pool, and explains it."""

from typing import Any

from appliance.analytics.archive import archived_table
from appliance.billing.request_records import bare_request_id
from appliance.clock import SECOND, Micros, from_datetime, to_datetime
from appliance.errors import NotFound, did_you_mean
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe import runbooks
from appliance.observe.alerts import book
from appliance.observe.alerts.degraded import with_degraded
from appliance.observe.alerts.views import Alert
from appliance.observe.explain.evidence import Span
from appliance.observe.explain.gathering import Inquiry
from appliance.observe.explain.ranking import seconds_text, weigh
from appliance.observe.explain.views import Cause, Explanation, Finding, Step
from appliance.observe.slo.objectives import InForce
from appliance.observe.slo.tallies import Series
from appliance.observe.slo.tally import SHED_CODES, Record, Tally
from appliance.protocol.errors import KINDS
from appliance.store.database import Store
from appliance.tenants.checks import check_text

Row = dict[str, Any]

# An alert of one of these runbooks is its own cause.
_SELF_EVIDENT: dict[str, tuple[Cause, str]] = {
    runbooks.GPU: ("gpu", "See `tokenbooth gpu list`."),
    runbooks.CRASH: ("engine", "Read `tokenbooth pool logs`, then `tokenbooth pool restart`."),
    runbooks.GATEWAY: ("gateway", "See `tokenbooth status` and the gateway's log."),
    runbooks.ISOLATION: ("engine", "See `tokenbooth isolation status`."),
    runbooks.STORE: ("host", "Run `tokenbooth doctor`."),
    runbooks.OTHER: ("host", "See `tokenbooth events`."),
}
_REFUSALS: dict[int, tuple[str, str]] = {
    401: ("Its key was wrong, expired or revoked.", "See `tokenbooth key list`."),
    402: ("The tenant's money did not cover it.", "See `tokenbooth tenant show {tenant}`."),
    403: ("The tenant or its key was not allowed to.", "See `tokenbooth tenant show {tenant}`."),
    404: ("It named what does not exist for this key.", "See `tokenbooth model list`."),
    429: ("It was over a limit of the tenant or key.", "See `tokenbooth tenant show {tenant}`."),
}
_INVALID = ("The request itself was at fault.", "The error that the client got names the cause.")
_OUR_REFUSALS = {"store_unavailable": runbooks.STORE, "model_unavailable": runbooks.OTHER}


class Explainer:
    def __init__(self, store: Store, home: Home, settings: Settings, now: Micros) -> None:
        self._store, self._home, self._settings, self._now = store, home, settings, now

    def explain(self, what: str | None) -> Explanation:
        store, now = self._store, self._now
        what = what and what.strip()
        check_text("thing to explain", what)
        alerts = with_degraded(self._home, book.list_alerts(store, now, resolved=True, limit=1000))
        if what is None:
            if not alerts or alerts[0].resolved_at:
                raise NotFound("No alert is firing. Give an alert's id, a request's id or a pool.")
            return self._of_alert(alerts[0])
        for alert in alerts:
            if what.removeprefix("#") in (str(alert.id), alert.name):
                return self._of_alert(alert)
        if number := book.AN_ID.fullmatch(what):
            return self._of_alert(book.get_alert(store, int(number[1]), now))
        pools = dict(store.execute("SELECT name, id FROM pools"))
        if what in pools:
            inquiry = Inquiry(store, self._settings, pools[what], now)
            span = inquiry.trouble(now, now)
            return self._told(f"Pool {what}", [], pools[what], span, runbooks.SLO)
        if found := self._of_request(bare_request_id(what)):
            return found
        if what in book.known_names(store):
            raise NotFound(f"No {what} alert has fired. See `tokenbooth alert list --all`.")
        hint = did_you_mean(what, {*pools, *(alert.name for alert in alerts)})
        hint = hint or " Of refusals, only a sample of the latest 10,000 is kept by id."
        raise NotFound(f"There is no alert, request or pool '{what}'.{hint}")

    def _told(
        self,
        title: str,
        facts: list[str],
        pool_id: int | None,
        span: Span,
        runbook: str,
        own: Finding | None = None,
        tier: str = "shared",
    ) -> Explanation:
        pool = self._store.value("SELECT name FROM pools WHERE id = ?", [pool_id])
        causes: list[Finding] = []
        steps: list[Step] = []
        if pool_id and pool:
            inquiry = Inquiry(self._store, self._settings, pool_id, self._now)
            causes, steps = weigh(inquiry.evidence(span, tier))
        if own:
            causes = [own, *(finding for finding in causes if finding.cause != own.cause)]
        if runbook == runbooks.SLO and causes and causes[0].cause in ("demand", "queue"):
            runbook = runbooks.CAPACITY
        return Explanation(
            title=title,
            facts=facts,
            pool=pool,
            since=to_datetime(span[0]),
            until=to_datetime(span[1]),
            causes=causes,
            steps=steps,
            runbook=runbook,
        )

    def _of_alert(self, alert: Alert) -> Explanation:
        fired_at = from_datetime(alert.fired_at)
        until = from_datetime(alert.resolved_at) if alert.resolved_at else self._now
        state = f"resolved at {alert.resolved_at:%H:%M:%S}" if alert.resolved_at else "still firing"
        facts = [alert.summary, f"Fired at {alert.fired_at:%Y-%m-%d %H:%M:%S} UTC, {state}."]
        tier = alert.subject.rpartition(", tier ")[2] if alert.name.endswith("_burn") else None
        pool_id, span, own = self._pool_of(alert, fired_at), (fired_at, until), None
        if pool_id:
            inquiry = Inquiry(self._store, self._settings, pool_id, self._now)
            if alert.runbook in (runbooks.SLO, runbooks.KV):
                span = inquiry.trouble(fired_at, until, tier, is_acute=alert.urgency == "page")
            else:
                span = inquiry.around(fired_at)
        if alert.name.startswith("rollout_"):
            advice = f"See `tokenbooth rollout show {alert.subject.removeprefix('rollout ')}`."
            own = Finding(cause="rollout", text=alert.summary, advice=advice, weight=1)
        elif alert.runbook in _SELF_EVIDENT:
            cause, advice = _SELF_EVIDENT[alert.runbook]
            own = Finding(cause=cause, text=alert.summary, advice=advice, weight=1)
        elif not pool_id:
            own = self._without_pool(fired_at, until)
        title = f"Alert {alert.id}: {alert.name} ({alert.urgency}) on {alert.subject}"
        return self._told(title, facts, pool_id, span, alert.runbook, own, tier or "shared")

    def _pool_of(self, alert: Alert, at: Micros) -> int | None:
        """A rollout's is its challenger's, and a GPU's that of its last engine.

        A pool that has closed since has given up its name.
        """
        found: int | None = self._store.value(
            """SELECT coalesce(
                (SELECT id FROM pools WHERE name IN (:pool, :pool || '~' || id)
                 AND created_at <= :at ORDER BY id DESC),
                (SELECT pools.id FROM rollouts JOIN pools ON model_id = challenger_id
                 WHERE 'rollout ' || rollouts.name = :subject AND started_at <= :at
                 ORDER BY rollouts.id DESC, pools.id DESC),
                (SELECT pool_id FROM engines, json_each(gpus) AS gpu
                 WHERE 'gpu ' || gpu.value = :subject AND created_at <= :at
                 ORDER BY engines.id DESC))""",
            {"pool": alert.pool, "subject": alert.subject, "at": at},
        )
        return found

    def _without_pool(self, fired_at: Micros, until: Micros) -> Finding | None:
        ours = tuple(code for code, kind in KINDS.items() if kind.status >= 500)
        query = f"""SELECT code, sum(count) FROM refusals WHERE minute_at BETWEEN ? AND ?
                    AND pool_id = 0 AND code IN {ours} GROUP BY code ORDER BY 2 DESC"""
        found = self._store.execute(query, [fired_at - 3600 * SECOND, until])
        if not (counts := ", ".join(f"{count:,} with {code}" for code, count in found)):
            return None
        text = f"Requests were refused before a pool was chosen: {counts}."
        return Finding(cause="gateway", text=text, advice="See `tokenbooth events`.", weight=1)

    def _of_request(self, request_id: str) -> Explanation | None:
        def find(table: str) -> Row | None:
            query = f"""SELECT r.*, t.name AS tenant FROM {table} AS r
                        LEFT JOIN tenants t ON t.id = r.tenant_id WHERE r.id = ?"""
            return self._store.row(Row, query, [request_id])

        if row := find("requests") or find("open_requests"):
            return self._of_record(row)
        if row := find("recent_refusals"):
            return self._of_refusal(row)
        archived = archived_table(self._store, request_id)
        return self._of_record(row) if archived and (row := find(archived)) else None

    def _of_record(self, row: Row) -> Explanation:
        began, ended = row["admitted_at"], row.get("settled_at", self._now)
        where = f"on engine {row['engine_id']}" if row["engine_id"] else "on no engine"
        facts = [
            f"From {row['tenant'] or 'the box itself'} ({row['tier']}) for {row['model']} "
            f"({row['arm']}), {where}, admitted at {to_datetime(began):%Y-%m-%d %H:%M:%S} UTC."
        ]
        state, own = "running" if row["engine_id"] else "waiting for a slot", None
        if "outcome" in row:
            record = Record(*(row[name] for name in Record._fields))
            code = f" {record.error_code}" if record.error_code else ""
            state = f"{record.outcome.replace('_', ' ')} ({record.status}{code})"
            facts += self._timing(record)
            if record.status < 500 and record.error_code not in (None, "client_left", *SHED_CODES):
                own = _tenants_own(record.status, row["tenant"])
        inquiry = Inquiry(self._store, self._settings, row["pool_id"], self._now)
        span = inquiry.around(began)[0], inquiry.around(ended)[1]
        title = f"Request {row['id']}: {state}"
        return self._told(title, facts, row["pool_id"], span, runbooks.SLO, own, row["tier"])

    def _timing(self, record: Record) -> list[str]:
        objectives, tally = InForce(self._store)[Series(record.pool_id, record.tier)], Tally()
        tally.take(record, objectives)
        queue, first = record.queue_us, record.first_token_us
        times = {
            "Queue": queue,
            "prefill": None if first is None or queue is None else first - queue,
            "each token": record.per_token_us,
            "in all": record.duration_us,
        }
        known = [
            f"{name} {seconds_text(us / SECOND)}" for name, us in times.items() if us is not None
        ]
        facts = [
            f"{record.prompt_tokens:,} prompt tokens ({record.cached_tokens:,} cached), "
            f"{record.completion_tokens:,} of output."
        ]
        facts += [", ".join(known).capitalize() + "."] if known else []
        if tally.slow_first_tokens:
            limit = seconds_text(record.first_token_limit(objectives) / SECOND)
            facts.append(f"Its first token missed the objective of {limit}.")
        if tally.slow_decodes:
            limit = seconds_text(objectives.per_token_seconds)
            facts.append(f"Its tokens missed the objective of {limit} each.")
        return [*facts, "It met its objectives."] if tally.good else facts

    def _of_refusal(self, row: Row) -> Explanation:
        at, code, tenant = row["at"], row["code"], row["tenant"]
        status = KINDS[code].status if code in KINDS else 400
        title = f"Request {row['id']}: refused ({status} {code})"
        when = f"{to_datetime(at):%Y-%m-%d %H:%M:%S} UTC"
        facts = [f"From {tenant or 'no known tenant'} at {when}. It cost nothing."]
        if code in SHED_CODES and row["pool_id"]:
            inquiry = Inquiry(self._store, self._settings, row["pool_id"], self._now)
            span = inquiry.trouble(at, inquiry.around(at)[1], is_acute=True)
            return self._told(title, facts, row["pool_id"], span, runbooks.SLO)
        if status < 500:
            return self._told(title, facts, None, (at, at), "", _tenants_own(status, tenant))
        text = f"The box could not take it: {code.replace('_', ' ')}."
        own = Finding(cause="gateway", text=text, advice="See `tokenbooth events`.", weight=1)
        runbook = _OUR_REFUSALS.get(code, runbooks.GATEWAY)
        return self._told(title, facts, None, (at, at), runbook, own)


def _tenants_own(status: int, tenant: str | None) -> Finding:
    text, advice = _REFUSALS.get(status, _INVALID)
    return Finding(cause="limit", text=text, advice=advice.format(tenant=tenant), weight=1)
