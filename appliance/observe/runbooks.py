"""The runbooks: which alert has which, where it is, and its text."""

import re
from pathlib import Path

from appliance.errors import NotFound, did_you_mean
from appliance.shipped import shipped_folder

# Each name is also the anchor of its heading.
RUNBOOKS = (
    "slo-breach",
    "kv-out-of-memory-and-preemption",
    "adding-capacity",
    "gpu-fault",
    "crash-loop",
    "gateway-down",
    "isolation-alarm",
    "store-trouble",
    "other-alerts",
)
SLO, KV, CAPACITY, GPU, CRASH, GATEWAY, ISOLATION, STORE, OTHER = RUNBOOKS

# The alerts that watch a condition. The rest are raised by events, and named after them.
WATCHED = {
    "availability_burn": SLO,
    "first_token_burn": SLO,
    "per_token_burn": SLO,
    "preemption_thrash": KV,
    "settlement_lag": STORE,
    "canary_stale": ISOLATION,
    "salts_leak": ISOLATION,
    "gpu_fault": GPU,
    "gpu_throttled": GPU,
    "gpu_driver": GPU,
    "crash_loop": CRASH,
    "gateway_down": GATEWAY,
    "disk_full": STORE,
    "store_degraded": STORE,
}
OF_EVENTS = {
    "canary_failed": ISOLATION,
    "engine_refused_isolation": ISOLATION,
    "engine_undead": GPU,
    "rollout_rolled_back": SLO,
    "store_failed": STORE,
    "backup_stale": STORE,
}


def runbook_of(alert_name: str) -> str:
    return WATCHED.get(alert_name) or OF_EVENTS.get(alert_name, OTHER)


def link(runbook: str, base_url: str) -> str:
    return f"{base_url or _file().as_uri()}#{runbook}"


def text_of(runbook: str) -> str:
    for section in re.split(r"^(?=## )", _file().read_text(encoding="utf-8"), flags=re.MULTILINE):
        if section.partition("\n")[0].lower().replace(" ", "-") == f"##-{runbook}":
            return section.strip()
    hint = did_you_mean(runbook, RUNBOOKS) or f" They are {', '.join(RUNBOOKS)}."
    raise NotFound(f"There is no such runbook.{hint}")


def _file() -> Path:
    return shipped_folder("docs") / "runbooks.md"
