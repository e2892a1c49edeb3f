"""`tokenbooth model list` and `model show`."""

import click

from appliance.cli.admin import moment_text, with_connection
from appliance.cli.common import Invocation, fields, table
from appliance.client import models
from appliance.client.connection import Connection
from appliance.registry.profile_changes import profile_text
from appliance.registry.views import ModelView, VersionView


@click.command("list")
@click.option(
    "--all", "everything", is_flag=True, help="Retired versions too. JSON always has them."
)
@with_connection
def list_models(invocation: Invocation, connection: Connection, everything: bool) -> None:
    """List the models and their versions. The champion is the one that answers for its name.

    \b
    Example:
      tokenbooth model list
    """
    found = models.list_models(connection)
    rows = [
        (
            model.name,
            version.version,
            _state(version),
            version.ready_engines,
            audience_text(model),
            ", ".join(model.aliases) or None,
        )
        for model in found
        for version in model.versions
        if everything or version.state != "retired"
    ]
    headings = ["MODEL", "VERSION", "STATE", ">ENGINES", "FOR", "ALIASES"]
    none = "There is no model. Add one with `tokenbooth model add`."
    invocation.show(found, lambda: table(headings, rows) if rows else none)


@click.command()
@click.argument("model", metavar="NAME[@VERSION]")
@with_connection
def show(invocation: Invocation, connection: Connection, model: str) -> None:
    """Show a model and its versions. For one version, the digests of its files too.

    \b
    Example:
      tokenbooth model show sim-chat@simulated
    """
    found = models.show_model(connection, model)
    about: list[tuple[str, object]] = [
        ("Model", found.name),
        ("Champion", found.champion or "none: tenants get a 404"),
        ("For", audience_text(found)),
        ("Aliases", ", ".join(found.aliases) or None),
        ("Price", "see `tokenbooth price list`" if found.priced else "not set"),
    ]
    blocks = [about, *(_facts(each, digests="@" in model) for each in found.versions)]
    invocation.show(found, lambda: "\n\n".join(map(fields, blocks)))


def audience_text(model: ModelView) -> str:
    limits = model.limited_to
    parts = [*(f"the {tier} tier" for tier in limits.tiers), *limits.tenants]
    audience = ", ".join(parts) or "everyone"
    return f"DISABLED ({audience})" if model.disabled else audience


def _state(version: VersionView) -> str:
    state: str = version.state
    if state == "deprecated":
        state += f" until {moment_text(version.sunset_at)}"
    return f"{state}, champion" if version.champion else state


def _facts(version: VersionView, *, digests: bool) -> list[tuple[str, object]]:
    manifest, source = version.manifest, version.manifest.source
    accepted = version.licence_accepted_by
    licence = manifest.licence or "none stated"
    simulated = manifest.engine == "simulator"
    facts = [
        ("Version", version.version),
        ("State", _state(version)),
        ("Gate", version.override_reason and f"overridden: {version.override_reason}"),
        ("Added", moment_text(version.created_at)),
        (
            "Source",
            "simulated" if simulated else source.folder or f"{source.repo} at {source.revision}",
        ),
        (
            "Licence",
            None if simulated else licence + (f", accepted by {accepted}" if accepted else ""),
        ),
        ("Engine", "simulated" if simulated else f"vLLM {manifest.engine_version}"),
        ("Can do", ", ".join(manifest.capabilities)),
        ("Profile", profile_text(manifest.profile)),
        ("Pools", version.pools and f"{', '.join(version.pools)}; {version.ready_engines} ready"),
        ("Pinned for", ", ".join(version.pinned_tenants)),
        ("Folder", version.folder),
        *(("SHA-256", f"{digest}  {name}") for name, digest in manifest.files.items() if digests),
    ]
    return [(label, value) for label, value in facts if value]
