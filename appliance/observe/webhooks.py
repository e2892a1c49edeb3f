"""The receivers that an operator has set up, and the queue of what each is yet to be told."""

import base64
import secrets
from datetime import datetime
from typing import Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from appliance.clock import DAY, SECOND, Micros, to_datetime
from appliance.errors import Conflict, Invalid, NotFound
from appliance.observe import events
from appliance.store.database import Params, Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_allowance, check_text, refuse_secret
from appliance.tenants.dated_rows import dated_rows

SECRET_PREFIX = "whsec_"
MOST_ATTEMPTS = 36

_MOST_WEBHOOKS = 16
_LONGEST_WAIT = 3600 * SECOND
_KEPT = 30 * DAY


class WebhookTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None leaves a term as it is. A new webhook needs a URL."""

    url: str | None = None
    low_balance_nano: int | None = None
    budget_percents: tuple[int, ...] | None = None
    no_low_balance: bool = False
    new_secret: bool = False


class Webhook(Struct, frozen=True, kw_only=True):
    name: str
    # Without the rest of the URL, which can hold a token.
    origin: str
    low_balance_nano: int | None
    budget_percents: list[int]


class SetWebhook(Webhook, frozen=True, kw_only=True):
    # Only when it has just been made.
    secret: str | None


class Receiver(Struct, frozen=True):
    id: int
    name: str
    url: str
    secret: str

    def __repr__(self) -> str:
        return f"Receiver({self.name!r})"


class Message(Struct, frozen=True):
    id: str
    body: str
    attempts: int = 0


class Delivery(Struct, frozen=True, kw_only=True):
    id: str
    type: str
    created_at: datetime
    state: Literal["pending", "delivered", "failed"]
    attempts: int
    trouble: str | None


def list_webhooks(store: Store) -> list[Webhook]:
    return _select(store, "TRUE", [])


def get_receiver(store: Store, name: str) -> Receiver:
    refuse_secret("webhook's name", name)
    if receiver := store.row(Receiver, "SELECT * FROM webhooks WHERE name = ?", [name]):
        return receiver
    raise NotFound("There is no webhook of that name. See `tokenbooth webhook list`.")


def set_webhook(store: Store, act: Act, name: str, terms: WebhookTerms) -> SetWebhook:
    check_text("webhook's name", name, 100)
    changes = _columns(terms)
    with store.write():
        before = next(iter(_select(store, "name = ?", [name])), None)
        secret = _new_secret() if before is None or terms.new_secret else None
        if secret:
            changes["secret"] = secret
        if before:
            store.update("webhooks", get_receiver(store, name).id, **changes)
        elif terms.url is None:
            raise Invalid("A new webhook needs a URL. Give one with --url.")
        elif len(list_webhooks(store)) >= _MOST_WEBHOOKS:
            raise Conflict(f"There are {_MOST_WEBHOOKS} webhooks already. Remove one first.")
        else:
            changes.setdefault("budget_percents", "[]")
            store.insert("webhooks", name=name, created_at=act.at, **changes)
        [after] = _select(store, "name = ?", [name])
        shown = msgspec.structs.asdict(after)
        hidden = {f"{column}_set": True for column in ("url", "secret") if column in changes}
        old = before and msgspec.structs.asdict(before)
        audit.record(store, act, "webhook.set", f"webhook {after.name}", old, shown | hidden)
        return SetWebhook(**shown, secret=secret)


def remove_webhook(store: Store, act: Act, name: str) -> Webhook:
    """What it had yet to be told is dropped."""
    with store.write():
        receiver = get_receiver(store, name)
        [before] = _select(store, "id = ?", [receiver.id])
        store.execute("DELETE FROM webhooks WHERE id = ?", [receiver.id])
        audit.record(store, act, "webhook.remove", f"webhook {before.name}", before, None)
        return before


def new_message(kind: str, now: Micros, data: object) -> Message:
    body = {"type": kind, "timestamp": to_datetime(now), "data": data}
    return message_of(body)


def message_of(body: object) -> Message:
    return Message(f"msg_{secrets.token_hex(16)}", msgspec.json.encode(body).decode())


def enqueue(store: Store, webhook_id: int, kind: str, now: Micros, data: object) -> None:
    """Call it in the transaction that notes the cause, so that it is queued exactly once."""
    enqueue_message(store, webhook_id, kind, now, new_message(kind, now, data))


def enqueue_message(
    store: Store, webhook_id: int, kind: str, now: Micros, message: Message
) -> None:
    times = {"created_at": now, "next_at": now}
    store.insert(
        "deliveries", id=message.id, webhook_id=webhook_id, type=kind, body=message.body, **times
    )


def due_messages(store: Store, now: Micros, limit: int) -> list[tuple[Receiver, list[Message]]]:
    """Oldest first. One that is due further ahead than any wait was queued by a wrong clock.

    Alerts keep their order, or a receiver could hear of an end before the beginning.
    """
    sql = """SELECT * FROM deliveries WHERE webhook_id = ?1 AND state = 'pending'
             AND next_at NOT BETWEEN ?2 AND ?3
             AND (type NOT LIKE 'alert.%' OR rowid < (
                 SELECT coalesce(min(rowid), 1e18) FROM deliveries WHERE webhook_id = ?1
                 AND state = 'pending' AND type LIKE 'alert.%' AND next_at BETWEEN ?2 AND ?3))
             ORDER BY rowid LIMIT ?4"""
    return [
        (receiver, due)
        for receiver in store.rows(Receiver, "SELECT * FROM webhooks")
        if (due := store.rows(Message, sql, [receiver.id, now + 1, now + _LONGEST_WAIT, limit]))
    ]


def note_attempt(
    store: Store, receiver: Receiver, message: Message, now: Micros, trouble: str | None
) -> None:
    attempts = message.attempts + 1
    state = "delivered" if trouble is None else "pending" if attempts < MOST_ATTEMPTS else "failed"
    next_at = now + min(2 ** (attempts - 1) * SECOND, _LONGEST_WAIT)
    with store.write():
        store.update(
            "deliveries",
            message.id,
            state=state,
            attempts=attempts,
            next_at=next_at,
            trouble=trouble,
        )
        store.execute(
            """DELETE FROM deliveries WHERE rowid IN (SELECT rowid FROM deliveries LIMIT 10)
               AND state != 'pending' AND created_at < ?""",
            [now - _KEPT],
        )
        if state == "failed":
            text = (
                f"Gave up on {message.id} after {attempts} attempts: {trouble}. Fix its receiver."
            )
            subject = f"webhook {receiver.name}"
            events.record(store, events.Event(now, "alert", "webhook_failed", subject, text))


def list_deliveries(store: Store, name: str, limit: int) -> list[Delivery]:
    """Newest first."""
    sql = "SELECT * FROM deliveries WHERE webhook_id = ? ORDER BY rowid DESC LIMIT ?"
    return dated_rows(store, Delivery, sql, [get_receiver(store, name).id, limit])


def _new_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def _columns(terms: WebhookTerms) -> dict[str, object]:
    columns: dict[str, object] = {}
    if terms.url is not None:
        _check_url(terms.url)
        columns["url"] = terms.url
    if terms.no_low_balance and terms.low_balance_nano is not None:
        raise Invalid("The low balance is both set and unset. Give one of the two.")
    if terms.no_low_balance or terms.low_balance_nano is not None:
        check_allowance("low balance", terms.low_balance_nano)
        columns["low_balance_nano"] = terms.low_balance_nano
    if terms.budget_percents is not None:
        percents = sorted(set(terms.budget_percents))
        if len(percents) > 10 or not all(1 <= percent <= 100 for percent in percents):
            raise Invalid("Give up to ten budget thresholds, each from 1 to 100 percent.")
        columns["budget_percents"] = str(percents)
    return columns


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not (valid and url.isprintable() and " " not in url and len(url) <= 2000):
        raise Invalid("That is not an http or https URL. Give one like https://example.com/hook.")


def _select(store: Store, where: str, params: Params) -> list[Webhook]:
    sql = f"SELECT name, url, low_balance_nano, budget_percents FROM webhooks WHERE {where}"
    return [
        Webhook(
            name=name,
            origin=f"{urlsplit(url).scheme}://{urlsplit(url).netloc.rpartition('@')[2]}",
            low_balance_nano=low,
            budget_percents=msgspec.json.decode(percents),
        )
        for name, url, low, percents in store.execute(f"{sql} ORDER BY id", params)
    ]
