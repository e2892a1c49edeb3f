"""`tokenbooth gpu`."""

import time
from collections.abc import Callable
from typing import TypeVar

import click

from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation
from appliance.cli.gpu_text import gpu_text, list_text
from appliance.client import gpus
from appliance.client.connection import Connection
from appliance.errors import Unavailable
from appliance.fleet.gpu_views import GpuView

Seen = TypeVar("Seen")

_LET_GO_SECONDS = 30
_name = click.argument("name", metavar="GPU")
_reason = click.option("--reason", metavar="TEXT", help="Shown in `gpu list` and the audit log.")


@click.group()
def gpu() -> None:
    """List, cordon and drain GPUs. Name one by its index or its UUID.

    \b
    Example:
      tokenbooth gpu drain 3 --reason "fan is loud"
    """


@gpu.command("list")
@with_connection
def list_(invocation: Invocation, connection: Connection) -> None:
    """Show each GPU's state, engine and health, and the age of its readings.

    \b
    Example:
      tokenbooth gpu list
    """
    box = gpus.list_gpus(connection)
    invocation.show(box, lambda: list_text(box))


@gpu.command()
@_name
@with_connection
def show(invocation: Invocation, connection: Connection, name: str) -> None:
    """Show all that is known about one GPU.

    \b
    Example:
      tokenbooth gpu show 3
    """
    view = gpus.show_gpu(connection, name)
    invocation.show(view, lambda: gpu_text(view))


@gpu.command()
@_name
@_reason
@with_connection
def cordon(invocation: Invocation, connection: Connection, name: str, reason: str | None) -> None:
    """Start no new engine on a GPU. One that runs there keeps running.

    \b
    Example:
      tokenbooth gpu cordon 3 --reason "service on Friday"
    """
    view = gpus.cordon_gpu(connection, name, reason)
    invocation.show(view, lambda: _held_text(view))


@gpu.command()
@_name
@_reason
@click.option("--wait", is_flag=True, help="Return only once its engine has gone.")
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="When --wait gives up. The drain goes on.",
)
@with_connection
def drain(
    invocation: Invocation,
    connection: Connection,
    name: str,
    reason: str | None,
    wait: bool,
    timeout: int,
) -> None:
    """Cordon a GPU and move its engine away. Running requests get to finish.

    \b
    Example:
      tokenbooth gpu drain 3 --wait
    """
    view = gpus.drain_gpu(connection, name, reason)
    if wait:
        view = _wait(
            lambda: gpus.show_gpu(connection, name),
            lambda seen: seen.engine is None,
            timeout,
            f"{view.label} is still draining after {timeout} s. See `tokenbooth status`.",
        )
    invocation.show(view, lambda: _held_text(view))


@gpu.command()
@_name
@with_connection
def uncordon(invocation: Invocation, connection: Connection, name: str) -> None:
    """Put a GPU back in service. It must pass a check under load before it takes tenants.

    \b
    Example:
      tokenbooth gpu uncordon 3
    """
    view = gpus.uncordon_gpu(connection, name)
    unproven = " Its next engine's warm-up will check it." if view.standing == "unproven" else ""
    invocation.show(view, lambda: f"{view.label} is in service.{unproven}")


@gpu.command()
@click.option(
    "--seconds",
    type=click.IntRange(0, 3600),
    default=300,
    show_default=True,
    help="For how long. 0 ends a release.",
)
@with_connection
def release(invocation: Invocation, connection: Connection, seconds: int) -> None:
    """Have the controller let go of the NVIDIA driver, which resets no GPU that is watched.

    Engines keep serving. Meanwhile no GPU is watched, and no engine starts.

    \b
    Example:
      tokenbooth gpu release && sudo nvidia-smi --gpu-reset -i 3
    """
    gpus.release_driver(connection, seconds)
    box = _wait(
        lambda: gpus.list_gpus(connection),
        lambda seen: (seen.released_until is not None) == (seconds > 0),
        _LET_GO_SECONDS,
        "A call to the driver has not come back. If `nvidia-smi` hangs too, reboot the box.",
    )
    released = (
        f"The driver is released for {seconds} s, or until `tokenbooth gpu release --seconds 0`."
    )
    invocation.show(box, lambda: released if seconds else "The GPUs are watched again.")


def _held_text(view: GpuView) -> str:
    if view.engine is None:
        return f"{view.label} is cordoned, and has no engine."
    if view.standing == "evacuate":
        return f"{view.label} is cordoned. Engine {view.engine} leaves once its requests finish."
    return f"{view.label} is cordoned. Engine {view.engine} stays; `gpu drain` would move it."


def _wait(
    look: Callable[[], Seen], is_done: Callable[[Seen], bool], seconds: int, late: str
) -> Seen:
    deadline = time.monotonic() + seconds
    while not is_done(seen := look()):
        if time.monotonic() > deadline:
            raise Unavailable(late)
        time.sleep(0.2)
    return seen
