"""Service levels: attainment, budget, burn and history, for each pool and tier."""

from appliance.client.connection import Connection
from appliance.observe.slo.views import History, ObjectiveList, ObjectiveTerms, SloReport


def report(box: Connection) -> SloReport:
    return box.get("/slo", SloReport)


def history(
    box: Connection,
    pool: str | None = None,
    *,
    tier: str | None = None,
    minutes: int = 60,
    step_minutes: int = 1,
) -> list[History]:
    """One for each pool, up to now. Beyond three days a step must be whole hours."""
    query = {"pool": pool, "tier": tier}
    return box.get("/slo/history", list[History], minutes=minutes, step=step_minutes, **query)


def list_objectives(box: Connection) -> ObjectiveList:
    return box.get("/slo/objectives", ObjectiveList)


def set_objectives(box: Connection, terms: ObjectiveTerms) -> ObjectiveList:
    return box.post("/slo/objectives", ObjectiveList, terms)
