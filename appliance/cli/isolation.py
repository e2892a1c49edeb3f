"""`tokenbooth isolation`."""

from pathlib import Path

import click

from appliance.cli.admin import moment_text, with_connection
from appliance.cli.common import Invocation, cell, table, with_invocation
from appliance.client import isolation as api
from appliance.client.connection import Connection
from appliance.errors import NotFound
from appliance.host.home import Home
from appliance.host.processes import forbid_core_dumps
from appliance.host.user_files import typed_path
from appliance.isolation import signing
from appliance.isolation.health import EngineHealth, Health


@click.group()
def isolation() -> None:
    """Show the canary's findings, and rotate salts or the master secret.

    \b
    Example:
      tokenbooth isolation status
    """


@isolation.command()
@with_connection
def status(invocation: Invocation, connection: Connection) -> None:
    """Show what each ready engine proved at its start, and the canary's last result.

    It exits with 1 after a leak, and while a canary is stale.

    \b
    Example:
      tokenbooth isolation status --json
    """
    found = api.show_health(connection)
    invocation.show(found, lambda: _status_text(found))
    failing = [each.subject for each in found.engines if each.stale or each.result == "leak"]
    if found.salts and found.salts.result == "leak":
        failing.append("the groups' salts")
    if failing:
        raise click.ClickException(f"The canary does not pass {', '.join(failing)}.")


@isolation.command()
@click.argument("tenant", required=False)
@click.option("--key", metavar="ID", help="Only the group that this key uses.")
@with_connection
def rotate(
    invocation: Invocation, connection: Connection, tenant: str | None, key: str | None
) -> None:
    """Give a tenant's trust groups new salts. What they have cached is never hit again.

    \b
    Example:
      tokenbooth isolation rotate acme
      tokenbooth isolation rotate --key key-3f9c2a71d05be846
    """
    if (tenant is None) == (key is None):
        raise click.UsageError("Give either a TENANT or --key.")
    done = api.rotate_salt(connection, tenant=tenant, key=key)
    groups = table(["GROUP", ">GENERATION"], done.generations.items())
    invocation.show(done, lambda: f"These groups of {cell(done.tenant)} start cold.\n\n{groups}")


@isolation.command("rotate-secret")
@click.option(
    "--file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where the secret is, if systemd hands it over as a credential.",
)
@with_invocation
def rotate_secret(invocation: Invocation, file: Path | None) -> None:
    """Replace the master secret of a stopped box. API keys and stored files keep working.

    If it is interrupted, run it again.

    \b
    Example:
      tokenbooth isolation rotate-secret
    """
    from appliance.isolation.master_rotation import rotate_master_secret

    forbid_core_dumps()
    home = invocation.home
    done = rotate_master_secret(home, typed_path(file or home.master_secret))
    invocation.show(
        done,
        lambda: (
            f"{cell(done.file)} holds a new secret. File keys rewrapped: {done.file_keys}.\n"
            "Start the box, and make a new backup: earlier ones hold the old secret."
        ),
    )


@isolation.command("public-key")
@with_invocation
def public_key(invocation: Invocation) -> None:
    """Print the key that verifies this box's reports. Publish it where customers can pin it.

    \b
    Example:
      tokenbooth isolation public-key
    """
    make_signing_key(invocation.home)
    key = signing.public_hex(signing.read_key(invocation.home))
    invocation.show({"algorithm": "Ed25519", "public_key": key}, lambda: key)


def make_signing_key(home: Home) -> None:
    if not home.store.exists():
        raise NotFound(f"There is no box in {home.root}. Name its folder with --home.")
    forbid_core_dumps()
    home.prepare()
    if signing.ensure_key(home):
        made = f"Made a signing key, {signing.key_path(home)}. Make a backup to keep it."
        click.echo(f"tokenbooth: {made}", err=True)


def _status_text(found: Health) -> str:
    rows = [
        (e.engine_id, e.pool, _proof(e), _canary(e), moment_text(e.checked_at), e.detail)
        for e in found.engines
    ]
    headings = [">ENGINE", "POOL", "AT START", "CANARY", "CHECKED", "DETAIL"]
    salts = found.salts.detail if found.salts else "No salts have been sampled yet."
    engines = table(headings, rows) if rows else "No engine is ready."
    return f"{engines}\n\n{salts} The canary runs every {found.canary_seconds:g} s."


def _proof(engine: EngineHealth) -> str:
    return (engine.proof or "unknown").replace("_", " ")


def _canary(engine: EngineHealth) -> str:
    if not engine.watched:
        return "not applicable"
    return "stale" if engine.stale and engine.result != "leak" else engine.result or "not yet"
