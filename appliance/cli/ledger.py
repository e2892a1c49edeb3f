"""`tokenbooth ledger`."""

from collections.abc import Iterator

import click

from appliance.billing.money import format_amount
from appliance.billing.request_records import RequestRecord
from appliance.billing.verification import verify_ledger
from appliance.cli.admin import moment_text, money, with_connection
from appliance.cli.common import Invocation, cell, fields, with_invocation
from appliance.client import books
from appliance.client.connection import Connection
from appliance.errors import Conflict
from appliance.store.database import Store

_OUR_FAULT = "the prompt and the output delivered are charged, or nothing if there was none"
_LINE_RULE = "a line of a batch is charged only when it completes"
_RULES = {
    "completed": "the engine's final counts are charged",
    "client_left": "once dispatched, the prompt and the output so far are charged",
    "refused": "nothing is charged",
    "engine_failed": _OUR_FAULT,
    "deadline": _OUR_FAULT,
    "cut": _OUR_FAULT,
    "gateway_died": "once dispatched, the prompt and the output at the last checkpoint are charged",
}


@click.group()
def ledger() -> None:
    """Verify the books, or look up a request.

    \b
    Example:
      tokenbooth ledger verify
    """


@ledger.command()
@with_invocation
def verify(invocation: Invocation) -> None:
    """Recompute every balance from its entries. Exits 0 when the books balance.

    It reads the store itself, so it works whether the box is serving or stopped.

    \b
    Example:
      tokenbooth ledger verify
    """
    with Store(invocation.home.store) as store:
        found = verify_ledger(store)
    summary = (
        f"The books balance. Tenants: {found.tenants:,}; requests: {found.requests:,} settled and "
        f"{found.open_requests:,} open; credit entries: {found.credit_entries:,}; "
        f"fee charges: {found.fee_charges:,}."
    )
    if found.balanced or invocation.as_json:
        invocation.show(found, lambda: summary)
    if not found.balanced:
        raise Conflict(
            f"The books do not balance. {found.mismatch} "
            "Keep a copy of the store, and compare it with a backup."
        )


@ledger.command()
@click.argument("request_id")
@with_connection
def show(invocation: Invocation, connection: Connection, request_id: str) -> None:
    """Show what a request was charged, and why. Give the answer's id or its X-Request-Id.

    \b
    Example:
      tokenbooth ledger show chatcmpl-019b54c1-7e02-7c3a-9d11-5f0e8a6b2c47
    """
    record = books.show_request(connection, request_id)
    invocation.show(record, lambda: fields([*_course(record), *_charge(record)]))


@ledger.command("accept-clock")
@with_connection
def accept_clock(invocation: Invocation, connection: Connection) -> None:
    """Say that the clock is right, after a long stop. Due fees are charged and months close.

    \b
    Example:
      tokenbooth ledger accept-clock
    """
    accepted = books.accept_clock(connection)
    invocation.show(accepted, lambda: f"The books go on from {moment_text(accepted.believed_at)}.")


def _course(record: RequestRecord) -> Iterator[tuple[str, object]]:
    yield "Request", record.id
    yield "Tenant", f"{record.tenant} ({record.tier})"
    yield "Key", f"{record.key_id} ({record.key_name})" if record.key_name else record.key_id
    yield "Model", f"{record.model}, {record.endpoint}{', streamed' * record.streamed}"
    engine = f"{record.engine_id} of pool {cell(record.pool)}"
    yield "Engine", "none" if record.engine_id is None else engine
    yield "Admitted", moment_text(record.admitted_at)
    yield "Settled", moment_text(record.settled_at) or "not yet: it is running"
    times = (record.queue_us, record.first_token_us, record.duration_us)
    queued, first, whole = ("-" if us is None else f"{us / 1000:,.0f} ms" for us in times)
    yield "Times", f"queued {queued}, first token {first}, in all {whole}"
    if record.outcome:
        ending = ", ".join(filter(None, [record.error_code, record.finish_reason]))
        yield "Outcome", f"{record.outcome}, status {record.status} {ending}".strip()
        yield "Rule", _LINE_RULE if record.batch_id else _RULES.get(record.outcome)


def _charge(record: RequestRecord) -> Iterator[tuple[str, object]]:
    if price := record.price:
        since = f"from {moment_text(price.effective_at)}, set by {price.proposed_by}"
        yield "Price", f"{record.price_id}: the {price.audience} price {since}"
    if record.batch_id:
        yield "Batch", f"{record.batch_id}, at {record.batch_discount_percent}% off that price"
    cached, prompt = record.cached_tokens, record.prompt_tokens
    for label, tokens, rate in (
        ("Input", None if prompt is None else prompt - (cached or 0), record.input_nano),
        ("Cached input", cached, record.cached_nano),
        ("Output", record.completion_tokens, record.output_nano),
    ):
        yield label, f"{cell(tokens)} tokens at {format_amount(rate)} a million"
    if record.cost_nano is None:
        yield "Held", money(record.hold_nano, record.currency)
        return
    yield "Counts", "estimated by the gateway" if record.estimated else "not estimated"
    yield "Cost", money(record.cost_nano, record.currency)
    yield "Booked on", f"{record.day}, in {'a closed' if record.month_closed else 'an open'} month"
    if record.arrears_nano:
        owed = f"{format_amount(record.owed_nano)} still owed"
        yield "Arrears", f"{money(record.arrears_nano, record.currency)}, {owed}"
    for entry in record.credits:
        given = f"{money(entry.amount_nano, record.currency)} on {entry.day} by {entry.operator}"
        label = entry.kind.replace("_", "-").capitalize()
        yield label, f"{given}: {entry.reason}" if entry.reason else given
