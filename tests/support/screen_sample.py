"""A made-up box, frozen at one moment, behind a connection that records what it is asked to do."""

import math
import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
from msgspec.structs import asdict

from appliance.admission.limits import Limits
from appliance.client import shapes
from appliance.client.connection import Connection
from appliance.fleet.gpu_facts import Reading
from appliance.fleet.gpu_views import CauseView, SourceView, XidView
from appliance.fleet.reports import EngineLog
from appliance.observe.explain.views import Finding, Step
from appliance.observe.screens.shapes import Trouble
from appliance.observe.slo import views as slo
from appliance.registry.manifest import Profile
from appliance.registry.rollouts.verdicts import Comparison, Verdict
from appliance.registry.rollouts.views import ArmPool

NOW = datetime(2031, 3, 14, 15, 9, 26, tzinfo=UTC)
NANO, GIB = 10**9, 2**30
BIG, SMALL, NEXT = "qwen3-32b", "qwen3-8b", "qwen3-8b@2"
XID = "Xid 79: the GPU fell off the bus"
REQUEST = "01c1a5e0-7c4e-7b10-9d52-3e8a6f1c0b7{}"


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def wave(level, swing, seed, steps=180):
    noise = random.Random(seed)
    return [
        round(
            level * (1 + swing * (math.sin(n / 9) / 2 + math.sin(n / 23) + noise.random() - 0.5)), 4
        )
        for n in range(steps)
    ]


def engine(number, pool, gpu, running, kv_use, detail=None):
    return shapes.EngineView(
        id=number, pool=pool, device="gpu", gpus=(f"GPU-{gpu}",), gpu_indexes=(gpu,),
        state="starting" if detail else "ready", pid=4000 + number, socket=None, detail=detail,
        since=ago(41 if detail else 9000 + 1700 * number), outdated=False,
        slots=None if detail else 64, kv_tokens=400_000, running=running,
        waiting=None if detail else running // 60, kv_use=kv_use,
    )  # fmt: skip


ENGINES = [
    engine(11, BIG, 0, 58, 0.81),
    engine(12, BIG, 1, 61, 0.86),
    engine(13, BIG, 2, 55, 0.74),
    engine(15, SMALL, 4, 31, 0.37),
    engine(16, SMALL, 5, 26, 0.33),
    engine(18, NEXT, 6, 14, 0.18),
    engine(19, BIG, 7, None, None, "loading weights (60%)"),
]


def gpu(index):
    own = next((each for each in ENGINES if each.gpu_indexes == (index,)), None)
    load = (own.running or 0) / 64 if own else 0
    reading = Reading(
        recovery="none", used_bytes=(73 if load else 38) * GIB, busy_percent=round(load * 100),
        celsius=round(41 + 36 * load), slowdown_celsius=89, watts=round(110 + 560 * load),
        limit_watts=700, throttles=(), corrected_ecc=3 * (index == 1), uncorrected_ecc=0,
        remapped_rows=0, pcie_replays=0, nvlink_errors=None if index == 6 else 0, foreign_pids=(),
    )  # fmt: skip
    gives = ("used_bytes", "celsius", "watts", "throttles", "corrected_ecc", "uncorrected_ecc")
    return shapes.GpuView(
        uuid=f"GPU-{index}", index=index, name="NVIDIA H100 80GB HBM3", simulated=False,
        memory_bytes=80 * GIB, compute_capability="9.0", domain=0, mig=False,
        standing="usable" if own else "evacuate",
        causes=[] if own else [CauseView(f"{XID}. Reboot the box.", ago(47), None)],
        engine=own and own.id, pool=own and own.pool, health="ok" if own else "fault", troubles=[],
        reading=reading if own else Reading(lost=True),
        sources=[
            SourceView("nvml", ago(1), 1, False, gives if own else ()),
            SourceView("dcgm", ago(12), 12 if own else 95, not own, ("busy_percent",) * bool(own)),
        ],
        xids=[] if own else [XidView(79, XID, ago(47))],
    )  # fmt: skip


def pool_line(name, least, most, target, queued, hit_rate, tokens):
    own = [each for each in ENGINES if each.pool == name]
    ready = [each for each in own if each.state == "ready"]
    model, _, version = name.partition("@")
    pool = shapes.PoolView(
        name=name, model=model, version=version or "1", device="gpu", gpu_class="H100", tenant=None,
        ready=len(ready), starting=len(own) - len(ready), draining=0, outdated=0,
        min_replicas=least, max_replicas=most, wanted=target, target=target, weight=1,
        reserved_slots=0, schedule=(), profile=Profile(context_length=32_768),
        cold_start_seconds=95, trouble=None, failed=False,
    )  # fmt: skip
    return shapes.PoolLine(
        pool=pool, running=sum(each.running for each in ready), queued=queued,
        slots=64 * len(ready), kv_use=sum(each.kv_use for each in ready) / len(ready),
        hit_rate=hit_rate, tokens_a_second=tokens,
    )  # fmt: skip


def tenant(name, tokens, today, balance, days, **more):
    usual = {"state": "active", "tier": "shared", "arrears_nano": 0, "refused": 0}
    return shapes.TenantLine(
        name=name, requests=tokens // 2100, tokens=tokens, streams=tokens // 11_000,
        today_nano=round(today * NANO), balance_nano=round(balance * NANO), days_left=days,
        limits=Limits(rpm=600, tpm=1_000_000, streams=128), **usual | more,
    )  # fmt: skip


TENANTS = [
    tenant("acme", 972_000, 512.40, 8120.55, 10.3, tier="reserved", refused=214),
    tenant("birch-labs", 641_000, 301.12, 940.10, 2.0),
    tenant("cobalt", 455_000, 188.73, 12_400, 41.7),
    tenant("dune-search", 298_000, 97.05, 2210.80, 14.2, refused=3),
    tenant("elm-tutor", 176_000, 61.90, 730.25, 7.6),
    tenant("fjord", 92_000, 23.48, 5000, 133),
    tenant("gingko", 61_000, 9.17, 88.31, 6.1),
    tenant("heron", 0, 4.02, 0, 0, arrears_nano=420_000_000, refused=1290),
    tenant("iris", 0, 0, 25, None, state="suspended"),
]
EVENTS = [
    shapes.EventView(90 - number, ago(seconds), *rest)
    for number, (seconds, *rest) in enumerate([
        (41, "info", "engine_starting", f"engine 19 ({BIG})",
         "Starting on GPU 7: to replace engine 14."),
        (46, "warning", "engine_failed", f"engine 14 ({BIG})", f"Failed: GPU 3: {XID}."),
        (47, "alert", "gpu_cordoned", "gpu 3", f"{XID}. The GPU is cordoned and its engine moves."),
        (610, "info", "rollout_step", f"model {SMALL}",
         "Version 2 passed at 5%, and now gets 25%."),
        (1900, "info", "pool_scaled", f"pool {BIG}",
         "From 3 to 4 engines: 171 requests for 192 slots."),
        (5400, "info", "pool_scaled", f"pool {SMALL}",
         "From 3 to 2 engines: quiet for 10 minutes."),
    ])
]  # fmt: skip
ALERTS = [
    shapes.Alert(
        id=number, name=name, subject=subject, pool=pool, urgency=urgency, summary=summary,
        runbook=runbook, fired_at=ago(seconds), resolved_at=None, silenced_until=None,
    )
    for number, name, subject, pool, urgency, summary, runbook, seconds in [
        (7, "gpu_fault", "gpu GPU-3", None, "page", f"{XID}.", "gpu-fault", 45),
        (6, "first_token_burn", f"pool {BIG}, tier shared", BIG, "ticket",
         "First tokens burn the budget at 3.4×.", "slo-breach", 1500),
    ]
]  # fmt: skip
ROLLOUT = shapes.RolloutView(
    id=3, model=SMALL, champion="1", challenger="2", state="running", note="", percent=25,
    next_percent=None, step=2, steps=(5, 25, 50), shadow_percent=0, manual=True, replace=False,
    allowed_tenants=[], started_by="admin", started_at=ago(2400), ended_at=None,
    rollback_until=None,
    pools=[
        ArmPool(name=name, version=version, ready=ready, min_replicas=1, lent_replicas=0)
        for name, version, ready in [(SMALL, "1", 2), (NEXT, "2", 1)]
    ],
    verdict=Verdict(outcome="pass", reason="The challenger is within every margin.",
                    comparisons=tuple(
        Comparison(metric=metric, unit=unit, tier="all", standing=standing, champion=old,
                   challenger=new, champion_samples=9000, challenger_samples=3000)
        for metric, unit, standing, old, new in [
            ("errors", "share", "ok", 0.0004, 0.0003),
            ("p95 first token", "seconds", "ok", 0.21, 0.19),
            ("valid tool calls", "share", "few", 0.99, None),
        ]
    )),
)  # fmt: skip
INDICATORS = slo.Indicators(
    requests=4210, unavailable=9, shed=4, availability=0.9979, shed_rate=0.001, abort_rate=0.012,
    goodput=0.962, prefix_hit_rate=0.61, first_token=slo.Percentiles(p50=0.18, p95=0.74, p99=1.4),
    per_token=slo.Percentiles(p50=0.021, p95=0.03, p99=0.038), queue_wait=None,
    prompt_tokens_per_second=31_000, output_tokens_per_second=7900,
)  # fmt: skip
EXPLANATION = shapes.Explanation(
    title=f"Alert 7, gpu_fault of gpu 3: {XID}.", facts=["It has fired for 45 s."], pool=BIG,
    since=ago(600), until=NOW, runbook="gpu-fault",
    causes=[Finding(cause="gpu", text=f"GPU 3 failed. {XID}.", advice="Reboot the box.", weight=1)],
    steps=[
        Step(title="A recent rollout or change", verdict="clear", lines=["None in this pool."]),
        Step(title="GPU throttling or faults", verdict="suspect", lines=[f"GPU 3: {XID}."]),
    ],
)  # fmt: skip


def objective(pool, sli, words, target, left, rate):
    windows = {"5m": 2.2, "30m": 1.3, "1h": 1.1, "2h": 1, "6h": 1, "1d": 0.9, "3d": 0.4}
    return shapes.Slo(
        pool=pool, tier="shared", sli=sli, objective=words, target=target, bad=0, total=10**6,
        attainment=1 - (1 - target) * (1 - left), budget_left=left,
        state="ticket" if rate > 3 else "ok",
        burns=[
            slo.Burn(window=window, seconds=0, bad=0, total=1, rate=rate * factor)
            for window, factor in windows.items()
        ],
    )  # fmt: skip


REPORT = shapes.SloReport(
    at=NOW, period_days=28, speed_up=1, recent_seconds=300, settlement_lag_seconds=0.4,
    slos=[
        objective(BIG, "first_token", "99% within 1 s", 0.99, 0.22, 3.4),
        objective(BIG, "availability", "99.5% succeed", 0.995, 0.81, 0.4),
        objective(BIG, "per_token", "99% within 50 ms", 0.99, 0.9, 0.2),
        objective(SMALL, "first_token", "99% within 1 s", 0.99, 0.93, 0.1),
        objective(SMALL, "availability", "99.5% succeed", 0.995, 0.97, 0),
        objective(SMALL, "per_token", "99% within 50 ms", 0.99, 0.99, 0),
    ],
    recent=[slo.PoolIndicators(pool=BIG, tier="shared", indicators=INDICATORS)],
    engines=[slo.EngineIndicators(pool=BIG, waiting=1, kv_use=0.86, preemptions_per_minute=0)],
    aborts=[slo.TenantAborts(tenant="gingko", requests=100, aborted=9, abort_rate=0.09)],
    isolation="the canary passed on all 6 engines", isolation_healthy=True, gateway_down_seconds=14,
)  # fmt: skip


class SampleBox(Connection):
    """Change its attributes to change the box. `failure` is raised by calls to `failing` paths."""

    def __init__(self, role="admin"):
        self.gateway_lagging = False
        self.role, self.mode, self.now = role, "gpu", NOW
        self.tenants, self.alerts, self.events = list(TENANTS), list(ALERTS), list(EVENTS)
        self.troubles = [Trouble(grave=True, subject="gpu 3", text=XID, gpu="GPU-3")]
        self.gpus = [gpu(index) for index in range(8)]
        self.pools = [
            pool_line(BIG, 2, 5, 4, 9, 0.61, 7900),
            pool_line(SMALL, 1, 3, 2, 0, 0.48, 5100),
            pool_line(NEXT, 1, 1, 1, 0, 0.44, 1300),
        ]
        self.failure, self.failing = None, "/"
        self.asked, self.changes = [], []

    def call(self, method, path, shape, body, /, **query):
        if method != "GET":
            self.changes.append((method, path, msgspec.to_builtins(body), query))
        if self.failure and path.startswith(self.failing):
            raise self.failure
        if method != "GET":
            return SimpleNamespace(repeated=False, note="", ends_at=NOW)
        self.asked.append((path, query))
        answer = getattr(self, path.replace("/", "_"))(**query)
        return msgspec.json.decode(msgspec.json.encode(answer), type=shape)

    def _screens_pulse(self):
        pulse = shapes.Pulse(
            at=self.now, operator="admin" if self.role == "admin" else "kim", role=self.role,
            mode=self.mode, currency="USD", tokens_a_second=14_300, running=245, queued=9,
            revenue_today_nano=sum(each.today_nano for each in TENANTS), troubles=self.troubles,
        )  # fmt: skip
        return {"pulse": pulse}

    def _screens_gpus(self):
        gpus = shapes.GpuList(source="nvml", trouble=None, released_until=None, gpus=self.gpus)
        events = [event for event in self.events if event.subject.startswith("gpu")]
        return self._screens_pulse() | {"gpus": gpus, "events": events}

    def _screens_overview(self):
        tokens = wave(16_000, 0.16, 1, 171) + wave(13_900, 0.04, 2, 8) + [14_300]
        return self._screens_gpus() | {
            "pools": self.pools, "engines": ENGINES, "step_seconds": 5, "tokens_a_second": tokens,
            "tenants": [asdict(each) for each in self.tenants[:8]], "events": self.events,
        }  # fmt: skip

    def _screens_pools(self, pool):
        name = pool or BIG
        slow = [None] * 6 + wave(0.5, 0.3, 3, 165) + wave(1.3, 0.2, 4, 9)
        detail = shapes.PoolDetail(
            name=name, step_seconds=5, rollout=None if name == BIG else ROLLOUT,
            engines=[
                shapes.EngineLine(engine=each, hit_rate=each.kv_use and 0.5 + each.id / 100)
                for each in ENGINES if each.pool == name
            ],
            first_token=shapes.Latency(wave(0.18, 0.1, 5), slow),
            per_token=shapes.Latency(wave(0.021, 0.1, 6), wave(0.034, 0.12, 7)),
            events=[event for event in self.events if name in event.subject],
        )  # fmt: skip
        return self._screens_pulse() | {
            "pools": self.pools,
            "detail": detail if self.pools else None,
        }

    def _screens_tenants(self, tenant):
        detail = tenant and shapes.TenantDetail(
            name=tenant, held_nano=3_210_000_000, credit_line_nano=0, budget_nano=20_000 * NANO,
            month_spent_nano=10_871 * NANO, refusals={"tpm_exceeded": 201, "model_not_found": 13},
            keys=[
                shapes.KeyLine(id=f"{tenant[:4]}-{n}", name=name, scopes=("inference",),
                               state=state, last_used_day=day, last_used_at=at)
                for n, (name, state, day, at) in enumerate([
                    ("production", "active", "2031-03-14", ago(2)),
                    ("staging", "active", "2031-02-27", None),
                    ("laptop", "revoked", None, None),
                ])
            ],
            requests=[
                shapes.RunningRequest(
                    id=REQUEST.format(n), tenant=tenant, key_id=f"{tenant[:4]}-0", model=BIG,
                    pool=BIG, engine_id=11 + n if n < 3 else None, endpoint="chat", batch_id=None,
                    admitted_at=ago(19 - 6 * n), prompt_tokens=1800 + 911 * n,
                    completion_tokens=850 - 280 * n if n < 3 else 0, hold_nano=21_000_000,
                    cancelled=False,
                )
                for n in range(4)
            ],
        )  # fmt: skip
        return self._screens_pulse() | {"tenants": self.tenants, "detail": detail}

    def _alerts(self, **_):
        return self.alerts

    def _slo(self):
        return REPORT

    def _slo_history(self, pool, tier, minutes, step):
        rates = [None] * 4 + wave(0.6, 0.6, 8, 30) + wave(4, 0.3, 9, 22) + wave(7.5, 0.1, 10, 4)
        points = [
            slo.Point(at=NOW, indicators=INDICATORS, burn={"first_token": rate} if rate else {})
            for rate in rates
        ]
        return [shapes.History(pool=pool, tier=tier, step_seconds=step * 60, points=points)]

    def _explain(self, what):
        return EXPLANATION

    def _pool_logs(self, name, engine, lines):
        return [EngineLog(engine, "ready", "", [f"line {n} of engine {engine}" for n in range(99)])]
