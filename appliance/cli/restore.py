"""`tokenbooth restore`."""

import shlex
import sys
from typing import TYPE_CHECKING

import click

from appliance.billing.money import format_amount
from appliance.cli.common import Invocation, cell, fields, with_invocation
from appliance.cli.passphrase import (
    clean_up_when_terminated,
    passphrase_file_option,
    passphrase_source,
)
from appliance.cli.progress import ProgressLine
from appliance.errors import Conflict, Invalid
from appliance.host.user_files import typed_path

if TYPE_CHECKING:
    from appliance.host.backup.losses import Losses
    from appliance.host.backup.restoring import Restore

_MADE_ANEW = {
    "master.secret": "The master secret is made anew. Cache salts change; API keys still work.",
    "admin.token": "admin.token is made anew. Copies of the old one stop working; other "
    "operators' tokens still work.",
}


@click.command()
@click.argument("file")
@passphrase_file_option
@click.option("--without-secrets", is_flag=True, help="Make new secrets; needs no passphrase.")
@click.option("--check", is_flag=True, help="Verify the backup and change nothing.")
@click.option("--accept-mismatch", is_flag=True, help="Go on although its books do not balance.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before replacing a box.")
@with_invocation
def restore(
    invocation: Invocation,
    file: str,
    passphrase_file: str | None,
    without_secrets: bool,
    check: bool,
    accept_mismatch: bool,
    yes: bool,
) -> None:
    """Verify a backup, and put it in the home of a stopped box or in an empty one.

    Top-ups and revocations made after the backup are undone. What is replaced is kept in the home.

    \b
    Examples:
      tokenbooth restore box.tar.gz --check
      tokenbooth restore box.tar.gz --home /srv/tokenbooth
    """
    from appliance.host.backup.restoring import check_backup, open_backup, restore_backup

    source = passphrase_source(passphrase_file, without_secrets, twice=False)
    opened, progress = open_backup(typed_path(file), source), ProgressLine()
    if passphrase_file is not None and opened.secrets is None:
        # Otherwise anyone could get an altered backup past the passphrase by dropping its seal.
        raise Invalid(
            f"{opened.path} holds no secrets, so no passphrase can vouch for it. "
            "If it was made so, pass --without-secrets instead."
        )

    def confirm(found: "Restore") -> None:
        progress.clear()
        click.echo(_findings(found), err=True)
        if found.replaces and not yes:
            _ask(found.home)

    clean_up_when_terminated()
    with progress:
        if check:
            done = check_backup(
                invocation.home, opened, accept_mismatch=accept_mismatch, progress=progress
            )
        else:
            done = restore_backup(
                invocation.home, opened, confirm, accept_mismatch=accept_mismatch, progress=progress
            )
    invocation.show(
        done, lambda: f"{_findings(done)}\nNothing was changed." if check else _next(done)
    )


def _ask(home: str) -> None:
    if not sys.stdin.isatty():
        raise Conflict(f"Nothing was changed. Pass --yes to replace the box in {home}.")
    if not click.confirm(f"Replace the box in {cell(home)}?", err=True):
        raise Conflict("Nothing was changed.")


def _findings(found: "Restore") -> str:
    books = found.ledger
    facts = [
        ("Backup", f"{found.file}, verified"),
        ("As of", f"{found.made_at:%Y-%m-%dT%H:%M:%SZ}, by Tokenbooth {found.release}"),
        (
            "Books",
            f"{books.mismatch or 'balanced'}; tenants: {books.tenants:,}, settled requests: "
            f"{books.requests:,}, open and now charged to their last checkpoint: "
            f"{books.open_requests:,}",
        ),
        *(
            ("Served", f"{served.model} ({served.folder or served.version})")
            for served in found.models
        ),
    ]
    lines = ["Restoring undoes all that came later: top-ups are lost, and revoked keys work again."]
    if found.undone is not None:
        lines += [f"  {line}" for line in _losses(found.undone, found.currency)]
    else:
        lines.append(f"  How many is unknown: there is no readable store in {found.home}.")
    lines += [_MADE_ANEW[name] for name in found.made_anew]
    if found.removed_webhooks:
        lines.append(
            "These webhooks are removed, with their undelivered messages, since their URLs and "
            f"secrets are not restored: {', '.join(found.removed_webhooks)}."
        )
    return "\n".join([fields(facts), "", *map(cell, lines)])


def _losses(undone: "Losses", currency: str) -> list[str]:
    def sum_of(count: int, nano: int) -> str:
        return f"{count:,} ({format_amount(nano)} {currency})" if count else ""

    def names(listed: list[str]) -> str:
        return f"{len(listed):,} ({', '.join(listed)})" if listed else ""

    figures = {
        "Top-ups lost": sum_of(undone.top_ups, undone.top_ups_nano),
        "Refunds, adjustments and write-offs lost": undone.other_credits,
        "Charged requests forgotten": sum_of(undone.requests, undone.charges_nano),
        "Revoked keys that work again": names(undone.revoked_keys),
        "Operators whose old tokens work again": names(undone.revoked_operators),
        "Suspended or closed tenants that are active again": names(undone.stopped_tenants),
        "Tenants lost": undone.new_tenants,
        "Keys lost": undone.new_keys,
        "Entries of the audit log lost": undone.audit_entries,
    }
    lines = [f"{label}: {figure}" for label, figure in figures.items() if figure]
    if undone.another_box:
        return ["This home holds ANOTHER box than the one in the backup.", *lines]
    return lines or ["The present store has no later credit, charge or audited change."]


def _next(done: "Restore") -> str:
    # It names no model: `up NAME` would put one that is in staging live, without the gate.
    simulated = ["--simulate", str(done.simulated_gpus)] if done.simulated_gpus else []
    lines = [("Restored", done.home)]
    if done.kept_aside:
        lines.append(("Replaced files", done.kept_aside))
    command = shlex.join(["tokenbooth", "up", *simulated, "--home", done.home])
    lines.append(("Start it with", command))
    if not simulated and any(served.folder for served in done.models):
        lines.append(("Local models", "copy their folders to the same paths"))
    return fields(lines)
