"""An alert as each kind of receiver wants it."""

import hashlib
from html import escape
from typing import NamedTuple

import msgspec

from appliance.clock import Micros
from appliance.observe import runbooks
from appliance.observe.alerts.views import Alert, Shape
from appliance.observe.webhooks import Message, message_of, new_message

# The alert that `alert test` sends. It is never stored.
TRIAL = "test"
_NOT_ENDED = "0001-01-01T00:00:00Z"


class Sender(NamedTuple):
    """What every message says of this box."""

    host: str
    runbook_url: str


def status_of(alert: Alert) -> str:
    return "resolved" if alert.resolved_at else "firing"


def message_for(
    alert: Alert, shape: Shape, sender: Sender, now: Micros, page: Alert | None = None
) -> Message:
    """`page` is the one that has taken over from a ticket that ends."""
    link = runbooks.link(alert.runbook, sender.runbook_url)
    if shape == "slack":
        return message_of(_slack(alert, sender, link, page))
    if shape == "alertmanager":
        return message_of(_alertmanager(alert, sender, link))
    data = msgspec.structs.asdict(alert) | {"host": sender.host, "runbook_url": link}
    return new_message(f"alert.{status_of(alert)}", now, data)


def heartbeat(sender: Sender, now: Micros) -> Message:
    return new_message("heartbeat", now, {"host": sender.host})


def _slack(alert: Alert, sender: Sender, link: str, page: Alert | None) -> object:
    state = "RESOLVED" if alert.resolved_at else alert.urgency.upper()
    # A person would read "resolved", just after the page of the same name, as the end of both.
    if page:
        state, alert = "NOW A PAGE", page
    text = f"*[{state}] {alert.name}* on {sender.host}: {alert.subject}\n{alert.summary}"
    evidence = "" if alert.name == TRIAL else f" · `tokenbooth explain {alert.id}`"
    # Escaped, so that no name can become a mention or a link.
    return {"text": f"{escape(text, quote=False)}\n<{link}|Runbook>{evidence}"}


def _alertmanager(alert: Alert, sender: Sender, link: str) -> object:
    """What Alertmanager itself posts to a webhook, in version 4."""
    labels = {
        "alertname": alert.name,
        "severity": alert.urgency,
        "subject": alert.subject,
        "instance": sender.host,
    } | ({"pool": alert.pool} if alert.pool else {})
    annotations = {"summary": alert.summary, "runbook_url": link}
    fingerprint = hashlib.sha256(msgspec.json.encode(labels)).hexdigest()[:16]
    return {
        "version": "4",
        "groupKey": fingerprint,
        "truncatedAlerts": 0,
        "status": status_of(alert),
        "receiver": "tokenbooth",
        "groupLabels": labels,
        "commonLabels": labels,
        "commonAnnotations": annotations,
        "externalURL": "",
        "alerts": [
            {
                "status": status_of(alert),
                "labels": labels,
                "annotations": annotations,
                "startsAt": alert.fired_at,
                "endsAt": alert.resolved_at or _NOT_ENDED,
                "generatorURL": link,
                "fingerprint": fingerprint,
            }
        ],
    }
