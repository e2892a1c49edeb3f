"""What the admin API says about alerts."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Urgency = Literal["page", "ticket"]
Shape = Literal["plain", "slack", "alertmanager", "heartbeat"]


class Alert(Struct, frozen=True, kw_only=True):
    """One episode, from firing to resolving. `explain` takes its id."""

    id: int
    # `first_token_burn`, `gpu_fault`.
    name: str
    # `pool sim-chat, tier shared`, `gpu 3`, `box`.
    subject: str
    pool: str | None
    urgency: Urgency
    summary: str
    # The name of its runbook, as `tokenbooth explain --runbook` takes it.
    runbook: str
    fired_at: datetime
    resolved_at: datetime | None
    silenced_until: datetime | None


class SilenceTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # An alert's id, which stands for its name and subject; or a name; or `all`.
    alert: str
    seconds: int = 3600
    # Narrows a name to one subject.
    subject: str | None = None
    reason: str | None = None


class Silence(Struct, frozen=True, kw_only=True):
    """None matches every name, or every subject."""

    id: int
    name: str | None
    subject: str | None
    reason: str | None
    operator: str
    ends_at: datetime


class RouteTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None leaves a term as it is. A URL is needed unless a webhook of that name exists."""

    url: str | None = None
    shape: Shape | None = None
    pages_only: bool | None = None


class Route(Struct, frozen=True, kw_only=True):
    """A webhook that is told of alerts."""

    name: str
    origin: str
    shape: Shape
    pages_only: bool
    # Only when the webhook has just been made.
    secret: str | None = None


class RouteTrial(Struct, frozen=True, kw_only=True):
    route: str
    delivered: bool
    trouble: str | None
