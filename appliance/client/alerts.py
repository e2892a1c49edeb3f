"""Alerts, silences, and the routes that alerts take."""

from appliance.client.connection import Connection, segment
from appliance.observe.alerts.views import (
    Alert,
    Route,
    RouteTerms,
    RouteTrial,
    Silence,
    SilenceTerms,
)


def list_alerts(box: Connection, *, resolved: bool = False, limit: int = 100) -> list[Alert]:
    """Those that fire, pages first; then, with `resolved`, those that have ended, newest first."""
    return box.get("/alerts", list[Alert], resolved=resolved, limit=limit)


def silence(box: Connection, terms: SilenceTerms) -> Silence:
    return box.post("/silences", Silence, terms)


def list_silences(box: Connection) -> list[Silence]:
    return box.get("/silences", list[Silence])


def unsilence(box: Connection, silence_id: int) -> Silence:
    return box.delete(f"/silences/{silence_id}", Silence)


def list_routes(box: Connection) -> list[Route]:
    return box.get("/alert-routes", list[Route])


def set_route(box: Connection, name: str, terms: RouteTerms) -> Route:
    return box.post(f"/alert-routes/{segment(name)}", Route, terms)


def remove_route(box: Connection, name: str) -> Route:
    return box.delete(f"/alert-routes/{segment(name)}", Route)


def try_routes(box: Connection, name: str | None = None) -> list[RouteTrial]:
    """Sends a test alert to one route, or to all."""
    return box.call("POST", "/alerts/test", list[RouteTrial], None, route=name)
