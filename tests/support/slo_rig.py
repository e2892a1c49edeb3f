"""A store with a pool and tenants, on which the SLO and alert rounds are turned by hand."""

import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from appliance.clock import DAY, MINUTE, SECOND, day_of
from appliance.host.settings import Settings
from appliance.observe.alerts import book
from appliance.observe.alerts.keeper import AlertKeeper
from appliance.observe.explain.cases import Explainer
from appliance.observe.slo.follower import follow
from appliance.observe.slo.report import report
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.rollout_rig import MODEL, Rig

SLOW = {"first_token_us": 3 * SECOND, "queue_us": 2_900_000, "duration_us": 5 * SECOND}
FAILED = {
    "outcome": "engine_failed",
    "status": 502,
    "error_code": "engine_failed",
    "first_token_us": None,
}
_ZEROS = "price_id input_nano cached_nano output_nano cached_tokens estimated".split()  # noqa: SIM905
_ids = itertools.count()


class SloRig(Rig):
    """Two engines of one pool, on a GPU each. The clock starts at a noon."""

    def __init__(self, home, store, **settings):
        store.execute("PRAGMA synchronous = OFF")
        super().__init__(home, store, least=2)
        self.now += 3 * DAY // 2 - self.now % DAY
        self.pool_id = self.pool().id
        # No rig has a canary, and no test may depend on how full this disk is.
        calm = {"isolation": {"canary_stale_seconds": 864_000}}
        alerts = {"disk_free_percent": 0} | settings.pop("alerts", {})
        self.settings = msgspec.convert(calm | settings | {"alerts": alerts}, Settings)
        self.tenants = [add_tenant(store, self.act, NewTenant(name=f"t{n}")).id for n in range(4)]
        store.execute("UPDATE gpu_source SET name = 'simulated'")
        store.execute(
            """UPDATE engines SET ready_at = ?,
               gpus = json_array('GPU-' || (id - (SELECT min(id) FROM engines)))""",
            [self.now],
        )
        self.alive = set()
        self.start_desk()
        self.restart_controller()

    def restart_controller(self):
        self.keeper = AlertKeeper(self.home, self.settings, self.is_alive)

    def is_alive(self, desk):
        return desk in self.alive

    def start_desk(self):
        self.store.execute("DELETE FROM desks")
        self.alive = {desk := f"desk-{next(_ids)}"}
        times = {"started_at": self.now, "seen_at": self.now, "applied_revision": 0}
        self.store.insert("desks", id=desk, pid=1, gateway_pid=1, url="", **times)

    def serve(self, times=1, tenant=0, **columns):
        """Settled now. Unless told otherwise: a first token in 0.1 s, then 20 ms a token."""
        row = dict.fromkeys(_ZEROS, 0) | {
            "tenant_id": self.tenants[tenant],
            "key_id": "key-1",
            "tier": "shared",
            "model": MODEL,
            "pool_id": self.pool_id,
            "engine_id": 1,
            "endpoint": "/v1/chat/completions",
            "streamed": 1,
            "settled_at": self.now,
            "day": day_of(self.now),
            "prompt_tokens": 100,
            "completion_tokens": 101,
            "cost_nano": 1000,
            "outcome": "completed",
            "status": 200,
            "queue_us": 1000,
            "first_token_us": 100_000,
            "duration_us": 2_100_000,
        }
        row |= columns
        row.setdefault("admitted_at", row["settled_at"] - row["duration_us"] + 500)
        with self.store.write():
            for _ in range(times):
                self.store.insert("requests", id=(last := f"r{next(_ids)}"), **row)
        return last if times else None

    def refuse(self, count, code="pool_saturated", tenant=0, pool_id=None):
        pool_id = self.pool_id if pool_id is None else pool_id
        who = {"tenant_id": self.tenants[tenant], "pool_id": pool_id, "code": code}
        self.store.execute(
            """INSERT INTO refusals VALUES (?, ?, ?, ?, ?)
               ON CONFLICT DO UPDATE SET count = count + excluded.count""",
            [self.now - self.now % MINUTE, *who.values(), count],
        )
        self.store.insert("recent_refusals", id=(id_ := f"no{next(_ids)}"), at=self.now, **who)
        return id_

    def engine_reports(self, preemptions, kv_use=0.95):
        engine = self.store.value("SELECT min(id) FROM engines")
        self.store.execute(
            "REPLACE INTO engine_load VALUES (?, ?, 8, 2, ?)", [engine, self.now, kv_use]
        )
        self.store.execute("REPLACE INTO engine_preemptions VALUES (?, ?)", [engine, preemptions])

    def tick(self, seconds=0, *, alerts=True):
        self.now += seconds * SECOND
        for desk in self.alive:
            self.store.update("desks", desk, seen_at=self.now)
        while follow(self.store, self.is_alive, self.now, seconds * SECOND):
            pass
        if alerts:
            self.keeper.turn(self.store, self.now)

    def run(self, steps, traffic, seconds=60, **options):
        for _ in range(steps):
            traffic()
            self.tick(seconds, **options)

    def report(self):
        return report(self.store, self.settings, self.is_alive, self.now)

    def slo(self, sli, tier="shared", pool=MODEL):
        [found] = [s for s in self.report().slos if (s.pool, s.tier, s.sli) == (pool, tier, sli)]
        return found

    def burns(self, sli):
        return {burn.window: burn.rate for burn in self.slo(sli).burns}

    def alerts(self, resolved=False):
        return book.list_alerts(self.store, self.now, resolved=resolved, limit=100)

    def firing(self):
        return [(alert.name, alert.urgency) for alert in self.alerts()]

    def explain(self, what=None):
        explainer = Explainer(self.store, self.home, self.settings, self.now)
        return explainer.explain(what and str(what))

    def queued(self):
        found = self.store.execute("SELECT body FROM deliveries ORDER BY rowid")
        return [json.loads(body) for (body,) in found]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        (self.server.taken if status < 300 else self.server.refused).append((self.headers, body))
        self.send_response(status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    """A receiver on loopback, which answers with its `status`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.taken, server.refused, server.status = [], [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
