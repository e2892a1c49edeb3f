"""Which webhooks are told of alerts, and in which shape."""

import socket

from msgspec import structs

from appliance.clock import Micros
from appliance.errors import NotFound
from appliance.observe import webhooks
from appliance.observe.alert_tuning import AlertSettings
from appliance.observe.alerts.messages import Sender, message_for, status_of
from appliance.observe.alerts.views import Alert, Route, RouteTerms, Shape
from appliance.observe.webhooks import Receiver, WebhookTerms
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_text


class Destination(Receiver, frozen=True):
    shape: Shape
    pages_only: bool

    def wants(self, alert: Alert) -> bool:
        # A receiver that is failing is not sent the news of that, which would fail in its turn.
        if self.shape == "heartbeat" or alert.subject == f"webhook {self.name}":
            return False
        return alert.urgency == "page" or not self.pages_only


def sender_of(settings: AlertSettings) -> Sender:
    return Sender(socket.gethostname(), settings.runbook_url)


def destinations(store: Store) -> list[Destination]:
    query = "SELECT * FROM webhooks JOIN alert_routes ON webhook_id = id ORDER BY id"
    return store.rows(Destination, query)


def enqueue(
    store: Store, alert: Alert, sender: Sender, now: Micros, page: Alert | None = None
) -> None:
    """Call it in the transaction that notes the change."""
    for to in destinations(store):
        if to.wants(alert):
            message = message_for(alert, to.shape, sender, now, page)
            webhooks.enqueue_message(store, to.id, f"alert.{status_of(alert)}", now, message)


def list_routes(store: Store) -> list[Route]:
    origins = {hook.name: hook.origin for hook in webhooks.list_webhooks(store)}
    return [
        Route(name=to.name, origin=origins[to.name], shape=to.shape, pages_only=to.pages_only)
        for to in destinations(store)
    ]


def get_route(store: Store, name: str) -> Route:
    check_text("route's name", name)
    if route := _find(store, name):
        return route
    raise NotFound("There is no alert route of that name. See `tokenbooth alert route list`.")


def set_route(store: Store, act: Act, name: str, terms: RouteTerms) -> Route:
    with store.write():
        before = _find(store, name)
        hook = webhooks.set_webhook(store, act, name, WebhookTerms(url=terms.url))
        store.execute(
            """INSERT INTO alert_routes VALUES (?1, coalesce(?2, 'plain'), coalesce(?3, 0))
               ON CONFLICT DO UPDATE
               SET shape = coalesce(?2, shape), pages_only = coalesce(?3, pages_only)""",
            [webhooks.get_receiver(store, name).id, terms.shape, terms.pages_only],
        )
        after = get_route(store, hook.name)
        audit.record(store, act, "alert.route", f"webhook {after.name}", before, after)
        return structs.replace(after, secret=hook.secret)


def remove_route(store: Store, act: Act, name: str) -> Route:
    """Its webhook goes too, unless that also watches tenants' funds."""
    with store.write():
        route = get_route(store, name)
        webhook_id = webhooks.get_receiver(store, route.name).id
        store.execute("DELETE FROM alert_routes WHERE webhook_id = ?", [webhook_id])
        audit.record(store, act, "alert.route", f"webhook {route.name}", route, None)
        [hook] = [each for each in webhooks.list_webhooks(store) if each.name == route.name]
        if hook.low_balance_nano is None and not hook.budget_percents:
            webhooks.remove_webhook(store, act, route.name)
        return route


def _find(store: Store, name: str) -> Route | None:
    return next((route for route in list_routes(store) if route.name.lower() == name.lower()), None)
