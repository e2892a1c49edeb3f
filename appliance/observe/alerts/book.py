"""The stored alerts and silences."""

import re
from collections.abc import Sequence

from appliance.clock import DAY, SECOND, Micros
from appliance.errors import Invalid, NotFound, did_you_mean
from appliance.observe.alerts.views import Alert, Silence, SilenceTerms
from appliance.observe.runbooks import OF_EVENTS, WATCHED, runbook_of
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_text
from appliance.tenants.dated_rows import dated_rows

AN_ID = re.compile(r"#?([0-9]{1,15})")

_LONGEST_SILENCE = 30 * DAY
_ALERTS = """
    SELECT *, (
        SELECT max(ends_at) FROM silences s WHERE ends_at > ? AND alerts.resolved_at IS NULL
        AND coalesce(s.name, alerts.name) = alerts.name
        AND coalesce(s.subject, alerts.subject) = alerts.subject) AS silenced_at
    FROM alerts """


def select(store: Store, now: Micros, clause: str, params: Sequence[object] = ()) -> list[Alert]:
    return [
        Alert(
            id=row["id"],
            name=row["name"],
            subject=row["subject"],
            pool=row["pool"],
            urgency=row["urgency"],
            summary=row["summary"],
            runbook=runbook_of(row["name"]),
            fired_at=row["fired_at"],
            resolved_at=row["resolved_at"],
            silenced_until=row["silenced_at"],
        )
        for row in dated_rows(store, dict, _ALERTS + clause, [now, *params])
    ]


def list_alerts(store: Store, now: Micros, *, resolved: bool, limit: int) -> list[Alert]:
    found = select(store, now, "WHERE resolved_at IS NULL ORDER BY urgency, id DESC")
    if resolved:
        ended = "WHERE resolved_at IS NOT NULL ORDER BY resolved_at DESC LIMIT ?"
        found += select(store, now, ended, [limit])
    return found[:limit]


def get_alert(store: Store, alert_id: int, now: Micros) -> Alert:
    for alert in select(store, now, "WHERE id = ?", [alert_id]):
        return alert
    raise NotFound(f"There is no alert {alert_id}. See `tokenbooth alert list --all`.")


def known_names(store: Store) -> set[str]:
    seen = store.execute("SELECT DISTINCT name FROM alerts")
    return {*WATCHED, *OF_EVENTS, *(name for (name,) in seen)}


def list_silences(store: Store, now: Micros) -> list[Silence]:
    return dated_rows(store, Silence, "SELECT * FROM silences WHERE ends_at > ? ORDER BY id", [now])


def silence(store: Store, act: Act, terms: SilenceTerms) -> Silence:
    for what in ("alert", "subject", "reason"):
        check_text(what, getattr(terms, what))
    if not SECOND <= terms.seconds * SECOND <= _LONGEST_SILENCE:
        raise Invalid("A silence lasts from 1 second to 30 days. Give a time such as 2h.")
    with store.write():
        name, subject = _matched(store, terms, act.at)
        silence_id = store.insert(
            "silences",
            name=name,
            subject=subject,
            reason=terms.reason,
            operator=act.operator,
            ends_at=act.at + terms.seconds * SECOND,
        )
        made = _get_silence(store, silence_id, act.at)
        audit.record(store, act, "alert.silence", f"alert {name or 'all'}", None, made)
        return made


def unsilence(store: Store, act: Act, silence_id: int) -> Silence:
    with store.write():
        ended = _get_silence(store, silence_id, act.at)
        store.execute("DELETE FROM silences WHERE id = ?", [silence_id])
        audit.record(store, act, "alert.unsilence", f"alert {ended.name or 'all'}", ended, None)
        return ended


def _matched(store: Store, terms: SilenceTerms, now: Micros) -> tuple[str | None, str | None]:
    if number := AN_ID.fullmatch(terms.alert):
        if terms.subject is not None:
            raise Invalid("An alert's id already names its subject. Give its name with a subject.")
        # One that the store could not take is listed under this id.
        if not int(number[1]):
            return "store_degraded", None
        alert = get_alert(store, int(number[1]), now)
        return alert.name, alert.subject
    if terms.alert == "all":
        return None, terms.subject
    if terms.alert not in (names := known_names(store)):
        hint = did_you_mean(terms.alert, names) or " Give an id from `tokenbooth alert list`."
        raise NotFound(f"There is no alert named '{terms.alert}'.{hint}")
    return terms.alert, terms.subject


def _get_silence(store: Store, silence_id: int, now: Micros) -> Silence:
    for found in list_silences(store, now):
        if found.id == silence_id:
            return found
    raise NotFound(f"There is no silence {silence_id}. See `tokenbooth alert silences`.")
