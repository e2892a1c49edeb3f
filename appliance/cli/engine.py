"""`tokenbooth engine`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, table, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.client.connection import Connection

if TYPE_CHECKING:
    from appliance.host.engine_environments import Device


@click.group()
def engine() -> None:
    """Install, list and remove versions of vLLM. For running engines, see `status`.

    \b
    Example:
      tokenbooth engine install 0.35.0
    """


@engine.command("list")
@with_invocation
def list_versions(invocation: Invocation) -> None:
    """List the versions of vLLM, and the model versions that use each.

    \b
    Example:
      tokenbooth engine list
    """
    from appliance.host.engine_versions import engine_versions

    found = engine_versions()
    rows = [
        (
            each.version,
            "pinned" if each.pinned else "resolved by pip",
            ", ".join(each.installed_for) or "no",
            ", ".join(each.used_by) or None,
        )
        for each in found
    ]
    invocation.show(found, lambda: table(["VLLM", "PACKAGES", "INSTALLED", "USED BY"], rows))


@engine.command()
@click.argument("version")
@click.option("--device", type=click.Choice(["gpu", "cpu"]), help="At first, what this box has.")
@with_connection
def install(
    invocation: Invocation, connection: Connection, version: str, device: Device | None
) -> None:
    """Install a version of vLLM beside the others. Nothing that is served changes.

    \b
    Example:
      tokenbooth engine install 0.35.0
    """
    from appliance.client import models
    from appliance.host import engine_versions
    from appliance.host.preparation import ensure_store
    from appliance.host.served_models import real_device
    from appliance.registry.orders import EngineChange

    ensure_store(invocation.home)
    models.require_admin(connection)
    device, progress = device or real_device(invocation.home)[0], ProgressLine()
    with progress:
        engine_versions.install(invocation.home, version, device, progress)
    done = EngineChange(version=version, device=device, installed=True)
    models.note_engine(connection, done)
    invocation.show(
        done,
        lambda: (
            f"vLLM {version} is installed for the {done.device.upper()}. To move a model to it, "
            f"gate and roll out: tokenbooth model add MODEL --engine-version {version}"
        ),
    )


@engine.command()
@click.argument("version")
@click.option("--forget-missing-homes", is_flag=True, help="Even if a deleted home used it.")
@with_connection
def remove(
    invocation: Invocation, connection: Connection, version: str, forget_missing_homes: bool
) -> None:
    """Remove a version of vLLM that no model version uses, in any of this user's homes.

    \b
    Example:
      tokenbooth engine remove 0.34.0
    """
    from appliance.client import models
    from appliance.host import engine_versions
    from appliance.registry.orders import EngineChange

    models.require_admin(connection)
    with ProgressLine() as progress:
        engine_versions.remove(
            invocation.home, version, progress, forget_missing=forget_missing_homes
        )
    done = EngineChange(version=version, device="any", installed=False)
    models.note_engine(connection, done)
    invocation.show(done, lambda: f"vLLM {version} is removed.")
