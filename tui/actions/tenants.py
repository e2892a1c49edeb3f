"""What is done to a tenant, its keys and its requests."""

import uuid

from appliance.client import credit, isolation, keys, requests, tenants
from appliance.client.connection import Connection
from appliance.client.shapes import (
    Invalid,
    KeyLine,
    Resume,
    RunningRequest,
    Stop,
    TenantLine,
    TopUp,
    format_amount,
    parse_amount,
)
from tui import words
from tui.commands import Answers, Field, Form


def top_up(tenant: TenantLine, currency: str) -> Form | None:
    def check(_: Connection, answers: Answers) -> Form:
        order = TopUp(
            amount_nano=parse_amount(answers["amount"]),
            funding="paid" if _is_yes(answers["paid"]) else "promotional",
            # Always one, so that confirming again after a lost answer does not credit twice.
            reference=answers["reference"] or f"screen-{uuid.uuid4()}",
        )
        if order.amount_nano <= 0:
            raise Invalid("A top-up is more than 0. `tokenbooth credit adjust` takes credit away.")
        return _credit(tenant.name, order, currency)

    if tenant.state == "closed":
        return None
    owed = f" Its arrears of {words.money(tenant.arrears_nano)} are paid first."
    return Form(
        f"Top up {tenant.name}",
        f"Its balance is {words.money(tenant.balance_nano)} {currency}."
        + owed * bool(tenant.arrears_nano),
        check,
        [
            Field("amount", f"Amount, {currency}", hint="such as 50.00"),
            Field("paid", "Paid for", "yes", "no: promotional"),
            Field("reference", "Reference", hint="optional: the payment's"),
        ],
    )


def _credit(tenant: str, order: TopUp, currency: str) -> Form:
    """The amount is read back before it is sent, since a slip of a digit is costly."""
    amount = f"{format_amount(order.amount_nano)} {currency}"

    def submit(box: Connection, _: Answers) -> str:
        repeated = credit.top_up(box, tenant, order).repeated
        return f"{tenant} {'had already been' if repeated else 'is'} credited with {amount}."

    return Form(f"Top up {tenant}", f"Add {amount} of {order.funding} credit to {tenant}?", submit)


def suspend(tenant: TenantLine) -> Form | None:
    def submit(box: Connection, answers: Answers) -> str:
        tenants.suspend_tenant(box, tenant.name, Stop(cut_streams=_is_yes(answers["cut"])))
        return f"{tenant.name} is suspended."

    if tenant.state != "active":
        return None
    consequence = (
        "Its new requests are refused until it is resumed. Those that are open "
        f"({tenant.streams:,}) finish, unless they are cut."
    )
    return Form(f"Suspend {tenant.name}", consequence, submit, [Field("cut", "Cut them", "no")])


def resume(tenant: TenantLine) -> Form | None:
    def submit(box: Connection, _: Answers) -> str:
        tenants.resume_tenant(box, tenant.name, Resume())
        return f"{tenant.name} is resumed."

    if tenant.state != "suspended":
        return None
    return Form(f"Resume {tenant.name}", "Its keys work again at once.", submit)


def rotate(tenant: TenantLine) -> Form | None:
    def submit(box: Connection, _: Answers) -> str:
        isolation.rotate_salt(box, tenant=tenant.name)
        return f"The salts of {tenant.name} are rotated."

    if tenant.state == "closed":
        return None
    consequence = (
        "None of its cached prefixes can be hit again, so its next prompts are slower and are "
        "charged at the full price."
    )
    return Form(f"Rotate the salts of {tenant.name}", consequence, submit)


def revoke(key: KeyLine, tenant: str) -> Form | None:
    def submit(box: Connection, _: Answers) -> str:
        keys.revoke_key(box, key.id)
        return f"Key {key.id} is revoked."

    if key.state == "revoked":
        return None
    named = f" ({key.name})" if key.name else ""
    consequence = f"This key of {tenant}{named} stops working at once. That cannot be undone."
    return Form(f"Revoke key {key.id}", consequence, submit)


def cancel(request: RunningRequest) -> Form | None:
    def submit(box: Connection, _: Answers) -> str:
        requests.cancel_request(box, request.id)
        return "The request is cancelled."

    if request.cancelled:
        return None
    consequence = (
        f"Request {request.id} of {request.tenant} ends with the error request_cancelled. "
        "It is charged only if some of its answer was delivered."
    )
    return Form("Cancel the request", consequence, submit)


def _is_yes(typed: str) -> bool:
    if typed.lower() not in ("y", "yes", "n", "no"):
        raise Invalid(f"Write yes or no, not {typed!r}.")
    return typed.lower().startswith("y")
