"""`tokenbooth backup`."""

from typing import TYPE_CHECKING

import click

from appliance.cli.common import Invocation, fields, with_invocation
from appliance.cli.passphrase import (
    clean_up_when_terminated,
    passphrase_file_option,
    passphrase_source,
)
from appliance.cli.progress import ProgressLine
from appliance.errors import Conflict, NotFound
from appliance.host.user_files import typed_path

if TYPE_CHECKING:
    from appliance.host.backup.making import Backup


@click.command()
@click.argument("destination", default=".", metavar="[FILE|FOLDER]")
@passphrase_file_option
@click.option("--without-secrets", is_flag=True, help="Leave the secrets out; needs no passphrase.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier backup of the same name.")
@with_invocation
def backup(
    invocation: Invocation,
    destination: str,
    passphrase_file: str | None,
    without_secrets: bool,
    overwrite: bool,
) -> None:
    """Write one file with all that a new box needs but the weights, also while serving.

    In a FOLDER, by default the present one, the file is named by the time. The master secret, the
    admin token and webhooks' secrets are encrypted under a passphrase. The books are not.

    \b
    Examples:
      tokenbooth backup /mnt/backups
      tokenbooth backup box.tar.gz --passphrase-file ~/.backup-passphrase
    """
    from appliance.host.backup.making import make_backup

    source = passphrase_source(passphrase_file, without_secrets, twice=True)
    path, progress = typed_path(destination), ProgressLine()
    if destination.endswith("/") and not path.is_dir():
        raise NotFound(f"There is no folder {path}. Make it, or choose another place.")
    clean_up_when_terminated()
    with progress:
        made = make_backup(invocation.home, path, source, overwrite=overwrite, progress=progress)
    invocation.show(made, lambda: _text(made))
    if not made.ledger.balanced:
        raise Conflict(
            f"The backup is written, but its books do not balance. {made.ledger.mismatch}"
        )


def _text(made: "Backup") -> str:
    books = made.ledger
    lines = [
        ("Backup", f"{made.file} ({made.bytes / 10**6:,.2f} MB)"),
        ("As of", f"{made.made_at:%Y-%m-%dT%H:%M:%SZ}"),
        (
            "Holds",
            ", ".join(made.files)
            + f", {made.usage_files:,} files of usage" * bool(made.usage_files),
        ),
        (
            "Books",
            f"{'balanced' if books.balanced else 'NOT BALANCED'}; tenants: {books.tenants:,}, "
            f"settled requests: {books.requests:,}, open: {books.open_requests:,}",
        ),
        (
            "Secrets",
            "encrypted; keep the passphrase somewhere else than this box"
            if made.has_secrets
            else "left out; a restore makes a new master secret and admin token, and no webhooks",
        ),
    ]
    return fields([*lines, *([("Left out", ", ".join(made.left_out))] if made.left_out else [])])
