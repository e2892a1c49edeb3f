"""`tokenbooth model add`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, cell
from appliance.cli.pool import profile_assignment
from appliance.cli.progress import ProgressLine
from appliance.client.connection import Connection
from appliance.errors import Invalid

if TYPE_CHECKING:
    from appliance.registry.adding import Choices
    from appliance.registry.manifest import Manifest
    from appliance.registry.views import VersionView


@click.command()
@click.argument("model")
@click.option(
    "--accept-licence",
    "--accept-license",
    "accepted",
    is_flag=True,
    help="Accept the model's licence without being asked.",
)
@click.option("--name", help="What tenants ask for. At first, the hub's or the folder's name.")
@click.option("--version", help="What to call this version. At first, a digest of it.")
@click.option("--revision", help="A commit, branch or tag on the hub, looked up now.")
@click.option("--engine-version", metavar="VERSION", help="Of vLLM. See `tokenbooth engine list`.")
@click.option("--licence", "--license", metavar="NAME", help="For a model that states none.")
@click.option("--profile", multiple=True, metavar="FIELD=VALUE", help="Change how it is served.")
@with_connection
def add(
    invocation: Invocation,
    connection: Connection,
    model: str,
    version: str | None,
    accepted: bool,
    profile: tuple[str, ...],
    **chosen: Any,
) -> None:
    """Fetch a model, and stage it as a version.

    MODEL is a hub name, a folder, a .toml manifest, or the name of a manifest. No tenant reaches
    the version until it is gated. The box can be serving or stopped.

    \b
    Examples:
      tokenbooth model add Qwen/Qwen3-8B --accept-licence
      tokenbooth model add Qwen/Qwen3-8B --revision main --version v2 --accept-licence
      tokenbooth model add sim-chat --version v2 --profile lora.max_rank=16
    """
    from appliance.client import models
    from appliance.host.preparation import ensure_store
    from appliance.registry.adding import Choices
    from appliance.registry.versions import check_version_name
    from appliance.simulator.models import SIMULATED_MODELS

    check_version_name(version)
    choices = Choices(profile=dict(map(profile_assignment, profile)), **chosen)
    ensure_store(invocation.home)
    models.require_admin(connection)
    if model in SIMULATED_MODELS:
        added, path = _add_simulated(connection, model, version, choices), None
    else:
        with ProgressLine() as progress:
            added, path = _add_real(connection, model, version, choices, accepted, progress)
    invocation.show(
        added, lambda: _outcome(added, path, models.show_model(connection, added.name).priced)
    )


def _add_simulated(
    connection: Connection, name: str, version: str | None, given: Choices
) -> VersionView:
    from appliance.client import models
    from appliance.registry.adding import Choices
    from appliance.registry.simulated_versions import simulated_version

    if version is None or given != Choices(profile=given.profile):
        raise Invalid(f"{name} is simulated. It needs --version, and takes only --profile besides.")
    return models.add(connection, simulated_version(connection.home, name, version, given.profile))


def _add_real(
    connection: Connection,
    typed: str,
    version: str | None,
    choices: Choices,
    accepted: bool,
    progress: ProgressLine,
) -> tuple[VersionView, Path]:
    from appliance.client import models
    from appliance.host.engine_environments import ensure_environment, require_known
    from appliance.host.served_models import real_device
    from appliance.registry.adding import wanted_manifest
    from appliance.registry.claims import adding_to_cache
    from appliance.registry.manifest_writing import write_manifest
    from appliance.registry.mirror import mirror_model
    from appliance.registry.versions import NewVersion

    device, gpu_bytes = real_device(connection.home)
    with adding_to_cache(connection.home):
        manifest = wanted_manifest(typed, choices, connection.home, device, gpu_bytes, progress)
        require_known(manifest.engine_version)
        if not accepted:
            progress.clear()
            _ask_for_licence(manifest)
        mirrored = mirror_model(manifest, progress)
        ensure_environment(manifest.engine_version, device, progress)
        new = NewVersion(
            manifest=mirrored.manifest,
            folder=str(mirrored.folder),
            version=version,
            licence_accepted=True,
        )
        return models.add(connection, new), write_manifest(connection.home, mirrored.manifest)


def _ask_for_licence(manifest: Manifest) -> None:
    terms = (
        f"is under the licence '{manifest.licence}'" if manifest.licence else "states no licence"
    )
    question = cell(
        f"{manifest.name} {terms}. Do its terms let you sell its use, and do you accept?"
    )
    if not (sys.stdin.isatty() and sys.stderr.isatty() and click.confirm(question, err=True)):
        raise Invalid(
            f"{manifest.name} {terms}. Check that its terms let you sell its use, and add "
            "--accept-licence."
        )


def _outcome(added: VersionView, path: Path | None, priced: bool) -> str:
    label = f"{added.name}@{added.version}"
    staged = added.state == "staging"
    lines = [f"{label} is in staging." if staged else f"That is {label}, which is {added.state}."]
    if path:
        lines.append(f"Its manifest is {path}")
    if not priced:
        lines.append(f"It has no price yet: tokenbooth price set {added.name} --help")
    if staged:
        lines.append(f"To put it live: tokenbooth model gate {label}")
    return "\n".join(map(cell, lines))
